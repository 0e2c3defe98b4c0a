"""What a sentence-transformers folder says about its model's input and output."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.files.folder import Files
from loaders.formats.sentence_transformers import SETTINGS, TEXT_SETTINGS, detect, modules, within
from zoo.checkpoint.sentence_transformers.steps import STEPS, Step

# Older folders have a flag for each pooling mode. The vectors are joined in this order.
_MODE_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_POOLING_SIZES = ("embedding_dimension", "word_embedding_dimension")
# For each kind of model: the transformer's task, the output that is taken, and the name that it is given.
_OUTPUTS = {
    "SentenceTransformer": ("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": ("sequence-classification", "logits", "scores"),
}


@dataclass(frozen=True)
class SentencePipeline:
    """The defaults are those for a folder with no sentence-transformers files."""

    prefixes: Mapping[str, str] = field(default_factory=dict)  # its "prompts", by name
    default_prefix: str = ""
    lowercase: bool = False
    chat_format: str | None = None  # "flat" or "structured", if texts go through the chat template
    truncates: bool = False
    max_tokens: int | None = None
    pooling: tuple[str, ...] = ("last",)
    pools_prefix: bool = True
    steps: tuple[Step, ...] = ()
    normalizes: bool = True  # after the steps
    dimensions: int | None = None

    def finish(self, vectors: Tensor, dimensions: int | None) -> Tensor:
        """The result for pooled `vectors`, cut to the caller's `dimensions`, or else to the folder's."""
        for step in self.steps:
            vectors = step(vectors)
        vectors = vectors[:, :dimensions]
        vectors = F.normalize(vectors) if self.normalizes else vectors
        # sentence-transformers cuts last, so its shortened vectors are not of unit length.
        return vectors[:, : dimensions or self.dimensions].contiguous()


def read_pipeline(
    root: Files | None, width: int, pooling: str | None = None, scoring: bool = False, causal: bool = True
) -> SentencePipeline:
    """How to embed, or else to score, with a model of `width`. A `pooling` replaces the folder's.

    With neither, a `causal` model gives its last token, which alone has seen the whole text. Any other gives
    the mean, as in sentence-transformers.
    """
    usual_pooling = "last" if causal else "mean"
    plain = SentencePipeline(pooling=(pooling or usual_pooling,))
    if root is None or not detect(root):
        return plain
    settings = root.fields(SETTINGS)
    if scoring and settings.get("model_type") != "CrossEncoder":
        return plain
    kind = settings.choice("model_type", _OUTPUTS, "SentenceTransformer")
    (_, backbone), *rest = modules(root)
    pipeline = _with_text_handling(_with_settings(plain, settings), root, backbone, kind)
    names = [name for name, _ in rest]
    if unknown := [name for name in names if kind == "CrossEncoder" or name not in ("Pooling", *STEPS)]:
        raise CheckpointError(f"the {kind} {root.path} has the module {unknown[0]}, which is not supported")
    if kind == "CrossEncoder":
        return pipeline
    if names[:1] != ["Pooling"] or "Pooling" in names[1:]:
        raise CheckpointError(
            f"{root.path} must have one Pooling straight after its Transformer, not {names}"
        )
    if not root.has(file := within(rest[0][1], "config.json")):
        raise CheckpointError(f"{root.path} has no {file}")
    config = root.fields(file)
    pipeline = replace(pipeline, pools_prefix=config.flag("include_prompt", True))
    modes = (pooling,) if pooling else _pooling_modes(config)
    steps = _steps(root, rest[1:], width * len(modes))
    normalizes = names[-1] == "Normalize"
    return replace(pipeline, pooling=modes, steps=steps[:-1] if normalizes else steps, normalizes=normalizes)


def _require_usual(config: Fields, usual: Mapping[str, Any]) -> None:
    for name, value in usual.items():
        if config.get(name):
            config.choice(name, [value])


def _with_settings(pipeline: SentencePipeline, config: Fields) -> SentencePipeline:
    prompts = config.section("prompts")
    # sentence-transformers knows these two names whether or not they were saved.
    prefixes = {name: prompts.text(name, "") for name in ("query", "document", *prompts.fields)}
    default = config.choice("default_prompt_name", (None, *prefixes))
    dimensions = None if config.get("truncate_dim") is None else config.size("truncate_dim")
    return replace(
        pipeline, prefixes=prefixes, default_prefix=prefixes.get(default, ""), dimensions=dimensions
    )


def _with_text_handling(pipeline: SentencePipeline, root: Files, place: str, kind: str) -> SentencePipeline:
    task, output, output_name = _OUTPUTS[kind]
    call = {"method": "forward", "method_output_name": output}
    config = root.fields(min(root.glob(within(place, TEXT_SETTINGS)), default="sentence_bert_config.json"))
    modalities: dict[str, Any] = {"text": call}
    chat_format = config.section("modality_config").section("message").get("format")
    if chat_format in ("flat", "structured") and kind != "CrossEncoder":
        modalities["message"] = call | {"format": chat_format}
    usual = {"transformer_task": task, "modality_config": modalities, "module_output_name": output_name}
    _require_usual(config, usual)
    lowercase = config.flag("do_lower_case")
    longest = None if config.get("max_seq_length") is None else config.size("max_seq_length")
    config.refuse_unread(["unpad_inputs"])
    # Newer releases keep the length here. A tokenizer with no limit has a huge one.
    tokenizer = root.fields(within(place, "tokenizer_config.json"))
    if longest is None and tokenizer.number("model_max_length", 1e30) < 2**31:
        longest = math.ceil(tokenizer.positive("model_max_length"))
    return replace(pipeline, lowercase=lowercase, chat_format=chat_format, truncates=True, max_tokens=longest)


def _pooling_modes(config: Fields) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _MODE_FLAGS.items() if config.flag(flag)]
    modes = config.listed("pooling_mode") or flagged or ["mean"]
    if not set(modes) <= set(_MODE_FLAGS.values()):
        raise config.wrong("pooling_mode", f"among {', '.join(_MODE_FLAGS.values())}")
    config.refuse_unread(_POOLING_SIZES)
    return tuple("last" if mode == "lasttoken" else mode for mode in modes)


def _steps(root: Files, listed: list[tuple[str, str]], width: int) -> tuple[Step, ...]:
    steps: list[Step] = []
    for name, place in listed:
        config = root.fields(within(place, "config.json"))
        _require_usual(
            config, dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
        )
        steps.append(STEPS[name](root, place, config, steps[-1].width if steps else width))
        config.refuse_unread(STEPS[name].harmless)
    return tuple(steps)
