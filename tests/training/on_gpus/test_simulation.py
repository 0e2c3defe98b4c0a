"""A simulated rank against a GPU's allocator."""

import pytest
import torch

from benchmarks.process import isolated
from tests.support import on_gpus

CONFIG = {
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "vocab_size": 512,
}
TOKENS = 384
MICROBATCHES = 2


def simulated_growth(layout):
    """What a step adds to rank 0's weights and optimizer."""
    from benchmarks.simulation import Step, simulate

    rank = simulate("llama", 0, Step(TOKENS, MICROBATCHES), config=CONFIG, dtype="bfloat16", **layout)
    return rank.peak_bytes - rank.by_kind["weights"] - rank.by_kind["optimizer"]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"tp": 2}, {"cp": 2}], ids=["tp", "cp"])
def test_a_step_takes_as_much_of_a_gpu_as_in_simulation(gpus, layout):
    model = gpus.load("llama", config=CONFIG, dtype="bfloat16", trainable=True, **layout)
    optimizer = model.optimizer(torch.optim.AdamW)
    for tokens in 8, TOKENS:
        model._client.call(on_gpus.start_peak)
        rows = torch.randint(CONFIG["vocab_size"], (MICROBATCHES, tokens))
        model.forward_backward([{"input_ids": ids, "labels": ids} for ids in rows], microbatch_tokens=tokens)
        optimizer.step()
    at_rest, peak = model._client.call(on_gpus.gpu_bytes)[0]
    assert peak - at_rest == pytest.approx(isolated(simulated_growth, layout), rel=0.1)
