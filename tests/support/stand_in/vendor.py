"""Operations that torch has for CUDA alone, in plain maths. They refuse what torch's source refuses."""

from itertools import pairwise

import torch

aten = torch.ops.aten


def _product(x, y, out_dtype):
    return (x.float() @ y.float()).to(out_dtype)


def _check_flash(q, k, v, starts, key_starts, longest, longest_keys, dropout):
    assert q.dtype == k.dtype == v.dtype and q.dtype in (torch.float16, torch.bfloat16)
    assert k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q.shape[2] == k.shape[2] <= 256 and q.shape[2] % 8 == 0
    for x in q, k, v:  # it copies 16 bytes at a time
        assert x.stride(2) == 1 and all(n % 8 == 0 for n in (x.storage_offset(), *x.stride()[:2]))
    for offsets, most in (starts, longest), (key_starts, longest_keys):
        assert offsets.dtype == torch.int32 and offsets.is_contiguous() and most >= offsets.diff().max()
    assert len(starts) == len(key_starts) > 1 and not dropout
    assert longest > 1  # or the log-sum-exp has another shape


def _blocks(q, k, v, starts, key_starts, causal, scale, window_size_left=-1, window_size_right=-1):
    """Each sequence's rows and key rows, its q, k and v as float32 `[heads, tokens, size]`, and its scores.

    A mask ends in the bottom right corner: the last query is at the last key's position.
    """
    right, group = 0 if causal else window_size_right, q.shape[1] // k.shape[1]
    for bounds in zip(pairwise(starts.tolist()), pairwise(key_starts.tolist()), strict=True):
        rows, key_rows = (slice(*pair) for pair in bounds)
        query, key, value = (x.float().transpose(0, 1) for x in (q[rows], k[key_rows], v[key_rows]))
        key, value = key.repeat_interleave(group, 0), value.repeat_interleave(group, 0)
        seen = torch.ones(query.shape[1], key.shape[1], dtype=torch.bool)
        shift = key.shape[1] - query.shape[1]
        seen = seen.triu(shift - window_size_left) if window_size_left >= 0 else seen
        seen = seen.tril(shift + right) if right >= 0 else seen
        yield rows, key_rows, query, key, value, (query @ key.mT * scale).masked_fill(~seen, -torch.inf)


def _flash_forward(q, k, v, starts, key_starts, longest, longest_keys, dropout, causal, debug, **options):
    _check_flash(q, k, v, starts, key_starts, longest, longest_keys, dropout)
    assert not debug
    out, lse = torch.empty_like(q), torch.empty(q.shape[1], len(q))
    for rows, _, _, _, value, scores in _blocks(q, k, v, starts, key_starts, causal, **options):
        out[rows], lse[:, rows] = (scores.softmax(-1) @ value).transpose(0, 1), scores.logsumexp(-1)
    return out, lse, torch.empty(2, dtype=torch.uint64), torch.empty((), dtype=torch.uint64), q.new_empty(0)


def _flash_backward(grad, q, k, v, out, lse, starts, *layout, scale, **window):
    *layout, causal, _, _ = layout
    _check_flash(q, k, v, starts, *layout)
    assert grad.dtype == out.dtype == q.dtype and grad.shape == out.shape == q.shape
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and lse.is_contiguous()
    grad_q, grad_k, grad_v = map(torch.empty_like, (q, k, v))
    blocks = _blocks(q, k, v, starts, layout[0], causal, scale, **window)
    for rows, key_rows, query, key, value, scores in blocks:
        g, result = (x[rows].float().transpose(0, 1) for x in (grad, out))
        weights = (scores - lse[:, rows, None]).exp()
        grad_scores = weights * (g @ value.mT - (g * result).sum(-1, keepdim=True)) * scale
        grad_q[rows] = (grad_scores @ key).transpose(0, 1)
        for total, each in (grad_k, grad_scores.mT @ query), (grad_v, weights.mT @ g):
            total[key_rows] = each.unflatten(0, (k.shape[1], -1)).sum(1).transpose(0, 1)
    return grad_q, grad_k, grad_v


def _grouped_product(a, b, offs):
    """Hopper's kernel. The meta function checks types and strides."""
    shape = aten._grouped_mm(a.to("meta"), b.to("meta"), offs.to("meta")).shape
    assert len(offs) < 1024 and offs.is_contiguous() and a.storage_offset() % 8 == b.storage_offset() % 8 == 0
    out = a.new_full(shape, torch.nan)
    for group, (start, end) in enumerate(pairwise([0, *offs.tolist()])):
        if b.dim() == 3:
            out[start:end] = a[start:end].float() @ b[group].float()
        else:
            assert a.stride(0) == b.stride(1) == 1  # or each group must be a multiple of 16 bytes long
            out[group] = a[:, start:end].float() @ b[start:end].float()
    return out


def _histogram(x, *args, **options):
    return torch.histc(x.float(), *args, **options).to(x.dtype)


FUNCTIONS = {
    aten.histc.default: _histogram,
    aten.mm.dtype: _product,
    aten.bmm.dtype: _product,
    aten._flash_attention_forward.default: _flash_forward,
    aten._flash_attention_backward.default: _flash_backward,
    aten._grouped_mm.default: _grouped_product,
}
