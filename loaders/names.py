"""Matching a checkpoint's tensors to those that a model declares, strictly.

A tensor's *name* is what a checkpoint calls it. Its *key* is what the model calls it.
"""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch import nn

from loaders.errors import CheckpointError, HeldElsewhereError, listing
from loaders.tensors.sources import Place, Source
from loaders.tensors.views import Joined, Transposed
from parallel.placement import Placement, Region, as_index, placed_weights

# What DDP, torch.compile, FSDP, activation checkpointing, PEFT and TRL add to names.
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.|_forward_module\.|_fsdp_wrapped_module\.|base_model\.model\.|pretrained_model\.)+"
    r"|(?<=\.)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_ROWS_COMPARED_AT_ONCE = 4096


def unwrapped(name: str) -> str:
    """A tensor's name without the parts that training wrappers add to it."""
    return _WRAPPERS.sub("", name)


def duplicate_weight_error(first_name: str, second_name: str) -> CheckpointError:
    return CheckpointError(f"the checkpoint has both {first_name} and {second_name}, which are one weight")


@dataclass(frozen=True)
class Naming:
    """The other names that a family's tensors go by.

    `prefix` is what the names lack in a backbone that was saved alone. `renames` maps patterns to
    replacements, each of which gives another spelling to try. `ignored` are patterns for tensors that are
    not weights, such as stored masks.
    """

    prefix: str = "model"
    renames: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = (r"rotary_emb\.inv_freq$",)

    def key(self, name: str, keys: Collection[str]) -> str | None:
        """Which of `keys` a tensor's name stands for, if any."""
        name = unwrapped(name)
        spellings = [name, f"{self.prefix}.{name}"]
        for spelling in spellings:
            if spelling in keys:
                return spelling
        # Each rename is also tried on the spellings that the renames before it gave.
        for pattern, replacement in self.renames.items():
            for spelling in tuple(spellings):
                renamed = re.sub(pattern, replacement, spelling)
                if renamed in keys:
                    return renamed
                if renamed != spelling:
                    spellings.append(renamed)
        return None


class Inventory:
    """Every tensor that a whole, unsplit model can read."""

    def __init__(self, model: nn.Module, naming: Naming) -> None:
        self.naming = naming
        # For each piece of each weight, the regions that may hold it in a checkpoint, the usual one first.
        self.needs: list[tuple[Region, ...]] = []
        self.precise: set[str] = set()  # the keys that stay in float32 whatever the model's dtype
        self.index_bounds: dict[str, int] = {}  # for each table of indices, the bound that they stay below
        self.reversible: set[str] = set()  # the stacks of experts that may be stored as [experts, in, out]
        for module, _, placement in placed_weights(model):
            self.needs += [piece.forms for piece in placement.pieces]
            if module.at.precise:
                self.precise |= _keys_of(placement)
            if placement.indices_below:
                self.index_bounds |= dict.fromkeys(_keys_of(placement), placement.indices_below)
            if placement.reversible:
                self.reversible.add(placement.pieces[0].forms[-1].key)
        self.shapes = {region.key: region.stored_shape for region in self.regions}

    @property
    def regions(self) -> list[Region]:
        """Every region that may hold a piece of a weight."""
        return [region for forms in self.needs for region in forms]

    @property
    def usual_shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes in a checkpoint that stores each weight in its usual form."""
        return {forms[0].key: forms[0].stored_shape for forms in self.needs}

    @property
    def transposed_keys(self) -> set[str]:
        """The keys whose matrices are always stored as `[in, out]`, as GPT-2's are."""
        return {region.key for region in self.regions if region.transposed}

    def key(self, name: str) -> str | None:
        return self.naming.key(name, self.shapes)

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, unwrapped(name)) for pattern in self.naming.ignored)

    def nearest(self, name: str) -> str:
        """A sentence that offers the key most like `name`."""
        matches = difflib.get_close_matches(name, self.shapes, n=1)
        return f"The nearest is {matches[0]}." if matches else ""

    def transposed_stacks(
        self, shapes: Mapping[str, tuple[int, ...]], usually: Collection[str] = ()
    ) -> set[str]:
        """The keys among `shapes` that are stacks of experts given as `[experts, in, out]`.

        The shape of a stack of square matrices does not tell, so it is taken to be like the other stacks.
        If there are no others, it counts as transposed when its key is in `usually`.
        """
        stacks = shapes.keys() & self.reversible
        square = set()
        transposed = set()
        for key in stacks:
            experts, outputs, inputs = self.shapes[key]
            if shapes[key] != (experts, inputs, outputs):
                continue
            if outputs == inputs:
                square.add(key)
            else:
                transposed.add(key)
        if transposed:
            return transposed | square
        if stacks == square:
            return square.intersection(usually)
        return set()

    def match(self, source: Source, unused: Iterable[str] = ()) -> Joined:
        """`source`, checked and under the model's keys. Other tensors must match a pattern in `unused`."""
        names = self._names_by_key(source, unused)
        transposed = self.transposed_stacks({key: source.tensors[name].shape for key, name in names.items()})
        places: dict[str, Place] = {}
        for key, name in names.items():
            view = Transposed(source, name) if key in transposed else source
            places[key] = (view, name)
        matched = Joined(places)
        for key, name in names.items():
            self._check_tensor(matched, key, name)
        if clash := self.clash(matched):
            raise CheckpointError(f"{clash}. To use both, load with config={{'tie_word_embeddings': False}}")
        return matched

    def index_fault(self, name: str, values: torch.Tensor) -> str | None:
        """An error message, if the table of indices `name` holds anything but valid indices."""
        bound = self.index_bounds[self.key(name) or name]
        if values.is_floating_point():
            return f"{name} is {values.dtype}, but must hold integers"
        out_of_range = values[(values < 0) | (values.long() >= bound)]
        if len(out_of_range):
            return f"{name} holds {int(out_of_range[0])}, but must stay from 0 to {bound - 1}"
        return None

    def clash(self, source: Source) -> str | None:
        """An error message, if `source` holds one weight twice, with different values."""
        for forms in self.needs:
            present = [form for form in forms if form.key in source.tensors]
            for other in present[1:]:
                with suppress(HeldElsewhereError):
                    if not _have_equal_values(source, present[0], other):
                        return f"{present[0].key} and {other.key} are one weight, but their values differ"
        return None

    def _names_by_key(self, source: Source, unused: Iterable[str]) -> dict[str, str]:
        """The checkpoint's name for each key. Raises if a tensor is missing, surplus or stored twice."""
        matches_nothing = "(?!)"  # without it, an empty `unused` would match every name
        unused_pattern = re.compile("|".join([matches_nothing, *unused]))
        names: dict[str, str] = {}
        surplus = []
        for name in source.tensors:
            key = self.key(name)
            if key in names:
                raise duplicate_weight_error(names[key], name)
            if key is not None:
                names[key] = name
            elif not self.ignores(name) and not unused_pattern.search(unwrapped(name)):
                surplus.append(name)

        missing = [forms[0].key for forms in self.needs if not any(form.key in names for form in forms)]
        faults = []
        if missing:
            faults.append(f"lacks {listing(dict.fromkeys(missing))}")
        if surplus:
            faults.append(f"has {listing(surplus)}, which the model has no place for")
        if faults:
            raise CheckpointError(f"the checkpoint {', and '.join(faults)}")
        return names

    def _check_tensor(self, matched: Source, key: str, name: str) -> None:
        stored = matched.tensors[key]
        if stored.shape != self.shapes[key]:
            raise CheckpointError(
                f"{name} has shape {list(stored.shape)}, but the config gives {list(self.shapes[key])}"
            )
        if key in self.index_bounds:
            with suppress(HeldElsewhereError):
                if fault := self.index_fault(name, matched.read(key)):
                    raise CheckpointError(fault)
        elif not stored.is_plain:
            raise CheckpointError(f"{name} is {stored.dtype}, but the config names no quantisation")


def _keys_of(placement: Placement) -> set[str]:
    return {form.key for piece in placement.pieces for form in piece.forms}


def _have_equal_values(source: Source, first: Region, second: Region) -> bool:
    """Compares a few rows at a time, since the regions may be whole embedding tables."""
    all_rows = range(first.shape[0])
    for start in all_rows[::_ROWS_COMPARED_AT_ONCE]:
        rows = all_rows[start : start + _ROWS_COMPARED_AT_ONCE]
        first_values = _read_rows(source, first, rows)
        second_values = _read_rows(source, second, rows)
        if not torch.equal(first_values, second_values.to(first_values.device)):
            return False
    return True


def _read_rows(source: Source, region: Region, rows: range) -> torch.Tensor:
    part = region.narrow(0, rows)
    return part.orient(source.read(part.key, as_index(part.box)))
