"""`adapter_config.json`. Each field of PEFT's `LoraConfig` is followed, known to be harmless, or refused."""

import math
import re
from typing import Any

from loaders.errors import CheckpointError
from loaders.files.fields import Fields

_HARMLESS = (
    # The tensors themselves tell these.
    *("bias", "fan_in_fan_out"),
    # These act only in training.
    *("lora_dropout", "inference_mode", "runtime_config", "velora_config", "monteclora_config"),
    # These act only through `init_lora_weights`, `use_qalora` or `megatron_config`.
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("qalora_group_size", "megatron_core", "peft_version"),
)
# Other initialisations, such as PiSSA's, also change the base weights, and the adapter does not hold that.
_PLAIN_STARTS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_CLASSIFIERS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


class AdapterConfig:
    """Layers are named as in the adapter's tensors, which is as the model was built when PEFT saved them."""

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        fields.choice("peft_type", ["LORA"])
        if str(fields.get("init_lora_weights")).lower() not in _PLAIN_STARTS:
            raise fields.wrong("init_lora_weights", "one that leaves the base model's weights as they are")
        self.base: str = fields.text("base_model_name_or_path", "")
        self.revision: str | None = fields.text("revision", "") or None
        self.dora, self.lora_bias = bool(fields.get("use_dora")), bool(fields.get("lora_bias"))
        self.stabilized, self.ties = bool(fields.get("use_rslora")), bool(fields.get("ensure_weight_tying"))
        for name in ("r", "lora_alpha"):
            if fields.fields.get(name, 0) is None:  # unlike an absent field, this has no default in PEFT
                raise fields.wrong(name, "the number that the adapter was trained with")
        self.usual_rank, self.usual_alpha = fields.number("r", 8), fields.number("lora_alpha", 8)
        self.ranks, self.alphas = fields.section("rank_pattern"), fields.section("alpha_pattern")
        self.parameters, self.copied = fields.listed("target_parameters"), fields.listed("modules_to_save")
        self.modules, self.excluded = fields.listed("target_modules"), fields.listed("exclude_modules")
        self.layers = fields.listed("layers_to_transform", int)
        self.layer_lists = fields.listed("layers_pattern")
        self.tokens = fields.get("trainable_token_indices")
        # With no task type, PEFT records the class that it wrapped.
        wrapped = fields.section("auto_mapping").text("base_model_class", "")
        implied = next(filter(wrapped.endswith, _CLASSIFIERS.values()), None)
        self.classifier = _CLASSIFIERS.get(fields.text("task_type", ""), implied)
        fields.refuse_unread(_HARMLESS)

    def rank(self, layer: str) -> float:
        return self._for_layer(layer, "rank_pattern", self.ranks, self.usual_rank)

    def scale(self, layer: str) -> float:
        alpha, rank = self._for_layer(layer, "alpha_pattern", self.alphas, self.usual_alpha), self.rank(layer)
        return alpha / (math.sqrt(rank) if self.stabilized else rank)

    def targets(self, layer: str) -> bool:
        """Whether PEFT gives the module `layer` a LoRA."""
        if self._names("exclude_modules", self.excluded, layer):
            return False
        if not self.modules or layer in self.modules or str(self.modules[0]).lower() == "all-linear":
            return True
        if not self._names("target_modules", self.modules, layer):
            return False
        lists = self.layer_lists or [r"[^.]*"]
        numbers = (self._match("layers_pattern", rf"(?:.*?\.)??{name}\.(\d+)\..*", layer) for name in lists)
        number = next(filter(None, numbers), None)
        return not self.layers or (number is not None and int(number.groups()[-1]) in self.layers)

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.parameters)

    def copies(self, layer: str) -> bool:
        """Whether the adapter has a copy of its own of `layer`, which is then tied to nothing."""
        return any(map(layer.endswith, self.copied))

    def token_rows(self, layer: str) -> list[int]:
        """The rows of an embedding or a head that were trained alone."""
        by_layer = self.tokens if isinstance(self.tokens, dict) else {"": self.tokens}
        rows = next((rows for name, rows in by_layer.items() if layer.endswith(name)), None)
        if not isinstance(rows, list) or any(type(row) is not int for row in rows):
            raise self.fields.wrong("trainable_token_indices", f"the token ids that were trained in {layer}")
        return rows

    def _names(self, field: str, names: list[str], layer: str) -> bool:
        """A string is a pattern for the whole name, and a list holds endings."""
        if isinstance(pattern := self.fields.get(field), str):
            return self._match(field, pattern, layer) is not None
        return any(f".{layer}".endswith(f".{name}") for name in names)

    def _for_layer(self, layer: str, field: str, special: Fields, usual: float) -> float:
        """The value of the first pattern that matches the end of the layer's name, or else the usual one."""
        found = (key for key in special.fields if self._match(field, rf"(.*\.)?({key})", layer))
        return usual if (key := next(found, None)) is None else special.number(key)

    def _match(self, field: str, pattern: str, layer: str) -> Any:
        try:
            return re.fullmatch(pattern, layer)
        except re.error as error:
            raise CheckpointError(f"{self.fields.where} has a bad {field}: {error}") from None
