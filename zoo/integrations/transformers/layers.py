"""Fused forwards for transformers' norms, MLPs and attention, each made from the `original` it replaces."""

import inspect
from collections.abc import Callable
from functools import cache, partial, update_wrapper, wraps
from types import CellType, FunctionType
from typing import Any

from torch import Tensor, nn

from zoo.kernels import fused

Forward = Callable[..., Any]

_ROTARY_FUNCTION = "apply_rotary_pos_emb"
# By the name of the activation's class.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


def activation_name(mlp: nn.Module) -> str | None:
    """What zoo's kernels call an MLP's activation, or None if it has no fused form."""
    activation = getattr(mlp, "act_fn", getattr(mlp, "activation_fn", None))
    return _ACTIVATIONS.get(type(activation).__name__)


def rms_norm_forward(original: Forward, offset: float) -> Forward:
    @wraps(original)
    def forward(self: Any, hidden_states: Tensor) -> Tensor:
        eps = self.variance_epsilon if hasattr(self, "variance_epsilon") else self.eps
        rows = hidden_states.flatten(0, -2)
        return fused.rms_norm(rows, self.weight, eps, offset).view_as(hidden_states)

    return forward


def gated_mlp_forward(original: Forward) -> Forward:
    @wraps(original)
    def forward(self: Any, x: Tensor) -> Tensor:
        if hasattr(self, "gate_up_proj"):
            gated = apply_gate(self, self.gate_up_proj(x))
        else:
            gated = apply_gate(self, self.gate_proj(x), self.up_proj(x))
        return self.down_proj(gated)

    return forward


def apply_gate(mlp: nn.Module, gate: Tensor, up: Tensor | None = None) -> Tensor:
    """The activated `gate` times `up`. Without `up`, `gate` holds the two side by side."""
    return fused.gated(gate, str(activation_name(mlp)), up)


@cache
def attention_forward(original: Forward, interleaved: bool) -> Forward | None:
    """The original's own code, with the fused rotary in place of the one in its module.

    Returns None for an attention that calls no such rotary.
    """
    global_names = inspect.unwrap(original).__code__.co_names
    if _ROTARY_FUNCTION not in global_names:
        return None
    return _with_globals(original, {_ROTARY_FUNCTION: partial(_apply_rotary, interleaved=interleaved)})


def _with_globals(function: Any, replacements: dict[str, Any]) -> Forward:
    """A copy of `function`, and of its decorators, that sees other values for some global names."""
    namespace = function.__globals__
    closure = function.__closure__
    wrapped = getattr(function, "__wrapped__", None)
    if wrapped is None:
        namespace = namespace | replacements
    else:
        # A decorator's wrapper holds the function that it wraps in its closure.
        wrapped_copy = CellType(_with_globals(wrapped, replacements))
        closure = tuple(wrapped_copy if cell.cell_contents is wrapped else cell for cell in closure)
    copy = FunctionType(function.__code__, namespace, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    return update_wrapper(copy, function)


def _apply_rotary(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """Takes transformers' layouts, and gives the kernel all tokens on one flat axis.

    `q` and `k` are `[batch, heads, length, head size]`. `cos` and `sin` are
    `[batch or 1, length, 2 * pairs]`, in two equal halves.
    """
    batch, _, length, _ = q.shape

    def flat_half(table: Tensor) -> Tensor:
        half = table.chunk(2, dim=-1)[0].float()
        return half.expand(batch, -1, -1).flatten(0, 1)

    flat_cos = flat_half(cos)
    flat_sin = flat_half(sin)

    def rotate(heads: Tensor) -> Tensor:
        flat = heads.transpose(1, 2).flatten(0, 1)
        rotated = fused.rotate(flat, flat_cos, flat_sin, interleaved)
        return rotated.unflatten(0, (batch, length)).transpose(1, 2)

    return rotate(q), rotate(k)
