"""Ranks fill a save's files together, whichever boxes they hold and whichever of them reach the disk."""

import itertools
import threading
from collections import Counter
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from loaders.saving import blocks
from loaders.saving.parts import SavedPart
from loaders.saving.scratch import SCRATCH, Filler, ScratchFiles
from loaders.saving.shard_files import SHARD_BYTES, ShardFiles
from loaders.saving.writing import JointWriter
from parallel.communicator import Refusal
from parallel.placement import Region
from tests.support.thread_ranks import on_threads
from tests.support.tiny import new_folder

_write = Filler.write
_this_thread = threading.local()


def part(name, whole, *box):
    region = Region(name, tuple(whole.shape), box)
    return SavedPart.of(region, region.view(whole))


def written(parts_by_rank, write=lambda rank, *arguments: _write(*arguments), block_bytes=blocks.BLOCK_BYTES):
    """The file that the ranks make, or their error, and the ranks' groups. `write` stands for the disk."""
    folder = new_folder()
    (folder / SCRATCH).mkdir()

    def run(group):
        _this_thread.rank = group.rank
        files = ScratchFiles(folder) if group.rank == 0 else None
        shards = files and ShardFiles(folder, files, SHARD_BYTES)
        try:
            JointWriter(group, files).write(parts_by_rank[group.rank], shards)
        except Refusal as refusal:
            return refusal.error
        return shards and shards.finish()

    with (
        mock.patch.object(Filler, "write", lambda *arguments: write(_this_thread.rank, *arguments)),
        mock.patch.object(blocks, "BLOCK_BYTES", block_bytes),
        mock.patch("os.fsync"),
    ):
        return on_threads(len(parts_by_rank), run)


@st.composite
def tilings(draw, shape):
    """The boxes of a grid with random cuts."""
    sides = []
    for size in shape:
        cuts = sorted(draw(st.sets(st.integers(0, size), max_size=2)) | {0, size})
        sides.append([range(*pair) for pair in itertools.pairwise(cuts)] or [range(0)])
    return list(itertools.product(*sides))


@settings(max_examples=30)
@given(st.data(), st.integers(1, 6), st.sampled_from([4, 24, 1000]))
def test_every_byte_is_written_once_however_the_parts_overlap(data, size, block_bytes):
    shapes = data.draw(st.lists(st.lists(st.integers(0, 5), max_size=3), min_size=1, max_size=3))
    cut_off = data.draw(st.sets(st.integers(1, 5)))
    tensors = {}
    parts_by_rank = [[] for _ in range(size)]
    for shape, name, dtype in zip(shapes, "abc", [torch.bfloat16, torch.int64, torch.float32], strict=False):
        tensors[name] = (100 * torch.randn(shape)).to(dtype)
        for box in data.draw(tilings(shape)) + data.draw(tilings(shape)):
            parts_by_rank[data.draw(st.integers(0, size - 1))].append(part(name, tensors[name], *box))
    offsets = []

    def write(rank, filler, position, values):
        if rank in cut_off:
            raise FileNotFoundError
        if position.offset >= size:  # the others are tries of the disk
            offsets.extend(range(position.offset, position.offset + len(values)))
        _write(filler, position, values)

    (file, *_), _ = written(parts_by_rank, write, block_bytes)
    torch.testing.assert_close(load_file(file), tensors, rtol=0, atol=0)
    assert len(set(offsets)) == len(offsets) == sum(tensor.nbytes for tensor in tensors.values())


def test_the_file_is_as_long_and_as_aligned_as_that_of_safetensors(tmp_path):
    tensors = {"a": torch.ones(3, dtype=torch.uint8), "é": torch.arange(3), "b": torch.ones(3).half()}
    [file], _ = written([[part(name, tensor, range(3)) for name, tensor in tensors.items()]])
    save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    data_bytes = sum(tensor.nbytes for tensor in tensors.values())
    assert file.read_bytes()[-data_bytes:] == (tmp_path / "theirs").read_bytes()[-data_bytes:]
    assert (file.stat().st_size - data_bytes) % 8 == 0


def test_a_part_that_no_rank_holds_is_an_error_and_never_zeros():
    whole = torch.ones(4, 4)
    errors, _ = written([[part("w", whole, range(4), range(2))], [part("w", whole, range(3), range(2, 4))]])
    assert all("no rank holds the part [range(3, 4), range(2, 4)] of w" in str(error) for error in errors)


@pytest.mark.parametrize("axis", [0, 1])
def test_ranks_write_equal_shares_and_send_only_columns(axis):
    whole = torch.randn(256, 256)
    boxes = [[range(256), range(256)] for _ in range(8)]
    for rank, box in enumerate(boxes):
        box[axis] = range(32 * rank, 32 * rank + 32)
    byte_counts = Counter()

    def write(rank, filler, position, values):
        byte_counts[rank] += len(values)
        _write(filler, position, values)

    (file, *_), groups = written([[part("w", whole, *box)] for box in boxes], write, block_bytes=2**14)
    assert torch.equal(load_file(file)["w"], whole)
    assert set(byte_counts.values()) == {whole.nbytes // 8 + 1}
    if axis == 0:
        assert all(sum(group.sent) < whole.nbytes / 32 for group in groups[1:])


def test_a_disk_that_loses_the_writes_of_a_rank_is_left_to_rank_0():
    whole = torch.randn(300, 100)
    writers = set()

    def write(rank, filler, position, values):
        if position.offset >= 3:
            writers.add(rank)
        if rank == 2:  # as in a mounted object store, or in an overlay's private copy
            filler.written_bytes += len(values)
        else:
            _write(filler, position, values)

    parts = [[part("w", whole, range(100 * rank, 100 * rank + 100), range(100))] for rank in range(3)]
    (file, *_), groups = written(parts, write, block_bytes=4000)
    assert torch.equal(load_file(file)["w"], whole) and writers == {0}
    assert max(groups[0].received) < 2 * 4000
