"""A family that uses every part, and the same model as plain formulas. Workers import this file."""

from collections import Counter
from unittest import mock

import torch
import torch.nn.functional as F
from torch import nn

import zoo
from zoo import blocks
from zoo.core.batch import Batch, Chunk
from zoo.core.prompt import Prompt

WIDTH, INNER, EXPERTS, SIZE, EPS, THETA = 24, 13, 5, 8, 1e-5, 100.0
CONFIG = {
    "architectures": ["ComposedForCausalLM"],
    "model_type": "composed",
    "vocab_size": 101,
    "hidden_size": WIDTH,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": SIZE,
    "max_position_embeddings": 64,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
}


class WithinTheBatch(nn.Module):
    """A user's mixer, with no cache."""

    def __init__(self, at, spec):
        super().__init__()
        self.kernels, self.spec = at.kernels, spec

    def forward(self, q, k, v, batch, lse):
        assert lse
        return self.kernels.packed_attention_lse(q, k, v, self.spec, batch.sequences)


class OfQueries(nn.Module):
    def forward(self, q, k, v, batch):
        assert k is None and v is None
        return q.tanh()


class BiasedRouter(nn.Module):
    """Its bias affects the choice alone."""

    def __init__(self, at):
        super().__init__()
        self.linear = blocks.Linear(at, WIDTH, EXPERTS, bias=True)
        self.correction = blocks.Weight(at, "correction", EXPERTS, trained=False)

    def forward(self, x, batch):
        scores = self.linear(x).sigmoid()
        experts = (scores + self.correction()).topk(2).indices
        return scores.gather(1, experts), experts


class RoutedOnTanh(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x, batch):
        return self.experts(x, batch, router_input=x.tanh())


class SquashedMLP(blocks.MLP):
    """A subclass that knows nothing of `term`."""

    def forward(self, x, batch=None):
        return super().forward(x).tanh()


class OwnBlock(nn.Module):
    """Uses its input both whole and split."""

    def __init__(self, at):
        super().__init__()
        self.up = blocks.ColumnLinear(at / "up", WIDTH, INNER, bias=True)
        self.down = blocks.RowLinear(at / "down", INNER, WIDTH, bias=True)

    def forward(self, x, batch):
        return self.down(self.up(x).relu()) * x.sigmoid()


class Scaled(nn.Module):
    def __init__(self, at):
        super().__init__()
        self.scalar = blocks.Weight(at, "scalar", 1, trained=False)

    def forward(self, x, batch):
        return x * self.scalar()


@zoo.register("ComposedForCausalLM", model_type="composed")
class Composed(zoo.Family):
    def __init__(self, config):
        super().__init__(config)
        self.rotary = blocks.Rotary(config, SIZE)

    def attention(self, at, mixer, **parts):
        q_norm = blocks.RMSNorm(at / "q_norm", SIZE, EPS, per_head=True)
        parts |= {"bias": True, "q_norm": q_norm, "rotary": self.rotary}
        projections = blocks.Projections(at, WIDTH, self.heads, **parts)
        output = blocks.AttentionOutput(at / "o", WIDTH, self.heads, bias=True)
        return blocks.ComposedAttention(at, projections, mixer, output)

    def layer(self, at, index):
        def mlp(key, kind=blocks.MLP):
            return kind(at / key, WIDTH, INNER, "relu", up="up", down="down")

        def experts(key, shared=None):
            weights = blocks.ExpertWeights(
                at / key, WIDTH, INNER, "silu", count=EXPERTS, keys=None, stacked=("gates_ups", "downs")
            )
            return blocks.ComposedExperts(at, BiasedRouter(at / key / "router"), weights, shared)

        def residual(block):
            return blocks.Residual(at, block, before=blocks.RMSNorm(at, WIDTH, EPS, weight=False))

        if index == 0:
            attention = self.attention(
                at / "attention",
                at.attend(at, blocks.attention_spec(at, self.heads)),
                keys=("q", "k"),
                k_norm=blocks.RMSNorm(at / "attention.k_norm", SIZE, EPS, per_head=True),
                v_norm=blocks.RMSNorm(at, SIZE, EPS, weight=False),
            )
            both = blocks.SideBySide(at, attention, experts("experts", mlp("shared")))
            return blocks.Layer(both=residual(both), scaled=Scaled(at))
        queries = self.attention(at / "attention", OfQueries(), keys=("q",))
        custom = blocks.SideBySide(at, mlp("squashed", SquashedMLP), OwnBlock(at / "own"))
        mixer = WithinTheBatch(at, blocks.attention_spec(at, self.heads))
        sinks = blocks.Sinks(at / "sinking", self.heads, mixer)
        return blocks.Layer(
            sinking=residual(self.attention(at / "sinking", sinks, keys=("q", "k", "v"))),
            three=residual(blocks.SideBySide(at, custom, queries)),
            routed=residual(RoutedOnTanh(experts("experts"))),
        )


def _norm(x, weight=None):
    return F.rms_norm(x, x.shape[-1:], weight, EPS)


def _rotated(x):
    angles = torch.arange(len(x))[:, None, None] * THETA ** -(torch.arange(0, SIZE, 2) / SIZE)
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)


def _attend_with_sinks(q, k, v, sinks):
    """One more column in the softmax, which is then dropped."""
    k, v = k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)
    scores = torch.einsum("qhd,khd->hqk", q, k) / SIZE**0.5 + torch.full((len(q), len(q)), -torch.inf).triu(1)
    weights = torch.cat([scores, sinks[:, None, None].expand(-1, len(q), 1)], -1).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights[..., :-1], v).flatten(1)


def expected_logits(weights, ids):
    def stored(key):
        return weights[f"model.layers.{key}"]

    def linear(key, x):
        return F.linear(x, stored(f"{key}.weight"), stored(f"{key}.bias"))

    def mlp(key, x):
        return linear(f"{key}.down", linear(f"{key}.up", x).relu())

    def heads(key, x):
        return linear(key, x).unflatten(1, (-1, SIZE))

    def normed_heads(key, x):
        return _rotated(_norm(heads(key, x), stored(f"{key}_norm.weight")))

    def experts(key, x, routed_on):
        scores = linear(f"{key}.router", routed_on).sigmoid()
        chosen = (scores + stored(f"{key}.router.correction")).topk(2).indices
        gate, up = torch.einsum("eoi,ti->teo", stored(f"{key}.gates_ups"), x).chunk(2, -1)
        outputs = torch.einsum("eoi,tei->teo", stored(f"{key}.downs"), F.silu(gate) * up)
        return (outputs * (scores * F.one_hot(chosen, EXPERTS).sum(1))[..., None]).sum(1)

    x = weights["model.embed_tokens.weight"][ids]
    y = _norm(x)
    qkv = normed_heads("0.attention.q", y), normed_heads("0.attention.k", y), _norm(heads("0.attention.k", y))
    mixed = F.scaled_dot_product_attention(*(t.transpose(0, 1) for t in qkv), is_causal=True, enable_gqa=True)
    x = x + linear("0.attention.o", mixed.transpose(0, 1).flatten(1))
    x = (x + experts("0.experts", y, y) + mlp("0.shared", y)) * stored("0.scalar")
    y = _norm(x)
    qkv = normed_heads("1.sinking.q", y), _rotated(heads("1.sinking.k", y)), heads("1.sinking.v", y)
    x = x + linear("1.sinking.o", _attend_with_sinks(*qkv, stored("1.sinking.sinks")))
    y = _norm(x)
    x = x + linear("1.attention.o", normed_heads("1.attention.q", y).tanh().flatten(1))
    x = x + mlp("1.squashed", y).tanh() + mlp("1.own", y) * y.sigmoid()
    x = x + experts("1.experts", _norm(x), _norm(x).tanh())
    return x @ weights["model.embed_tokens.weight"].T


def count_all_reduces(runtime):
    """Those of the first layer's forward and backward passes."""
    tp, counts = runtime.mesh.tp, Counter()
    batch = Batch.pack([Chunk.whole(Prompt([1, 2, 3]))], torch.device("cpu"))
    x = torch.ones(3, runtime.blueprint.family.hidden_width, requires_grad=True)
    with mock.patch.object(tp, "all_reduce", wraps=tp.all_reduce) as all_reduce, torch.enable_grad():
        y = runtime.module.layers[0](x, batch)
        counts["forward"] = all_reduce.call_count
        torch.autograd.grad(y.sum(), x)
        counts["backward"] = all_reduce.call_count - counts["forward"]
    return runtime.mesh.world.all_gather_objects(dict(counts))
