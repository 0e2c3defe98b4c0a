"""Plans of training beside the truth: real ranks' memory at small sizes, and simulated ranks' at large."""

import json
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch

import zoo
from benchmarks import memory
from benchmarks.process import isolated, run
from benchmarks.report import Row, cores, parser, report
from benchmarks.simulation import Step, simulate
from parallel.launch import Workers
from zoo.planning.plan import Plan, size_text

_TOLERANCE = 0.15
_MOST_TP = 8
_GPU_BYTES = 80 * 10**9
_PLANNER_SECONDS = 20
# With the threshold, malloc gives freed tensors back at once, so that resident memory follows them.
_EXACT_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536", "OMP_NUM_THREADS": "1"}

_ATTENTION = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 2, "vocab_size": 2048}
_SMALL_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _ATTENTION | {"hidden_size": 512, "intermediate_size": 1792},
    "qwen3_moe": _ATTENTION
    | {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 16, "num_experts_per_tok": 4}
    | {"head_dim": 64},
}
_NARROWED = {"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32}


class Small(NamedTuple):
    family: str
    layout: Mapping[str, int]
    checkpointing: bool = False

    @property
    def name(self) -> str:
        sizes = [f"{axis}={size}" for axis, size in self.layout.items()] or ["one rank"]
        return f"{self.family}, {' '.join(sizes)}{', checkpointed' if self.checkpointing else ''}"

    @property
    def rank_count(self) -> int:
        return prod(size for axis, size in self.layout.items() if axis != "expert_parallel")


SMALL = (
    Small("llama", {}),
    Small("llama", {"tp": 2}),
    Small("llama", {"cp": 2}),
    Small("llama", {"pp": 2}),
    Small("llama", {"dp": 2}, checkpointing=True),
    Small("llama", {"tp": 2, "cp": 2}, checkpointing=True),
    Small("qwen3_moe", {"tp": 2}, checkpointing=True),
    Small("qwen3_moe", {"dp": 2, "expert_parallel": 2}),
    Small("qwen3_moe", {"cp": 2, "pp": 2, "expert_parallel": 2}),
    Small("qwen3_moe", {"tp": 2, "dp": 2, "expert_parallel": 2}, checkpointing=True),
)


@dataclass(frozen=True)
class Large:
    title: str
    config: Mapping[str, Any]  # the published sizes, where they are not the defaults of transformers
    gpus: int
    microbatch_tokens: int = 4096


_DEEPSEEK_V3 = {"model_type": "deepseek_v3"}
_QWEN3_235B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 4096,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": True,
}
_LLAMA3_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "intermediate_size": 14336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 2**20,
}
LARGE = {
    "deepseek-512": Large("DeepSeek V3 on 512", _DEEPSEEK_V3, 512),
    "deepseek-2048": Large("DeepSeek V3 on 2,048", _DEEPSEEK_V3, 2048),
    "qwen": Large("Qwen3-235B-A22B on 128", _QWEN3_235B, 128),
    "llama": Large("Llama-3-8B at 1M tokens on 32", _LLAMA3_8B, 32, 2**20),
}
CASES = ("small", *LARGE)

Results = tuple[list[Row], list[str]]


def _within_tolerance(measure: str, unit: str, value: float, against: str, baseline: float) -> Row:
    scale = {"MB": 1e6, "GB": 1e9}[unit]
    bounds = {"at_least": 1 - _TOLERANCE, "at_most": 1 + _TOLERANCE}
    return Row(measure, unit, value / scale, against, baseline / scale, **bounds)


def full_step(plan: Plan) -> Step:
    """The fewest micro-batches that reach the peak: they fill the pipeline while gradients exist."""
    layout = plan.layout
    in_flight = layout.pp if layout.pipeline == "1f1b" else 3 * layout.pp
    return Step(plan.step.microbatch_tokens, in_flight + 1, plan.step.checkpointing)


def small_results(is_quick: bool) -> Results:
    cases = SMALL[:2] if is_quick else SMALL
    tokens = 64 if is_quick else 1024
    rows = []
    with ExitStack() as stack:
        pools = {size: stack.enter_context(Workers(size)) for size in {case.rank_count for case in cases}}
        for case in cases:
            options = {"config": _SMALL_CONFIGS[case.family], "dtype": "float32", **case.layout}
            sizes = {"microbatch_tokens": tokens, "activation_checkpointing": case.checkpointing}
            plan = zoo.plan(case.family, trainable=True, device="cpu", **sizes, **options)
            options["layers"] = plan.layers
            step = full_step(plan)
            peaks = _measured_peaks(pools[case.rank_count], case.family, options, step)
            peak = max(peaks)
            simulated = simulate(case.family, peaks.index(peak), step, **options).peak_bytes
            rows.append(_within_tolerance(f"{case.name}: plan", "MB", plan.peak_bytes, "measured", peak))
            rows.append(Row(f"{case.name}: simulated", "MB", simulated / 1e6, "measured", peak / 1e6))
    notes = [
        f"Small: the fullest CPU rank's peak of resident memory in a second step of AdamW, less what it had "
        f"before the load. Micro-batches have {tokens:,} tokens, in float32. The sizes are {_SMALL_CONFIGS}.",
        "A simulated rank is a GPU's. It lacks a CPU's scratch space and shared memory, and routes evenly.",
    ]
    return rows, notes


def _measured_peaks(workers: Workers, family: str, options: Mapping[str, Any], step: Step) -> list[int]:
    options = {"trainable": True, "device": "cpu", "progress": False, "_workers": workers, **options}

    def train(model: zoo.Model, optimizer: Any, tokens: int) -> None:
        shape = (step.microbatches * options.get("dp", 1), tokens)
        rows = torch.randint(_ATTENTION["vocab_size"], shape, generator=torch.Generator().manual_seed(0))
        samples = [{"input_ids": ids, "labels": ids} for ids in rows]
        checkpointing = step.activation_checkpointing
        model.forward_backward(samples, microbatch_tokens=tokens, activation_checkpointing=checkpointing)
        optimizer.step()

    # A narrow model goes first, so that the code, the groups and their buffers are not counted.
    narrow = {name: _NARROWED.get(name, value) for name, value in options["config"].items()}
    with zoo.load(family, **options | {"config": narrow}) as model:
        train(model, model.optimizer(torch.optim.AdamW), step.microbatch_tokens)
    workers.call(lambda rank: memory.reset_peak())
    before = list(map(memory.peak, workers.pids))
    with zoo.load(family, **options) as model:
        optimizer = model.optimizer(torch.optim.AdamW)
        train(model, optimizer, tokens=16)
        workers.call(lambda rank: memory.reset_peak())
        train(model, optimizer, step.microbatch_tokens)
        peaks = list(map(memory.peak, workers.pids))
    return [peak - start for peak, start in zip(peaks, before, strict=True)]


def recommendation(case: Large, folder: Path) -> tuple[dict[str, Any], float]:
    """The keywords of `zoo.plan` that `zoo plan --train` recommends, and the seconds that it took."""
    from transformers import AutoConfig

    AutoConfig.for_model(**case.config, dtype="bfloat16").save_pretrained(folder)
    flags = ["--gpus", case.gpus, "--memory", _GPU_BYTES, "--microbatch-tokens", case.microbatch_tokens]
    start = time.perf_counter()
    answer = json.loads(run([sys.executable, "-m", "zoo", "plan", folder, "--train", "--json", *flags]))
    seconds = time.perf_counter() - start
    if answer["recommended"] is None:
        raise RuntimeError(f"{case.title}: {answer['reason']}")
    cut = {name: answer["layouts"][0][name] for name in ("layers", "pipeline")}
    return answer["recommended"] | answer["step"] | cut, seconds


def large_results(title: str, folder: Path, keywords: Mapping[str, Any]) -> Results:
    plan = zoo.plan(folder, trainable=True, device="cuda", memory=_GPU_BYTES, **keywords)
    of_the_step = ("microbatch_tokens", "batch_tokens", "activation_checkpointing")
    options = {name: value for name, value in keywords.items() if name not in of_the_step}
    step = full_step(plan)
    checkpointed = ", checkpointed" if step.activation_checkpointing else ""
    notes = [f"{title}: {plan.name}{checkpointed}; {step.microbatches} micro-batches are simulated."]
    rows = []
    fullest_bytes = 0
    for rank in _fullest_ranks(plan):
        planned = plan.ranks[rank]
        simulated = simulate(folder, rank, step, **options)
        # These are no tensors, so the simulation has no figure for them.
        untracked_bytes = planned.step.libraries + planned.step.nccl
        name = f"{title}, stage {plan.layout.coordinates(rank).pp}"
        tensor_bytes = planned.total_bytes - untracked_bytes
        rows.append(_within_tolerance(f"{name}: plan", "GB", tensor_bytes, "simulated", simulated.peak_bytes))
        notes.append(f"{name}: {simulated}. The plan adds {size_text(untracked_bytes)} for CUDA and NCCL.")
        fullest_bytes = max(fullest_bytes, simulated.peak_bytes + untracked_bytes)
    fit = f"{title}: simulated, with CUDA and NCCL"
    rows.append(Row(fit, "GB", fullest_bytes / 1e9, "a GPU", _GPU_BYTES / 1e9, at_most=1))
    rows.append(Row(f"{title}: tp", "", plan.tp, "a host's GPUs", _MOST_TP, at_most=1))
    return rows, notes


def _fullest_ranks(plan: Plan) -> list[int]:
    """By the plan, the fullest rank of the first stage, of the stages in the middle, and of the last."""
    ranks_by_place: dict[tuple[bool, bool], list[int]] = {}
    for rank in range(plan.layout.size):
        stage = plan.layout.coordinates(rank).pp
        ranks_by_place.setdefault((stage == 0, stage == plan.pp - 1), []).append(rank)
    return [max(ranks, key=lambda rank: plan.ranks[rank].total_bytes) for ranks in ranks_by_place.values()]


def main(arguments: Sequence[str] | None = None) -> None:
    command = parser(__doc__)
    command.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    options = command.parse_args(arguments)
    rows = []
    jobs = []
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(cores()) as threads:
        # The planner is timed while nothing else runs. All other figures are counts, so they may share cores.
        for name in filter(LARGE.__contains__, options.cases):
            case = LARGE[name]
            if options.quick:
                case = Large(case.title, {**case.config, "num_hidden_layers": 4}, _MOST_TP)
            keywords, seconds = recommendation(case, Path(scratch, name))
            rows.append(Row(f"{case.title}: zoo plan", "s", seconds, "a limit", _PLANNER_SECONDS, at_most=1))
            jobs.append((large_results, case.title, Path(scratch, name), keywords))
        if "small" in options.cases:
            jobs.insert(0, (small_results, options.quick))
        results = list(threads.map(lambda job: isolated(*job, env=_EXACT_MEMORY), jobs))
    rows += [row for job_rows, _ in results for row in job_rows]
    report(rows, options, [note for _, notes in results for note in notes])


if __name__ == "__main__":
    main()
