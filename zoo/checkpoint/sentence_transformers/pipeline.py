"""What a sentence-transformers folder says about its model's input and output."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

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
_POOLING_SIZES = ("embedding_dimension", "word_embedding_dimension")  # harmless, since the model tells them
_NO_LENGTH_LIMIT = 2**31  # a tokenizer without a limit stores a `model_max_length` above this


class _TransformerCall(NamedTuple):
    """How a kind of sentence-transformers model calls its transformer. No other way is built."""

    task: str
    output: str  # which of the transformer's outputs is taken
    output_name: str  # the name under which that goes to the next module


_TRANSFORMER_CALLS = {
    "SentenceTransformer": _TransformerCall("feature-extraction", "last_hidden_state", "token_embeddings"),
    "CrossEncoder": _TransformerCall("sequence-classification", "logits", "scores"),
}


@dataclass(frozen=True)
class SentencePipeline:
    """How a text becomes a vector or a score. The defaults are for a folder without the format's files."""

    prefixes: Mapping[str, str] = field(default_factory=dict)  # what sentence-transformers calls "prompts"
    default_prefix: str = ""
    lowercase: bool = False
    chat_format: str | None = None  # "flat" or "structured", if texts go through the chat template
    truncates: bool = False  # whether a text that is too long is cut, and not refused
    max_tokens: int | None = None
    pooling: tuple[str, ...] = ("last",)  # the vectors of several modes are concatenated
    pools_prefix: bool = True  # whether the prefix's tokens count in pooling
    steps: tuple[Step, ...] = ()  # the modules that follow pooling
    normalizes: bool = True  # whether the vectors are scaled to unit length after the steps
    dimensions: int | None = None  # the folder's `truncate_dim`

    def finish(self, vectors: Tensor, dimensions: int | None) -> Tensor:
        """The result for pooled `vectors`, cut to the caller's `dimensions`, or else to the folder's."""
        for step in self.steps:
            vectors = step(vectors)
        vectors = vectors[:, :dimensions]
        if self.normalizes:
            vectors = F.normalize(vectors)
        # sentence-transformers applies the folder's cut last, so those vectors are not of unit length.
        return vectors[:, : dimensions or self.dimensions].contiguous()


def read_pipeline(
    root: Files | None, width: int, pooling: str | None = None, scoring: bool = False, causal: bool = True
) -> SentencePipeline:
    """How to embed, or if `scoring` how to score, with a model of `width`. A `pooling` replaces the folder's.

    If neither names a pooling, a `causal` model gives its last token, which alone has seen the whole text.
    Any other model gives the mean, as in sentence-transformers.
    """
    usual_pooling = "last" if causal else "mean"
    pipeline = SentencePipeline(pooling=(pooling or usual_pooling,))
    if root is None or not detect(root):
        return pipeline
    settings = root.fields(SETTINGS)
    if scoring and settings.get("model_type") != "CrossEncoder":
        return pipeline

    kind = settings.choice("model_type", _TRANSFORMER_CALLS, "SentenceTransformer")
    (_, transformer_folder), *later_modules = modules(root)
    pipeline = _with_prefixes_and_dimensions(pipeline, settings)
    pipeline = _with_text_handling(pipeline, root, transformer_folder, kind)

    supported = () if kind == "CrossEncoder" else ("Pooling", *STEPS)
    for name, _ in later_modules:
        if name not in supported:
            raise CheckpointError(f"the {kind} {root.path} has the module {name}, which is not supported")
    if kind == "CrossEncoder":
        return pipeline
    return _with_pooling_and_steps(pipeline, root, later_modules, width, pooling)


def _with_prefixes_and_dimensions(pipeline: SentencePipeline, settings: Fields) -> SentencePipeline:
    prompts = settings.section("prompts")
    # sentence-transformers knows the first two names whether or not they were saved.
    prefixes = {name: prompts.text(name, "") for name in ("query", "document", *prompts.fields)}
    default_name = settings.choice("default_prompt_name", (None, *prefixes))
    return replace(
        pipeline,
        prefixes=prefixes,
        default_prefix=prefixes.get(default_name, ""),
        dimensions=_optional_size(settings, "truncate_dim"),
    )


def _with_text_handling(
    pipeline: SentencePipeline, root: Files, subfolder: str, kind: str
) -> SentencePipeline:
    """`pipeline` with the settings of the Transformer module, which lies in `subfolder`."""
    settings_files = root.glob(within(subfolder, TEXT_SETTINGS))
    settings = root.fields(min(settings_files, default="sentence_bert_config.json"))

    call = _TRANSFORMER_CALLS[kind]
    text_modality = {"method": "forward", "method_output_name": call.output}
    modalities = {"text": text_modality}
    chat_format = settings.section("modality_config").section("message").get("format")
    if chat_format in ("flat", "structured") and kind != "CrossEncoder":
        modalities["message"] = text_modality | {"format": chat_format}
    _require_if_set(settings, "transformer_task", call.task)
    _require_if_set(settings, "modality_config", modalities)
    _require_if_set(settings, "module_output_name", call.output_name)

    lowercase = settings.flag("do_lower_case")
    max_tokens = _optional_size(settings, "max_seq_length")
    settings.refuse_unread(harmless=["unpad_inputs"])
    if max_tokens is None:  # newer releases keep the length with the tokenizer
        max_tokens = _length_limit(root.fields(within(subfolder, "tokenizer_config.json")))
    return replace(
        pipeline, lowercase=lowercase, chat_format=chat_format, truncates=True, max_tokens=max_tokens
    )


def _length_limit(tokenizer_config: Fields) -> int | None:
    if tokenizer_config.number("model_max_length", _NO_LENGTH_LIMIT) >= _NO_LENGTH_LIMIT:
        return None
    return math.ceil(tokenizer_config.positive("model_max_length"))


def _with_pooling_and_steps(
    pipeline: SentencePipeline,
    root: Files,
    later_modules: list[tuple[str, str]],
    width: int,
    pooling: str | None,
) -> SentencePipeline:
    """`pipeline` with the modules that follow the transformer, each given by its name and its subfolder."""
    names = [name for name, _ in later_modules]
    if names[:1] != ["Pooling"] or "Pooling" in names[1:]:
        raise CheckpointError(
            f"{root.path} must have one Pooling straight after its Transformer, not {names}"
        )
    (_, pooling_folder), *step_modules = later_modules
    pooling_file = within(pooling_folder, "config.json")
    if not root.has(pooling_file):
        raise CheckpointError(f"{root.path} has no {pooling_file}")

    pooling_config = root.fields(pooling_file)
    pools_prefix = pooling_config.flag("include_prompt", True)
    modes = (pooling,) if pooling else _pooling_modes(pooling_config)
    steps = _read_steps(root, step_modules, width * len(modes))
    normalizes = names[-1] == "Normalize"
    if normalizes:
        steps = steps[:-1]  # `finish` normalises, since the caller's cut must come first
    return replace(pipeline, pooling=modes, pools_prefix=pools_prefix, steps=steps, normalizes=normalizes)


def _pooling_modes(config: Fields) -> tuple[str, ...]:
    flagged_modes = [mode for flag, mode in _MODE_FLAGS.items() if config.flag(flag)]
    modes = config.listed("pooling_mode") or flagged_modes or ["mean"]
    if not set(modes) <= set(_MODE_FLAGS.values()):
        raise config.wrong("pooling_mode", f"among {', '.join(_MODE_FLAGS.values())}")
    config.refuse_unread(harmless=_POOLING_SIZES)
    return tuple("last" if mode == "lasttoken" else mode for mode in modes)


def _read_steps(root: Files, step_modules: list[tuple[str, str]], width: int) -> tuple[Step, ...]:
    steps = []
    for name, subfolder in step_modules:
        config = root.fields(within(subfolder, "config.json"))
        _require_if_set(config, "module_input_name", "sentence_embedding")
        _require_if_set(config, "module_output_name", "sentence_embedding")
        step = STEPS[name](root, subfolder, config, width)
        config.refuse_unread(harmless=step.harmless)
        steps.append(step)
        width = step.width
    return tuple(steps)


def _require_if_set(config: Fields, name: str, value: Any) -> None:
    if config.get(name):
        config.choice(name, [value])


def _optional_size(config: Fields, name: str) -> int | None:
    return None if config.get(name) is None else config.size(name)
