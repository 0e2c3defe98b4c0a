"""The classes and functions that a message between hosts may name. Anything else counts as code.

The package that uses the ranks fills the one `vocabulary` as it is imported, alike on every host.
"""

import dataclasses
import importlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple


class NotData(ValueError):
    """A value cannot be written as data, or a message is not data."""


class Conversion(NamedTuple):
    """How the instances of a class travel. `from_parts` must be safe to call with any data."""

    to_parts: Callable[[Any], tuple[Any, ...]]
    from_parts: Callable[..., Any]


def name_of(named: Any) -> str:
    return f"{getattr(named, '__module__', None)}:{getattr(named, '__qualname__', type(named).__name__)}"


class Vocabulary:
    def __init__(self) -> None:
        self.conversions: dict[str, tuple[type, Conversion]] = {}
        self.functions: dict[str, Callable[..., Any]] = {}
        self.bindable_names: set[str] = set()  # of the functions that may come within a `functools.partial`
        self._packages: list[str] = []
        self._bases: list[type] = []
        self._classes: dict[str, type] = {}  # that have been found by name

    def allow_packages(self, *names: str) -> None:
        """Allow the dataclasses, named tuples and exceptions that these modules and packages define.

        They are rebuilt from their declared fields, without a call of their constructors.
        """
        self._packages += names

    def allow_subclasses(self, base: type) -> None:
        """Allow a dataclass's subclasses wherever they are defined. The receiver must have them already."""
        self._bases.append(base)

    def allow_class(self, cls: type, conversion: Conversion) -> None:
        self.conversions[name_of(cls)] = (cls, conversion)

    def allow_functions(self, functions: Iterable[Callable[..., Any]], *, bindable: bool = False) -> None:
        """Allow rank 0 to name these in a call. It may also bind data to those that are `bindable`."""
        for function in functions:
            self.functions[name_of(function)] = function
            if bindable:
                self.bindable_names.add(name_of(function))

    def has_class(self, cls: type) -> bool:
        try:
            return self.find_class(name_of(cls)) is cls
        except NotData:
            return False

    def find_class(self, name: str) -> type:
        if name not in self._classes:
            self._classes[name] = self._look_up(name)
        return self._classes[name]

    def _look_up(self, name: str) -> type:
        for base in self._bases:
            for subclass in _with_subclasses(base):
                if name_of(subclass) == name:
                    return subclass
        module_name, _, class_name = name.partition(":")
        if any(f"{module_name}.".startswith(f"{package}.") for package in self._packages):
            found = vars(importlib.import_module(module_name)).get(class_name)
            # A class that the module has only imported has another name.
            if isinstance(found, type) and name_of(found) == name and _is_made_of_fields(found):
                return found
        raise NotData(f"the class {name} is not among those that travel as data")


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _is_made_of_fields(cls: type) -> bool:
    return dataclasses.is_dataclass(cls) or is_named_tuple(cls) or issubclass(cls, Exception)


def _with_subclasses(cls: Any) -> Iterator[type]:
    yield cls
    for subclass in cls.__subclasses__():
        yield from _with_subclasses(subclass)


vocabulary = Vocabulary()
