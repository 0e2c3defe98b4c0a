"""Refuses the models for which `exact=True` cannot promise the same log-probs in every kind of call."""

from torch import nn

from zoo.blocks import Rotary, Router
from zoo.blocks.mlp import Activation
from zoo.definition.family import Family
from zoo.definition.network import Network, Task
from zoo.kernels.routing import Gate

# The `forward` of a class from one of these modules is known to be exact.
_EXACT_MODULES = ("zoo.", "parallel.", "torch.nn.modules.container", "torch.nn.modules.linear")
# torch computes other activations differently at a tensor's end than in its middle.
_EXACT_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "relu2", "sigmoid", "linear")
_EXACT_ROUTER_SCORES = ("softmax", "sigmoid", "sqrtsoftplus")


def require_exact_blocks(whole: Network, family: Family, task: Task) -> None:
    if task.name != "generate":
        raise ValueError(f"exact=True is about log-probs, so it needs task='generate', not {task.name!r}")
    if family.sees_images:
        raise ValueError(
            f"exact=True does not cover the vision tower of {family.model_type}; pass vision=False"
        )
    for name, module in whole.named_modules():
        if reason := _why_inexact(module):
            raise ValueError(f"exact=True does not cover {name}: {reason}")


def require_stable_positions(rotaries: set[Rotary], max_length: int) -> None:
    for rotary in rotaries:
        limit = rotary.stable_length
        if limit and limit < max_length:
            raise ValueError(
                f"exact=True does not cover this model's rotary past {limit} tokens, where its angles depend "
                f"on the sequence's length; pass max_length={limit}"
            )


def _why_inexact(module: nn.Module) -> str | None:
    forward_class = next(base for base in type(module).__mro__ if "forward" in vars(base))
    if not _has_exact_forward(forward_class):
        return (
            f"{forward_class.__name__} has a forward of its own. "
            "If that is exact, give the class `exact = True`"
        )
    if isinstance(module, Router) and module.routing.score not in _EXACT_ROUTER_SCORES:
        return f"no exact kernel has the score {module.routing.score!r}"
    activation = _activation_of(module)
    if isinstance(activation, str) and activation not in _EXACT_ACTIVATIONS:
        return f"no exact kernel has the activation {activation!r}"
    return None


def _has_exact_forward(module_class: type) -> bool:
    if module_class is nn.Module:  # the module only holds others, and is never called
        return True
    return module_class.__module__.startswith(_EXACT_MODULES) or bool(vars(module_class).get("exact"))


def _activation_of(module: nn.Module) -> object:
    """The name of the activation that the module itself applies, if it has one."""
    gate = vars(module).get("gate")
    if isinstance(gate, Gate):
        return gate.activation
    if isinstance(module, Activation):
        return module.name
    return vars(module).get("activation")
