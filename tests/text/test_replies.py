"""A reply is sorted into content, reasoning and tool calls, in each format that models write."""

from functools import cache, partial

import pytest

from tests.support.chatting import QUESTION, TEMPLATE, WEATHER, chat_model, chat_tokenizer
from zoo.client.generation.output import OutputBuilder
from zoo.engine.sampling.params import SamplingParams
from zoo.text.replies.reply import ReplyFormat, Turn

OSLO = ("weather", {"city": "Oslo"})
ROME = ("weather", {"city": "Rome", "days": 2})
OSLO_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
ROME_JSON = '{"name": "weather", "arguments": {"city": "Rome", "days": 2}}'
LLAMA_JSON = OSLO_JSON.replace("arguments", "parameters")
TAGS = (
    "<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n2\n</parameter>\n</function>"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "<|muse|>", "close": "<|done|>"},
        "content": {"close": "<|im_end|>"},
        "tool_calls": {
            "open": "<|call|>",
            "close": "<|done|>",
            "content": "json",
            "repeats": True,
            "transform": {"type": "function", "function": "{content}"},
        },
    },
}


@cache
def reply_format(form):
    tokenizer = {
        "hermes": lambda: chat_tokenizer(plain=["<tool_call>", "</tool_call>", "<think>", "</think>"]),
        "llama": lambda: chat_tokenizer("<|python_tag|>"),
        "mistral": lambda: chat_tokenizer("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
        "template": lambda: chat_tokenizer(
            "<|muse|>", "<|call|>", "<|done|>", response_template=RESPONSE_TEMPLATE
        ),
    }[form]()
    return ReplyFormat(tokenizer, TEMPLATE)


def parsed(form, text, prompt_end="", stops=(), **turn_fields):
    """The message, which must be the same whether its tokens come at once or one by one."""
    replies = reply_format(form)
    tokenizer = replies.tokenizer
    prompt = tokenizer.encode(f"<|im_start|>assistant\n{prompt_end}")
    ids = tokenizer.encode(f"{text}<|im_end|>")
    turn_fields.setdefault("tools", [WEATHER])
    turn = Turn(prompt, stop_ids=ids[-1:], stop_texts=stops, **turn_fields)
    decode = partial(tokenizer.decode, skip_special_tokens=True)
    builder = OutputBuilder(decode, prompt, stops, SamplingParams(min_tokens=turn.min_tokens))
    builder.new_reply_parser = lambda: replies.parser(turn)

    parser = replies.parser(turn)
    pieces = []
    characters = 0
    for index, token in enumerate(ids):
        builder.add([token], [0.0], 0, "stop" if index == len(ids) - 1 else "")
        delta, _ = builder.since(index, characters)
        characters += len(delta.text)
        pieces += parser.feed(delta)
    pieces += parser.finish()
    message = builder.output.message
    assert parser.message == message
    assert message["content"].endswith("".join(value for field, value in pieces if field == "content"))
    assert [value for field, value in pieces if field == "tool_calls"] == message.get("tool_calls", [])
    return message


def calls(message):
    return [
        (call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", [])
    ]


@pytest.mark.parametrize(
    ("form", "text", "content", "reasoning", "expected"),
    [
        ("hermes", " Dry é\n", " Dry é\n", None, []),
        ("hermes", "<think>\nHm.\n</think>\n\nNo <think>.", "No <think>.", "Hm.", []),
        ("hermes", "<think>\nHm", "", "Hm", []),
        (
            "hermes",
            f"See.\n<tool_call>\n{OSLO_JSON}\n</tool_call>\n<tool_call>\n{ROME_JSON}\n</tool_call>",
            "See.",
            None,
            [OSLO, ROME],
        ),
        ("hermes", f"<tool_call>\n{TAGS}\n</tool_call>", "", None, [("weather", {"city": "12", "days": 2})]),
        ("llama", LLAMA_JSON, "", None, [OSLO]),
        ("llama", f"<|python_tag|>{LLAMA_JSON}; {ROME_JSON}", "", None, [OSLO, ROME]),
        ("mistral", f"[TOOL_CALLS] [{OSLO_JSON}, {ROME_JSON}]", "", None, [OSLO, ROME]),
        (
            "mistral",
            '[THINK]Hm.[/THINK]So[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}'
            '[TOOL_CALLS]weather[CALL_ID]abcdefghi[ARGS]{"city": "Rome", "days": 2}',
            "So",
            "Hm.",
            [OSLO, ROME],
        ),
    ],
)
def test_each_form_is_parsed(form, text, content, reasoning, expected):
    message = parsed(form, text)
    assert message["content"] == content
    assert message.get("reasoning_content") == reasoning
    assert calls(message) == expected
    ids = {call["id"] for call in message.get("tool_calls", [])}
    assert [len(call_id) for call_id in ids] == [9] * len(expected)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", 'A <tool_call>{"name": "weather", "arguments": {"ci'),
        ("hermes", "A\n<tool_call>[1]</tool_call> B <tool_c"),
        ("llama", '{"name": "Ada"}'),
        ("llama", f"Like {LLAMA_JSON}"),
        ("mistral", "[TOOL_CALLS] no"),
        ("template", '<|call|>{"name": "wea'),
    ],
)
def test_what_is_no_call_stays_content(form, text):
    assert parsed(form, text) == {"role": "assistant", "content": text}


def test_a_tokenizer_with_a_response_template_is_parsed_as_transformers_does():
    text = f"Hm.\n<|done|> Let me see. <|call|>{OSLO_JSON}<|done|><|call|>{ROME_JSON}<|done|>"
    message = parsed("template", text, prompt_end="<|muse|>")
    assert calls(message) == [OSLO, ROME]
    for call in message["tool_calls"]:
        del call["id"]
    assert message == reply_format("template").tokenizer.parse_response(text, prefix="<|muse|>")


def test_the_prompt_and_the_options_bear_on_the_parsing():
    assert parsed("hermes", "Hm.</think>No.", prompt_end="<think>\n")["reasoning_content"] == "Hm."
    assert parsed("hermes", "[1]", prompt_end="<think>\n", is_plain=True)["content"] == "[1]"
    assert parsed("hermes", " is dry", prompt_end="It", begun="It ")["content"] == "It is dry"
    assert parsed("llama", LLAMA_JSON, tools=[])["content"] == LLAMA_JSON
    assert parsed("mistral", "Dry. End.", stops=[" En"])["content"] == "Dry."
    assert parsed("mistral", "Dry. End. So", stops=["."], min_tokens=4)["content"] == "Dry. End"


def test_chat_options_reach_the_template(load):
    model = load(chat_model().folder)
    tokenizer = model.tokenizer

    def weather(city: str):
        """The forecast.

        Args:
            city: Where.
        """

    def prompt(messages, **options):
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    (output,) = model.chat(
        QUESTION, tools=[weather], template_options={"enable_thinking": True}, max_tokens=4
    )
    opened = prompt(QUESTION, tools=[weather], enable_thinking=True, add_generation_prompt=True)
    assert output.prompt_token_ids == opened
    assert output.message == {"role": "assistant", "content": "", "reasoning_content": output.text.lstrip()}

    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    output = model.submit(begun, continue_final_message=True, max_tokens=4).result()
    assert output.prompt_token_ids == prompt(begun, continue_final_message=True)
    assert output.message["content"] == f"It is{output.text}"
    assert "".join(model.stream(begun, continue_final_message=True, max_tokens=4)) == output.text
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Rain?"}]}]
    assert model.chat(in_parts, max_tokens=1)[0].prompt_token_ids == prompt(
        QUESTION, add_generation_prompt=True
    )
    assert model.generate("It is", max_tokens=1)[0].message is None

    for options, message in [
        ({"tools": [{"type": "function"}]}, "a tool is"),
        ({"tools": [lambda city: 0]}, "cannot be described"),
        ({"template_options": {"chat_template": "x"}}, "cannot set chat_template"),
        ({"continue_final_message": "yes"}, "continue_final_message"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.chat(QUESTION, **options)
    with pytest.raises(ValueError, match="only go with a conversation"):
        model.submit("It is", tools=[WEATHER])
    tokenizer.chat_template = "{{ messages[0].content }}"
    with pytest.raises(ValueError, match="no place for tools"):
        model.chat(QUESTION, tools=[WEATHER])
