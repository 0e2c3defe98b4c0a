"""Every chat template in TRL's package, beside the ids that transformers gives."""

import importlib.util
import json
import re
import shutil
from collections import Counter
from pathlib import Path

import pytest
import tokenizers
import transformers
from jinja2 import TemplateError

import zoo

# What a template's checkpoint has as one token. Those with bars, and the marks of turns, are special.
SPECIAL = re.compile(
    r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|<sop>|\[gMASK\]|\[/?[A-Z_]{3,}\]|</assistant>"
)
ADDED = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
ENDS = [
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
    *("<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<|return|>", "<|call|>", "</assistant>"),
    *("<end_of_utterance>", "<|content_model_end_sampling|>"),
]
FAMILY_ENDS = {"glm": ["<|user|>", "<|observation|>"], "phi": ["<|end|>"]}  # others use these for more
THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}
# Each text in a conversation has a word of this kind, by which it can be found again.
WORD = re.compile(r"[A-Z][a-z]+\d")


def user(text):
    return {"role": "user", "content": text}


def answer(text, **more):
    return {"role": "assistant", "content": text, **more}


def call(number, as_text=False):
    arguments = {"port": f"Brest{number}"}
    function = {"name": "tides", "arguments": json.dumps(arguments) if as_text else arguments}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number):
    return {"role": "tool", "content": f"Noon{number}", "name": "tides", "tool_call_id": f"call0000{number}"}


PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where."}}}
TOOLS = {"tools": [{"type": "function", "function": {"name": "tides", "description": "Table1"}}]}
TOOLS["tools"][0]["function"]["parameters"] = PARAMETERS
THINK = {"enable_thinking": True, "thinking": True}
ASKED = user("When1 is high tide?")
ASKED_AGAIN = user("And2 low tide?")
REASONED = [ASKED, answer("Six1.", reasoning_content="Moon1 is up.")]
INLINE = [ASKED, answer("<think>\nMoon1 is up.\n</think>\n\nSix1.")]
CALLED = [ASKED, answer("", tool_calls=[call(1)])]
CONVERSATIONS = {
    "plain": ([ASKED, answer("Six1.")], {}),
    "plain, thinking on": ([ASKED, answer("Six1.")], THINK),
    "plain, thinking off": ([ASKED, answer("Six1.")], dict.fromkeys(THINK, False)),
    "multi-turn": ([ASKED, answer("Six1."), ASKED_AGAIN, answer("Twelve2.")], {}),
    "system": (
        [{"role": "system", "content": "Brief1."}, ASKED, answer("Six1."), ASKED_AGAIN, answer("No2")],
        {},
    ),
    "reasoning": (REASONED, {}),
    "reasoning, thinking on": (
        [*REASONED, ASKED_AGAIN, answer("Twelve2.", reasoning_content="Sum2.")],
        THINK,
    ),
    "reasoning in the content": (INLINE, {}),
    "reasoning in the content, thinking on": (INLINE, THINK),
    "call": (CALLED, TOOLS),
    "call with a JSON text": ([ASKED, answer("", tool_calls=[call(1, as_text=True)])], TOOLS),
    "call beside content": ([ASKED, answer("Wait1.", tool_calls=[call(1)])], TOOLS),
    "result": ([*CALLED, result(1), answer("Six1.")], TOOLS),
    "result, no tools": ([*CALLED, result(1), answer("Six1.")], {}),
    "result, thinking on": (
        [ASKED, CALLED[1] | {"reasoning_content": "Look1."}, result(1), answer("Six1.")],
        TOOLS | THINK,
    ),
    "two calls": (
        [ASKED, answer("", tool_calls=[call(1), call(2)]), result(1), result(2), answer("Six1.")],
        TOOLS,
    ),
}


def trl_templates():
    (package,) = importlib.util.find_spec("trl").submodule_search_locations
    return {file.stem: file.read_text() for file in sorted(Path(package).rglob("*.jinja"))}


def trained_vocabulary(texts):
    """Merges of spaces, line breaks and brackets make the seams between prompt and answer matter."""
    core = tokenizers.Tokenizer(tokenizers.models.BPE())
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([*texts, *["Six.\n\n"] * 1000], trainer)
    return core.to_str()


class Reference:
    """transformers' tokenizer with one template, and with the tokens that this template writes."""

    def __init__(self, name, template, vocabulary):
        core = tokenizers.Tokenizer.from_str(vocabulary)
        special = sorted({*SPECIAL.findall(template), "<s>", "</s>"})
        core.add_special_tokens(special)
        core.add_tokens(sorted({*ADDED.findall(template), "<think>", "</think>"}))
        self.tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=template
        )
        ends = [*ENDS, *FAMILY_ENDS.get(name[:3], []), "</s>"]
        self.stops = [core.token_to_id(end) for end in ends if end in special]

    def ids(self, messages, variables, reply=False):
        """With the arguments of calls as objects, or else as texts, for each template takes one form."""
        options = {"add_generation_prompt": reply, "return_dict": False, **variables}
        try:
            return self.tokenizer.apply_chat_template(with_arguments(messages, lambda x: x), **options)
        except TypeError:
            return self.tokenizer.apply_chat_template(with_arguments(messages, json.dumps), **options)

    def text(self, ids):
        return self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)


def with_arguments(messages, form):
    copied = json.loads(json.dumps(messages))
    for message in copied:
        for tool_call in message.get("tool_calls", []):
            function = tool_call["function"]
            arguments = function["arguments"]
            function["arguments"] = form(json.loads(arguments) if isinstance(arguments, str) else arguments)
    return copied


def words(value):
    return WORD.findall(json.dumps(value).replace("\\n", " "))


def learnt_after(prompt, samples):
    """The run of labels that follows exactly this prompt."""
    for sample in samples:
        labels = [*sample["labels"][len(prompt) :], -100]
        if sample["input_ids"][: len(prompt)] == prompt and labels[0] != -100:
            learnt = labels[: labels.index(-100)]
            assert sample["input_ids"][len(prompt) :][: len(learnt)] == learnt
            return learnt
    raise AssertionError("no answer follows transformers' prompt")


def check_turn(reference, messages, turn, variables, samples):
    """Returns how many labels the turn has."""
    message = messages[turn]
    prompt = reference.ids(messages[:turn], variables, reply=True)
    learnt = learnt_after(prompt, samples)
    text = reference.text(learnt)
    assert [token in reference.stops for token in learnt] == [False] * (len(learnt) - 1) + [True], text
    assert sorted(WORD.findall(text)) == sorted(words(message)), text

    # Where the template writes no ending, the next role's mark is the one.
    whole = reference.ids(messages[: turn + 1], variables)
    last_word = max(index for index in range(len(whole)) if WORD.search(reference.text(whole[index:][:12])))
    if not set(whole[last_word:]) & set(reference.stops):
        following = result(1) if "tool_calls" in message else ASKED_AGAIN
        continued = reference.ids([*messages[: turn + 1], following], variables)
        whole.append([token for token in continued if token in reference.stops][-1])
    end = next(index for index in range(last_word, len(whole)) if whole[index] in reference.stops)
    whole = whole[: end + 1]
    before = reference.text(prompt)
    theirs = reference.text(whole)
    is_left_open = before.rstrip().endswith("<think>") and "</think>" not in theirs[len(before) :]
    is_comparable = "<think>" not in message["content"] and not is_left_open
    if whole[: len(prompt)] == prompt and is_comparable:
        assert learnt == whole[len(prompt) :], text
    elif theirs.startswith(before) and is_comparable:  # in theirs, two tokens merge at the seam
        assert text == theirs.removeprefix(before)
    else:  # the reasoning is opened, closed or cut in one and not in the other, so compare what follows it
        closers = "|".join(map(re.escape, THINKING.values()))
        assert theirs.endswith(re.split(closers, text)[-1]), text
        assert reference.tokenizer.encode(text, add_special_tokens=False) == learnt, text
        assert not re.search(r"(?<!<)(?<!</)/?think>", text), text

    # Prompt and answer together hold at most one reasoning, which is closed before the reply.
    turn_text = WORD.split(before)[-1] + text
    reply = [*words(message["content"])[-1:], *words(message.get("tool_calls"))][0]
    for opener, closer in THINKING.items():
        assert turn_text.count(opener) <= turn_text.partition(reply)[0].count(closer) <= 1, turn_text
    return len(learnt)


def cause_of_refusal(reference, messages, variables):
    """Words that our error must hold, by what transformers does with the conversation. None if it is fine."""
    answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    try:
        prompts = [reference.text(reference.ids(messages[:turn], variables, reply=True)) for turn in answers]
        wholes = [reference.text(reference.ids(messages[: turn + 1], variables)) for turn in answers]
    except (TemplateError, TypeError):
        return "refused the messages"
    for turn, whole in zip(answers, wholes, strict=True):
        if "tool_calls" not in messages[turn] and words(messages[turn]["content"])[-1] not in whole:
            return "leaves out the assistant's content"
    if "tools" in variables and "Table1" not in prompts[-1]:
        return "--ignore tools"
    for message in messages:
        if message["role"] != "assistant" and words(message["content"])[0] not in prompts[-1]:
            return f"--ignore {message['role']}"
    for turn, prompt, whole in zip(answers, prompts, wholes, strict=True):
        for key in ("tool_calls", "reasoning_content", "content"):
            is_inline = key == "content" and "<think>" in messages[turn][key]
            if not is_inline and not all(word in whole for word in words(messages[turn].get(key))):
                return f"--ignore {key}"
        closers = ["</think>"] if "<think>" in messages[turn]["content"] else []
        closers += THINKING.values() if "reasoning_content" in messages[turn] else []
        if prompt.rstrip().endswith(tuple(closers)):
            return "--ignore reasoning"
    return None


def outcome(model, reference, messages, variables):
    cause = cause_of_refusal(reference, messages, variables)
    record = {"messages": messages, "chat_template_kwargs": variables}
    if cause:
        with pytest.raises(ValueError, match=cause):
            model.samples([record])
        return f"refused: {cause}"
    samples = model.samples([record])
    answers = [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]
    counts = [check_turn(reference, messages, turn, variables, samples) for turn in answers]
    assert sum(counts) == sum(label != -100 for sample in samples for label in sample["labels"])
    return "right"


@pytest.mark.slow
def test_each_template_gives_what_the_model_would_write_or_is_refused_with_the_cause(tmp_path):
    templates = trl_templates()
    vocabulary = trained_vocabulary(templates.values())
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=1024, max_position_embeddings=4096, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "weights")
    counts = Counter()
    wrong = []
    for name, template in templates.items():
        reference = Reference(name, template, vocabulary)
        folder = shutil.copytree(tmp_path / "weights", tmp_path / name)
        reference.tokenizer.save_pretrained(folder)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": reference.stops}))
        with zoo.load(folder, device="cpu") as model:
            for case, (messages, variables) in CONVERSATIONS.items():
                try:
                    counts[outcome(model, reference, messages, variables)] += 1
                except (AssertionError, ValueError, pytest.fail.Exception) as error:
                    wrong.append(f"{name}, {case}: {error!r:.300}")
    print(f"{len(templates)} templates: {dict(counts.most_common())}")
    assert not wrong, "\n".join(wrong)
    assert counts["right"] > counts.total() / 2
