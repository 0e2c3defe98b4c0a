"""The vLLM plugin, which serves zoo's model definitions inside vLLM.

`register` gives vLLM the classes in `hooks` and `model`. Those two modules and what they import need vLLM.
`checkpoint`, `coverage` and `guard` work without it, so that `zoo serve` can use them before vLLM starts.
"""

# The model types that vLLM has no definition of. zoo serves these without `config_format="zoo"`, which
# changes no run that would have worked.
DROPPED = ("internlm", "baichuan", "xverse", "aquila", "Yi")
# The model class for each of zoo's tasks.
CLASSES = {"generate": "ZooForCausalLM", "embed": "ZooForEmbedding", "value": "ZooForSequenceClassification"}


def register() -> None:
    """vLLM's entry point, run in each of its processes. No family is imported until a model needs one."""
    from transformers import AutoConfig
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers import TokenizerRegistry
    from vllm.transformers_utils.config import register_config_parser

    from zoo.integrations.vllm import hooks

    is_registered = CLASSES["generate"] in ModelRegistry.get_supported_archs()
    if is_registered:
        return
    for name in CLASSES.values():
        ModelRegistry.register_model(name, f"zoo.integrations.vllm.model:{name}")
        MODELS_CONFIG_MAP[name] = hooks.ConfigUpdater
    for model_type in DROPPED:
        AutoConfig.register(model_type, hooks.stand_in_config_class(model_type))
    register_config_parser("zoo")(hooks.ConfigParser)
    register_model_loader("zoo")(hooks.Loader)
    TokenizerRegistry.register("zoo", hooks.__name__, hooks.TokenizerReader.__name__)
    RENDERER_REGISTRY.register("zoo", "vllm.renderers.hf", "HfRenderer")
