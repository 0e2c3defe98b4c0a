import copy
import ctypes
import pickle

import numpy as np
import pytest
import torch

from parallel.native import call
from tests.kernels.cpu_support import Values, best_kernels, threads
from tests.support.families import tiny
from tests.support.tiny import assert_close
from zoo.blocks import GatedMLP
from zoo.kernels.attention import PAGE, AttentionSpec, LayerCache, Sequences

SPEC = AttentionSpec(2, 1, 16, 0.25, slopes=(0.5, 0.25))


@pytest.fixture(autouse=True)
def inference_mode():
    with torch.inference_mode():
        yield


class Decoder:
    """A small model of C calls and torch operations, whose inputs stay at their addresses."""

    def __init__(self, rows):
        self.kernels, values = best_kernels(), Values()
        self.table, self.qkv = (self.kernels.pack(values(outputs, 32)) for outputs in (50, 64))
        self.norm, self.frequencies = values(32), values(8)
        self.cache = LayerCache(*torch.zeros(2, 2 * rows, 1, PAGE * 16), torch.ones(2))
        self.tables = torch.arange(2 * rows, dtype=torch.int32).view(rows, 2)
        self.ids, self.slots = values.integers(50, rows), self.tables[:, 0] * PAGE
        starts, lengths = torch.arange(rows + 1, dtype=torch.int32), torch.ones(rows, dtype=torch.int32)
        self.sequences = Sequences(starts, lengths, 1)
        self.steps = 0

    def step(self):
        self.steps += 1
        kernels = self.kernels
        x = self.table.rows(self.ids)
        angles = (self.sequences.lengths - 1)[:, None] * self.frequencies
        angles *= torch.tensor(0.5).add_(1)
        qkv = self.qkv.product(kernels.rms_norm(x, self.norm, 1e-5)).unflatten(1, (4, 16))
        q, k = kernels.rotate(qkv[:, :3], angles.cos(), angles.sin()).split([2, 1], 1)
        kernels.write_cache(k, qkv[:, 3:], self.cache, self.slots)
        x = kernels.add(
            x, kernels.paged_attention(q, self.cache, self.tables, SPEC, self.sequences).flatten(1)
        )
        x = kernels.add(kernels.activate(x, "mish"), x[torch.arange(len(x))].flip(1))
        return self.table.product(kernels.rms_norm(x, self.norm, 1e-5), precise=True)

    def advance(self, logits):
        self.ids.copy_(logits.argmax(-1))
        self.slots += 1
        self.sequences.lengths.add_(1)


def test_replays_follow_their_inputs_without_running_python():
    pairs = [(Decoder(rows), Decoder(rows)) for rows in (1, 5, 6)]
    replays = [best_kernels().capture(captured.step) for captured, _ in pairs]
    steps = [captured.steps for captured, _ in pairs]
    for position in range(20):
        for (captured, eager), replay in zip(pairs, replays, strict=True):
            expected = eager.step()
            assert torch.equal(replay(), expected)
            for decoder in (captured, eager):
                decoder.advance(expected)
                if position == 9:
                    decoder.qkv.assign(Values()(64, 32, scale=0.3))
    assert [captured.steps for captured, _ in pairs] == steps


def test_a_replay_on_several_threads():
    kernels, values = best_kernels(), Values()
    matrix, x = kernels.pack(values(500, 500, scale=0.1)), values(40, 500)

    def step():
        y = x
        for _ in range(10):
            y = kernels.soft_cap(matrix.product(y), 2)
        return y

    replay = kernels.capture(step)
    for count in (2, 3, 5) * 3:
        x.copy_(values(40, 500))
        with threads(1):
            expected = step()
        with threads(count):
            assert torch.equal(replay(), expected)


def test_recordings_share_a_few_buffers():
    kernels, x = best_kernels(), torch.ones(3, 100)
    addresses = set()

    def step():
        y = x
        for _ in range(20):
            y = kernels.add(y, x)
            if torch._C._len_torch_dispatch_stack():
                addresses.add(y.data_ptr())
        return y

    for replay in [kernels.capture(step) for _ in range(3)]:
        x += 1
        assert torch.equal(replay(), 21 * x)
    assert len(addresses) == 2


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x * x[0].item(),
        lambda x: x + 1 if x[0] else x,
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: torch.where(x > 0)[0],
        lambda x: x.clone().unsqueeze_(0),
        lambda x: x * max(x.tolist()),
        lambda x: torch.from_numpy(x.numpy() * 2),
        lambda x: x * np.asarray(x).sum(),
        lambda x: x * np.from_dlpack(x).sum(),
        lambda x: x * ctypes.c_float.from_address(x.data_ptr()).value,
        lambda x: x * x.untyped_storage()[3],
        lambda x: x * len(str(x)),
        lambda x: x * len(f"{x[0]:.1f}"),
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: copy.deepcopy(x),
        lambda x: torch.tensor([x[1], x[0]]),
        lambda x: x.new_tensor([[x[1]]]),
        lambda x: x.clone().apply_(abs),
        lambda x: x.narrow(0, x[0].long(), 2),
        lambda x: x.tensor_split(x[:1].long())[1],
        lambda x: x[x[0].long() :],
    ],
)
def test_a_step_that_depends_on_its_data_is_not_captured(operation):
    x = torch.ones(4)

    def step():
        return operation(x)

    assert best_kernels().capture(step) is step


def test_a_block_that_reads_its_input_on_the_host_generates_what_it_scores(load, monkeypatch):
    def through_numpy(self, x, batch):
        return torch.from_numpy(np.tanh(forward(self, x, batch).numpy()))

    forward = GatedMLP.forward
    monkeypatch.setattr(GatedMLP, "forward", through_numpy)
    with torch.inference_mode(False):
        model = load(tiny("llama").folder)
        (output,) = model.generate([[1, 2, 3]], max_tokens=8, temperature=0)
        (scored,) = model.logprobs([[1, 2, 3, *output.token_ids]])
    assert_close(torch.tensor(output.logprobs), scored[2:])


def test_a_failing_call_stops_the_replay():
    kernels, status, later = best_kernels(), 0, torch.zeros(1, 4)
    foreign = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p)(lambda words: status)
    foreign.__name__ = "all_reduce"

    def step():
        for _ in range(5):
            call(foreign, 0)
        return kernels.scale(later, 2)

    replay = kernels.capture(step)
    result, status = replay(), 7
    later += 1
    with pytest.raises(RuntimeError, match="all_reduce failed with status 7"):
        replay()
    assert not result.any()


def test_captured_rows():
    sizes = [best_kernels().captured_rows(rows) for rows in (1, 3, 5, 32, 61, 65)]
    assert sizes == [1, 3, 8, 32, 64, None]
