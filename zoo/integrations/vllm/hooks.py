"""What vLLM calls to read a checkpoint through zoo.

Every run of vLLM imports this module, even one that does not use zoo. So the rest of zoo is imported only
inside the functions.
"""

import logging
from typing import Any

from transformers import PreTrainedConfig
from vllm import ModelRegistry
from vllm.config import ModelConfig, VllmConfig
from vllm.model_executor.model_loader import BaseModelLoader
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.tokenizers.hf import get_cached_tokenizer
from vllm.transformers_utils.config import get_config_parser
from vllm.transformers_utils.config_parser_base import ConfigParserBase

_LOG = logging.getLogger("vllm.zoo")  # vLLM shows only the loggers below its own


def _read_config(model: Any, revision: str | None, overrides: Any) -> PreTrainedConfig:
    from zoo.integrations.vllm.checkpoint import config_for_vllm, open_checkpoint

    checkpoint = open_checkpoint(model, revision, overrides)
    return PreTrainedConfig(name_or_path=str(model), **config_for_vllm(checkpoint))


class ConfigParser(ConfigParserBase):
    """`config_format="zoo"`, the one switch that hands a model to zoo."""

    def parse(
        self, model: Any, trust_remote_code: bool, revision: str | None = None, **options: Any
    ) -> tuple[dict, PreTrainedConfig]:
        from zoo.integrations.vllm.coverage import LeftToVllm

        try:
            config = _read_config(model, revision, options.get("hf_overrides"))
        except LeftToVllm as reason:
            if reason.architecture not in ModelRegistry.get_supported_archs():
                raise ValueError(
                    f"{reason}, and vLLM has no definition of its own; use `zoo serve --engine zoo`"
                ) from None
            _LOG.warning("%s, so it is left to vLLM's own definition", reason)
            return get_config_parser("hf").parse(model, trust_remote_code, revision, **options)
        return config.to_dict(), config


def stand_in_config_class(model_type: str) -> type:
    """A config class for `AutoConfig`, so that it need not run the code in a checkpoint of this type."""

    def from_dict(fields: dict[str, Any], name_or_path: Any, **options: Any) -> PreTrainedConfig:
        return _read_config(name_or_path, revision=None, overrides=fields)

    members = {"model_type": model_type, "from_dict": staticmethod(from_dict), "__module__": __name__}
    return type("StandIn", (PreTrainedConfig,), members)


class ConfigUpdater(VerifyAndUpdateConfig):
    """vLLM calls this while it builds its configs, for each of zoo's model classes."""

    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        from zoo.integrations.vllm.options import update_model_config

        update_model_config(model_config)

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        from zoo.integrations.vllm.options import update_engine_config

        update_engine_config(vllm_config)


class Loader(BaseModelLoader):
    """Has each rank read only its own slices. vLLM's loaders would hand whole tensors to every rank."""

    def download_model(self, model_config: ModelConfig) -> None:
        from zoo.integrations.vllm.checkpoint import served_checkpoint

        checkpoint = served_checkpoint(model_config, config_only=False)
        _ = checkpoint.stored  # opening the tensors downloads their files

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        model.read_weights()


class TokenizerReader:
    """Gives vLLM the family's tokenizer, which never needs a checkpoint's code."""

    @staticmethod
    def from_pretrained(model: Any, *, revision: str | None, truncation_side: str, **options: Any) -> Any:
        from zoo.integrations.vllm.checkpoint import open_checkpoint

        tokenizer = open_checkpoint(model, revision).tokenizer()
        assert tokenizer is not None
        backend = tokenizer.backend
        if tokenizer.stop_ids:  # vLLM stops at this token, and at those of the generation config
            backend.eos_token_id = tokenizer.stop_ids[0]
        backend.truncation_side = truncation_side
        return get_cached_tokenizer(backend)
