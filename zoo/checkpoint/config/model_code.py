"""Which config fields a checkpoint's own Python code reads. The code is parsed as text, and never run."""

import ast
import json
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any

from loaders.files import companions
from loaders.files.folder import Folder
from zoo.checkpoint.config.paths import ConfigDict

# Layers and tensors have these attributes too, so they count only on something that is called a config.
_COMMON_ATTRIBUTES = ("bias", "device", "weight", "shape")
_CONFIG_NAME = re.compile(r"config|cfg", re.IGNORECASE)


class ModelCode:
    """The `texts` of the Python files that define a model."""

    def __init__(self, texts: Iterable[str] = ()) -> None:
        self.texts = list(texts)

    def reads(self, field: str) -> bool:
        is_mentioned = any(field in text for text in self.texts)  # this settles most fields without parsing
        return is_mentioned and field in self._read_names

    def is_off_by_default(self, field: str) -> bool:
        """Whether the code gives a field the default False, which makes it a switch for something extra."""
        # The three forms are `field: bool = False`, `field=False` and `"field", False`.
        pattern = rf"""\b{re.escape(field)}(\s*:[^=\n]*=|\s*=|["'],)\s*False\b"""
        return any(re.search(pattern, text) for text in self.texts)

    @cached_property
    def _read_names(self) -> set[str]:
        names: set[str] = set()
        for text in self.texts:
            names.update(_names_read(text))
        return names


def names_model_code(fields: ConfigDict) -> bool:
    """Whether a config's `auto_map` names a model or a config. A tokenizer's code has no say in the maths."""
    return bool(_model_classes(fields))


def read_model_code(folder: Folder, fields: ConfigDict) -> ModelCode:
    """The files of `folder` that the config's `auto_map` names for the model, and those that they import."""
    # "owner/name--module.Class" names another repository's file, of which a fine-tuned model may have a copy.
    classes = {
        auto_class: str(name).rpartition("--")[2] for auto_class, name in _model_classes(fields).items()
    }
    files = companions.code_files(folder, [json.dumps({"auto_map": classes}).encode()])
    return ModelCode(data.decode("utf-8-sig", errors="replace") for data in files.values())


def _model_classes(fields: ConfigDict) -> dict[str, Any]:
    """The entries of `auto_map` for models and configs."""
    auto_map = fields.get("auto_map")
    if not isinstance(auto_map, Mapping):
        return {}
    prefixes = ("AutoModel", "AutoConfig")
    return {auto_class: name for auto_class, name in auto_map.items() if str(auto_class).startswith(prefixes)}


def _names_read(text: str) -> Iterable[str]:
    try:
        with warnings.catch_warnings(action="ignore"):  # any would be about the escapes in the text's strings
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return re.findall(r"\w+", text)  # nothing shows which of its words are fields, so any may be
    return _names_read_in_tree(tree)


def _names_read_in_tree(tree: ast.AST) -> Iterator[str]:
    """The attributes that are taken from other objects, and all strings, since `getattr` takes those."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.ClassDef) and node.name.endswith("Config"):
            yield from _names_read_by_properties(node)
            continue
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value
        elif isinstance(node, ast.Attribute) and _may_read_field(node):
            yield node.attr
        pending.extend(ast.iter_child_nodes(node))


def _may_read_field(attribute: ast.Attribute) -> bool:
    # The owner is `config` in both `config.gain` and `self.config.gain`.
    owner = getattr(attribute.value, "id", None) or getattr(attribute.value, "attr", "")
    if not isinstance(attribute.ctx, ast.Load) or owner == "self":
        return False
    return attribute.attr not in _COMMON_ATTRIBUTES or _CONFIG_NAME.search(owner) is not None


def _names_read_by_properties(config_class: ast.ClassDef) -> Iterator[str]:
    """A config class stores and checks every field, used or not. Only its properties pass any on."""
    for method in config_class.body:
        decorators = getattr(method, "decorator_list", ())
        if any(getattr(decorator, "id", None) == "property" for decorator in decorators):
            yield from (node.attr for node in ast.walk(method) if isinstance(node, ast.Attribute))
