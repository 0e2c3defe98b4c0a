"""A prompt as the ranks see it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from torch import Tensor

from zoo.core.adapters import NO_ADAPTER


@dataclass(eq=False)
class Prompt:
    """Token ids, and whatever else the model needs to compute them. Prompts are compared by identity."""

    ids: list[int]
    embeds: Tensor | None = None  # [length, width], to use in place of the embedding's rows
    # If some tokens see ahead, as an image's do in some models: the last position that each token sees.
    reach: list[int] | None = None
    salt: bytes = b""  # a digest of all but the ids, by which the prefix cache tells such prompts apart
    image_rows: int = 0  # the number of image states that its cross-attention layers attend to
    # If rotary follows three axes: each token's time, height and width, and then the next token's.
    axes: list[list[int]] | None = None
    adapter: int = field(default=NO_ADAPTER, kw_only=True)  # the slot of its adapter

    def image_view(self) -> tuple[int, bool]:
        """How many image states each token after the prompt attends to, and whether it is shown no image."""
        return 0, True

    def seen_from(self, spans: Sequence[range]) -> "Prompt":
        """The prompt for a rank that computes only these positions, without image states that none sees."""
        return self

    def axes_at(self, position: int) -> list[int]:
        """The time, height and width of the token at `position`, which may lie after the prompt."""
        if self.axes is None:
            return [position] * 3
        if position < len(self.axes):
            return self.axes[position]
        next_time = self.axes[-1][0] + 1
        return [next_time + position - len(self.axes)] * 3

    def cut_at(self, stop: int) -> int:
        """The first position from `stop` on where a chunk may end, since no token before it sees past it."""
        if self.reach and 0 < stop <= len(self.reach):
            return self.reach[stop - 1] + 1
        return stop
