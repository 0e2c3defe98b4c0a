"""Choosing experts in one launch, where torch takes from five to fifteen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from zoo.kernels.routing import Routing
from zoo.kernels.triton.common import launch, load_float, program

SCORES = ("softmax", "sigmoid")
_BLOCK = 512


def select_experts(
    logits: Tensor, routing: Routing, correction: Tensor | None, scales: Tensor | None
) -> tuple[Tensor, Tensor]:
    tokens, count = logits.shape
    weights = logits.new_empty((tokens, routing.chosen), dtype=torch.float32)
    experts = torch.empty_like(weights, dtype=torch.int64)
    groups, kept = (routing.groups, routing.kept_groups) if routing.kept_groups < routing.groups else (1, 1)
    per_expert = [None if x is None else x.contiguous() for x in (correction, scales)]
    numbers = float(routing.eps) if routing.normalize else None, float(routing.scale)
    sizes = {"GROUPS": groups, "SIZE": count // groups, "CHOSEN": routing.chosen}
    sizes |= {f"{name}_BLOCK": triton.next_power_of_2(size) for name, size in sizes.items()}
    options = {"KEPT": kept, "SOFTMAX": routing.score == "softmax", "num_warps": 1}
    launch(
        _select,
        (tokens,),
        logits,
        logits.stride(0),
        *per_expert,
        *numbers,
        weights,
        experts,
        **sizes,
        **options,
    )
    return weights, experts


def local_experts(experts: Tensor, local_ids: range) -> Tensor:
    out = experts.new_empty(experts.shape)
    count = experts.numel()
    arguments = experts.contiguous(), out, count, local_ids.start, len(local_ids)
    launch(_localize, (triton.cdiv(count, _BLOCK),), *arguments, BLOCK=_BLOCK)
    return out


@triton.jit
def _best(merits, ids, allowed, axis: tl.constexpr):
    """The largest allowed merit, and the first id that has it."""
    top = tl.max(tl.where(allowed, merits, float("-inf")), axis, keep_dims=True)
    return top, tl.min(tl.where(allowed & (merits == top), ids, 2**30), axis, keep_dims=True)


@triton.jit
def _ordered(merits):
    """NaN counts as the largest, as in torch. So a row of NaN, too, chooses experts that exist."""
    return tl.where(merits == merits, merits, float("inf"))


@triton.jit
def _select(
    logits, stride, correction, scales, eps, scale, weights, experts,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, CHOSEN: tl.constexpr, GROUPS_BLOCK: tl.constexpr,
    SIZE_BLOCK: tl.constexpr, CHOSEN_BLOCK: tl.constexpr, KEPT: tl.constexpr, SOFTMAX: tl.constexpr,
):  # fmt: skip
    token = program(0)
    group = tl.arange(0, GROUPS_BLOCK)[:, None]
    member = tl.arange(0, SIZE_BLOCK)[None, :]
    ids = group * SIZE + member
    allowed = (group < GROUPS) & (member < SIZE)
    x = tl.load(logits + token * stride + ids, allowed, other=float("-inf")).to(tl.float32)
    if SOFTMAX:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    else:
        scores = tl.sigmoid(x)
    merits = scores
    if correction is not None:
        merits += load_float(correction + ids, allowed)
    merits = _ordered(merits)
    if GROUPS > 1:
        first, its_id = _best(merits, ids, allowed, 1)
        second, _ = _best(merits, ids, allowed & (ids != its_id), 1)
        worth = _ordered(first + second)
        left = group < GROUPS
        for _round in range(KEPT):
            left &= group != _best(worth, group, left, 0)[1]
        allowed &= ~left

    place = tl.arange(0, CHOSEN_BLOCK)
    chosen = tl.zeros_like(place)
    weight = tl.zeros((CHOSEN_BLOCK,), tl.float32)
    for choice in range(CHOSEN):
        top = tl.max(tl.where(allowed, merits, float("-inf")))
        expert = tl.min(tl.where(allowed & (merits == top), ids, 2**30))
        taken = allowed & (ids == expert)
        chosen = tl.where(place == choice, expert, chosen)
        weight = tl.where(place == choice, tl.sum(tl.where(taken, scores, 0.0)), weight)
        allowed &= ~taken
    if eps is not None:
        weight /= tl.sum(weight, 0) + eps
    weight *= scale
    if scales is not None:
        weight *= load_float(scales + chosen, place < CHOSEN)
    tl.store(weights + token * CHOSEN + place, weight, place < CHOSEN)
    tl.store(experts + token * CHOSEN + place, chosen, place < CHOSEN)


@triton.jit(do_not_specialize=["count", "first", "local_count"])
def _localize(experts, out, count, first, local_count, BLOCK: tl.constexpr):
    at = program(0) * BLOCK + tl.arange(0, BLOCK)
    local_id = tl.load(experts + at, at < count) - first
    tl.store(out + at, tl.where((local_id >= 0) & (local_id < local_count), local_id, -1), at < count)
