"""An answer's labels are the tokens that the model would write after its prompt, through its stop token."""

import json
import shutil

import pytest

import zoo
from tests.support.characters import chat, folder

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASKED, ANSWER = QA = chat("q", "a")
REASONED = [ASKED, ANSWER | {"reasoning_content": "hm"}]
INLINE = chat("q", "<think>hm</think>a")
CALL = {"type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "r"}
CALLS = (
    "{% for c in m.tool_calls or [] %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
)
THOUGHT = "{{ '<think>' + m.reasoning_content + '</think>' if m.reasoning_content }}"


def template(answer, cue=""):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}A:" + answer + "{% else %}{{ m.role[0] }}:"
        "{{ m.content }}~{% endif %}{% endfor %}{% if add_generation_prompt %}A:" + cue + "{% endif %}"
    )


LONE_CLOSER = template(THOUGHT + "{{ '</think>' if not m.reasoning_content }}{{ m.content }}~", "<think>")
ALWAYS_BLOCK = template("<think>{{ m.reasoning_content }}</think>{{ m.content }}~", "<think>")
NO_BLOCK = template("{{ m.content }}~", "<think>\n")
SWITCHED = template("</think>{{ m.content.split('</think>')[-1] }}~", "{{ '<think>' if on else '</think>' }}")
CLOSED_CUE = template(THOUGHT + "{{ m.content }}~", "<think></think>")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """`<think>` and `</think>` take the places of two characters, and are one token each."""
    path = shutil.copytree(folder(), tmp_path_factory.mktemp("marks") / "model")
    stored = json.loads((path / "tokenizer.json").read_text())
    vocabulary = stored["model"]["vocab"]
    for character, mark in [("\x0b", "<think>"), ("\x0c", "</think>")]:
        vocabulary[mark] = vocabulary.pop(character)
        added = stored["added_tokens"][0] | {"id": vocabulary[mark], "content": mark, "special": False}
        stored["added_tokens"].append(added)
    (path / "tokenizer.json").write_text(json.dumps(stored))
    with zoo.load(path, device="cpu") as loaded:
        yield loaded


def shown(model, chat_template, messages, ignore=(), **variables):
    model.tokenizer.chat_template = chat_template
    samples = model.samples([{"messages": messages, "chat_template_kwargs": variables}], ignore=ignore)
    texts = [model.marked_text(sample) for sample in samples]
    for sample, text in zip(samples, texts, strict=True):
        assert sample["input_ids"] == model.tokenizer.encode(text.replace("⟦", "").replace("⟧", ""))
    return " | ".join(texts)


@pytest.mark.parametrize(
    ("chat_template", "messages", "expected"),
    [
        (LONE_CLOSER, QA, "<think>⟦</think>a~⟧"),
        (LONE_CLOSER, REASONED, "<think>⟦hm</think>a~⟧"),
        (LONE_CLOSER, INLINE, "<think>⟦hm</think>a~⟧"),
        (ALWAYS_BLOCK, QA, "<think>⟦</think>a~⟧"),
        (ALWAYS_BLOCK, INLINE, "<think>⟦hm</think>a~⟧"),
        (NO_BLOCK, QA, "<think>\n⟦</think>a~⟧"),
        (NO_BLOCK, INLINE, "<think>\n⟦hm</think>a~⟧"),
        (template("<think>{{ m.content }}~", "<think>"), QA, "<think>⟦</think>a~⟧"),
        (template("<think>{{ m.content }}~", "<think>"), INLINE, "<think>⟦hm</think>a~⟧"),
        (SWITCHED, QA, "<think>⟦</think>a~⟧"),
        (SWITCHED, INLINE, "<think>⟦hm</think>a~⟧"),
        (SWITCHED, chat("q", "hm</think>a"), "<think>⟦hm</think>a~⟧"),
        (CLOSED_CUE, QA, "<think></think>⟦a~⟧"),
    ],
    ids=range(13),
)
def test_reasoning_is_opened_once_and_closed_by_its_own_token(model, chat_template, messages, expected):
    assert shown(model, chat_template, messages, on=True) == f"u:q~A:{expected}"


@pytest.mark.parametrize(
    ("chat_template", "messages", "without"),
    [
        (CLOSED_CUE, REASONED, "<think></think>"),
        (CLOSED_CUE, INLINE, "<think></think>"),
        (SWITCHED, INLINE, "</think>"),
    ],
    ids=range(3),
)
def test_reasoning_that_the_prompt_rules_out_is_refused_or_ignored(model, chat_template, messages, without):
    with pytest.raises(ValueError, match="record 0: .*chat_template_kwargs.* --ignore reasoning$"):
        shown(model, chat_template, messages)
    assert shown(model, chat_template, messages, ignore=["reasoning"]) == f"u:q~A:{without}⟦a~⟧"


def test_a_template_may_drop_the_reasoning_of_earlier_turns(model):
    last_only = template("{% if loop.last %}" + THOUGHT + "{% endif %}{{ m.content }}~")
    learnt = "A:⟦<think>hm</think>a~⟧"
    assert shown(model, last_only, REASONED * 2) == f"u:q~A:a~u:q~{learnt} | u:q~{learnt}"


@pytest.mark.parametrize(
    ("chat_template", "message"),
    [
        (template("(x){{ m.content }}~", "()"), "otherwise than its own prompt begins it"),
        (template("{{ m.text }}~"), "leaves out the assistant's content"),
        (template("{{ m.content | replace('w', 'v') }}~"), "changes .* --ignore content"),
    ],
    ids=range(3),
)
def test_an_answer_that_the_template_does_not_write_after_its_prompt_is_refused(
    model, chat_template, message
):
    with pytest.raises(ValueError, match=f"record 0: .*{message}"):
        shown(model, chat_template, chat("q", "owl"))


def test_what_a_template_loses_around_calls_is_refused(model):
    first_only = template(CALLS.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]") + "~")
    with pytest.raises(ValueError, match="some of the assistant's .* --ignore tool_calls"):
        shown(model, first_only, [ASKED, CALLED | {"tool_calls": [CALL, CALL]}])
    names_only = template(CALLS.replace("{{ c.function.arguments | tojson }}", "") + "~")
    with pytest.raises(ValueError, match="--ignore tool_calls"):
        shown(model, names_only, [ASKED, CALLED])
    bare = CALL | {"function": {"name": "f", "arguments": "{}"}}
    assert shown(model, names_only, [ASKED, CALLED | {"tool_calls": [bare]}]) == "u:q~A:⟦f~⟧"
    messages = [ASKED, CALLED | {"content": "wait"}]
    with pytest.raises(ValueError, match="beside a call.* --ignore content"):
        shown(model, first_only, messages)
    assert shown(model, first_only, messages, ignore=["content"]) == 'u:q~A:⟦f{"x": 1}~⟧'


def test_what_follows_the_stop_token_is_not_learnt(model):
    closed_twice = template("{{ m.content }}~\n") + "{{ '^' if not add_generation_prompt }}"
    assert shown(model, closed_twice, QA * 2) == "u:q~A:⟦a~⟧\nu:q~A:⟦a~⟧\n^"


# As in GLM, an answer ends where the next role's mark begins: ^ for the user, and ` for a tool.
NO_ENDING = (
    "{% for m in messages %}{{ {'user': '^', 'tool': '`', 'assistant': 'A:'}[m.role] }}{{ m.content }}"
    + CALLS
    + "{% endfor %}{{ 'A:' if add_generation_prompt }}"
)
# As in gpt-oss, a turn with calls has an ending of its own.
OWN_ENDING = template("{{ m.content }}" + CALLS + "{{ '`' if m.tool_calls else '~' }}")


@pytest.mark.parametrize(
    ("chat_template", "stop", "expected"),
    [
        (NO_ENDING, "^", ['^qA:⟦f{"x": 1}`⟧rA:⟦a^⟧', '^qA:⟦f{"x": 1}`⟧', "^qA:⟦g`⟧rA:⟦a^⟧"]),
        (OWN_ENDING, "~", ['u:q~A:⟦f{"x": 1}`⟧t:r~A:⟦a~⟧', 'u:q~A:⟦f{"x": 1}`⟧', "u:q~A:⟦g~⟧t:r~A:⟦a~⟧"]),
    ],
    ids=["the next role's", "its own"],
)
def test_a_call_ends_as_the_conversation_goes_on_and_the_model_stops_there(
    load, tmp_path, chat_template, stop, expected
):
    model = load(folder(chat_template, stop=stop), trainable=True)
    call_as_content = ANSWER | {"content": "g"}
    chats = [[ASKED, CALLED, RESULT, ANSWER], [ASKED, CALLED], [ASKED, call_as_content, RESULT, ANSWER]]
    samples = model.samples([{"messages": messages} for messages in chats])
    assert [model.marked_text(sample) for sample in samples] == expected
    model.save(tmp_path)
    stops = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    assert model.tokenizer.decode(stops) == f"{stop}`"
