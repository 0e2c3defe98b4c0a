"""The tree that merges the ranks' values."""

import math
import operator

import pytest

from parallel.communicator import Refusal
from tests.support.thread_ranks import on_threads


@pytest.mark.parametrize("size", [1, 2, 4, 5, 8, 13, 100])
def test_all_ranks_get_one_result_in_the_order_of_the_ranks(size):
    def reduce(group):
        return group.all_gather_objects(group.rank), group.all_reduce_objects(0.1**group.rank, operator.add)

    results, _ = on_threads(size, reduce)
    assert results[0] == (list(range(size)), pytest.approx(sum(0.1**rank for rank in range(size))))
    assert results == [results[0]] * size


@pytest.mark.parametrize("size", [5, 64, 100])
def test_all_ranks_hear_of_the_first_failure_in_few_messages(size):
    def fail_on_two_ranks(group):
        with pytest.raises(Refusal) as refusal, group.together():
            if group.rank in (3, size - 1):
                raise ValueError(f"on rank {group.rank}")
        return str(refusal.value.error)

    errors, groups = on_threads(size, fail_on_two_ranks)
    assert errors == ["on rank 3"] * size
    assert max(len(group.sent) for group in groups) == math.ceil(math.log2(size))
    assert max(len(group.received) for group in groups) == math.ceil(math.log2(size))
