"""Writes a value as data, which another host can read without running any code that the sender chose.

A value becomes a tree of scalars, lists and dicts. Anything else is a node, which is a tuple of a kind and
its parts. The tree is pickled, but the unpickler is given no class and no function at all, so a pickle's
instructions have nothing to call or to change. Only then are the nodes rebuilt, by the vocabulary.
"""

import builtins
import dataclasses
import functools
import io
import pickle
from contextlib import suppress
from typing import Any, NoReturn

from parallel.transport.conversions import allow_standard_classes
from parallel.transport.vocabulary import NotData, is_named_tuple, name_of, vocabulary

_SCALAR_TYPES = {type(None), bool, int, float, str, bytes, bytearray, pickle.PickleBuffer}
_BUILTIN_ERRORS = {
    name_of(value): value
    for value in vars(builtins).values()
    if isinstance(value, type) and issubclass(value, Exception)
}
Node = tuple[Any, ...]

allow_standard_classes(vocabulary)


def to_tree(value: Any, with_functions: bool) -> Any:
    """Raises `NotData` for a value that has a part outside the vocabulary. This copies no tensor's bytes."""
    try:
        return _Writer(with_functions).write(value)
    except RecursionError:
        raise NotData("a value that contains itself does not travel as data") from None


def dump(tree: Any, file: io.BytesIO) -> None:
    pickle.dump(tree, file, protocol=5)


def loads(data: bytes | bytearray | memoryview, with_functions: bool) -> Any:
    """Raises `NotData` for bytes that are anything but a tree within the vocabulary."""
    try:
        tree = _TreeUnpickler(io.BytesIO(data)).load()
        return _Reader(with_functions).read(tree)
    except NotData:
        raise
    except Exception as error:  # damaged bytes can raise anything
        raise NotData(f"it is malformed: {error!r}") from error


class _TreeUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise NotData(f"it names {module}.{name}")


def _has_only_scalars(items: Any) -> bool:
    """Such a collection, as of token ids, is its own tree and needs no work for each item."""
    return set(map(type, items)) <= _SCALAR_TYPES


@functools.cache
def _field_names(cls: type) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


class _Writer:
    def __init__(self, with_functions: bool) -> None:
        self._with_functions = with_functions
        # A value that occurs twice gets one tree, and so arrives as one value. Each value is kept with its
        # tree, or a later value could get the same id.
        self._written: dict[int, tuple[Any, Any]] = {}

    def write(self, value: Any) -> Any:
        if type(value) in _SCALAR_TYPES:
            return value
        if id(value) not in self._written:
            self._written[id(value)] = (value, self._tree_of(value))
        return self._written[id(value)][1]

    def _write_all(self, items: Any) -> list[Any]:
        return list(items) if _has_only_scalars(items) else [self.write(item) for item in items]

    def _tree_of(self, value: Any) -> Any:
        cls = type(value)
        if cls is list:
            return self._write_all(value)
        if cls is tuple:
            return "tuple", self._write_all(value)
        if cls is dict:
            return "dict", self._write_all(value), self._write_all(value.values())
        if isinstance(value, BaseException):
            return self._error_node(value)
        name = name_of(cls)
        converted_class, conversion = vocabulary.conversions.get(name, (None, None))
        if conversion is not None and converted_class is cls:
            return "converted", name, self._write_all(conversion.to_parts(value))
        if vocabulary.has_class(cls):
            return "record", name, self._write_all(_field_values(value))
        if callable(value):
            return self._function_node(value)
        raise NotData(f"a {cls.__module__}.{cls.__qualname__} does not travel as data")

    def _function_node(self, value: Any) -> Node:
        is_bound = type(value) is functools.partial
        function = value.func if is_bound else value
        name = name_of(function)
        is_known = self._with_functions and vocabulary.functions.get(name) is function
        if is_known and not is_bound:
            return "function", name
        if is_known and name in vocabulary.bindable_names:
            return "partial", name, _Writer(with_functions=False).write([value.args, value.keywords])
        raise NotData(f"{name.replace(':', '.')} is code")

    def _error_node(self, error: BaseException) -> Node:
        cls = type(error)
        notes = [str(note) for note in getattr(error, "__notes__", ())]
        if _is_known_error(cls):
            # A built-in error may have more arguments than `args` holds, such as the name of a file.
            args = error.__reduce__()[1] if cls.__module__ == "builtins" else error.args
            attributes = {name: value for name, value in vars(error).items() if name != "__notes__"}
            with suppress(NotData):
                return "error", name_of(cls), self.write(args), self.write(attributes), notes
        # Any other error arrives as its text, in the nearest built-in class that takes a text alone.
        bases = [base for base in cls.__mro__ if name_of(base) in _BUILTIN_ERRORS and _takes_a_text(base)]
        base = bases[0] if bases else RuntimeError
        text = str(error) if base is cls else f"{cls.__name__}: {error}"
        return "error", name_of(base), self.write((text,)), self.write({}), notes


def _field_values(record: Any) -> list[Any]:
    cls: Any = type(record)
    if is_named_tuple(cls):
        return list(record)
    field_names = _field_names(cls)
    for name in getattr(record, "__dict__", ()):
        if name not in field_names and not isinstance(getattr(cls, name, None), functools.cached_property):
            raise NotData(f"a {cls.__qualname__} has the attribute {name}, which is none of its fields")
    return [getattr(record, name) for name in field_names]


def _is_known_error(cls: type) -> bool:
    return _BUILTIN_ERRORS.get(name_of(cls)) is cls or vocabulary.has_class(cls)


def _takes_a_text(cls: type) -> bool:
    try:
        cls("")
    except TypeError:
        return False
    return True


class _Reader:
    def __init__(self, with_functions: bool) -> None:
        self._with_functions = with_functions
        self._values: dict[int, Any] = {}  # by the id of the tree, which lives as long as this reader

    def read(self, tree: Any) -> Any:
        if type(tree) in _SCALAR_TYPES:
            return tree
        if id(tree) not in self._values:
            self._values[id(tree)] = self._value_of(tree)
        return self._values[id(tree)]

    def _read_all(self, trees: list[Any]) -> list[Any]:
        return trees if _has_only_scalars(trees) else [self.read(tree) for tree in trees]

    def _value_of(self, tree: Any) -> Any:
        match tree:
            case list():
                return self._read_all(tree)
            case "tuple", list(items):
                return tuple(self._read_all(items))
            case "dict", list(keys), list(values):
                return dict(zip(self._read_all(keys), self._read_all(values), strict=True))
            case "converted", str(name), list(parts) if name in vocabulary.conversions:
                _, conversion = vocabulary.conversions[name]
                return conversion.from_parts(*self._read_all(parts))
            case "record", str(name), list(values):
                return _record_from(vocabulary.find_class(name), self._read_all(values))
            case "error", str(name), args, attributes, list(notes):
                return _error_from(name, self.read(args), self.read(attributes), notes)
            case "function", str(name) if self._with_functions and name in vocabulary.functions:
                return vocabulary.functions[name]
            case "partial", str(name), bound if self._with_functions and name in vocabulary.bindable_names:
                args, keywords = _Reader(with_functions=False).read(bound)
                return functools.partial(vocabulary.functions[name], *args, **keywords)
        raise NotData(f"it holds {tree!r:.100}")


def _record_from(cls: Any, values: list[Any]) -> Any:
    if is_named_tuple(cls):
        return cls._make(values)
    record = object.__new__(cls)
    for name, value in zip(_field_names(cls), values, strict=True):
        object.__setattr__(record, name, value)
    return record


def _error_from(name: str, args: tuple[Any, ...], attributes: dict[str, Any], notes: list[str]) -> Exception:
    cls = _BUILTIN_ERRORS.get(name) or vocabulary.find_class(name)
    if not issubclass(cls, Exception):
        raise NotData(f"{name} is no exception")
    if name in _BUILTIN_ERRORS:
        error = cls(*args)
    else:
        error = cls.__new__(cls, *args)
        error.args = args
    for attribute, value in attributes.items():
        if not attribute.startswith("__") and not callable(getattr(cls, attribute, None)):
            vars(error)[attribute] = value
    for note in notes:
        error.add_note(note)
    return error
