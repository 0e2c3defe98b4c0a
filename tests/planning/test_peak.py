"""A plan's peak against that of a simulated GPU rank, at real widths and few layers."""

import pytest
import transformers

import zoo
from benchmarks.simulation import Step, simulate
from tests.support.sizes import LLAMA_8B

FEW = {"num_hidden_layers": 3, "vocab_size": 8192, "dtype": "bfloat16"}
LLAMA = LLAMA_8B | FEW | {"max_position_embeddings": 2**17}
QWEN = FEW | {"model_type": "qwen3_moe", "num_hidden_layers": 6, "num_experts": 32}
DEEPSEEK = FEW | {"model_type": "deepseek_v3", "first_k_dense_replace": 1, "n_routed_experts": 32}
HYBRID = FEW | {"model_type": "qwen3_next", "num_hidden_layers": 4, "num_experts": 32}


@pytest.mark.ci
@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "layout", "rank", "step"),
    [
        (LLAMA_8B | {"num_hidden_layers": 2}, {"dp": 64}, 0, Step(4096, 2)),
        (LLAMA, {"tp": 3, "pp": 2, "dp": 8}, 0, Step(16384, 3)),
        (LLAMA, {"tp": 2, "cp": 3, "offload": ["activations", "optimizer"]}, 0, Step(2**17, 2, True)),
        # Each layer's second run ends within its experts, which FSDP2 gathers.
        (QWEN, {"dp": 16, "expert_parallel": 4}, 0, Step(32768, 2, True)),
        (DEEPSEEK, {"tp": 2, "cp": 2, "dp": 16, "expert_parallel": 32}, 5, Step(16384, 2)),
        (DEEPSEEK | {"num_hidden_layers": 6}, {"tp": 8, "dp": 16, "expert_parallel": 32}, 0, Step(16384, 2)),
        (HYBRID, {"tp": 2, "dp": 8}, 0, Step(16384, 2)),
    ],
    ids=lambda value: value.get("model_type") if isinstance(value, dict) else None,
)
def test_the_planned_peak_is_within_15_percent_of_the_simulated_one(tmp_path, config, layout, rank, step):
    transformers.AutoConfig.for_model(**config).save_pretrained(tmp_path)
    sizes = {
        "microbatch_tokens": step.microbatch_tokens,
        "activation_checkpointing": step.activation_checkpointing,
    }
    planned = zoo.plan(tmp_path, trainable=True, device="cuda", **layout, **sizes).ranks[rank]
    tensor_bytes = planned.total_bytes - planned.step.nccl - planned.step.libraries
    assert tensor_bytes == pytest.approx(simulate(tmp_path, rank, step, **layout).peak_bytes, rel=0.15)
