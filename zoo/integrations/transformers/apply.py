"""Which modules of a transformers model get which replacement."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any, NoReturn, TypeVar
from weakref import WeakSet

from torch import nn

from zoo.integrations.transformers import head, layers

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class PatchedFamily:
    norm_offset: float = 0.0
    interleaved: bool = False


# By the name of the package in `transformers.models`.
FAMILIES = {
    **dict.fromkeys(
        ["granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3"], PatchedFamily()
    ),
    **dict.fromkeys(["llava", "mllama", "paligemma", "qwen2_5_vl", "qwen2_vl"], PatchedFamily()),
    **dict.fromkeys(["gemma", "gemma2", "gemma3"], PatchedFamily(norm_offset=1.0)),
    "glm4": PatchedFamily(interleaved=True),
}
_installed: WeakSet[Any] = WeakSet()


def apply_kernels(model: Model, require_logits: bool = False) -> Model:
    """Put the fused kernels into this one transformers model, which may be wrapped by PEFT, and return it.

    A training step with labels then returns no logits, unless `require_logits`.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"apply_kernels takes a transformers model, not a {type(model).__name__}")
    outermost = next((module for module in model.modules() if _package(module)), None)
    if outermost is None or _package(outermost) not in FAMILIES:
        name, known = type(model if outermost is None else outermost).__name__, ", ".join(sorted(FAMILIES))
        warnings.warn(f"{name} is unchanged, for apply_kernels supports only {known}", stacklevel=2)
        return model
    outermost._replicate_for_data_parallel = MethodType(_replicate_for_data_parallel, outermost)  # type: ignore[method-assign]
    wrapped = set()
    for module in model.modules():
        family = FAMILIES.get(_package(module))
        if family is None:
            continue
        if hasattr(module, "_apply_gate") and layers.activation(module):
            vars(module)["_apply_gate"] = partial(layers.apply_gate, module)  # of a mixture of experts
        forward = _forward_for(module, family, require_logits)
        if forward is not None and not _install(module, forward):
            wrapped.add(type(module).__name__)
    if wrapped:
        names = ", ".join(sorted(wrapped))
        warnings.warn(f"{names}: left unfused, for something else has replaced its forward", stacklevel=2)
    return model


def _replicate_for_data_parallel(model: nn.Module) -> NoReturn:
    """Stands for torch's method of this name. A replica's fused forward would call the original."""
    raise ValueError(
        "a model with apply_kernels cannot run under nn.DataParallel, which a Trainer uses on several GPUs; "
        "start it with torchrun or accelerate launch, or set CUDA_VISIBLE_DEVICES to one GPU"
    )


def _package(module: nn.Module) -> str:
    """The family that defines the module's forward. A subclass with a forward of its own has none."""
    parts = (getattr(type(module).forward, "__module__", None) or "").split(".")
    return parts[2] if parts[:2] == ["transformers", "models"] else ""


def _forward_for(module: nn.Module, family: PatchedFamily, require_logits: bool) -> Callable[..., Any] | None:
    original = type(module).forward
    name = original.__qualname__.partition(".")[0]
    if name.endswith("RMSNorm"):
        return layers.rms_norm(original, family.norm_offset)
    if name.endswith("MLP") and hasattr(module, "down_proj") and layers.activation(module):
        return layers.gated_mlp(original)
    if name.endswith("Attention"):
        return layers.attention(original, family.interleaved)
    if name.endswith(("ForCausalLM", "ForConditionalGeneration")):
        return head.language_model(original, require_logits)
    return None


def _install(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Set the instance's forward, unless that would drop another library's. A copy binds it to itself."""
    slot = "_old_forward" if hasattr(module, "_old_forward") else "forward"  # inside accelerate's device hook
    current = getattr(getattr(module, slot), "__func__", None)
    if current is not type(module).forward and current not in _installed:
        return False
    _installed.add(forward)
    setattr(module, slot, MethodType(forward, module))
    return True
