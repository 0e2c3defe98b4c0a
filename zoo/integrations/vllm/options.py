"""Fits vLLM's options to a model of ours, and refuses those it would not honour, before workers start."""

from vllm.config import CompilationMode, ModelConfig, VllmConfig
from vllm.platforms import current_platform

from parallel.mesh import Layout
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.sentence_transformers.pipeline import read_pipeline
from zoo.integrations.vllm import CLASSES
from zoo.integrations.vllm.checkpoint import check_layout, length_limit, served_checkpoint


def _refuse(**options: object) -> None:
    for name, value in options.items():
        if value:
            raise ValueError(f"zoo's models in vLLM do not support {name}={value!r}")


def settle_model(config: ModelConfig) -> None:
    _refuse(
        quantization=config.quantization,
        enable_prompt_embeds=config.enable_prompt_embeds,
        disable_sliding_window=config.disable_sliding_window,
        hf_config_path=config.hf_config_path,
        convert=config.convert_type == "classify" and "classify",
    )
    checkpoint = served_checkpoint(config)
    limit = length_limit(checkpoint.blueprint(Layout(), "auto", config.dtype))
    if config.max_model_len > limit:
        raise ValueError(
            f"max_model_len is {config.max_model_len}, but in vLLM this model is right only up to {limit}"
        )
    if config.architecture == CLASSES["embed"]:
        _settle_pooling(config, served_checkpoint(config, config_only=False))
    config.model_arch_config.quantization_config = None  # our loader reads quantised checkpoints
    if config.tokenizer_mode == "auto" and config.tokenizer == config.model:
        config.tokenizer_mode = "zoo"


def _settle_pooling(config: ModelConfig, checkpoint: Checkpoint) -> None:
    """Left alone, vLLM would pass over the parts of a sentence-transformers folder that it cannot follow."""
    chosen = config._pooler_config_sources["seq_pooling_type"] == "user"
    pooling = config.pooler_config.seq_pooling_type.lower() if chosen else None
    pipeline = read_pipeline(
        checkpoint.root, checkpoint.family.table_width, pooling, causal=checkpoint.family.causal
    )
    _refuse(
        pooling=pipeline.pooling not in [("last",), ("mean",), ("cls",)] and pipeline.pooling,
        default_prompt=pipeline.default_prefix,
        chat_format=pipeline.chat_format,
        truncate_dim=pipeline.dimensions,
    )
    config.pooler_config.seq_pooling_type = pipeline.pooling[0].upper()


def settle_engine(config: VllmConfig) -> None:
    load_format, parallel = config.load_config.load_format, config.parallel_config
    _refuse(
        load_format=load_format not in ("auto", "zoo") and load_format,
        enable_lora=config.lora_config is not None,
        enable_expert_parallel=parallel.enable_expert_parallel,
    )
    config.load_config.load_format = "zoo"
    layout = Layout(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
    family = served_checkpoint(config.model_config).family
    check_layout(family, layout)
    if config.model_config.architecture == CLASSES["value"] and family.config.get("pad_token_id") is not None:
        # The score is read before any trailing padding, at a token that a cached prefix could cover.
        config.cache_config.enable_prefix_caching = False
    # Our kernels are fused already, so nothing is compiled. On CUDA, vLLM still captures whole decode steps.
    config.compilation_config.mode = CompilationMode.NONE
    if current_platform.is_cpu() and layout.pp > 1:
        # Receiving buffers are made in the warm-up, which a CPU worker runs only if told to compile.
        config.model_config.enforce_eager = False
        config.compilation_config.mode = CompilationMode.DYNAMO_TRACE_ONCE
