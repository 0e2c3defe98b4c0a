"""The gradients of products with each token's chosen experts, and of the steps around them."""

from collections.abc import Iterator

import torch
from torch import Tensor

from zoo.kernels.products import is_native, matmul
from zoo.kernels.routing import Gate


def routed_product(x: Tensor, weight: Tensor, experts: Tensor) -> Tensor:
    """As `Matrix.routed_product`. Experts are cast to x's dtype one at a time, while in the cache."""
    out = x.new_zeros(*experts.shape, weight.shape[1])
    for expert, group, inputs in _by_expert(x, experts, len(weight)):
        if len(group):
            out.flatten(0, 1)[group] = matmul(inputs, weight[expert].T.to(x.dtype))
    return out


def routed_weight_gradient(grad: Tensor, x: Tensor, experts: Tensor, count: int) -> Tensor:
    """The float32 gradient of the `[count, out, in]` weight of `routed_product`."""
    grad = grad.flatten(0, 1)
    out = x.new_empty(count, grad.shape[-1], x.shape[-1], dtype=torch.float32)
    for expert, group, inputs in _by_expert(x, experts, count):
        if x.dtype != out.dtype and is_native(x.dtype):
            out[expert] = grad[group].T @ inputs
        else:
            torch.mm(grad[group].T.float(), inputs.float(), out=out[expert])
    return out


def _by_expert(x: Tensor, experts: Tensor, count: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Each expert, with the numbers of its choices and their inputs."""
    chosen = experts.flatten()
    sizes = torch.bincount(chosen + 1, minlength=count + 1).tolist()
    _, *groups = chosen.argsort(stable=True).split(sizes)  # the first group is the expert -1's
    choices_per_row = experts.shape[1] if x.dim() == 2 else 1
    x = x.flatten(0, -2)
    for expert, group in enumerate(groups):
        yield expert, group, x.index_select(0, group // choices_per_row)


def gated_by_backward(grad: Tensor, gate_up: Tensor, gate: Gate) -> Tensor:
    with torch.enable_grad():
        gate_up = gate_up.detach().requires_grad_()
        return torch.autograd.grad(gate(gate_up), gate_up, grad)[0]


def combine_backward(grad: Tensor, outputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `outputs` and `weights`."""
    grad = grad.float()[:, None]
    return (grad * weights[..., None]).to(outputs.dtype), (grad * outputs).sum(-1).to(weights.dtype)
