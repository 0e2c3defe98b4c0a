"""No part of a record is dropped unless `ignore=` names it."""

import json

import numpy as np
import pytest

import zoo
from tests.support.characters import TEMPLATE, chat, folder, ids, labelled
from zoo.finetuning.objectives import SupervisedObjective

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASKED, ANSWER = QA = chat("q", "a")
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
CALLED = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "r"}
SYSTEM = {"role": "system", "content": "be"}
SHOWN = "u:q~a:⟦a~⟧"


@pytest.fixture(scope="module")
def model():
    """Its template writes contents alone, and none of a system message."""
    template = TEMPLATE.replace("in messages", "in messages if m.role != 'system'")
    with zoo.load(folder(template), device="cpu") as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("record", "names", "shown"),
    [
        ({"messages": QA, "label": False}, "label", SHOWN),
        ({"messages": QA, "label": np.False_}, "label", SHOWN),
        ({"prompt": "q", "completion": "a", "label": 0}, "label", "q⟦a~⟧"),
        ({"instruction": "q", "output": "a", "kto_tag": "false"}, "kto_tag", SHOWN),
        ({"messages": QA, "weight": 0}, "weight", SHOWN),
        ({"messages": [ASKED, ANSWER | {"weight": 0.5}]}, "weight", SHOWN),
        ({"messages": [*QA, ASKED, ANSWER | {"weight": 0}], "weight": 2}, "weight", SHOWN),
        ({"messages": QA, "images": ["a.png"], "audio": "a.wav"}, "images audio", SHOWN),
        ({"messages": chat([{"type": "image"}, {"type": "text", "text": "q"}], "a")}, "image", SHOWN),
        ({"messages": [ASKED | {"images": ["a.png"]}, ANSWER]}, "images", SHOWN),
        ({"messages": QA, "chosen": QA, "rejected": QA}, "chosen rejected", SHOWN),
        ({"messages": QA, "tools": [CALL]}, "tools", SHOWN),
        ({"messages": QA, "documents": [{"text": "d"}]}, "documents", SHOWN),
        ({"messages": QA, "documents": ["d"]}, "documents", SHOWN),
        ({"messages": [SYSTEM, *QA]}, "system", SHOWN),
        ({"messages": [SYSTEM, *QA], "system": "go"}, "system", SHOWN),
        ({"prompt": "q", "completion": "a", "system": "be", "tools": [CALL]}, "system tools", "q⟦a~⟧"),
        ({"instruction": "q", "reasoning": "hm", "output": "a"}, "reasoning", SHOWN),
        ({"messages": [ASKED, ANSWER | {"reasoning_content": "hm"}]}, "reasoning_content", SHOWN),
        ({"messages": [ASKED, ANSWER | {"tool_calls": [CALL]}]}, "tool_calls", SHOWN),
        ({"messages": [ASKED, ANSWER | {"function_call": CALL["function"]}]}, "function_call", SHOWN),
        ({"messages": [ASKED, CALLED, RESULT, ANSWER]}, "tool_calls", "u:q~a:~t:r~a:⟦a~⟧"),
        ({"prompt": [ASKED, CALLED, RESULT], "completion": [ANSWER]}, "tool_calls", "u:q~a:~t:r~a:⟦a~⟧"),
        ({"messages": [*QA, ASKED]}, "trailing_messages", SHOWN),
        ({"messages": [ASKED, {"role": "critic", "content": "c"}, ANSWER]}, "critic", "u:q~c:c~a:⟦a~⟧"),
        ({"text": "q a", "instruction": "q", "output": "a"}, "output", "⟦q a~⟧"),
        ({"input_ids": ids("owl"), "advantage": 2.0}, "advantage", "o⟦wl⟧"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_part_that_cannot_be_learnt_is_refused_until_it_is_named(model, record, names, shown):
    before = repr(record)
    with pytest.raises(ValueError, match="^line 2: ") as caught:
        model.samples([{"text": "fine"}, record], names=["line 1", "line 2"])
    flags = " ".join(f"--ignore {name}" for name in names.split())
    assert str(caught.value).endswith(f"ignore={json.dumps(names.split())} or {flags}")
    assert model.samples([record], ignore=names.split()) == [labelled(shown)]
    assert repr(record) == before


def test_a_name_allows_its_own_part_under_any_spelling_and_no_other(model):
    record = {"messages": [ASKED, ANSWER | {"thinking": "hm"}], "image": "a.png", "weight": 2}
    with pytest.raises(ValueError, match=r'ignore=\["weight"\]'):
        model.samples([record], ignore=["images", "reasoning"])
    assert model.samples([record], ignore=("images", "reasoning", "weight")) == [labelled(SHOWN)]


def test_either_of_two_formats_can_be_chosen(model):
    assert model.samples([{"text": "owl", "messages": QA}], ignore=["text"]) == [labelled(SHOWN)]
    assert model.samples([{"text": "owl", "messages": QA}], ignore="messages") == [labelled("⟦owl~⟧")]


def test_a_turn_of_which_all_is_ignored_does_not_teach_silence(model):
    with pytest.raises(ValueError, match="nothing to learn"):
        model.samples([{"messages": [ASKED, CALLED]}], ignore=["tool_calls"])


@pytest.mark.parametrize(
    ("ignore", "message"),
    [
        (["imags"], "cannot ignore 'imags'.* did you mean 'images'"),
        (["label", "advantge"], "did you mean 'advantage'"),
        (["all"], "cannot ignore 'all'"),
        (True, "must be a list of names"),
        ([1], "must be a list of names"),
    ],
)
def test_a_name_that_means_nothing_is_refused(model, ignore, message):
    with pytest.raises(ValueError, match=message):
        model.samples([{"input_ids": [1, 2], "advantage": 1.0}], ignore=ignore)


def test_the_command_refuses_before_it_loads_a_model_and_follows_the_names(model):
    records = {"line 1": {"messages": QA, "label": False}}
    with pytest.raises(ValueError, match="line 1: .* --ignore label"):
        SupervisedObjective(records)
    objective = SupervisedObjective(records, ignore=("label", "a_field_of_the_other_file"))
    objective.tokenize(model)
    assert objective.samples == [[labelled(SHOWN)]]
