"""What blocks keep between the steps of generation.

Blocks declare their state as they declare weights: as `Paged`, a `Slot` or an `Alias`. The engine, the
planner and the vLLM host all read the same declarations.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from zoo.core.batch import PAGE


@dataclass(frozen=True)
class Paged:
    """Keys and values for each token, or if `of_images` for each row of a prompt's image states."""

    kv_heads: int
    head_size: int
    window: int | None = None
    shared_as: str | None = None  # the name under which later blocks read them
    of_images: bool = False
    parts: int = 2  # keys and values; or 1 for latents, whose one row serves as both
    ratio: int = 1  # how many tokens one row stands for. The row lies in the page of the last of them.

    @property
    def width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def part_size(self) -> int:
        """The number of values in one page of its keys."""
        rows_per_page = math.ceil(PAGE / self.ratio)
        return rows_per_page * self.width

    @property
    def page_size(self) -> int:
        return self.parts * self.part_size

    def dtype(self, usual: torch.dtype, fp8: bool) -> torch.dtype:
        """The dtype of its pages. Images' keys have no scales, so they never take FP8."""
        if fp8 and self.parts == 1:
            raise ValueError("kv_cache_dtype='fp8' is not supported for latent attention; leave it out")
        return torch.float8_e4m3fn if fp8 and not self.of_images else usual


@dataclass(frozen=True)
class Slot:
    """Recurrent state: one tensor for each sequence, which starts as zeros."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class SlotRows(NamedTuple):
    """A block's state slots, and which of them belongs to each sequence of a batch."""

    values: Tensor  # [slots, *shape]
    seats: Tensor  # int64 [sequences]: each sequence's row of `values`


@dataclass(frozen=True)
class Alias:
    """A block that reads the `pages` that an earlier block shares, and keeps none of its own."""

    pages: Paged


State = Paged | Slot | Alias


class Stateful(nn.Module):
    """A block that declares `state`. One with no `layer`, as in a vision tower, is given no memory."""

    def __init__(self, layer: int | None, state: State) -> None:
        super().__init__()
        self.layer = layer
        self.state = state
        # The engine sets these two as it binds pages.
        self.group = 0  # which of a batch's page tables is this block's
        self.writes_pages = True  # False where another block on this stage fills its pages

    def bind(self, *memory: Tensor) -> None:
        """Take memory from the engine, or give the memory up if no tensor is passed.

        For pages, the tensors are the parts, and then a pair of scales that are both 1. For a slot, there is
        one tensor of `[slots, *shape]`.
        """
        raise NotImplementedError

    def claim(self, memo: dict) -> None:
        """Call this with the batch's memo before changing the state. It refuses a second use in a step."""
        if self in memo:
            raise ValueError(
                f"a {type(self).__name__} of layer {self.layer} ran twice in a step, which would overwrite "
                "its state; build a block for each use"
            )
        memo[self] = None


def stateful_blocks(model: nn.Module) -> dict[str, Stateful]:
    """The layers' blocks that keep state, in order. Their names are the same on every rank."""
    blocks = {}
    for name, module in model.named_modules():
        if isinstance(module, Stateful) and module.layer is not None:
            blocks[name] = module
    return blocks


def held_states(states: Iterable[tuple[str, State]]) -> Mapping[str, Paged | Slot]:
    """Those of one stage's states that take memory, by the blocks' names.

    An alias takes memory only if its pages are on an earlier stage. Its first reader on this stage then fills
    a copy from the bundle.
    """
    states_with_memory: dict[str, Paged | Slot] = {}
    shared_names: set[str | None] = set()
    for name, state in states:
        if isinstance(state, Alias):
            if state.pages.shared_as in shared_names:
                continue
            state = state.pages
        if isinstance(state, Paged):
            shared_names.add(state.shared_as)
        states_with_memory[name] = state
    return states_with_memory


def check_aliases(states: Mapping[str, State]) -> None:
    """Refuse a whole model in which a block reads pages that no earlier one shares in that form."""
    shared: dict[str | None, Paged] = {}
    for name, state in states.items():
        if isinstance(state, Paged) and state.shared_as is not None:
            if state.shared_as in shared:
                raise ValueError(f"{name} is the second block to share its keys as {state.shared_as!r}")
            shared[state.shared_as] = state
        elif isinstance(state, Alias):
            offered = shared.get(state.pages.shared_as)
            if offered != state.pages:
                raise ValueError(
                    f"{name} reads {state.pages}, but the blocks before it share {offered or 'none such'}"
                )
