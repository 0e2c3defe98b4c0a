"""Rotary positions on three axes: time, height and width. Text has one position on all three."""

from collections.abc import Sequence

import torch
from torch import Tensor

from zoo.blocks.positions.rotary import Rotary
from zoo.core.batch import Batch
from zoo.core.config import Config


class ThreeAxisRotary(Rotary):
    """Runs of pairs follow the axes in turn. `sections` is the default of the config's `mrope_section`."""

    def __init__(self, config: Config, head_size: int, sections: Sequence[int] = (16, 24, 24)) -> None:
        super().__init__(config, head_size)
        rope = config.section("rope_parameters")
        if self.stable_length:
            raise ValueError(f"the rotary kind {rope.text('rope_type')!r} is not supported on three axes")
        counts = rope.get("mrope_section", list(sections))
        if not isinstance(counts, list) or any(type(count) is not int or count < 0 for count in counts):
            raise ValueError(f"the config's mrope_section is {counts!r}, but must list counts of pairs")
        axes = self.axis_of_pairs(rope, counts, self.frequencies.width // 2)
        self.axes = torch.tensor(axes, device="cpu")

    def axis_of_pairs(self, rope: Config, counts: list[int], pairs: int) -> list[int]:
        """The axis that each rotary pair follows: 0 for time, 1 for height and 2 for width."""
        rope.refuse("mrope_interleaved")
        if sum(counts) != pairs:
            raise ValueError(f"the config's mrope_section is {counts!r}, but must add up to {pairs}")
        axes = []
        for section, count in enumerate(counts):
            axes += [section % 3] * count
        return axes

    def positions(self, batch: Batch) -> Tensor:
        if batch.axes is None:
            return super().positions(batch)
        self.axes = self.axes.to(batch.axes.device)
        return batch.axes.index_select(1, self.axes)


class InterleavedAxesRotary(ThreeAxisRotary):
    """Single pairs follow the axes in turn, until height and width have their counts. Time takes the rest."""

    def axis_of_pairs(self, rope: Config, counts: list[int], pairs: int) -> list[int]:
        if not rope.flag("mrope_interleaved", True):
            raise ValueError("the config's mrope_interleaved=False is not supported by this model")
        if len(counts) != 3:
            raise ValueError(f"the config's mrope_section is {counts!r}, but must have three counts")
        return [pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(pairs)]
