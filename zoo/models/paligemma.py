"""SigLIP before Gemma or Gemma 2. The images and the question form a prefix that sees all of itself."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from parallel.layers import Linear
from zoo.blocks import Scope
from zoo.blocks.attention.cached import CachedAttention
from zoo.blocks.attention.gathered import gathered_attention
from zoo.blocks.vision.clip import ClipTower, patches_per_side, square_images
from zoo.blocks.vision.inputs import ImagePrompt, salt
from zoo.blocks.vision.parts import patch_batch
from zoo.core.batch import Batch, upload
from zoo.core.config import Config
from zoo.core.prompt import Prompt
from zoo.models.registry import register
from zoo.models.vision_language import VisionLanguage
from zoo.text.messages import Messages, content_parts
from zoo.text.tokenization.processors import ImageTokenizer
from zoo.text.tokenization.tokenizer import Tokenizer


@register("PaliGemmaForConditionalGeneration", model_type="paligemma")
class PaliGemma(VisionLanguage):
    processor, usual_text = "PaliGemmaProcessor", "gemma"
    input_keys = ("pixel_values", "token_type_ids")
    has_prefix = True  # a training sample without token_type_ids gets them from its labels
    harmless = ("use_bidirectional_attention",)

    def __init__(self, config: Config) -> None:
        # transformers sets this flag to speak of the prefix alone.
        text = config.section("text_config").fields | {"use_bidirectional_attention": False}
        super().__init__(Config(config.fields | {"text_config": text}))

    def tower(self, at: Scope) -> nn.Module:
        projector = Linear(
            at / "multi_modal_projector.linear", self.vision.size("hidden_size"), self.width, True
        )
        return nn.Sequential(ClipTower(at, self.vision), projector)

    def layer(self, at: Scope, index: int) -> nn.Module:
        return super().layer(replace(at, attend=_PrefixAttention), index)

    def image_prompt(self, ids: list[int], inputs: Mapping[str, Any]) -> Prompt:
        images = square_images(self.vision, ids, inputs, self.image_token, patches_per_side(self.vision) ** 2)
        types = inputs.get("token_type_ids", [0 if images else 1] * len(ids))
        prefix = types.count(0)
        if types != [0] * prefix + [1] * (len(ids) - prefix):
            raise ValueError(
                f"token_type_ids must be 0 for the prefix and then 1, {len(ids)} in all, not {types!r:.80}"
            )
        if not images and not prefix:
            return Prompt(ids)
        return ImagePrompt(ids, reach=[prefix - 1] * prefix, salt=salt(images, ids[:prefix]), images=images)

    def tokenizer(self, folder: Path) -> Tokenizer:
        return _Questions(folder, self.processor, writes_bos=True)

    @classmethod
    def small(cls, fields: Mapping[str, Any]) -> dict[str, Any]:
        small = super().small(fields)
        return {"projection_dim": small["text_config"]["hidden_size"]} | small


class _PrefixAttention(CachedAttention):
    """A window does not hold within the prefix. No chunk cuts the prefix, so all its keys are at hand."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: Batch) -> Tensor:  # type: ignore[override]
        out = super().forward(q, k, v, batch)
        if batch.whole is not None:
            return self._across_ranks(out, q, k, v, batch, batch.whole)
        for rows, chunk in batch.placed_chunks() if self.spec.window else ():
            if chunk.start == 0 and (length := len(chunk.prompt.reach or ())) > (self.spec.window or 0):
                prefix = slice(rows.start, rows.start + length)
                whole = patch_batch([length], q.device).sequences
                assert whole is not None
                spec = replace(self.spec, window=None, causal=False)
                seen = self.kernels.packed_attention(q[prefix], k[prefix], v[prefix], spec, whole)
                out = torch.slice_scatter(out, seen, 0, prefix.start, prefix.stop)
        return out

    def _across_ranks(
        self, out: Tensor, q: Tensor, k: Tensor, v: Tensor, batch: Batch, whole: Batch
    ) -> Tensor:
        """Spans do cut a prefix. If one is longer than the window, all cp ranks attend again without it."""
        longest_prefix = max(len(chunk.prompt.reach or ()) for chunk in whole.chunks)
        if not self.spec.window or longest_prefix <= self.spec.window:
            return out
        unwindowed, _ = gathered_attention(self.kernels, q, k, v, replace(self.spec, window=None), batch)
        flags = [np.arange(chunk.start, chunk.stop) < len(chunk.prompt.reach or ()) for chunk in batch.chunks]
        is_in_prefix = upload(np.concatenate(flags), q.device)
        return torch.where(is_in_prefix[:, None, None], unwindowed, out)


class _Questions(ImageTokenizer):
    """The releases have no chat template: they answer one question about some images."""

    def render(self, messages: Messages, reply: bool, **variables: Any) -> str:
        if names := [name for name, value in variables.items() if value]:
            raise ValueError(f"PaliGemma has no chat template, so it cannot take {', '.join(names)}")
        parts = content_parts(messages[0])
        images = sum(part["type"] == "image" for part in parts)
        if len(messages) > 1 or not images or not reply:
            raise ValueError(f"PaliGemma answers one message with images, not {messages!r:.80}")
        return self.processor.image_token * images + "".join(part.get("text") or "" for part in parts)
