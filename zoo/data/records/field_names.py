"""The names that data sets and other trainers give to the parts of a record, grouped by meaning."""

IMAGES = ("images", "image", "image_url", "image_path")
VIDEOS = ("videos", "video", "video_url")
AUDIOS = ("audios", "audio", "audio_url", "input_audio")
MEDIA = (*IMAGES, *VIDEOS, *AUDIOS)
REASONING = ("reasoning", "reasoning_content", "thinking")
CALLS = ("tool_calls", "function_call")

# Fields that change what other trainers learn, and that zoo does not follow: a record's, and a turn's.
UNFOLLOWED_RECORD_FIELDS = ("chosen", "rejected", "rejected_response", "functions")
UNFOLLOWED_TURN_FIELDS = ("train_detail", "loss_scale", "refusal")
WEIGHTS = ("weight", "sample_weight", "loss_weight")
VERDICTS = ("label", "kto_tag")  # whether the answer is a good one, as in KTO

# What a model is told besides the messages. Only some formats have a place for each.
CONTEXT = ("system", "system_prompt", "tools", "documents", "history")

TOOL_ROLES = ("tool", "observation", "function", "ipython", "environment")  # templates differ in the name
ROLES = ("system", "developer", "user", "assistant", *TOOL_ROLES)

# No field has this name. In `ignore` it stands for the messages after the assistant's last turn.
TRAILING_MESSAGES = "trailing_messages"

# The names that `ignore` may hold whatever the records are.
IGNORABLE = frozenset(
    [
        *MEDIA,
        *REASONING,
        *CALLS,
        *UNFOLLOWED_RECORD_FIELDS,
        *UNFOLLOWED_TURN_FIELDS,
        *WEIGHTS,
        *VERDICTS,
        *CONTEXT,
        *ROLES,
        TRAILING_MESSAGES,
        *("text", "messages", "conversations", "input_ids", "prompt", "completion"),
        *("instruction", "input", "output", "question", "query", "chat_template_kwargs", "content"),
    ]
)
