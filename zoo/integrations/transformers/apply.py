"""Which modules of a transformers model get which replacement."""

import warnings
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
    """How a family's layers differ from Llama's."""

    norm_offset: float = 0.0  # added to a norm's weight
    interleaved: bool = False  # rotary turns neighbouring values together, and not the two halves of a head


_LIKE_LLAMA = (
    *("granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3"),
    *("llava", "mllama", "paligemma", "qwen2_5_vl", "qwen2_vl"),
)
# By the name of the package in `transformers.models`.
FAMILIES = {
    **dict.fromkeys(_LIKE_LLAMA, PatchedFamily()),
    **dict.fromkeys(("gemma", "gemma2", "gemma3"), PatchedFamily(norm_offset=1.0)),
    "glm4": PatchedFamily(interleaved=True),
}
# A later call may replace these forwards, but not those that another library has set.
_installed_forwards: WeakSet[Any] = WeakSet()


def apply_kernels(model: Model, require_logits: bool = False) -> Model:
    """Put the fused kernels into this one transformers model, which may be wrapped by PEFT, and return it.

    A training step with labels then returns no logits, unless `require_logits`.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"apply_kernels takes a transformers model, not a {type(model).__name__}")
    # The outermost module that transformers defines, inside any wrappers.
    inner_model = next((module for module in model.modules() if _package_of(module)), model)
    if _package_of(inner_model) not in FAMILIES:
        name = type(inner_model).__name__
        supported = ", ".join(sorted(FAMILIES))
        warnings.warn(f"{name} is unchanged, for apply_kernels supports only {supported}", stacklevel=2)
        return model
    inner_model._replicate_for_data_parallel = MethodType(_replicate_for_data_parallel, inner_model)  # type: ignore[method-assign]

    unfused_classes = set()
    for module in model.modules():
        family = FAMILIES.get(_package_of(module))
        if family is None:
            continue
        has_gated_experts = hasattr(module, "_apply_gate") and layers.activation_name(module)
        if has_gated_experts:
            vars(module)["_apply_gate"] = partial(layers.apply_gate, module)
        forward = _fused_forward(module, family, require_logits)
        if forward is None:
            continue
        if _has_foreign_forward(module):
            unfused_classes.add(type(module).__name__)
        else:
            _install(module, forward)
    if unfused_classes:
        names = ", ".join(sorted(unfused_classes))
        warnings.warn(f"{names}: left unfused, for something else has replaced its forward", stacklevel=2)
    return model


def _replicate_for_data_parallel(model: nn.Module) -> NoReturn:
    """Refuses `nn.DataParallel`, whose replicas would keep fused forwards that are bound to the original.

    It must have the name of the method that it replaces, because pickle looks a method up by its name.
    """
    raise ValueError(
        "a model with apply_kernels cannot run under nn.DataParallel, which a Trainer uses on several GPUs; "
        "start it with torchrun or accelerate launch, or set CUDA_VISIBLE_DEVICES to one GPU"
    )


def _package_of(module: nn.Module) -> str:
    """The package in `transformers.models` that defines the module's forward, such as "llama".

    It is "" for any other module, including a user's subclass with a forward of its own.
    """
    defined_in = getattr(type(module).forward, "__module__", None) or ""
    parts = defined_in.split(".")
    return parts[2] if parts[:2] == ["transformers", "models"] else ""


def _fused_forward(module: nn.Module, family: PatchedFamily, require_logits: bool) -> layers.Forward | None:
    original = type(module).forward
    class_name = original.__qualname__.partition(".")[0]
    if class_name.endswith("RMSNorm"):
        return layers.rms_norm_forward(original, family.norm_offset)
    if class_name.endswith("MLP") and hasattr(module, "down_proj") and layers.activation_name(module):
        return layers.gated_mlp_forward(original)
    if class_name.endswith("Attention"):
        return layers.attention_forward(original, family.interleaved)
    if class_name.endswith(("ForCausalLM", "ForConditionalGeneration")):
        return head.language_model_forward(original, require_logits)
    return None


def _forward_attribute(module: nn.Module) -> str:
    """accelerate's device hook wraps `forward`, and keeps the real one as `_old_forward`."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def _has_foreign_forward(module: nn.Module) -> bool:
    """Whether something other than `apply_kernels` has replaced the forward of this instance."""
    method = getattr(module, _forward_attribute(module))
    function = getattr(method, "__func__", None)
    return function is not type(module).forward and function not in _installed_forwards


def _install(module: nn.Module, forward: layers.Forward) -> None:
    """The forward is set as a bound method, so that `copy.deepcopy` binds it to the module's copy."""
    _installed_forwards.add(forward)
    setattr(module, _forward_attribute(module), MethodType(forward, module))
