"""Baichuan 1 and 2: Llama with a fused qkv, ALiBi at 13B, and in version 2 a head of unit rows.

No field of their configs tells the four apart. Their sizes do, unless `position_embedding` ("rope" or
"alibi") and `normalize_head` are given.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from parallel.layers import VocabularyTable
from zoo.blocks import AttentionKeys, LanguageHead, NormalizedHead, Scope, alibi_slopes
from zoo.core.config import Config
from zoo.models.llama import Llama
from zoo.models.registry import register
from zoo.text.tokenization.baichuan import BaichuanTokenizer
from zoo.text.tokenization.tokenizer import Tokenizer

WIDTH_7B = 4096
VOCABULARY_1, VOCABULARY_2 = 64000, 125696


@register("BaichuanForCausalLM", "BaiChuanForCausalLM", model_type="baichuan")
class Baichuan(Llama):
    defaults = {"vocab_size": VOCABULARY_1}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        is_7b = self.width == WIDTH_7B or "BaiChuanForCausalLM" in config.get("architectures", [])
        positions = config.text("position_embedding", "rope" if is_7b else "alibi").lower()
        if positions not in ("rope", "alibi"):
            raise ValueError(f"the config's position_embedding is {positions!r}, not 'rope' or 'alibi'")
        self.alibi = positions == "alibi"
        if config.get("normalize_head") is None and VOCABULARY_1 < self.vocabulary != VOCABULARY_2:
            raise ValueError(
                f"a vocabulary of {self.vocabulary} does not tell Baichuan 1 from 2; "
                "load with config={'normalize_head': True} for 2, or False for 1"
            )
        self.version_2 = config.flag("normalize_head", self.vocabulary == VOCABULARY_2)

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        if self.alibi:
            self.config.refuse("use_logn_attn")
            parts |= {"rotary": None, "slopes": alibi_slopes(self.heads.query)}
        return super().attention(at, index, keys=AttentionKeys(qkv="W_pack"), **parts)

    def head(self, at: Scope, table: VocabularyTable) -> LanguageHead:
        if not self.version_2:
            return super().head(at, table)
        self.config.refuse("tie_word_embeddings")
        return NormalizedHead(at / self.head_key, self.vocabulary, self.width)

    def tokenizer(self, folder: Path) -> Tokenizer:
        return BaichuanTokenizer(folder, closes_answers=not self.version_2)

    @classmethod
    def complete(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        length = Config(fields).size("model_max_length", 4096)
        return super().complete({"max_position_embeddings": length, **fields})
