"""A prompt as the ranks see it."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(eq=False)
class Prompt:
    ids: list[int]
    embeds: Tensor | None = None  # [length, width], in place of the table's rows
    reach: list[int] | None = None  # the last position that each token sees, where some see ahead
    salt: bytes = b""  # a digest of all but the ids, so that the prefix cache tells such prompts apart
    extra_rows: int = 0  # rows that travel between stages behind its hidden states

    def cut_at(self, stop: int) -> int:
        """The first place from `stop` on where a chunk may end: no token before it sees past it."""
        return self.reach[stop - 1] + 1 if self.reach and 0 < stop <= len(self.reach) else stop
