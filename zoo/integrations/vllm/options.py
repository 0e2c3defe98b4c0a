"""Fits vLLM's options to a zoo model, and refuses those that it would not honour, before workers start."""

from vllm.config import CompilationMode, ModelConfig, VllmConfig
from vllm.platforms import current_platform

from parallel.mesh import Layout
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.sentence_transformers.pipeline import read_pipeline
from zoo.integrations.vllm import CLASSES
from zoo.integrations.vllm.checkpoint import check_layout, length_limit, served_checkpoint

_VLLM_POOLINGS = [("last",), ("mean",), ("cls",)]  # vLLM takes one mode, where a pipeline may join several


def update_model_config(config: ModelConfig) -> None:
    _refuse_if_set(
        quantization=config.quantization,
        enable_prompt_embeds=config.enable_prompt_embeds,
        disable_sliding_window=config.disable_sliding_window,
        hf_config_path=config.hf_config_path,
    )
    if config.convert_type == "classify":
        raise _unsupported("convert", config.convert_type)
    blueprint = served_checkpoint(config).blueprint(Layout(), "auto", config.dtype)
    limit = length_limit(blueprint)
    if config.max_model_len > limit:
        raise ValueError(
            f"max_model_len is {config.max_model_len}, but in vLLM this model is right only up to {limit}"
        )
    if config.architecture == CLASSES["embed"]:
        _update_pooling(config, served_checkpoint(config, config_only=False))
    config.model_arch_config.quantization_config = None  # zoo's loader reads quantised checkpoints itself
    if config.tokenizer_mode == "auto" and config.tokenizer == config.model:
        config.tokenizer_mode = "zoo"


def update_engine_config(config: VllmConfig) -> None:
    load_format = config.load_config.load_format
    if load_format not in ("auto", "zoo"):
        raise _unsupported("load_format", load_format)
    parallel = config.parallel_config
    _refuse_if_set(
        enable_lora=config.lora_config is not None,
        enable_expert_parallel=parallel.enable_expert_parallel,
    )
    config.load_config.load_format = "zoo"

    layout = Layout(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    family = served_checkpoint(config.model_config).family
    check_layout(family, layout)
    is_classifier = config.model_config.architecture == CLASSES["value"]
    if is_classifier and family.config.get("pad_token_id") is not None:
        # The score is read before any trailing padding, at a token that a cached prefix could cover.
        config.cache_config.enable_prefix_caching = False

    # zoo's kernels are fused already, so nothing is compiled. On CUDA, vLLM still captures decode steps.
    config.compilation_config.mode = CompilationMode.NONE
    if current_platform.is_cpu() and layout.pp > 1:
        # A stage's receiving buffers are made in the warm-up, which a CPU worker runs only if it compiles.
        config.model_config.enforce_eager = False
        config.compilation_config.mode = CompilationMode.DYNAMO_TRACE_ONCE


def _update_pooling(config: ModelConfig, checkpoint: Checkpoint) -> None:
    """Follow a sentence-transformers folder, and refuse the parts of it that vLLM would silently ignore."""
    is_users_choice = config._pooler_config_sources["seq_pooling_type"] == "user"
    pooling = config.pooler_config.seq_pooling_type.lower() if is_users_choice else None
    family = checkpoint.family
    pipeline = read_pipeline(checkpoint.root, family.table_width, pooling, causal=family.causal)
    if pipeline.pooling not in _VLLM_POOLINGS:
        raise _unsupported("pooling", pipeline.pooling)
    _refuse_if_set(
        default_prompt=pipeline.default_prefix,
        chat_format=pipeline.chat_format,
        truncate_dim=pipeline.dimensions,
    )
    config.pooler_config.seq_pooling_type = pipeline.pooling[0].upper()


def _refuse_if_set(**options: object) -> None:
    for name, value in options.items():
        if value:
            raise _unsupported(name, value)


def _unsupported(option: str, value: object) -> ValueError:
    return ValueError(f"zoo's models in vLLM do not support {option}={value!r}")
