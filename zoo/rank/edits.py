"""What the program does to `model.module`, where the caller is itself a rank.

Inference keeps much that was made from the module: a trainable model's packed copy, cached prefixes and
captured steps. An edit must reach all of them, or else be refused.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from parallel.communicator import Refusal
from parallel.layers import Product
from parallel.placement import Sharded
from zoo.training.replicas import own_rows

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_SETTING_TYPES = (bool, int, float, str, FunctionType, MethodType, partial)

# Blocks ignore the first, and the engine sets the others as it allocates their cache.
_NO_SETTINGS = ("training", "group", "writes_pages")


class Edits(NamedTuple):
    changed_values: bool  # since inference last ran
    alteration: str | None  # the name of a hook, a block or a setting that is not as it was loaded


class _ThreadState(threading.local):
    is_within_call = False


class _HeldTensor(NamedTuple):
    """A parameter or a buffer as zoo made it. Optimizers and captured steps refer to its memory."""

    name: str
    registry: dict[str, Any]  # the module's parameters or buffers
    key: str
    tensor: Tensor | None
    data: Tensor | None

    def restore(self) -> bool:
        """Put it back in its place, and say whether that was needed."""
        replaced = self.registry.get(self.key) is not self.tensor
        self.registry[self.key] = self.tensor
        if self.tensor is None or self.data is None or _memory(self.tensor) == _memory(self.data):
            return replaced
        self.tensor.data = self.data
        return True


class ModuleWatch:
    """Watches `module` from the time that the program first asks for it. Until then it costs nothing.

    If the module `has_copy` for inference, only edits to the values of its parameters can reach that copy.
    """

    def __init__(self, module: nn.Module, has_copy: bool) -> None:
        self._module = module
        self.has_copy = has_copy
        self.is_active = False
        self._thread = _ThreadState()
        self._held: list[_HeldTensor] = []
        self._buffer_values: list[tuple[_HeldTensor, Tensor]] = []
        self._structure: dict[str, Any] = {}
        self._digest = torch.empty(0)
        self.weight_version = 0  # the model's, when the digest was made

    def start(self, weight_version: int) -> None:
        if self.is_active:
            return
        for prefix, part in self._module.named_modules(prefix="module"):
            if _has_unlisted_weights(part):
                part._parameters = _PartialParameters(part._parameters, prefix, self._thread)
            for registry in part._parameters, part._buffers:
                for key, tensor in dict.items(registry):
                    data = None if tensor is None else tensor.data
                    self._held.append(_HeldTensor(f"{prefix}.{key}", registry, key, tensor, data))
        self._structure = _structure(self._module)
        self._digest = self._digest_of_values()
        self.weight_version = weight_version
        self._keep_buffer_values()
        self.is_active = True

    @contextmanager
    def during_call(self) -> Iterator[None]:
        """Surrounds each call on the rank. Edits that cannot be followed are first undone and refused."""
        self._refuse_replaced_tensors()
        self._refuse_changed_buffers()
        self._thread.is_within_call = True
        try:
            yield
        finally:
            self._thread.is_within_call = False
            self._keep_buffer_values()

    def find_edits(self, weight_version: int) -> Edits:
        if not self.is_active:
            return Edits(False, None)
        digest = self._digest_of_values()
        # A new version has dropped all that was made from the earlier values, edited or not.
        changed_values = weight_version == self.weight_version and not torch.equal(digest, self._digest)
        self._digest = digest
        return Edits(changed_values, _first_difference(self._structure, _structure(self._module)))

    def _refuse_replaced_tensors(self) -> None:
        replaced = [held.name for held in self._held if held.restore()]
        if replaced:
            problem = f"{replaced[0]} was given another tensor, and has now got its old one back"
            raise Refusal(ValueError(f"{problem}; change it in place, or with update_weights"))

    def _refuse_changed_buffers(self) -> None:
        changed = []
        for held, values in self._buffer_values:
            assert held.data is not None
            if not torch.equal(_bits(held.data), _bits(values)):
                held.data.copy_(values)
                changed.append(held.name)
        if changed:
            problem = f"{changed[0]} is frozen, and an edit would not be saved, so its old values are back"
            raise Refusal(ValueError(f"{problem}; change weights with update_weights"))

    def _keep_buffer_values(self) -> None:
        if self.has_copy:
            buffers = [held for held in self._held if not isinstance(held.tensor, nn.Parameter)]
            self._buffer_values = [(held, held.data.clone()) for held in buffers if held.data is not None]

    def _digest_of_values(self) -> Tensor:
        """The values themselves are read, since an edit through `.data` or numpy leaves no other trace."""
        digests = [torch.empty(0, dtype=torch.int64)]
        for held in self._held:
            if held.tensor is not None and (values := own_rows(held.tensor)).numel():
                digests.append(_row_digests(values).cpu())
        return torch.cat(digests)


class _PartialParameters(dict):
    """The parameters of a module that has other weights too. torch's every walk over them calls `items`."""

    def __init__(self, parameters: dict[str, Any], name: str, thread: _ThreadState) -> None:
        super().__init__(parameters)
        self._name = name
        self._thread = thread

    def items(self) -> Any:
        if not self._thread.is_within_call:  # training itself wants only the listed ones
            raise ValueError(
                f"the weight of {self._name} is packed or frozen, so parameters() and state_dict() would "
                "lack it; use get_weight, update_weights or save, or load with trainable=True and no lora="
            )
        return super().items()


def _has_unlisted_weights(module: nn.Module) -> bool:
    if isinstance(module, Product) and module.packed is not None:
        return True
    # Under `lora=`, the base's small weights are buffers.
    return isinstance(module, Sharded) and not module.placements and bool(module._buffers)


def _memory(tensor: Tensor) -> tuple:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(_INTEGERS[tensor.itemsize])


def _row_digests(values: Tensor) -> Tensor:
    """The sum of a row's bits shows the smallest change. A weighted sum also shows swaps and signs."""
    rows = torch.atleast_2d(values).flatten(0, -2)
    bits = _bits(rows)
    weights = torch.arange(1, rows.shape[1] + 1, dtype=torch.float32, device=rows.device).sin()
    weighted_sums = rows.float() @ weights
    return torch.cat([bits.sum(1, dtype=bits.dtype).long(), _bits(weighted_sums).long()])


def _structure(network: nn.Module) -> dict[str, Any]:
    """The blocks, hooks and settings of a network, by their names."""
    structure: dict[str, Any] = {}
    for prefix, module in network.named_modules(prefix="module", remove_duplicate=False):
        structure[prefix] = (module, type(module))
        structure[f"a hook on {prefix}"] = (*module._forward_pre_hooks, *module._forward_hooks)
        for name, value in vars(module).items():
            if isinstance(value, _SETTING_TYPES) and name not in _NO_SETTINGS and not name.startswith("_"):
                structure[f"{prefix}.{name}"] = value
    return structure


def _first_difference(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    return next((name for name in before | after if before.get(name) != after.get(name)), None)
