"""Checks a config against the model that was built from it. No weights are needed for that."""

import warnings
from dataclasses import dataclass

from loaders.quantized import format_of
from zoo.checkpoint.config.idle_overrides import refuse_idle_overrides
from zoo.checkpoint.config.model_code import ModelCode
from zoo.checkpoint.config.paths import ConfigDict
from zoo.checkpoint.config.reads import FamilyReads
from zoo.checkpoint.config.unread_fields import refuse_unread_fields
from zoo.definition.blueprint import Blueprint


@dataclass(frozen=True)
class ConfigSources:
    """What a model's config was made from."""

    stored: ConfigDict  # the checkpoint's config, which is empty for random weights
    overrides: ConfigDict  # the caller's `config=`, with any that an adapter was trained with
    code: ModelCode  # the Python files that the checkpoint has for its model


def review_config(
    blueprint: Blueprint, fields: ConfigDict, sources: ConfigSources, generation: ConfigDict | None = None
) -> None:
    """Refuse the `fields` that `blueprint` does not follow, and warn where it departs from transformers.

    `generation` is the generation config, if the checkpoint has one in a file of its own.
    """
    if blueprint.quantization:
        format_of(blueprint.quantization)  # it refuses the settings that cannot be honoured
    reads = FamilyReads(blueprint, fields)
    refuse_idle_overrides(reads, sources.stored, sources.overrides, generation)
    refuse_unread_fields(reads, sources.stored, sources.code)
    for message in blueprint.family.differences():
        warnings.warn(message, stacklevel=5)
