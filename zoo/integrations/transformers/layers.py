"""Fused forwards for transformers' norms, MLPs and attention, each made from the `original` it replaces."""

import inspect
from collections.abc import Callable
from functools import cache, partial, update_wrapper, wraps
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from zoo.kernels import fused

Forward = Callable[..., Any]

_ROTARY = "apply_rotary_pos_emb"
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def activation(mlp: nn.Module) -> str | None:
    """The name of an MLP's activation, if it has a fused form."""
    return _ACTIVATIONS.get(type(getattr(mlp, "act_fn", getattr(mlp, "activation_fn", None))).__name__)


def rms_norm(original: Forward, offset: float) -> Forward:
    @wraps(original)
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        eps = self.variance_epsilon if hasattr(self, "variance_epsilon") else self.eps
        return fused.rms_norm(hidden_states.flatten(0, -2), self.weight, eps, offset).view_as(hidden_states)

    return forward


def gated_mlp(original: Forward) -> Forward:
    @wraps(original)
    def forward(self: Any, x: Tensor) -> Tensor:
        if hasattr(self, "gate_up_proj"):
            return self.down_proj(apply_gate(self, self.gate_up_proj(x)))
        return self.down_proj(apply_gate(self, self.gate_proj(x), self.up_proj(x)))

    return forward


def apply_gate(mlp: nn.Module, gate: Tensor, up: Tensor | None = None) -> Tensor:
    return fused.gated(gate, str(activation(mlp)), up)


@cache
def attention(original: Forward, interleaved: bool) -> Forward | None:
    """The original's own code, finding our rotary where it looks for its module's."""
    if _ROTARY not in inspect.unwrap(original).__code__.co_names:
        return None
    return _with_globals(original, {_ROTARY: partial(_rotary, interleaved=interleaved)})


def _with_globals(function: Any, names: dict[str, Any]) -> Forward:
    """A copy of `function`, and of its decorators, that sees other values for some global names."""
    scope, closure = function.__globals__, function.__closure__
    if inner := getattr(function, "__wrapped__", None):
        cells = (CellType(_with_globals(inner, names)) if c.cell_contents is inner else c for c in closure)
        closure = tuple(cells)
    else:
        scope = scope | names
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, ...]:
    """For `[batch, heads, length, width]`, and `[batch or 1, length, 2 * pairs]` whose halves are equal."""
    batch, _, length, _ = q.shape
    cos, sin = (x.chunk(2, -1)[0].float().expand(batch, -1, -1).flatten(0, 1) for x in (cos, sin))
    rotated = (fused.rotate(x.transpose(1, 2).flatten(0, 1), cos, sin, interleaved) for x in (q, k))
    return tuple(x.unflatten(0, (batch, length)).transpose(1, 2) for x in rotated)
