"""Keeps `parameters()` and `state_dict()` from silently leaving out weights that are packed or frozen."""

import threading
from typing import Any

from torch import nn

from parallel.layers import Product
from parallel.placement import Sharded


class CallState(threading.local):
    """Whether the present thread is within one of zoo's own calls on the rank."""

    is_within_call = False


class _PartialParameters(dict):
    """The parameters of a module that has other weights too. torch always lists them with `items`."""

    def __init__(self, parameters: dict[str, Any], module_name: str, call_state: CallState) -> None:
        super().__init__(parameters)
        self._module_name = module_name
        self._call_state = call_state

    def items(self) -> Any:
        # zoo's own training wants only the parameters, so it may list them.
        if not self._call_state.is_within_call:
            raise ValueError(
                f"the weight of {self._module_name} is packed or frozen, so parameters() and state_dict() "
                "would lack it; use get_weight, update_weights or save, or load with trainable=True and no "
                "lora="
            )
        return super().items()


def guard_parameters(module: nn.Module, name: str, call_state: CallState) -> None:
    """If some of the module's weights are not parameters, refuse the program's attempts to list them."""
    is_packed = isinstance(module, Product) and module.packed is not None
    # Under `lora=`, the base's small weights are buffers.
    is_frozen = isinstance(module, Sharded) and not module.placements and bool(module._buffers)
    if is_packed or is_frozen:
        module._parameters = _PartialParameters(module._parameters, name, call_state)
