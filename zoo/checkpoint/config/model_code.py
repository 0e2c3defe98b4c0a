"""Which config fields a model's Python code reads. The code is parsed as text, and never run."""

import ast
import inspect
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from loaders.files import companions
from loaders.files.folder import Folder
from zoo.definition.family import transformers_config

# Layers and tensors have these attributes too, so they count only on something that is called a config.
_COMMON_ATTRIBUTES = ("bias", "device", "weight", "shape")
_CONFIG_NAME = re.compile(r"config|cfg", re.IGNORECASE)


class ModelCode:
    """The Python files of a model's definition."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.texts = list(texts)

    def reads(self, field: str) -> bool:
        # Most fields are settled without parsing.
        return any(field in text for text in self.texts) and field in self._read_names

    def is_off_by_default(self, field: str) -> bool:
        """Whether the code gives a field the default False, which makes it a switch for something extra."""
        pattern = rf"""\b{re.escape(field)}(\s*:[^=\n]*=|\s*=|["'],)\s*False\b"""
        return any(re.search(pattern, text) for text in self.texts)

    @cached_property
    def _read_names(self) -> set[str]:
        return {name for text in self.texts for name in _names_read(text)}


def names_own_code(fields: Mapping[str, Any]) -> bool:
    """Whether a config's `auto_map` names a model or a config. A tokenizer's code has no say in the maths."""
    return bool(_model_classes(fields))


def own_code(folder: Folder | None, fields: Mapping[str, Any]) -> ModelCode:
    """The files of `folder` that the config's `auto_map` names for the model, and those that they import."""
    if folder is None:
        return ModelCode()
    # "owner/name--module.Class" names another repository's file, of which a fine-tuned model may have a copy.
    classes = {auto: str(name).rpartition("--")[2] for auto, name in _model_classes(fields).items()}
    files = companions.code_files(folder, [json.dumps({"auto_map": classes}).encode()])
    return ModelCode(data.decode("utf-8-sig", errors="replace") for data in files.values())


def transformers_code(model_type: Any) -> ModelCode:
    """The definition that transformers has for a `model_type`. It is empty if there is none."""
    reader = transformers_config(model_type)
    return _code_beside(reader) if reader else ModelCode()


def is_older_spelling(field: str, model_type: str) -> bool:
    """Whether transformers' config class asks for a field by name, as it does to turn one into another."""
    texts = transformers_code(model_type).texts
    return bool(texts) and f'"{field}"' in texts[0]


@cache
def _code_beside(reader: type) -> ModelCode:
    """The file of a config class comes first."""
    config_file = Path(inspect.getfile(reader))
    files = [config_file, *sorted(config_file.parent.glob("modeling_*.py"))]
    return ModelCode(file.read_text("utf-8") for file in files)


def _model_classes(fields: Mapping[str, Any]) -> dict[str, Any]:
    classes = fields.get("auto_map")
    if not isinstance(classes, Mapping):
        return {}
    return {auto: name for auto, name in classes.items() if str(auto).startswith(("AutoModel", "AutoConfig"))}


def _names_read(text: str) -> Iterable[str]:
    try:
        with warnings.catch_warnings(action="ignore"):  # they would be about the text's own escapes
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return re.findall(r"\w+", text)  # nothing shows which of its words are fields, so any may be
    return _reads_within(tree)


def _reads_within(tree: ast.AST) -> Iterator[str]:
    """Attributes that are taken from other objects, and strings, which `getattr` and dicts are asked with."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ClassDef) and node.name.endswith("Config"):
            yield from _reads_of_properties(node)
            continue
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Attribute) and _may_be_field(node):
            yield node.attr
        pending.extend(ast.iter_child_nodes(node))


def _may_be_field(attribute: ast.Attribute) -> bool:
    owner = getattr(attribute.value, "id", None) or getattr(attribute.value, "attr", "")
    if not isinstance(attribute.ctx, ast.Load) or owner == "self":
        return False
    return attribute.attr not in _COMMON_ATTRIBUTES or _CONFIG_NAME.search(owner) is not None


def _reads_of_properties(config_class: ast.ClassDef) -> Iterator[str]:
    """A config class stores and checks every field, used or not. Only its properties pass any on."""
    for method in config_class.body:
        decorators = getattr(method, "decorator_list", ())
        if any(getattr(decorator, "id", None) == "property" for decorator in decorators):
            yield from (node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute))
