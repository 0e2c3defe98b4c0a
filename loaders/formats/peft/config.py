"""`adapter_config.json`. Each field of PEFT's `LoraConfig` is followed, known to be harmless, or refused.

PEFT itself matches the config's patterns to layers. It is imported only then, since it imports transformers,
and workers import this module.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace

from loaders.errors import CheckpointError
from loaders.files.fields import Fields

_HARMLESS = (
    # The tensors themselves tell these.
    "bias",
    "fan_in_fan_out",
    # These act only in training.
    "lora_dropout",
    "inference_mode",
    "runtime_config",
    "velora_config",
    "monteclora_config",
    # These act only through `init_lora_weights`, `use_qalora` or `megatron_config`.
    "loftq_config",
    "eva_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
    "qalora_group_size",
    "megatron_core",
    # This only records what wrote the file.
    "peft_version",
)
# Other initialisations, such as PiSSA's, also change the base weights, and the adapter does not hold that.
_PLAIN_INITIALISATIONS = ("true", "false", "none", "gaussian", "eva", "orthogonal", "mica", "nora")
_CLASSIFIERS = {"SEQ_CLS": "ForSequenceClassification", "TOKEN_CLS": "ForTokenClassification"}


class AdapterConfig:
    """An adapter's settings.

    Layers are named as in the adapter's tensors, which is as the model was built when PEFT saved them.
    """

    def __init__(self, fields: Fields) -> None:
        self.fields = fields
        fields.choice("peft_type", ["LORA"])
        if str(fields.get("init_lora_weights")).lower() not in _PLAIN_INITIALISATIONS:
            raise fields.wrong("init_lora_weights", "one that leaves the base model's weights as they are")
        self.base: str = fields.text("base_model_name_or_path", "")
        self.revision: str | None = fields.text("revision", "") or None
        self.uses_dora = bool(fields.get("use_dora"))
        self.uses_rslora = bool(fields.get("use_rslora"))
        self.has_lora_bias = bool(fields.get("lora_bias"))
        self.keeps_weights_tied = bool(fields.get("ensure_weight_tying"))
        self._default_rank = _trained_number(fields, "r")
        self._default_alpha = _trained_number(fields, "lora_alpha")
        self._rank_patterns = fields.section("rank_pattern")
        self._alpha_patterns = fields.section("alpha_pattern")
        self.target_parameters = fields.listed("target_parameters")
        self._modules_to_save = fields.listed("modules_to_save")
        self._module_selection = _module_selection(fields)
        self._token_indices = fields.get("trainable_token_indices")
        self.classifier = _classifier_ending(fields)
        fields.refuse_unread(_HARMLESS)

    def rank(self, layer: str) -> float:
        return self._number_for(layer, "rank_pattern", self._rank_patterns, self._default_rank)

    def scale(self, layer: str) -> float:
        """What the product of the layer's two LoRA matrices is multiplied by."""
        alpha = self._number_for(layer, "alpha_pattern", self._alpha_patterns, self._default_alpha)
        rank = self.rank(layer)
        return alpha / (math.sqrt(rank) if self.uses_rslora else rank)

    def targets(self, layer: str) -> bool:
        """Whether PEFT gives the module `layer` a LoRA."""
        from peft.tuners.tuners_utils import check_target_module_exists

        with self._refusing_bad_patterns("target_modules, exclude_modules or layers_pattern"):
            return bool(check_target_module_exists(self._module_selection, layer))

    def targets_parameter(self, name: str) -> bool:
        return any(f".{name}".endswith(f".{target}") for target in self.target_parameters)

    def copies(self, layer: str) -> bool:
        """Whether the adapter has a copy of its own of `layer`, which is then tied to nothing."""
        return layer.endswith(tuple(self._modules_to_save))

    def token_rows(self, layer: str) -> list[int]:
        """The rows of an embedding or a head that were trained alone."""
        rows = self._token_indices
        if isinstance(rows, dict):
            rows = next((indices for ending, indices in rows.items() if layer.endswith(ending)), None)
        if not isinstance(rows, list) or any(type(row) is not int for row in rows):
            raise self.fields.wrong("trainable_token_indices", f"the token ids that were trained in {layer}")
        return rows

    def _number_for(self, layer: str, field: str, patterns: Fields, default: float) -> float:
        """The value of the first pattern that matches the end of the layer's name, or else `default`."""
        from peft.utils.other import get_pattern_key

        with self._refusing_bad_patterns(field):
            pattern = get_pattern_key(list(patterns.fields), layer)
        return patterns.number(pattern) if pattern in patterns.fields else default

    @contextmanager
    def _refusing_bad_patterns(self, field: str) -> Iterator[None]:
        try:
            yield
        except re.error as error:
            raise CheckpointError(
                f"{self.fields.where} has a bad {field}: {error} in {error.pattern!r:.80}"
            ) from None


def _trained_number(fields: Fields, name: str) -> float:
    """PEFT's default for the rank and for alpha is 8. It applies to an absent field, but not to a null."""
    if name in fields.fields and fields.fields[name] is None:
        raise fields.wrong(name, "the number that the adapter was trained with")
    return fields.number(name, 8)


def _module_selection(fields: Fields) -> SimpleNamespace:
    """The fields by which PEFT chooses modules. A `LoraConfig` would refuse fields of a later PEFT."""
    targets = _pattern_or_endings(fields, "target_modules")
    layers = fields.listed("layers_to_transform", int)
    names = fields.listed("target_modules")
    if not names or names[0].lower() == "all-linear":
        # PEFT chose the modules by looking at the model, so the adapter's tensors tell which it chose.
        targets = ".*"
    elif isinstance(targets, str) and layers:
        raise fields.wrong("layers_to_transform", "absent when target_modules is a pattern, as PEFT requires")
    return SimpleNamespace(
        target_modules=targets,
        exclude_modules=_pattern_or_endings(fields, "exclude_modules"),
        layers_to_transform=layers,
        layers_pattern=fields.listed("layers_pattern"),
    )


def _pattern_or_endings(fields: Fields, name: str) -> str | list[str]:
    """A string is a pattern for a module's whole name, and a list holds endings of names."""
    value = fields.get(name)
    return value if isinstance(value, str) else fields.listed(name)


def _classifier_ending(fields: Fields) -> str | None:
    """How the name of the base model's class ends, if the adapter is for a classifier."""
    wrapped_class = fields.section("auto_mapping").text("base_model_class", "")
    task_type = fields.text("task_type", "")
    if task_type in _CLASSIFIERS:
        return _CLASSIFIERS[task_type]
    # With no task type, PEFT records the class that it wrapped.
    return next((ending for ending in _CLASSIFIERS.values() if wrapped_class.endswith(ending)), None)
