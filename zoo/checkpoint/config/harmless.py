"""Config fields that a family need not read, because they do not change what the model computes."""

import re

from zoo.checkpoint.config import generation

# These are used outside the families, or describe the checkpoint and are saved with it.
USED_ELSEWHERE = (
    *("architectures", "model_type", "dtype", "torch_dtype", "quantization_config", "auto_map"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "id2label", "label2id", "problem_type"),
    *("sentence_transformers", "sbert_ce_default_activation_function"),
    *("_name_or_path", "transformers_version", "transformers_weights"),
    *("zoo_save_version", "zoo_compute", "zoo_follows"),
)
HARMLESS_NAMES = {
    *USED_ELSEWHERE,
    *generation.AFFECT_OUTPUT,
    *generation.HARMLESS,
    # How transformers runs a model, and what it returns.
    *("pretraining_tp", "chunk_size_feed_forward", "reorder_and_upcast_attn", "gradient_checkpointing"),
    *("return_dict", "torchscript", "use_bfloat16", "tf_legacy_loss", "num_logits_to_keep"),
    *("use_flash_attn", "use_flash_attention", "use_memory_efficient_attention", "experts_implementation"),
    *("residual_in_fp32", "output_router_logits", "is_encoder_decoder"),
    # Heads that are sized by their tensors, or that zoo has no task for.
    *("num_labels", "finetuning_task", "task_specific_params", "projection_dim", "projection_size"),
    # Settings of the tokenizer and the processor.
    *("tokenizer_class", "max_tokenizer_truncation", "image_seq_length", "num_image_tokens"),
    "model_max_length",  # vLLM reads it too, so `hf_overrides` may set it
}
_SIZE = re.compile(r"(intermediate|hidden|vocab)_size$")
_NOISE = re.compile(r"dropout|pdrop|layerdrop|drop_path|jitter")
_OTHER_HARMLESS = re.compile(
    r"^_|_version$"  # notes of the tool that wrote the file
    r"|_token_(id|index)$"
    r"|^initializer_|^init_|_init_"  # how fresh weights were drawn
    r"|loss|^ignore_index$|^output_past$|^summary_"  # losses and outputs of transformers' own heads
)


def is_harmless(name: str) -> bool:
    return name in HARMLESS_NAMES or is_size(name) or is_noise(name) or bool(_OTHER_HARMLESS.search(name))


def is_size(name: str) -> bool:
    """Whether a field is a size of tensors. It may go unread, since a tensor of a wrong size is refused."""
    return bool(_SIZE.search(name))


def is_noise(name: str) -> bool:
    """Whether a field adds noise in training, which zoo never does."""
    return bool(_NOISE.search(name))
