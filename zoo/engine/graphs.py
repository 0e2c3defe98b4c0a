"""Decode steps that are captured once and replayed: CUDA graphs, or their like on the CPU."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from parallel.mesh import Mesh
from zoo.core.adapters import NO_ADAPTER
from zoo.core.batch import PAGE, Batch, CacheIndex, ImageIndex, Sequences, upload
from zoo.core.bundle import Bundle
from zoo.engine.state.tables import SlotTables, places_in
from zoo.kernels.interface import Kernels

Forward = Callable[[Batch, Tensor | None], Tensor]
_PATIENCE = 2  # a size met this few times is not worth a CPU's capture
_IMAGE_PAGES = 4096  # for a row of a GPU's captured step, which is ten of Mllama's images


class DeviceTables:
    """Every seat's page tables on a GPU. A step brings the page that each row writes, and seldom more."""

    def __init__(self, tables: SlotTables, device: torch.device) -> None:
        self._tables, self._mirror = tables, np.zeros_like(tables.tokens)
        self._stamps = np.zeros_like(tables.stamps)
        self._tokens = torch.zeros(tables.tokens.shape, dtype=torch.int32, device=device)

    def prepare(self, seats: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells of a group's table that the rows write, and their pages. Uploads any other change."""
        tables, columns = self._tables, positions // PAGE
        self._mirror[:, seats, columns] = pages = tables.tokens[:, seats, columns]
        if len(stale := seats[tables.stamps[seats] != self._stamps[seats]]):
            self._stamps[stale] = tables.stamps[stale]
            differences = (self._mirror[:, stale] != tables.tokens[:, stale]).any(0)
            if differences.any():
                stale, width = stale[differences.any(1)], differences.any(0).nonzero()[0][-1] + 1
                self._mirror[:, stale, :width] = values = tables.tokens[:, stale, :width]
                _set_rows(self._tokens, stale, values)
        return seats * self._mirror.shape[2] + columns, pages

    def select(self, seats: Tensor, cells: Tensor, pages: Tensor, out: Tensor) -> None:
        """Write what `prepare` gave, and then copy the tables of `seats`."""
        self._tokens.flatten(1).index_copy_(1, cells, pages)
        torch.index_select(self._tokens, 1, seats, out=out)


class DecodeInputs:
    """A decode step's batch at fixed addresses, which reaches a GPU in one copy."""

    def __init__(
        self,
        tables: SlotTables,
        on_gpu: DeviceTables | None,
        device: torch.device,
        rows: int,
        axes: bool,
        adapters: bool,
        image_pages: int,
    ) -> None:
        self.tables, self._on_gpu, self.device = tables, on_gpu, device
        groups = len(tables.tokens)
        fields = np.dtype(
            [(name, np.int64, (rows,)) for name in ("ids", "positions", "horizons", "seats", "cells")]
            + [
                ("axes", np.int64, (rows, 3)),
                ("adapters", np.int64, (rows, 1)),
                ("places", np.int32, (groups, rows)),
                ("pages", np.int32, (groups, rows)),
            ]
            + [("lengths", np.int32, (rows,)), ("image_rows", np.int32, (rows,)), ("blind", bool, (rows,))]
        )
        self._bytes = np.zeros(fields.itemsize, np.uint8)
        self._copy = upload(self._bytes, device)  # on a CPU, the same memory
        self._host, own = {}, {}
        for name, (kind, start, *_) in (fields.fields or {}).items():
            span = slice(start, start + kind.itemsize)
            self._host[name] = self._bytes[span].view(kind.base).reshape(kind.shape)
            own[name] = self._copy[span].view(getattr(torch, kind.base.name)).view(kind.shape)
        self._stamps = np.zeros(rows, np.int64)
        starts = torch.arange(rows + 1, dtype=torch.int32, device=device)
        image_index = None
        if image_pages:
            image_tables = starts.new_zeros(len(tables.images), rows, image_pages)
            image_index = ImageIndex(image_tables, Sequences(starts, own["image_rows"], 1), own["blind"], {})
        token_tables = starts.new_zeros(groups, rows, tables.tokens.shape[2])
        self.cache = CacheIndex(token_tables, own["places"], own["seats"], image_index)
        self.batch = Batch(
            own["ids"], own["positions"], own["horizons"], Sequences(starts, own["lengths"], 1), self.cache
        )
        self.batch.axes = own["axes"] if axes else None
        self.batch.adapters = own["adapters"] if adapters else NO_ADAPTER
        self._count, self._own = rows, own

    def fill(self, decodes: np.ndarray) -> None:
        """Set the first rows to a plan's `decodes`. The others read and write nothing that is used."""
        host, tables, (seats, positions, ids), count = self._host, self.tables, decodes, decodes.shape[1]
        if count < self._count:
            host["seats"][count:], host["places"][:, count:] = tables.padding, -1
            for name in "ids", "positions", "lengths", "image_rows":
                host[name][count:] = 0
        self._count = count
        host["seats"][:count], host["positions"][:count], host["ids"][:count] = seats, positions, ids
        host["horizons"][:count] = host["lengths"][:count] = positions + 1
        host["places"][:, :count] = places_in(tables.tokens, seats, positions)
        if self.batch.axes is not None:
            host["axes"][:count] = (positions + tables.axis_offsets[seats])[:, None]
        if isinstance(self.batch.adapters, Tensor):
            host["adapters"][:, 0] = tables.adapters[host["seats"]]
        if self.cache.images:
            host["image_rows"][:count], host["blind"][:count] = tables.image_rows[seats], tables.blind[seats]
        if self._on_gpu:
            host["cells"][:], host["pages"][:] = self._on_gpu.prepare(host["seats"], host["positions"])
            self._copy.copy_(torch.from_numpy(self._bytes).pin_memory(), non_blocking=True)
            self._on_gpu.select(self.cache.slots, self._own["cells"], self._own["pages"], self.cache.tables)
        stamps = tables.stamps[seats]
        if len(stale := (stamps != self._stamps[:count]).nonzero()[0]):
            self._stamps[:count] = stamps
            if not self._on_gpu:
                width = positions[stale].max() // PAGE + 2  # a wrong draft may have left one page ahead
                _set_rows(self.cache.tables, stale, tables.tokens[:, seats[stale], :width])
            if images := self.cache.images:
                _set_rows(images.tables, stale, tables.images[:, seats[stale], : images.tables.shape[2]])


def _set_rows(target: Tensor, rows: np.ndarray, values: np.ndarray) -> None:
    if target.is_cpu:
        target.numpy()[:, rows, : values.shape[2]] = values
    else:
        target[:, upload(rows, target.device), : values.shape[2]] = upload(values, target.device)


class CapturedStep:
    def __init__(
        self, forward: Forward, kernels: Kernels, inputs: DecodeInputs, hidden: Tensor | None
    ) -> None:
        self.inputs, batch = inputs, inputs.batch
        self.hidden = static = None if hidden is None else hidden.new_zeros(len(batch.ids), hidden.shape[1])
        # Capturing runs the step several times. With padding alone, that advances no sequence's slot.
        inputs.fill(np.zeros((3, 0), np.int64))
        self.replay = kernels.capture(lambda: forward(replace(batch, memo={}, bundle=Bundle()), static))

    def __call__(self, decodes: np.ndarray, hidden: Tensor | None) -> Tensor:
        self.inputs.fill(decodes)
        if self.hidden is not None and hidden is not None:
            self.hidden[: len(hidden)] = hidden
        out = self.replay()
        return out if len(out) == decodes.shape[1] else out[: decodes.shape[1]]


class StepKind(NamedTuple):
    rows: int
    axes: bool
    adapters: bool
    image_pages: int  # the width of the image tables, or 0 for a step in which no row sees an image


class DecodeGraphs:
    """A CPU captures each kind of step once it recurs. A GPU captures only in `capture_all`."""

    def __init__(self, kernels: Kernels, mesh: Mesh, tables: SlotTables) -> None:
        self.kernels, self.device, self.tables = kernels, mesh.device, tables
        self._possible = not mesh.tp.is_staged
        self.enabled = True  # False while the program's own hooks or blocks are in the network
        self.steps: dict[StepKind, CapturedStep] = {}
        self.seen: Counter[int] = Counter()
        self._on_gpu: DeviceTables | None = None
        self._with_adapters = False  # whether a GPU's steps were captured so

    def capture_all(self, forward: Forward, most_rows: int, hidden: Tensor | None, adapters: bool) -> None:
        """On a GPU, capture the steps of up to `most_rows` that are missing. `hidden` is a row of input."""
        if not (self._possible and self.enabled):
            return
        if not self.steps:
            self._on_gpu = DeviceTables(self.tables, self.device)
        self._with_adapters = adapters
        sizes = {self.kernels.captured_rows(rows) for rows in range(1, most_rows + 1)}
        # The largest goes first, so that the others find room in the memory that it has freed.
        for rows in sorted(filter(None, sizes), reverse=True):
            self._capture(self._kind_on_gpu(rows, images=False), forward, hidden)
            if len(self.tables.images):
                self._capture(self._kind_on_gpu(rows, images=True), forward, hidden)

    def run(self, forward: Forward, decodes: np.ndarray, hidden: Tensor | None) -> Tensor | None:
        """The result of `forward`, or None if this step is not one to replay."""
        tables, seats = self.tables, decodes[0]
        rows = self.kernels.captured_rows(len(seats))
        if rows is None or not (self._possible and self.enabled):
            return None
        image_rows = int(tables.image_rows[seats].max()) if len(tables.images) else 0
        if self.device.type != "cpu":
            step = self.steps.get(self._kind_on_gpu(rows, images=image_rows > 0))
            if step is None or image_rows > _IMAGE_PAGES * PAGE:
                return None
            return step(decodes, hidden)
        self.seen[rows] += 1
        if self.seen[rows] <= _PATIENCE:
            return None
        axes = tables.has_axes and bool(tables.axis_offsets[seats].any())
        adapters = tables.has_adapters and bool((tables.adapters[seats] != NO_ADAPTER).any())
        kind = StepKind(rows, axes, adapters, tables.images.shape[2] if image_rows else 0)
        self._capture(kind, forward, hidden)
        return self.steps[kind](decodes, hidden)

    def _kind_on_gpu(self, rows: int, images: bool) -> StepKind:
        """One kind serves rows with and without an offset on their axes, and with and without an adapter."""
        return StepKind(rows, True, self._with_adapters, _IMAGE_PAGES if images else 0)

    def _capture(self, kind: StepKind, forward: Forward, hidden: Tensor | None) -> None:
        if kind not in self.steps:
            inputs = DecodeInputs(self.tables, self._on_gpu, self.device, *kind)
            self.steps[kind] = CapturedStep(forward, self.kernels, inputs, hidden)
