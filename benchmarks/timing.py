"""The best of several runs, after a warm-up."""

import time
from collections.abc import Callable

from benchmarks.workloads import Prompts, Workload

REPEATS = 3


def seconds(run: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    run(*args)
    return time.perf_counter() - start


def best_seconds(run: Callable[[], object], repeats: int = REPEATS) -> float:
    run()
    return min(seconds(run) for _ in range(repeats))


def generation_seconds(
    generate: Callable[[Prompts, int], object], workload: Workload, vocabulary: int, repeats: int = REPEATS
) -> float:
    """The time of `generate(prompts, new_tokens)`, prompt processing included, on fresh prompts each time."""
    generate(workload.shortened(len(workload.lengths)).prompts(vocabulary), min(workload.new_tokens, 6))
    return min(seconds(generate, workload.prompts(vocabulary), workload.new_tokens) for _ in range(repeats))
