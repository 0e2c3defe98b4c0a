"""Architecture names, and the families that implement them."""

import copyreg
import difflib
import importlib
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from parallel.transport.wire import send_by_value

if TYPE_CHECKING:
    from zoo.definition.family import Family

Definition = TypeVar("Definition", bound="type[Family]")

_families: dict[str, "type[Family]"] = {}

# Before Python 3.12 these hold a lock, which would keep a user's family from reaching the workers.
copyreg.pickle(cached_property, lambda each: (cached_property, (each.func,), {"attrname": each.attrname}))


def register(architecture: str, *aliases: str, model_type: str) -> Callable[[Definition], Definition]:
    """Add a `Family` under its class name in `config.json`, any other such names, and its `model_type`."""

    def add(family: Definition) -> Definition:
        from zoo.definition.family import Family

        if not (isinstance(family, type) and issubclass(family, Family)):
            raise ValueError(f"{architecture} must be defined by a subclass of zoo.Family, not {family!r}")
        if not family.__module__.startswith("zoo.models."):
            _import_families()  # first, so that a user's definition replaces ours
            if family.__module__ != "builtins" and (module := sys.modules.get(family.__module__)):
                # Workers then get the class itself, and never run the user's file.
                send_by_value(module)
        family.architectures = (architecture, *aliases)
        family.model_type = model_type
        # A definition that takes a family's model_type and a class name of it takes its other names too.
        if (earlier := _families.get(model_type)) and {*earlier.architectures} & {*family.architectures}:
            _families.update({name: family for name, each in _families.items() if each is earlier})
        _families.update(dict.fromkeys([*family.architectures, model_type], family))
        return family

    return add


@cache
def _import_families() -> None:
    for module in pkgutil.iter_modules(importlib.import_module("zoo.models").__path__):
        importlib.import_module(f"zoo.models.{module.name}")


def architectures() -> list[str]:
    """Every registered name: class names and model types."""
    _import_families()
    return sorted(_families, key=str.lower)


def families() -> "list[type[Family]]":
    """Every registered family, once."""
    return list(dict.fromkeys(_families[name] for name in architectures()))


def find(*names: str) -> "type[Family] | None":
    """The family of the first of `names` that is registered."""
    _import_families()
    return next((_families[name] for name in names if name in _families), None)


def nearest(name: str, fields: Mapping[str, Any] | None = None) -> str:
    """Advice for a name that is not registered: the names that it may be a slip for, and how to add one.

    `fields` is the config that has the name, if one does.
    """
    if kind := _kind_not_offered(fields or {"model_type": name}):
        return f"It is {kind}, which zoo does not run, and which no definition of a family can add."
    known = {_stem(known): known for known in architectures()}
    matches = [known[stem] for stem in difflib.get_close_matches(_stem(name), known, n=3, cutoff=0.75)]
    similar = f"Similar names are {', '.join(matches)}. " if matches else ""
    return (
        f"{similar}`zoo list` shows the registered names. docs/adding-a-family.md tells how to add one, "
        "and `zoo --define FILE` loads it."
    )


def _kind_not_offered(fields: Mapping[str, Any]) -> str | None:
    """A family is one stack of layers over token ids, so some kinds of model cannot be defined as one."""
    from transformers.models.auto import modeling_auto as auto

    from zoo.definition.family import transformers_config

    model_type = str(fields.get("model_type"))
    usually = getattr(transformers_config(model_type), "is_encoder_decoder", False)
    if fields.get("is_encoder_decoder", usually):
        return "an encoder-decoder model"
    if model_type in auto.MODEL_FOR_AUDIO_CLASSIFICATION_MAPPING_NAMES | auto.MODEL_FOR_CTC_MAPPING_NAMES:
        return "a model of audio"
    if model_type in auto.MODEL_FOR_IMAGE_MAPPING_NAMES:
        return "a model of images alone"
    return None


def _stem(name: str) -> str:
    """Without the ending that all class names share, which would make any two look alike."""
    return re.sub(r"(For[A-Z]\w*|(LMHead)?Model)$", "", name).lower()
