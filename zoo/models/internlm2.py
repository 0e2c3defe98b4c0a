"""Llama under other names, with q, k and v stored together by KV head. Also InternLM2.5."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from zoo.blocks import AttentionKeys, Scope
from zoo.models.llama import Llama
from zoo.models.registry import register
from zoo.text.tokenization.tokenizer import Tokenizer

TURN_MARKS = {"<|im_start|>": 92543, "<|im_end|>": 92542}  # the vocabulary file has them as unused pieces


class InternLM2Tokenizer(Tokenizer):
    def settings(self) -> dict[str, Any]:
        settings = super().settings()
        added = dict(settings.get("added_tokens_decoder") or {})
        for content, token in TURN_MARKS.items():
            if all(entry.get("content") != content for entry in added.values()):
                added.setdefault(str(token), {"content": content, "special": True})
        return settings | {"added_tokens_decoder": added}

    @property
    def stop_ids(self) -> list[int]:
        added: Mapping[str, Any] = self.settings()["added_tokens_decoder"]
        return [int(token) for token, entry in added.items() if entry.get("content") == "<|im_end|>"]


@register("InternLM2ForCausalLM", model_type="internlm2")
class InternLM2(Llama):
    defaults = {"vocab_size": 103168}
    table_key = "model.tok_embeddings"
    head_key = "output"
    value_keys = (*Llama.value_keys, "v_head")
    block_keys = ("attention", "feed_forward")
    norm_keys = ("attention_norm", "ffn_norm")

    def attention(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        keys = AttentionKeys(qkv="wqkv", out="wo", grouped=True)
        return super().attention(at, index, keys=keys, bias=self.config.flag("bias", True), **parts)

    def mlp(self, at: Scope, index: int, **parts: Any) -> nn.Module:
        return super().mlp(at, index, gate_up=("w1", "w3"), down="w2", **parts)

    def tokenizer(self, folder: Path) -> Tokenizer:
        return InternLM2Tokenizer(folder)
