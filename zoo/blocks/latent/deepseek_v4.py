"""DeepSeek V4's three types of attention layer, and the other names of its tensors."""

from parallel.partition import Heads
from zoo.blocks.latent.compressed import CompressedAttention
from zoo.blocks.latent.compressor import Compressor
from zoo.blocks.latent.indexer import Indexer
from zoo.blocks.positions.trailing import TrailingRotary
from zoo.blocks.scope import Scope
from zoo.core.config import Config

_WINDOW = "sliding_attention"
_SPARSE = "compressed_sparse_attention"
_HEAVY = "heavily_compressed_attention"

# From other spellings to our keys, which are those that transformers saves.
RENAMES = {
    # As DeepSeek's checkpoints spell them.
    "embed": "embed_tokens",
    "kv_norm": "norm",
    "hc_head_": "hc_head.hc_",
    # As transformers names them in memory.
    "lm_head": "head",
    "self_attn": "attn",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "q_a_proj": "wq_a",
    "q_a_norm": "q_norm",
    "q_b_proj": "wq_b",
    "kv_proj": "wkv",
    "gate_proj": "wgate",
    "o_a_proj": "wo_a",
    "o_b_proj": "wo_b",
    "sinks": "attn_sink",
    "position_bias": "ape",
    "mlp": "ffn",
    "experts.gate_proj": "experts.w1",
    "experts.up_proj": "experts.w3",
    "experts.down_proj.": "experts.w2.",
    "e_score_correction_bias": "bias",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    r"compressor\.indexer\.(scorer\.)?": "indexer.",
    r"indexer\.(?=ape|wkv|wgate|norm)": "indexer.compressor.",
}


class V4Attentions:
    """Builds each layer's attention. Layers with a compressor have a rotary of their own."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self.width = config.size("hidden_size")
        self.eps = config.number("rms_norm_eps")
        self.kinds = config.kinds("layer_types", config.size("num_hidden_layers"), (_WINDOW, _SPARSE, _HEAVY))
        count = config.size("num_attention_heads")
        groups = config.size("o_groups")
        size = config.size("head_dim")
        if count % groups:
            raise ValueError(f"the config's o_groups is {groups}, but must divide its {count} heads")
        self.heads = Heads(count, groups, size)
        self.near = TrailingRotary(config, size, interleaved=True, layer_type="main")
        self.far = TrailingRotary(config, size, interleaved=True, layer_type="compress")

    def __call__(self, at: Scope, index: int) -> CompressedAttention:
        config = self.config
        kind = self.kinds[index]
        return CompressedAttention(
            at,
            self.width,
            self.heads,
            self.near if kind == _WINDOW else self.far,
            query_rank=config.size("q_lora_rank"),
            output_rank=config.size("o_lora_rank"),
            window=config.size("sliding_window"),
            eps=self.eps,
            compressor=None if kind == _WINDOW else self._compressor(at, kind, self.heads.size),
            indexer=self._indexer(at / "indexer") if kind == _SPARSE else None,
        )

    def _compressor(self, at: Scope, kind: str, size: int) -> Compressor:
        ratio = self.config.section("compress_rates").size(kind)
        overlap = kind == _SPARSE
        return Compressor(
            at / "compressor", self.width, size, self.far, ratio=ratio, eps=self.eps, overlap=overlap
        )

    def _indexer(self, at: Scope) -> Indexer:
        heads = self.config.size("index_n_heads")
        size = self.config.size("index_head_dim")
        budget = self.config.size("index_topk")
        keys = self._compressor(at, _SPARSE, size)
        rank = self.config.size("q_lora_rank")
        return Indexer(at, self.width, rank, keys, self.far, heads=heads, size=size, budget=budget)
