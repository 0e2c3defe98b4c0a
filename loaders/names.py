"""Matching a checkpoint's tensors to those that a model declares, strictly."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

from loaders.errors import CheckpointError
from loaders.tensors.sources import Joined, Source, Transposed
from parallel.placement import Placement, Region, as_index, placed_weights

# What DDP, torch.compile, FSDP, activation checkpointing, PEFT and TRL add to names.
_WRAPPERS = re.compile(
    r"^(?:module\.|_orig_mod\.|_forward_module\.|_fsdp_wrapped_module\.|base_model\.model\.|pretrained_model\.)+"
    r"|(?<=\.)(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_COMPARED_ROWS = 4096


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


def listing(names: Iterable[str], most: int = 8) -> str:
    names = list(names)
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


@dataclass(frozen=True)
class Naming:
    """The other names that a family's tensors go by.

    `prefix` is what a backbone saved alone lacks. `renames` maps patterns to replacements, each a
    spelling to try. `ignored` are patterns for tensors that are no weights, such as stored masks.
    """

    prefix: str = "model"
    renames: Mapping[str, str] = field(default_factory=dict)
    ignored: tuple[str, ...] = (r"rotary_emb\.inv_freq$",)

    def key(self, name: str, keys: Collection[str]) -> str | None:
        """Which of `keys` a tensor's name stands for."""
        spellings = [unwrapped(name)]
        spellings.append(f"{self.prefix}.{spellings[0]}")
        if known := next((spelling for spelling in spellings if spelling in keys), None):
            return known
        for pattern, replacement in self.renames.items():
            spellings += [new for old in spellings if (new := re.sub(pattern, replacement, old)) != old]
        return next((spelling for spelling in spellings if spelling in keys), None)


class Inventory:
    """Every tensor that a whole, unsplit model can read."""

    def __init__(self, model: nn.Module, naming: Naming) -> None:
        self.naming = naming
        placed = [(module, placement) for module, _, placement in placed_weights(model)]
        self.needs = [piece.forms for _, placement in placed for piece in placement.pieces]
        self.precise = {key for module, placement in placed if module.at.precise for key in _keys(placement)}
        self.index_bounds = {
            key: own.indices_below for _, own in placed if own.indices_below for key in _keys(own)
        }
        self.reversible = {
            placement.pieces[0].forms[-1].key for _, placement in placed if placement.reversible
        }
        self.shapes = {region.key: region.stored_shape for forms in self.needs for region in forms}

    @property
    def usual_shapes(self) -> dict[str, tuple[int, ...]]:
        return {forms[0].key: forms[0].stored_shape for forms in self.needs}

    def key(self, name: str) -> str | None:
        return self.naming.key(name, self.shapes)

    def transposed_stacks(
        self, shapes: Mapping[str, tuple[int, ...]], usually: Collection[str] = ()
    ) -> set[str]:
        """The keys among `shapes` that are stacks of experts given as `[experts, in, out]`.

        A stack of square matrices goes with the other stacks, or without any, is transposed if `usually` so.
        """
        reverse = {key: (self.shapes[key][0], *self.shapes[key][:0:-1]) for key in self.reversible}
        fitting = {key for key, shape in shapes.items() if shape == reverse.get(key)}
        square = {key for key in fitting if reverse[key] == self.shapes[key]}
        if fitting > square:
            return fitting
        return set() if (shapes.keys() & self.reversible) - square else square.intersection(usually)

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, unwrapped(name)) for pattern in self.naming.ignored)

    def nearest(self, name: str) -> str:
        """A sentence that offers the key most like `name`."""
        matches = difflib.get_close_matches(name, self.shapes, n=1)
        return f"The nearest is {matches[0]}." if matches else ""

    def match(self, source: Source, unused: Iterable[str] = ()) -> Joined:
        """`source` under the model's keys. Its other tensors must match a pattern in `unused`."""
        explained = re.compile("|".join(["(?!)", *unused]))
        names: dict[str, str] = {}
        unexplained = []
        for name in source.tensors:
            if (key := self.key(name)) is None:
                if not self.ignores(name) and not explained.search(unwrapped(name)):
                    unexplained.append(name)
            elif names.setdefault(key, name) != name:
                raise CheckpointError(
                    f"the checkpoint has both {names[key]} and {name}, which are one weight"
                )
        missing = {forms[0].key: None for forms in self.needs if not any(form.key in names for form in forms)}
        faults = [f"lacks {listing(missing)}"] if missing else []
        faults += [f"has {listing(unexplained)}, which the model has no place for"] if unexplained else []
        if faults:
            raise CheckpointError(f"the checkpoint {', and '.join(faults)}")
        transposed = self.transposed_stacks({key: source.tensors[name].shape for key, name in names.items()})
        matched = Joined(
            {
                key: (Transposed(source, name) if key in transposed else source, name)
                for key, name in names.items()
            }
        )
        for key, stored in matched.tensors.items():
            if stored.shape != self.shapes[key]:
                raise CheckpointError(
                    f"{names[key]} has shape {list(stored.shape)}, but the config gives "
                    f"{list(self.shapes[key])}"
                )
            if key in self.index_bounds:
                if fault := self.index_fault(names[key], matched.read(key)):
                    raise CheckpointError(fault)
            elif not stored.is_plain:
                raise CheckpointError(f"{names[key]} is {stored.dtype}, but the config names no quantisation")
        if clash := self.clash(matched):
            raise CheckpointError(f"{clash}. To use both, load with config={{'tie_word_embeddings': False}}")
        return matched

    def index_fault(self, name: str, values: torch.Tensor) -> str | None:
        """What to say if the table of indices `name` holds anything else."""
        bound = self.index_bounds[self.key(name) or name]
        if values.is_floating_point():
            return f"{name} is {values.dtype}, but must hold integers"
        wrong = values[(values < 0) | (values.long() >= bound)]
        return f"{name} holds {int(wrong[0])}, but must stay from 0 to {bound - 1}" if len(wrong) else None

    def clash(self, source: Source) -> str | None:
        """What to say if `source` holds one weight twice, with different values."""
        for forms in self.needs:
            present = [form for form in forms if form.key in source.tensors]
            for other in present[1:]:
                if not _same(source, present[0], other):
                    return f"{present[0].key} and {other.key} are one weight, but their values differ"
        return None


def _keys(placement: Placement) -> set[str]:
    return {form.key for piece in placement.pieces for form in piece.forms}


def _same(source: Source, *regions: Region) -> bool:
    rows = regions[0].shape[0]
    for start in range(0, rows, _COMPARED_ROWS):
        parts = [region.narrow(0, range(start, min(start + _COMPARED_ROWS, rows))) for region in regions]
        first, second = (part.orient(source.read(part.key, as_index(part.box))) for part in parts)
        if not torch.equal(first, second.to(first.device)):
            return False
    return True
