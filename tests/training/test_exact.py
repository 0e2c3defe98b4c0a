"""`exact=True`: a token's log-prob has the same bits in generation, scoring and training, at any layout."""

import random

import pytest
import torch
from torch import nn

import zoo
from tests.kernels.cpu_support import threads
from tests.support.exact import assert_same_bits
from tests.support.families import CASES, DISTINCT_CASES, LLAMA, tiny
from tests.support.hub import SMOL
from tests.support.matrix import run
from tests.support.tiny import random_model, saved
from tests.training.support import check_training
from zoo.blocks import Steps
from zoo.kernels.cpu.library import supported_levels
from zoo.models.llama import Llama

_LAYOUTS = [(2, 1, 1), (3, 1, 1), (2, 2, 1), (2, 1, 2), (4, 1, 1), (1, 2, 2), (1, 3, 1)]


def random_options(case, rng):
    tp, pp, dp = rng.choice(_LAYOUTS[:5] if case in DISTINCT_CASES else _LAYOUTS)
    options = {"dp": dp, "chunk_tokens": rng.choice([5, 16, 512]), "draft": rng.choice([None, "ngram"])}
    has_experts = any("expert" in name for name, _ in tiny(case).model.named_parameters())
    tp = min(tp, getattr(tiny(case).model.config, "o_groups", tp))
    return tp, pp, options | {"expert_parallel": has_experts and rng.random() < 0.5}


@pytest.mark.parametrize(
    ("case", "seed"),
    [run(case, seed, quick=seed == 0 and case in DISTINCT_CASES) for case in CASES for seed in range(2)],
)
@pytest.mark.after_quick
def test_every_family_has_the_same_bits_everywhere(case, seed, load):
    tp, pp, options = random_options(case, random.Random(f"{case}/{seed}"))
    common = {"exact": True, "dtype": ["bfloat16", "float32"][seed]}
    alone = load(tiny(case).folder, **common)
    assert_same_bits(alone, load(tiny(case).folder, tp, pp, trainable=True, **common, **options), seed)


@pytest.mark.parametrize(
    ("level", "dtype"),
    [
        run(level, dtype, quick=level == supported_levels()[-1])
        for level in supported_levels()
        for dtype in ("bfloat16", "float16")
    ],
)
@pytest.mark.after_quick
def test_long_sequences_and_the_number_of_threads_change_no_bit(level, dtype, load, monkeypatch):
    monkeypatch.setenv("ZOO_CPU_ISA", level)
    fields = LLAMA | {"hidden_size": 192, "max_position_embeddings": 2048, "sliding_window": 700}
    folder = saved(random_model("mistral", **fields)).folder
    alone, other = (
        load(folder, exact=True, dtype=dtype, trainable=trainable, chunk_tokens=200)
        for trainable in (False, True)
    )
    with threads(3):
        assert_same_bits(alone, other, 0, lengths=(250, 505, 1100))


@pytest.mark.slow
@pytest.mark.ci
@pytest.mark.hub
def test_smollm2_has_the_same_bits_at_an_uneven_layout(load):
    alone = load(SMOL, exact=True)
    other = load(SMOL, 2, 2, exact=True, trainable=True, chunk_tokens=16)
    assert_same_bits(alone, other, 5, lengths=(3, 21), max_tokens=8, vocabulary=49152)


@pytest.mark.parametrize(
    ("case", "tp", "expert_parallel"),
    [
        ("llama/tied-biased", 2, False),
        ("olmo2", 4, False),
        ("gpt_oss", 2, False),
        ("qwen2_moe", 3, True),
        ("nemotron_h", 4, False),
        ("deepseek_v4", 2, True),
    ],
)
@pytest.mark.after_quick
def test_gradients_stay_right(case, tp, expert_parallel, load):
    check_training(
        load(tiny(case).folder, tp, trainable=True, exact=True, expert_parallel=expert_parallel), case
    )


def test_a_save_from_an_exact_split_has_every_weight(load, tmp_path):
    load(tiny("mixtral").folder, 2, exact=True).save(tmp_path)
    ids = [[3, 4, 5, 6]]
    assert torch.equal(load(tmp_path).logits(ids)[0], load(tiny("mixtral").folder).logits(ids)[0])


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


@pytest.mark.filterwarnings("ignore:.*random")
def test_what_cannot_be_exact_is_refused_by_name(load, monkeypatch):
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}
    for arch, options, message in [
        ("llama", {"kv_cache_dtype": "fp8"}, "FP8"),
        ("llama", {"kernels": "torch"}, "torch"),
        ("llama", {"config": {"hidden_act": "mish"}}, "mlp.*mish"),
        ("llama", {"config": dynamic, "max_length": 4000}, "max_length=2048"),
        ("bert", {}, "task='generate'"),
        ("llava", {}, "vision=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            load(arch, exact=True, **options)
    monkeypatch.setattr(Llama, "final", lambda self, at: Steps(Doubling()))
    with pytest.raises(ValueError, match="final.0: Doubling"):
        zoo.load("llama", exact=True)
    monkeypatch.setattr(Doubling, "exact", True, raising=False)
    assert load("llama", exact=True).logprobs([[1, 2]])[0].isfinite().all()
