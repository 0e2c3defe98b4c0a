"""Float32 attention with wide heads, whose tiles are short on one side so that they fit in shared memory."""

import pytest

from tests.kernels.targets import OTHER_GPU_TYPES, TRITON, on
from zoo.kernels import Kernels, fused
from zoo.kernels.attention import AttentionSpec, Sequences


@on([TRITON[0], OTHER_GPU_TYPES[0]])
@pytest.mark.parametrize("window", [None, 6])
def test_the_result_and_its_gradients(target, window):
    spec = AttentionSpec(2, 1, 512, 0.04, window)
    sequences = Sequences(target.ints([0, 3, 22]), target.ints([3, 19]), 19)
    target.assert_same_function(
        lambda qkv: fused.packed_attention(*qkv.split([2, 1, 1], 1), spec, sequences),
        lambda qkv: Kernels().packed_attention(*qkv.split([2, 1, 1], 1), spec, sequences),
        target.randn(22, 4, 512),
    )
