"""Every message reaches the model, or the conversation is refused."""

from pathlib import Path

import pytest

import zoo
from tests.server.support import call, serving
from tests.support.chatting import QUESTION, TEMPLATE, WEATHER, chat_model

# It has a place for one system message, at the start, and none for a tool's message.
ONE_SYSTEM = (
    "{% if messages[0].role == 'system' %}Rules: {{ messages[0].content }}|{% endif %}"
    "{% for m in messages if m.role in ('user', 'assistant') %}{{ m.content }}|{% endfor %}"
)
# It refuses a later system message, where ONE_SYSTEM drops it.
STRICT = (
    "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('it must be first') }}{% endfor %}"
    + ONE_SYSTEM
)
FIRST_CALL = (
    "{% for m in messages %}{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}{% endfor %}"
)
CALL = {"type": "function", "function": {"name": "weather", "arguments": {}}}


def said(role, content, **fields):
    return {"role": role, "content": content, **fields}


def in_parts(message):
    return message | {"content": [{"type": "text", "text": message["content"]}]}


@pytest.fixture(scope="module")
def model():
    with zoo.load(chat_model().folder, device="cpu") as loaded:
        yield loaded


def prompt(model, template, messages, **options):
    model.tokenizer.chat_template = template
    return model.tokenizer.decode(model.chat(messages, max_tokens=1, **options)[0].prompt_token_ids)


@pytest.mark.parametrize("template", [ONE_SYSTEM, STRICT])
def test_opening_instructions_share_a_templates_one_place(model, template):
    expected = "Rules: Be brief.\n\nUse metres.|Rain?|"
    for role in "developer", "system":
        messages = [said("system", "Be brief."), said(role, "Use metres."), *QUESTION]
        assert prompt(model, template, messages) == expected
    assert prompt(model, template, [said("developer", "Be brief."), *QUESTION]) == "Rules: Be brief.|Rain?|"
    messages[1]["role"] = "developer"
    with serving(model) as server:
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True}
        (choice,) = call(server.port, "/v1/chat/completions", body)[1]["choices"]
        tokens = call(server.port, "/tokenize", {"messages": messages})[1]["tokens"]
        status, answer = call(server.port, "/v1/chat/completions", body | {"messages": messages[::-1]})
    assert tokens == choice["prompt_token_ids"] and model.tokenizer.decode(tokens) == expected
    assert status == 400 and "chat template" in answer["error"]["message"]


def test_a_conversation_that_loses_nothing_is_as_in_transformers(model):
    messages = [said("system", " a "), said("developer", '"b"'), said("user", ""), said("user", "a")]
    for template in TEMPLATE, "{% for m in messages %}{{ m.content | trim | tojson }}{% endfor %}":
        rendered = prompt(model, template, messages)
        expected = model.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        assert rendered == expected


@pytest.mark.parametrize(
    ("template", "messages", "options", "lost"),
    [
        (ONE_SYSTEM, [*QUESTION, said("system", "Rain?")], {}, "message 1, whose role is 'system'"),
        (ONE_SYSTEM, [*QUESTION, said("tool", "dry")], {}, "message 1, whose role is 'tool'"),
        (ONE_SYSTEM, [*[said("system", "a")] * 2, said("User", "b")], {}, "message 2, whose role is 'User'"),
        (ONE_SYSTEM, [*QUESTION, said("assistant", "", tool_calls=[CALL])], {}, "a tool call of message 1"),
        (
            FIRST_CALL,
            [*QUESTION, said("assistant", "", tool_calls=[CALL] * 2)],
            {},
            "a tool call of message 1",
        ),
        ("{{ messages[-1].content }}", QUESTION * 2, {}, "message 0"),
        (
            "{{ messages[0].content[0].text }}",
            [said("user", [{"type": "text", "text": "a"}] * 2)],
            {},
            "message 0",
        ),
        ("{{ messages[0].content }}{{ messages[0].tools }}", QUESTION, {"tools": [WEATHER]}, "the tools"),
    ],
)
def test_what_a_template_would_drop_is_refused(model, template, messages, options, lost):
    with pytest.raises(ValueError, match=f"conversation 0, the chat template would drop .*{lost}"):
        prompt(model, template, messages, **options)


def test_a_variable_that_the_template_does_not_read_is_refused(model):
    with pytest.raises(ValueError, match="reads no variable 'thinking'"):
        prompt(model, TEMPLATE, QUESTION, template_options={"thinking": False})


@pytest.mark.slow
def test_with_trls_templates_a_message_is_in_the_prompt_or_refused(load):
    model = load(chat_model().folder, max_length=8192, config={"max_position_embeddings": 8192})
    templates = sorted(Path(pytest.importorskip("trl").__file__).parent.glob("chat_templates/*.jinja"))
    plain = [said("user", "first"), said("assistant", "second"), said("user", "third")]
    called = [said("user", "first"), said("assistant", "", tool_calls=[CALL]), said("tool", "second")]
    awkward = [
        [said("system", "fourth"), said("developer", "fifth"), *plain],
        [*plain[:2], said("system", "fourth"), plain[2]],
        called,
    ]
    assert len(templates) > 20
    model.tokenizer.bos_token = "<|im_start|>"
    for file in templates:
        template = file.read_text()
        for messages in [plain, *awkward]:
            prompts = []
            refusals = []
            for form in (messages, [in_parts(message) for message in messages]):
                try:
                    prompts.append(prompt(model, template, form))
                except ValueError as error:
                    refusals.append(error)
            if messages is plain:
                assert prompts, (file.name, refusals)
            for text in prompts:
                assert all(message["content"] in text for message in messages), file.name
