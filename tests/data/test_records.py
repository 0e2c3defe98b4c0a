"""`model.samples`: which tokens of a record are learnt, in each format and under each kind of template."""

import json
import shutil
import warnings

import pytest
import torch
import transformers

import zoo
from tests.models.vision import processors
from tests.support.characters import TEMPLATE, TURNS, chat, folder, ids, labelled
from tests.support.families import tiny
from tests.support.hub import SMOL

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

NAN = float("nan")  # what pandas leaves in a gap
SYSTEM = {"role": "system", "content": "be"}
CALL = {"name": "f", "arguments": {"x": 1}}
TOOL = {"type": "function", "function": {"name": "f"}}
FULL = (
    "{% for t in tools or [] %}T{{ t.function.name }};{% endfor %}{{ mood }}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content or '' }}"
    "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}"
    "{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endif %}~{% endfor %}"
    "{{ 'a:' if add_generation_prompt }}"
)
# Like Mistral's, this writes the system text only into a user's turn that comes last.
LATE_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'user' %}"
    "({{ messages[0].content + '/' if loop.last }}{{ m.content }})"
    "{% else %} {{ m.content }}~{% endif %}{% endfor %}"
)
# Like R1's, this drops the reasoning of every turn, and opens it in the prompt.
NO_REASONING = TURNS.replace("m.content", "m.content.split('</t>')[-1]") + (
    "{{ 'a:<t>\\n' if add_generation_prompt }}"
)
# Like Qwen3's, this drops it from earlier turns.
LAST_REASONING = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('|')[-1]")


@pytest.fixture(scope="module")
def model():
    with zoo.load(folder(FULL), device="cpu") as loaded:
        yield loaded


def sharegpt(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def called(arguments):
    call = {"type": "function", "function": CALL | {"arguments": arguments}}
    answer = {"role": "assistant", "content": None, "tool_calls": [call]}
    return [*chat("q"), answer, {"role": "tool", "content": "r"}, *chat("", "b")[1:]]


TWO_TURNS = "u:q~a:⟦a~⟧u:r~a:⟦b~⟧"
LAST_TURN = "u:q~a:a~u:r~a:⟦b~⟧"
WITH_TOOL = 'Tf;u:q~a:⟦f{"x": 1}~⟧t:r~a:⟦b~⟧'
QARB = chat("q", "a", "r", "b")


@pytest.mark.parametrize(
    ("record", "shown"),
    [
        ({"text": "owl", "id": 1, "label": False, "messages": None}, "⟦owl~⟧"),
        ({"messages": QARB, "prompt": "q", "images": []}, TWO_TURNS),
        ({"messages": [m | {"role": m["role"].title(), "tool_calls": None} for m in QARB]}, TWO_TURNS),
        ({"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in QARB]}, TWO_TURNS),
        ({"messages": [m | {"weight": int(m["content"] == "b")} for m in QARB]}, LAST_TURN),
        ({"messages": [m | {"train": m["content"] == "b"} for m in QARB]}, LAST_TURN),
        ({"messages": [m | {"weight": {"a": "0", "b": NAN}.get(m["content"])} for m in QARB]}, LAST_TURN),
        ({"instruction": "q", "input": NAN, "output": "a", "tools": NAN, "text": NAN}, "u:q~a:⟦a~⟧"),
        ({"messages": [m | {"loss": int(m["content"] == "b")} for m in QARB]}, LAST_TURN),
        ({"messages": [m | {"masked": m["content"] != "b"} for m in QARB]}, LAST_TURN),
        ({"messages": chat([{"type": "text", "text": "q"}] * 2, "a")}, "u:q\nq~a:⟦a~⟧"),
        ({"messages": QARB, "text": "", "label": True, "weight": 1.0, "image": "", "score": 3}, TWO_TURNS),
        ({"text": "be\nowl", "system": "be", "tools": "[]"}, "⟦be\nowl~⟧"),
        ({"input_ids": ids("owl"), "row_id": 7, "source": "wiki", "__index_level_0__": 3}, "o⟦wl⟧"),
        ({"messages": QARB[:2], "system": "be"}, "s:be~u:q~a:⟦a~⟧"),
        ({"messages": QARB[:2], "chat_template_kwargs": {"mood": "!"}}, "!u:q~a:⟦a~⟧"),
        ({"messages": called({"x": 1}), "tools": [TOOL]}, WITH_TOOL),
        ({"messages": called('{"x":1}'), "tools": json.dumps([TOOL])}, WITH_TOOL),
        ({"prompt": "q", "completion": " a"}, "q⟦ a~⟧"),
        ({"prompt": QARB[:3], "completion": QARB[3:]}, LAST_TURN),
        ({"conversations": QARB}, TWO_TURNS),
        ({"conversations": sharegpt(("system", "be"), ("human", "q"), ("gpt", "a"))}, "s:be~u:q~a:⟦a~⟧"),
        (
            {
                "conversations": sharegpt(
                    ("human", "q"), ("function_call", json.dumps(CALL)), ("observation", "r"), ("gpt", "b")
                ),
                "tools": '[{"name": "f"}]',
                "system": "",
            },
            WITH_TOOL,
        ),
        ({"instruction": "q", "input": "x", "output": "a", "system": "be"}, "s:be~u:q\nx~a:⟦a~⟧"),
        ({"instruction": "r", "input": "", "output": "b", "history": [["q", "a"]]}, TWO_TURNS),
        ({"input_ids": ids("owl")}, "o⟦wl⟧"),
        (labelled("ow⟦l⟧"), "ow⟦l⟧"),
        (
            {"input_ids": ids("owl0"), "completion_mask": [0, 0, 1, 1], "attention_mask": [1, 1, 1, 0]},
            "ow⟦l⟧",
        ),
        ({"input_ids": ids("owlox"), "seq_lengths": [3, 2]}, "o⟦wl⟧ | o⟦x⟧"),
    ],
)
def test_each_format_gives_the_tokens_that_it_means(model, record, shown):
    before = json.dumps(record)
    assert model.samples([record]) == [labelled(sample) for sample in shown.split(" | ")]
    assert json.dumps(record) == before


@pytest.mark.parametrize(
    ("template", "messages", "shown"),
    [
        (LATE_SYSTEM, [SYSTEM, *QARB], ["(q) a~(be/r)⟦ b~⟧", "(be/q)⟦ a~⟧"]),
        (LAST_REASONING, chat("q", "x|a", "r", "y|b"), ["u:q~a:a~u:r~a:⟦y|b~⟧", "u:q~a:⟦x|a~⟧"]),
        (
            NO_REASONING,
            chat("q", "<t>x</t>a", "r", "<t>\ny</t>b", "s", "z</t>c", "t", "<d"),
            [
                "u:q~a:a~u:r~a:b~u:s~a:c~u:t~a:<t>\n⟦</t><d~⟧",
                "u:q~a:a~u:r~a:b~u:s~a:<t>\n⟦z</t>c~⟧",
                "u:q~a:a~u:r~a:<t>\n⟦y</t>b~⟧",
                "u:q~a:<t>\n⟦x</t>a~⟧",
            ],
        ),
    ],
    ids=["late system", "last reasoning", "no reasoning"],
)
def test_each_turn_follows_the_prompt_that_chat_makes(load, template, messages, shown):
    model = load(folder(template))
    samples = model.samples([{"messages": messages}])
    assert [model.marked_text(sample) for sample in samples] == shown
    prompt = model.tokenize(shown[0].partition("⟦")[0])
    assert model.chat(messages[:-1], max_tokens=2)[0].logprobs == pytest.approx(
        model.generate(prompt, max_tokens=2)[0].logprobs, abs=1e-5
    )


def test_a_template_may_need_a_calls_arguments_as_a_text(load):
    call = "m.content + ('f' + m.tool_calls[0].function.arguments if m.tool_calls else '')"
    model = load(folder(TEMPLATE.replace("m.content", call)))
    assert model.samples([{"messages": called('{"x":1}')}]) == [labelled('u:q~a:⟦f{"x":1}~⟧t:r~a:⟦b~⟧')]
    assert model.samples([{"messages": called({"x": 1})}]) == [labelled('u:q~a:⟦f{"x": 1}~⟧t:r~a:⟦b~⟧')]


def test_an_answer_does_not_merge_with_the_last_token_of_its_prompt(load):
    model = load(folder(merge=":b"))
    assert len(model.tokenize("a:b")[0]) == 2
    records = [{"messages": chat("q", "bc")}, {"prompt": "a:", "completion": "bc"}]
    assert model.samples(records) == [labelled("u:q~a:⟦bc~⟧"), labelled("a:⟦bc~⟧")]


def test_an_answer_gets_no_leading_space_from_a_sentencepiece_tokenizer(load, tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "<0x0A>", "▁", *"abqA:", "▁b", "▁A", "▁q"]
    template = "{% for m in messages %}{{ m.content }}{{ ' A: ' if loop.first else '</s>' }}{% endfor %}"
    shutil.copytree(tiny("llama").folder, tmp_path, dirs_exist_ok=True)
    transformers.LlamaTokenizer(
        vocab={piece: index for index, piece in enumerate(pieces)},
        merges=[("▁", letter) for letter in "bAq"],
        chat_template=template,
    ).save_pretrained(tmp_path)
    (sample,) = load(tmp_path).samples([{"messages": chat("q", "b b")}])
    assert [pieces[token] for token in sample["input_ids"]] == ["▁q", "▁A", ":", "▁", "b", "▁b", "</s>"]
    assert sample["labels"] == [-100] * 4 + sample["input_ids"][4:]


def test_a_vision_model_takes_its_processors_template(load):
    model = load(processors.checkpoint("gemma3"))
    (sample,) = model.samples([{"messages": QARB[:2]}])
    start = sample["labels"].count(-100)
    assert 0 < start < len(sample["labels"]) and sample["labels"][start:] == sample["input_ids"][start:]
    assert model.chat(QARB[:1], max_tokens=2, temperature=0)[0].logprobs == pytest.approx(
        model.generate([sample["input_ids"][:start]], max_tokens=2, temperature=0)[0].logprobs, abs=1e-5
    )


@pytest.mark.parametrize(
    ("template", "stop", "shown", "stops"),
    [
        (TEMPLATE, "^", ["u:q~a:⟦a~⟧u:r~a:⟦b~⟧"], "^~"),
        (TEMPLATE.replace("~", "`;"), "~", ["u:q`;a:⟦a`⟧;u:r`;a:⟦b`⟧;"], "~`"),
        (TEMPLATE.replace("~", ";"), "~", ["u:q;a:a;u:r;a:⟦b;~⟧", "u:q;a:⟦a;~⟧"], "~"),
        (
            "{% for m in messages %}{{ '^' if m.role == 'user' else '`' }}{{ m.content }}{% endfor %}"
            "{{ '`' if add_generation_prompt }}",
            "^",
            ["^q`⟦a^⟧r`⟦b^⟧"],
            "^",
        ),
    ],
    ids=["the tokenizer's", "the template's", "none written", "the user's turn"],
)
def test_a_tuned_model_stops_where_its_answers_end(load, tmp_path, template, stop, shown, stops):
    model = load(folder(template, stop=stop), trainable=True)
    assert model.samples([{"messages": QARB}]) == [labelled(sample) for sample in shown]
    model.save(tmp_path)
    saved = json.loads((tmp_path / "generation_config.json").read_text())["eos_token_id"]
    assert torch.tensor(saved).flatten().tolist() == ids(stops)
    # With a head of zeros but for one row, the model writes that token at once.
    head = torch.zeros(101, 48)
    hidden = model.hidden_states("q", layers=[-1])[0][0][0]
    head[ids(stops)[-1]] = hidden
    model.update_weights({"lm_head.weight": head})
    assert model.generate("q", max_tokens=4)[0].finish_reason == "stop"


RECORDS = [{"text": "owl"}, {"messages": QARB}]
LINES = [json.dumps(record) for record in RECORDS]


@pytest.mark.parametrize(
    "content",
    [
        "\ufeff" + "\r\n \r\n".join(LINES),
        "".join(f"\ufeff{line}\r" for line in LINES),
        json.dumps(RECORDS),
        "\ufeff\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n") + "\r\n\r\n",
    ],
    ids=range(4),
)
def test_a_file_is_read_however_it_was_saved(model, tmp_path, content):
    (tmp_path / "data").write_bytes(content.encode())
    assert model.samples(tmp_path / "data") == [labelled("⟦owl~⟧"), labelled(TWO_TURNS)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not JSON.*column 10"),
        (b'{"text": "caf\xe9"}', "UTF-8"),
        (b"[" * 100_000, "not JSON"),
        (b'{"text": "\\ud800"}', "not valid Unicode"),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}, {"from": "gpt", "value": ""}]}', "Unicode"),
        ({"prompt": "hi"}, 'has no "completion"'),
        ({"instruction": None, "output": "a"}, 'has no "instruction"'),
        ({"prompt": "hi", "completion": QARB}, "of one type"),
        ({"prompt": "hi", "chosen": "a", "rejected": "b"}, "is a preference record"),
        ({"text": ""}, 'needs a "text"'),
        ({"text": 3}, 'needs a "text"'),
        ({"text": "hi", "messages": QARB}, "has both"),
        ({"text": "a" * 200}, "201 tokens, past the limit of 128"),
        ({"messages": chat("q", "a" * 200)}, "207 tokens, past the limit of 128"),
        ({"messages": chat("q" * 10**6, "a")}, "characters, far past"),
        ({"messages": chat("hi")}, "nothing to learn"),
        ({"messages": [m | {"weight": 0} for m in QARB]}, "nothing to learn"),
        ({"messages": [m | {"weight": 0.5} for m in QARB]}, "must be 0 or 1, not 0.5"),
        ({"messages": QARB[1:]}, "begins with the assistant"),
        ({"messages": [*QARB, {"content": "c"}]}, "needs a role"),
        ({"messages": ["hi"]}, "needs a role"),
        ({"messages": chat([{"type": "file"}], "b")}, "must be a string"),
        ({"prompt": "q", "completion": "a", "label": False}, "--ignore label"),
        ({"messages": QARB, "tools": "[{"}, '"tools" of .* must be JSON'),
        ({"instruction": "q", "output": "a", "history": ["x"]}, "pairs of texts"),
        ({"input_ids": [1, 101]}, "token id 101"),
        ({"input_ids": [1, 2], "labels": [1, -100]}, "nothing to learn"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_record_is_reported_with_its_line(model, tmp_path, line, message):
    if not isinstance(line, bytes):
        line = json.dumps(line).encode()
    data = tmp_path / "data.jsonl"
    data.write_bytes(b'{"text": "fine"}\n\n' + line)
    with pytest.raises(ValueError, match=message) as caught:
        model.samples(data)
    assert f"line 3 of {data}" in str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('\n[{"text": "a"},\n {"text": "b"}, {"txt": "c"}]', "record 3 of"),
        ('\n[{"text": "a"},\n {"text": b}]', "line 3 of .* not JSON"),
        ("[ ]\n", "has no records"),
    ],
)
def test_a_bad_array_is_reported_with_its_record_or_line(model, tmp_path, content, message):
    (tmp_path / "data.json").write_text(content)
    with pytest.raises(ValueError, match=message):
        model.samples(tmp_path / "data.json")


def test_token_ids_need_no_tokenizer(load):
    model = load(tiny("llama").folder)
    assert model.marked_text(*model.samples([{"input_ids": [1, 2, 3]}])) == "1⟦ 2 3⟧"


@pytest.mark.hub
def test_a_real_template_gives_the_tokens_of_transformers(load):
    with warnings.catch_warnings(action="ignore"):
        model = load(SMOL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    messages = chat("Hi", "Hello, café.", "2+2?", "4")
    (sample,) = model.samples([{"messages": messages}])
    assert sample["input_ids"] == tokenizer.apply_chat_template(messages, return_dict=False)
    learnt = [label for label in sample["labels"] if label >= 0]
    assert tokenizer.decode(learnt) == "Hello, café.<|im_end|>4<|im_end|>"
