import torch

from tests.kernels.cpu_support import Values, best_kernels
from zoo.kernels.cpu.memory import ResultMemory

LARGE = (600, 1024)


def test_a_dropped_result_lends_its_memory_to_the_next():
    memory = ResultMemory()
    memory.empty(LARGE, torch.float32).fill_(7)
    assert (memory.empty((590, 1024), torch.float32) == 7).all()


def test_a_view_keeps_its_result():
    kernels, x = best_kernels(), Values()(*LARGE)
    rows = [kernels.scale(x, factor)[5] for factor in range(10)]
    assert all(torch.equal(row, x[5] * factor) for factor, row in enumerate(rows))


def test_few_idle_blocks_are_kept():
    memory = ResultMemory()

    def take():
        return [memory.empty(LARGE, torch.float32) for _ in range(10)]

    torch._foreach_add_(take(), 1)
    assert sum(bool(result.any()) for result in take()) == 4  # fresh pages are zero


def test_a_captured_step_with_large_results_replays():
    kernels, x = best_kernels(), Values()(*LARGE)
    replay = kernels.capture(lambda: kernels.scale(kernels.scale(x, 2), 4))
    other = kernels.scale(x, 0)
    x += 1
    assert torch.equal(replay(), x * 8)
    assert not other.any()
