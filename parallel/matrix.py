"""The local matrix product inside a parallel layer.

Kernels subclass `Matrix` for their packed and quantised weights, and the layers treat them all alike.
"""

from abc import ABC, abstractmethod
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor


class Matrix(ABC):
    """This rank's part of a weight, `[out, in]` or `[experts, out, in]`, in the form its kernels want."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The bytes of memory that the matrix holds."""

    @abstractmethod
    def dense(self) -> Tensor:
        """The weight as a plain tensor, which the caller must not change."""

    @abstractmethod
    def assign(self, weight: Tensor) -> None:
        """Take new values in place, so that captured graphs see them."""

    def for_inference(self, dtype: torch.dtype) -> "Matrix":
        """The same weight with no gradients, to multiply many inputs of `dtype` by."""
        return self

    def product(self, x: Tensor, bias: Tensor | None = None, *, precise: bool = False) -> Tensor:
        """`x @ weight.T + bias` for `x` of `[tokens, in]`, in x's dtype, or in float32 if `precise`."""
        y = F.linear(x, self.dense(), bias)
        return y.float() if precise else y

    def rows(self, ids: Tensor, first: int = 0) -> Tensor:
        """Rows `ids - first` for int64 `ids`, and zeros for those that another rank holds."""
        weight = self.dense()
        local_ids = ids - first
        is_elsewhere = (local_ids < 0) | (local_ids >= len(weight))
        rows = F.embedding(local_ids.masked_fill(is_elsewhere, 0), weight)
        return rows.masked_fill(is_elsewhere[:, None], 0)

    def routed_product(self, x: Tensor, experts: Tensor) -> Tensor:
        """Products with the chosen experts: `[tokens, k, out]` for int64 `experts` of `[tokens, k]`.

        `x` is `[tokens, in]`, or `[tokens, k, in]` when each choice has its own input. The expert -1
        stands for one that another rank holds, and gives zeros.
        """
        weight = self.dense()
        choices = experts.flatten()
        by_expert = choices.argsort(stable=True)
        choices_per_token = experts.shape[1]
        inputs = x[by_expert // choices_per_token] if x.dim() == 2 else x.flatten(0, 1)[by_expert]
        counts = torch.bincount(choices + 1, minlength=len(weight) + 1)  # the expert -1 comes first
        inputs_elsewhere, *inputs_by_expert = inputs.split(counts.tolist())

        products = [x.new_zeros(len(inputs_elsewhere), weight.shape[1])]
        for expert_inputs, expert_weight in zip(inputs_by_expert, weight.unbind(), strict=True):
            products.append(F.linear(expert_inputs, expert_weight))
        in_token_order = torch.cat(products)[by_expert.argsort()]
        return in_token_order.unflatten(0, tuple(experts.shape))

    def grouped_product(self, x: Tensor) -> Tensor:
        """`[tokens, groups, out]` for `x` of `[tokens, groups, in]`: group g is multiplied by expert g."""
        tokens, groups = x.shape[:2]
        # Only a CPU caches the indices. Its captured steps keep them alive, but a CUDA graph would not.
        make_indices = _cached_expert_indices if x.is_cpu else _expert_indices
        return self.routed_product(x, make_indices(tokens, groups, x.device))


def _expert_indices(tokens: int, experts: int, device: torch.device) -> Tensor:
    """The choices with which every token takes all experts, in order."""
    return torch.arange(experts, device=device).repeat(tokens, 1)


_cached_expert_indices = lru_cache(maxsize=8)(_expert_indices)


class DenseMatrix(Matrix):
    """A weight that is kept as a plain tensor, so that gradients flow to it."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def dense(self) -> Tensor:
        return self.weight

    def assign(self, weight: Tensor) -> None:
        self.weight.copy_(weight)

    def grouped_product(self, x: Tensor) -> Tensor:
        by_group = x.transpose(0, 1) @ self.weight.to(x.dtype).mT
        return by_group.transpose(0, 1)
