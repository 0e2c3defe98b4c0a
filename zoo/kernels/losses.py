"""Cross-entropy, and a head that gives log-probs without holding `[tokens, vocabulary]`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from parallel.communicator import Communicator
from zoo.kernels.autograd.operation import Inputs, refuse_second_derivatives, unit_stride, with_backward
from zoo.kernels.backend import kernels_for
from zoo.kernels.interface import Kernels
from zoo.kernels.products import matmul
from zoo.kernels.softmax import Softmax, temperatures_for

# Tokens whose logits are held at once. Every chunk costs a pass over the weight's gradient.
CPU_LOSS_TOKENS = 512
GPU_LOSS_TOKENS = 2048
_CPU_WEIGHT_ROWS, _GPU_WEIGHT_ROWS = 2048, 16384  # rows of that gradient made at once
_FAR_BELOW = -1e30  # finite, so that zero times it is not NaN


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Each token's float32 loss for `[tokens, vocabulary]`, with no float32 copy. Negative targets give 0."""
    _check_targets(targets, len(logits), logits.shape[1])
    kernels = kernels_for(logits)
    targets = targets.long().contiguous()
    logits = unit_stride(logits)

    def forward(logits: Tensor) -> tuple[Tensor, Tensor]:
        softmax = kernels.softmax(logits)
        logprobs = softmax.logprobs(logits.gather(1, targets.clamp(min=0)[:, None]))
        return logprobs[:, 0].neg().masked_fill_(targets < 0, 0), _tempered(softmax, 1.0)

    def backward(grad: Tensor, _: None, logits: Tensor, softmax: Tensor) -> Inputs:
        out = logits.new_empty(logits.shape)
        grad = grad.neg().masked_fill_(targets < 0, 0)
        kernels.logit_gradient(logits, targets, 1.0, None, softmax, grad, None, out)
        return [out]

    return with_backward(forward, [logits], backward, lambda _, softmax: (logits, softmax))[0]


def _check_targets(targets: Tensor, tokens: int, vocabulary: int) -> None:
    if targets.shape != (tokens,):
        raise ValueError(f"{tokens} tokens need as many targets, not a shape of {tuple(targets.shape)}")
    if tokens and (largest := int(targets.max())) >= vocabulary:
        raise ValueError(f"the target {largest} is outside the vocabulary of {vocabulary}")


def _tempered(softmax: Softmax, temperature: float) -> Tensor:
    """The `[3, rows]` form of a softmax that `Kernels.logit_gradient` takes."""
    entropy = softmax.log_total if softmax.entropy is None else softmax.entropy
    return torch.stack([softmax.top / temperature, softmax.log_total, entropy])


@dataclass(frozen=True)
class Head:
    """The logits `soft_cap(scale * products(hidden)) / temperature`, for the vocabulary from `first_row` on.

    `products` are those of inference, and the gradients are those of `hidden @ weight.T + bias`. The other
    ranks of `tp` hold the rest of the vocabulary. Given all their `sizes`, the softmax takes whole rows, as
    in generation, and so has the same bits at every tp. A negative target gives zeros and no gradient.
    """

    kernels: Kernels
    products: Callable[[Tensor], Tensor]
    weight: Tensor
    bias: Tensor | None
    first_row: int
    tp: Communicator
    scale: float = 1.0
    soft_cap: float | None = None
    temperature: float = 1.0
    sizes: Sequence[int] | None = None

    def check(self, targets: Tensor, tokens: int) -> None:
        if not 0 < self.temperature < torch.inf:
            raise ValueError(f"the temperature must be positive and finite, not {self.temperature}")
        end = self.first_row + len(self.weight)
        if self.tp.size > 1:
            end = int(self.tp.all_reduce(self.weight.new_full((1,), end, dtype=torch.float32), "max"))
        _check_targets(targets, tokens, end)

    def logprobs(self, hidden: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        """The log-probs of `[tokens, count]` targets, and each token's entropy if that is asked for."""
        kept = (targets[:, 0] >= 0).nonzero()[:, 0]
        states = hidden.index_select(0, kept)
        ids = targets[kept].long()
        wanted = [x is not None and x.requires_grad for x in (hidden, self.weight, self.bias)]

        def forward(states: Tensor, *_: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
            logprobs = states.new_empty(ids.shape, dtype=torch.float32)
            softmax = logprobs.new_empty(3, len(ids))
            for tokens, raw in self._chunks(states):
                logprobs[tokens], softmax[:, tokens] = self._softmax(raw, ids[tokens], entropy)
            return logprobs, softmax[2].clone(), softmax

        def backward(grad: Tensor | None, grad_entropy: Tensor | None, _: None, *saved: Tensor) -> Inputs:
            states, weight, softmax = saved
            grad = softmax.new_zeros(ids.shape) if grad is None else grad
            sums = _Gradients(states, weight, wanted)
            for tokens, raw in self._chunks(states):
                grads = grad[tokens], None if grad_entropy is None else grad_entropy[tokens]
                sums.add(tokens, self._gradient(raw, ids[tokens], softmax[:, tokens], *grads, states.dtype))
            return sums.grads

        def keep(_logprobs: Tensor, _entropies: Tensor, softmax: Tensor) -> Inputs:
            return states, self.weight, softmax

        def for_all_tokens(x: Tensor) -> Tensor:
            return x.new_zeros(len(targets), *x.shape[1:]).index_copy(0, kept, x)

        inputs = states, self.weight, self.bias
        logprobs, entropies, _ = with_backward(forward, inputs, backward, keep)
        return for_all_tokens(logprobs), for_all_tokens(entropies)

    def cross_entropy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        """Minus the sum of the targets' log-probs. It makes its gradients at once, which saves a product."""
        kept = (targets >= 0).nonzero()[:, 0]
        inputs = hidden.index_select(0, kept), self.weight, self.bias
        return _SummedLoss.apply(*inputs, targets[kept, None].long(), self, torch.is_grad_enabled())

    def _chunks(self, hidden: Tensor) -> Iterator[tuple[slice, Tensor]]:
        step = CPU_LOSS_TOKENS if hidden.is_cpu else GPU_LOSS_TOKENS
        for start in range(0, len(hidden), step):
            tokens = slice(start, start + step)
            yield tokens, self.products(hidden[tokens])

    def _softmax(self, raw: Tensor, targets: Tensor, entropy: bool) -> tuple[Tensor, Tensor]:
        """The targets' log-probs, and what their gradients need."""
        kernels = self.kernels
        tp = self.tp
        temperatures = temperatures_for(raw, self.temperature)
        logits = raw if self.scale == 1 else kernels.scale(raw, self.scale)
        if self.soft_cap:
            logits = kernels.soft_cap(logits, self.soft_cap)
        if tp.size == 1 or self.sizes:
            if self.sizes and tp.size > 1:
                logits = tp.all_gather(logits, self.sizes)
            softmax = kernels.softmax(logits, temperatures, entropy)
            picked = logits.gather(1, targets - (0 if self.sizes else self.first_row))
        else:
            if not logits.shape[1]:  # this rank holds none of the vocabulary
                logits = logits.new_full((len(logits), 1), _FAR_BELOW)
            columns, is_local = self._columns(targets)
            picked = logits.gather(1, columns).masked_fill_(~is_local, -torch.inf)
            softmax, picked = self._joined(kernels.softmax(logits, temperatures, entropy), picked)
        return softmax.logprobs(picked), _tempered(softmax, self.temperature)

    def _joined(self, local: Softmax, picked: Tensor) -> tuple[Softmax, Tensor]:
        """The softmax over all ranks, and the targets' logits from whichever has them."""
        largest = self.tp.all_reduce(torch.cat([local.top[:, None], picked], 1), "max")
        shift = ((local.top - largest[:, 0]) / self.temperature).clamp_(min=_FAR_BELOW)
        mean = shift if local.entropy is None else local.log_total - local.entropy + shift
        local_total = (local.log_total + shift).exp()
        total, moment = self.tp.all_reduce(torch.stack([torch.ones_like(mean), mean]) * local_total)
        log_total = total.log().clamp_(min=0)
        joined = local._replace(top=largest[:, 0], log_total=log_total, entropy=log_total - moment / total)
        return joined, largest[:, 1:]

    def _columns(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Indices that are safe to gather with, and which of them are the targets themselves."""
        local = targets - self.first_row
        return local.clamp(0, max(len(self.weight) - 1, 0)), (local >= 0) & (local < len(self.weight))

    def _gradient(
        self,
        raw: Tensor,
        targets: Tensor,
        softmax: Tensor,
        grad: Tensor,
        grad_entropy: Tensor | None,
        dtype: torch.dtype,
    ) -> Tensor:
        scale = self.scale / self.temperature
        cap = self.soft_cap and self.soft_cap / self.temperature
        has_several = targets.shape[1] > 1
        out = raw.new_empty(raw.shape, dtype=raw.dtype if has_several else dtype)
        if not raw.shape[1]:
            return out.to(dtype)
        # The kernel takes one target for each token. With several, it gets none, and they are added below.
        target = torch.full_like(targets[:, 0], -1) if has_several else targets[:, 0] - self.first_row
        self.kernels.logit_gradient(raw, target, scale, cap, softmax, grad.sum(1), grad_entropy, out)
        if has_several:
            columns, is_local = self._columns(targets)
            slopes = 1 - (raw.gather(1, columns) * (scale / cap)).tanh().square() if cap else 1
            out.scatter_add_(1, columns, grad * is_local * slopes * scale)
        return out.to(dtype)


class _Gradients:
    """Sums the `wanted` gradients of the hidden states, the weight and the bias, a chunk at a time."""

    def __init__(self, hidden: Tensor, weight: Tensor, wanted: Sequence[bool]) -> None:
        self.hidden = hidden
        self.weight = weight.to(hidden.dtype)
        self.grads = (
            hidden.new_empty(hidden.shape) if wanted[0] else None,
            weight.new_zeros(weight.shape, dtype=torch.float32) if wanted[1] else None,
            weight.new_zeros(len(weight), dtype=torch.float32) if wanted[2] else None,
        )

    def add(self, tokens: slice, grad: Tensor) -> None:
        grad_hidden, grad_weight, grad_bias = self.grads
        if grad_hidden is not None:
            matmul(grad, self.weight, out=grad_hidden[tokens])
        if grad_bias is not None:
            grad_bias += grad.sum(0, dtype=torch.float32)
        if grad_weight is not None:
            step = _CPU_WEIGHT_ROWS if grad.is_cpu else _GPU_WEIGHT_ROWS
            for total, part in zip(grad_weight.split(step), grad.T.split(step), strict=True):
                total += matmul(part, self.hidden[tokens])


class _SummedLoss(torch.autograd.Function):
    """The gradients are those of the plain sum until the backward pass, lest they underflow in float16."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, _: Tensor | None, targets: Tensor, head: Head, learns: bool
    ) -> Tensor:
        wanted = [learns and needed for needed in ctx.needs_input_grad]
        sums = _Gradients(hidden, weight, wanted)
        loss = hidden.new_zeros((), dtype=torch.float32)
        with torch.autocast(hidden.device.type, enabled=False):
            for tokens, raw in head._chunks(hidden):
                logprobs, softmax = head._softmax(raw, targets[tokens], entropy=False)
                loss -= logprobs.sum()
                if any(wanted):
                    grad = torch.full_like(logprobs, -1)
                    sums.add(tokens, head._gradient(raw, targets[tokens], softmax, grad, None, hidden.dtype))
        ctx.save_for_backward(*sums.grads)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives()
        # With an axis, the factor keeps its float32 in the product.
        grads = [None if x is None else x * grad[None] for x in ctx.saved_tensors]
        return *grads, None, None, None
