"""`ZooLM` and `zoo eval` against the harness's own `hf` model, on tasks made here."""

import json

import pytest

from tests.support.characters import folder
from tests.support.chatting import QUESTION, chat_model
from tests.support.command import run_zoo
from tests.support.tiny import assert_close

pytestmark = pytest.mark.slow

# The last is longer than the model's 128 positions.
QUESTIONS = ["the owl", "a yak eats ", "why", "so it goes " * 15]
_ASKING = {"doc_to_text": "{{question}}", "doc_to_target": "{{answer}}"}
TASKS = {
    "choosing": {"output_type": "multiple_choice", **_ASKING, "doc_to_choice": "options", "doc_to_target": 1},
    "writing": {
        "output_type": "generate_until",
        **_ASKING,
        "generation_kwargs": {"until": ["e", "\n"], "max_gen_toks": 12},
        "metric_list": [{"metric": "exact_match"}],
    },
    "reading": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{question}}"},
}


def write_tasks(path):
    rows = [{"question": text, "options": ["no", "yes it is", "x"], "answer": "yes"} for text in QUESTIONS]
    (path / "data.json").write_text(json.dumps(rows))
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": str(path / "data.json"), "cache_dir": str(path)},
    }
    for name, task in TASKS.items():
        (path / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "train", **data, **task}))


def test_scores_are_those_of_the_hf_model(tmp_path, load):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from zoo.integrations.lm_eval import ZooLM

    write_tasks(tmp_path)
    manager = TaskManager(include_path=str(tmp_path), include_defaults=False)

    def evaluate(model):
        return simple_evaluate(model, tasks=list(TASKS), task_manager=manager, bootstrap_iters=0)

    ours = evaluate(ZooLM(load(folder(), 2, 2)))
    theirs = evaluate(HFLM(str(folder()), device="cpu", dtype="float32"))

    def responses(results, task):
        return [sample["resps"] for sample in results["samples"][task]]

    assert responses(ours, "writing") == responses(theirs, "writing")
    for task in "choosing", "reading":
        assert_close(responses(ours, task), responses(theirs, task))
    options = ["--include-path", tmp_path, "--output", tmp_path / "scores.json"]
    status, printed, _ = run_zoo("eval", folder(), "--tasks", "choosing,reading", *options)
    assert status == 0 and "acc_norm" in printed
    scores = json.loads((tmp_path / "scores.json").read_text())["results"]
    for task, name in ("choosing", "acc,none"), ("reading", "bits_per_byte,none"):
        assert_close(scores[task][name], theirs["results"][task][name])


def test_a_chat_is_rendered_as_by_the_hf_model(load):
    from lm_eval.models.huggingface import HFLM

    from zoo.integrations.lm_eval import ZooLM

    ours = ZooLM(load(chat_model().folder))
    theirs = HFLM(str(chat_model().folder), device="cpu")
    assert ours.apply_chat_template(QUESTION) == theirs.apply_chat_template(QUESTION)
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    expected = theirs.apply_chat_template(begun, add_generation_prompt=False)
    assert ours.apply_chat_template(begun, add_generation_prompt=False) == expected
