"""Families that vLLM lacks, whose checkpoints name code of their own for the config and the tokenizer."""

import json

import pytest

from tests.integrations.vllm.support import changed, serving_classes
from tests.support.families import CASES
from tests.support.tiny import SIZES
from tests.support.vocabularies import write_sentencepiece
from zoo.integrations.vllm import DROPPED

pytestmark = pytest.mark.vllm

TEXT = "the tide comes in"


@pytest.fixture
def with_own_code(monkeypatch):
    """Gives a case's reference, a folder whose code must not run, and its vocabulary's own reader."""
    monkeypatch.setitem(SIZES, "vocab_size", 300)

    def with_own_code(case, **settings):
        reference = CASES[case]()
        auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        folder = changed(reference.folder, auto_map=auto_map)
        (folder / "own.py").write_text("raise SystemExit('the checkpoint ran its code')")
        named = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
        (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
        return reference, folder, write_sentencepiece(folder / "tokenizer.model")

    return with_own_code


@pytest.mark.parametrize("case", DROPPED)
def test_a_dropped_family_is_served_unasked(engine, vllm, with_own_code, case):
    reference, folder, library = with_own_code(case, add_bos_token=True)
    (architecture,) = json.loads((folder / "config.json").read_text())["architectures"]
    assert architecture not in vllm.ModelRegistry.get_supported_archs()
    llm = engine(folder, config_format="auto")
    assert serving_classes(llm) == ["ZooForCausalLM"]

    (output,) = llm.generate(TEXT, vllm.SamplingParams(temperature=0, max_tokens=6, ignore_eos=True))
    prompt = library.encode(TEXT, add_bos=True)
    assert output.prompt_token_ids == prompt
    assert list(output.outputs[0].token_ids) == reference.greedy(prompt, 6)


def test_baichuan_chats_by_its_two_turn_tokens(engine, vllm, with_own_code):
    _, folder, library = with_own_code("baichuan")
    (folder / "generation_config.json").write_text('{"user_token_id": 195, "assistant_token_id": 196}')
    answer = library.encode("hello there")
    sampling = vllm.SamplingParams(temperature=0, max_tokens=4, allowed_token_ids=answer)
    (output,) = engine(folder, config_format="auto").chat([{"role": "user", "content": TEXT}], sampling)
    assert output.prompt_token_ids == [195, *library.encode(TEXT), 196]
    assert output.outputs[0].text.strip() == library.decode(list(output.outputs[0].token_ids)).strip()


def test_internlm2_stops_at_the_end_of_its_turn(engine, vllm, with_own_code):
    marks = {
        290: {"content": "<|im_start|>", "special": True},
        291: {"content": "<|im_end|>", "special": True},
    }
    _, folder, _ = with_own_code("internlm2", added_tokens_decoder=marks)
    (output,) = engine(folder).generate(TEXT, vllm.SamplingParams(allowed_token_ids=[291]))
    assert list(output.outputs[0].token_ids) == [291]
