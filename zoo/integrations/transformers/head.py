"""The fused loss of a transformers language model.

The model's own forward still runs, so whatever else it does holds: masks, images, a router's loss. It runs on
a shallow copy of the model that has another `loss_function` and, to do without logits, another `lm_head`.
"""

import inspect
import math
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from zoo.kernels import fused

_TINY_LOGIT = 2.0**-40  # so close to zero that a soft cap leaves it as it is


def language_model_forward(original: Callable[..., Any], require_logits: bool) -> Callable[..., Any]:
    """A forward that computes the usual causal loss with a fused kernel. Any other call is unchanged."""
    signature = inspect.signature(original)

    @wraps(original)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        from transformers.loss.loss_utils import ForCausalLMLoss

        labels = signature.bind(self, *args, **kwargs).arguments.get("labels")
        if labels is None or self.loss_function is not ForCausalLMLoss:
            return original(self, *args, **kwargs)
        if require_logits or not self.training or not _can_bypass(self.lm_head):
            model = _copy_with(self, _loss_function=_loss_from_logits)
            return original(model, *args, **kwargs)
        head = _DeferredHead(self.lm_head)
        model = _copy_with(self, lm_head=head, _loss_function=head.loss)
        return _without_logits(original(model, *args, **kwargs), head.probe_logits)

    return forward


def _without_logits(output: Any, logits: Tensor) -> Any:
    """`output` is a tuple, whose order must be kept, or one of transformers' output classes."""
    if isinstance(output, tuple):
        return tuple(None if item is logits else item for item in output)
    fields = {name: value for name, value in output.items() if name != "logits"}
    return type(output)(**fields)


def _copy_with(model: nn.Module, **attributes: Any) -> nn.Module:
    """A shallow copy, which shares the model's weights and submodules, but for these attributes."""
    copy = object.__new__(type(model))
    vars(copy).update(vars(model), **attributes)
    return copy


def _can_bypass(head: nn.Module) -> bool:
    """Whether the fused loss may use the head's weight in place of calling it. It warns if not."""
    hooks = head._forward_pre_hooks, head._forward_hooks, head._backward_pre_hooks, head._backward_hooks
    if type(head) is nn.Linear and "forward" not in vars(head) and not any(hooks):
        return True
    warnings.warn("lm_head has an adapter, a hook or quantised weights, so its logits are kept", stacklevel=1)
    return False


class _DeferredHead:
    """Stands in for `lm_head`, and keeps its input for the loss, which computes the logits in chunks.

    A model may scale and cap its logits, in ways that differ by family and by release of transformers. So
    this head returns just two probes, a tiny logit and an infinite one. When they reach the loss, the first
    shows the scale and the second the cap.
    """

    hidden: Tensor
    probe_logits: Tensor  # as the model passed them to the loss

    def __init__(self, linear: nn.Linear) -> None:
        self.linear = linear

    def __call__(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return torch.tensor([_TINY_LOGIT, math.inf], dtype=torch.float64, device="cpu")

    def loss(self, logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        self.probe_logits = logits
        scaled_tiny_logit, capped_infinity = logits.tolist()
        scale = scaled_tiny_logit / _TINY_LOGIT
        soft_cap = capped_infinity if capped_infinity < math.inf else None

        weight = self.linear.weight
        device = weight.device
        hidden = self.hidden.flatten(0, -2)
        if torch.is_autocast_enabled(device.type):
            hidden = hidden.to(torch.get_autocast_dtype(device.type))
        targets, divisor = _targets_and_divisor(labels, device, options)
        total = fused.linear_cross_entropy(
            hidden.to(device), weight, targets, bias=self.linear.bias, scale=scale, soft_cap=soft_cap
        )
        return total / divisor


def _loss_from_logits(logits: Tensor, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
    targets, divisor = _targets_and_divisor(labels, logits.device, options)
    return fused.cross_entropy(logits.flatten(0, -2), targets).sum() / divisor


def _targets_and_divisor(
    labels: Tensor, device: torch.device, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """Each token's target, or -1 if it has none, and what the summed loss is divided by.

    `options` are the keyword arguments of transformers' `ForCausalLMLoss`.
    """
    ignore_index = options.get("ignore_index", -100)
    shifted_labels = options.get("shift_labels")
    if shifted_labels is None:
        shifted_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shifted_labels.flatten().to(device)
    is_counted = targets != ignore_index
    negative_labels = targets[is_counted & (targets < 0)]
    if len(negative_labels):
        label = int(negative_labels[0])
        raise ValueError(f"the label {label} is negative, but only {ignore_index} masks a token")
    divisor = options.get("num_items_in_batch")
    if divisor is None:
        divisor = is_counted.sum()
    return targets.where(is_counted, -1), torch.as_tensor(divisor, device=device)
