"""Decoding, a batch, a training step and each kernel on one GPU of 80 GB, with no network.

The weights are random, of Llama-3-8B's shape, and take 20 GB in the temporary folder.
"""

import tempfile
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch

from benchmarks import training
from benchmarks.bandwidth import share_row
from benchmarks.checkpoints import step_bytes, write_random
from benchmarks.engines import time_transformers, time_zoo
from benchmarks.kernels import Sizes, kernel_rows
from benchmarks.process import isolated
from benchmarks.report import Row, parser, report
from benchmarks.timing import REPEATS, best_seconds
from benchmarks.workloads import BATCH, SINGLE, Workload

PARTS = ("generation", "training", "kernels")
LLAMA_3_8B = Sizes(
    sequences=8, length=1024, heads=32, kv_heads=8, head_size=128, mlp=14336, vocabulary=128256, calls=10
)
TINY = Sizes(sequences=2, length=32, heads=4, kv_heads=2, head_size=16, mlp=128, vocabulary=256, calls=1)
_LAYERS = 32
_TRAINED_LAYERS = 4  # 1.9 billion weights take 31 GB in training, and padded transformers about as much again


def _config(sizes: Sizes, layers: int) -> dict[str, object]:
    return {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": sizes.heads * sizes.head_size,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "intermediate_size": sizes.mlp,
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": 8192,
    }


def bytes_per_second(size: int, device: str) -> float:
    """The better of a sum, which reads, and a copy, which reads and writes."""
    source, target = torch.ones(2, size // 4, device=device)
    summing = best_seconds(lambda: source.sum().item(), repeats=10)
    copying = best_seconds(lambda: target.copy_(source)[0].item(), repeats=10)
    return max(size / summing, 2 * size / copying)


def _generation_rows(
    folder: Path, workloads: dict[str, Workload], limit: float, device: str
) -> Iterator[Row]:
    ours = isolated(time_zoo, folder, workloads, {"single": workloads["single"]}, REPEATS, device)
    theirs, _ = isolated(time_transformers, folder, workloads, REPEATS, device)
    read = step_bytes(folder) * workloads["single"].new_tokens / ours["single decode"]
    yield share_row("Single-stream decode, weights read", read, limit, 0.8)
    for name, title, target in (("single", "Single stream", None), ("batch", "Batch", 3)):
        tokens = workloads[name].total_new_tokens
        yield Row(title, "tokens/s", tokens / ours[name], "transformers", tokens / theirs[name], target)


def main(arguments: Sequence[str] | None = None) -> None:
    command = parser(__doc__)
    command.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for --quick")
    command.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    options = command.parse_args(arguments)
    device, quick = options.device, options.quick
    if device == "cuda" and not torch.cuda.is_available():
        command.error("torch finds no CUDA GPU; --device cpu --quick runs the same code on a tiny shape")
    sizes, layers, trained = (TINY, 2, 2) if quick else (LLAMA_3_8B, _LAYERS, _TRAINED_LAYERS)
    workloads = {
        name: each.shortened() if quick else each for name, each in (("single", SINGLE), ("batch", BATCH))
    }
    rows: list[Row] = []
    notes = [torch.cuda.get_device_name() + "." if device == "cuda" else "No GPU was used."]
    with tempfile.TemporaryDirectory() as scratch:
        folders = {"generation": Path(scratch, "whole"), "training": Path(scratch, "shallow")}
        depths = {"generation": layers, "training": trained}
        if configs := {
            folders[part]: _config(sizes, depths[part]) for part in folders if part in options.parts
        }:
            isolated(write_random, configs, device)
        if "generation" in options.parts:
            limit = isolated(bytes_per_second, 2**24 if quick else 2**33, device)
            rows += _generation_rows(folders["generation"], workloads, limit, device)
            notes.append(f"Generation: {layers} layers in bf16, best of {REPEATS}.")
        if "training" in options.parts:
            trainers = [training.PADDED, training.PACKED, training.PATCHED]
            trainers += [training.LIGER] if device == "cuda" and find_spec("liger_kernel") else []
            found, remarks = training.compare(
                trainers, folders["training"], workloads["batch"], REPEATS, device
            )
            rows += found
            notes += [f"The trained model has {trained} layers.", *remarks]
    if "kernels" in options.parts:
        rows += isolated(kernel_rows, sizes, device)
        notes.append(f"Kernels: {sizes.sequences} x {sizes.length} tokens. The ratios are of times.")
    report(rows, options, notes)


if __name__ == "__main__":
    main()
