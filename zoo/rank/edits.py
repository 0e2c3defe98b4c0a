"""Notices what the program does to `model.module`, which it can reach where the caller is itself a rank.

Inference keeps much that was made from the module: a trainable model's packed copy, cached prefixes and
captured steps. An edit must reach all of them, or else be refused.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel.communicator import Refusal, first_given
from parallel.mesh import Mesh
from zoo.rank.checksums import as_bits, row_checksums
from zoo.rank.module_structure import Structure, first_difference, record_structure
from zoo.rank.partial_parameters import CallState, guard_parameters
from zoo.training.fsdp import own_rows


class Edits(NamedTuple):
    has_changed_values: bool  # since inference last ran
    alteration: str | None  # the name of a hook, a block or a setting that is not as it was loaded

    def merged(self, other: "Edits") -> "Edits":
        return Edits(self.has_changed_values or other.has_changed_values, self.alteration or other.alteration)


class _WatchedTensor(NamedTuple):
    """A parameter or a buffer as zoo made it. Optimizers and captured steps refer to its memory."""

    name: str
    registry: dict[str, Any]  # its module's `_parameters` or `_buffers`
    key: str  # in the registry
    tensor: Tensor | None
    data: Tensor | None  # the memory that the tensor had

    def restore(self) -> bool:
        """Put the tensor back in its module, with its own memory. Returns whether that was needed."""
        was_replaced = self.registry.get(self.key) is not self.tensor
        self.registry[self.key] = self.tensor
        if self.tensor is not None and self.data is not None and not _is_same_view(self.tensor, self.data):
            self.tensor.data = self.data
            was_replaced = True
        return was_replaced


class ModuleWatch:
    """Watches `module` from the time that the program first asks for it. Until then it costs nothing.

    If the module `has_copy` for inference, only edits to the values of its parameters can reach that copy.
    """

    def __init__(self, module: nn.Module, has_copy: bool) -> None:
        self._module = module
        self.has_copy = has_copy
        self.is_active = False
        self.weight_version = 0  # the model's, when `_checksums` were computed
        self._call_state = CallState()
        self._tensors: list[_WatchedTensor] = []
        self._buffer_copies: list[tuple[_WatchedTensor, Tensor]] = []
        self._structure: Structure = {}
        self._checksums = torch.empty(0)

    def start(self, weight_version: int) -> None:
        """Record the module as it is, before the program gets it."""
        if self.is_active:
            return
        for prefix, submodule in self._module.named_modules(prefix="module"):
            guard_parameters(submodule, prefix, self._call_state)
            for registry in submodule._parameters, submodule._buffers:
                for key, tensor in dict.items(registry):  # `registry.items` may be guarded
                    data = None if tensor is None else tensor.data
                    self._tensors.append(_WatchedTensor(f"{prefix}.{key}", registry, key, tensor, data))
        self._structure = record_structure(self._module)
        self._checksums = self._compute_checksums()
        self.weight_version = weight_version
        self._copy_buffers()
        self.is_active = True

    @contextmanager
    def during_call(self) -> Iterator[None]:
        """Surrounds each call on the rank. First it undoes and refuses edits that cannot be followed."""
        self._refuse_replaced_tensors()
        self._refuse_changed_buffers()
        self._call_state.is_within_call = True
        try:
            yield
        finally:
            self._call_state.is_within_call = False
            self._copy_buffers()  # the call itself may have changed them

    def find_edits(self, weight_version: int) -> Edits:
        if not self.is_active:
            return Edits(has_changed_values=False, alteration=None)
        checksums = self._compute_checksums()
        # A new weight version has dropped all that was made from the earlier values, edited or not.
        is_same_version = weight_version == self.weight_version
        has_changed_values = is_same_version and not torch.equal(checksums, self._checksums)
        self._checksums = checksums
        return Edits(has_changed_values, self.find_alteration())

    def find_alteration(self) -> str | None:
        return first_difference(self._structure, record_structure(self._module)) if self.is_active else None

    def _refuse_replaced_tensors(self) -> None:
        replaced_names = []
        for watched in self._tensors:
            was_replaced = watched.restore()
            if was_replaced:
                replaced_names.append(watched.name)
        if replaced_names:
            problem = f"{replaced_names[0]} was given another tensor, and has now got its old one back"
            raise Refusal(ValueError(f"{problem}; change it in place, or with update_weights"))

    def _refuse_changed_buffers(self) -> None:
        changed_names = []
        for watched, old_values in self._buffer_copies:
            assert watched.data is not None
            if not torch.equal(as_bits(watched.data), as_bits(old_values)):
                watched.data.copy_(old_values)
                changed_names.append(watched.name)
        if changed_names:
            problem = (
                f"{changed_names[0]} is frozen, and an edit would not be saved, so its old values are back"
            )
            raise Refusal(ValueError(f"{problem}; change weights with update_weights"))

    def _copy_buffers(self) -> None:
        if not self.has_copy:
            return
        copies = []
        for watched in self._tensors:
            if watched.data is not None and not isinstance(watched.tensor, nn.Parameter):
                copies.append((watched, watched.data.clone()))
        self._buffer_copies = copies

    def _compute_checksums(self) -> Tensor:
        """The values themselves are read, since an edit through `.data` or numpy leaves no other trace."""
        checksums = [torch.empty(0, dtype=torch.int64)]
        for watched in self._tensors:
            if watched.tensor is None:
                continue
            values = own_rows(watched.tensor)
            if values.numel():
                checksums.append(row_checksums(values).cpu())
        return torch.cat(checksums)


def refuse_alterations_under_cp(watch: ModuleWatch | None, mesh: Mesh) -> None:
    """For the calls in which the cp ranks share each sequence. Every rank must call this at once."""
    if watch is None or mesh.cp.size == 1:
        return
    if alteration := mesh.world.all_reduce_objects(watch.find_alteration(), first_given):
        problem = (
            f"{alteration} is not as it was loaded, and cp={mesh.cp.size} would give it only some tokens"
        )
        raise Refusal(ValueError(f"{problem}; undo that edit, or load the model without cp"))


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    return (
        first.data_ptr() == second.data_ptr()
        and first.dtype == second.dtype
        and first.shape == second.shape
        and first.stride() == second.stride()
    )
