"""The flags of every command that loads a model, made from the one definition of the load options."""

import inspect
import json
from collections.abc import Callable, Mapping
from dataclasses import Field, fields
from functools import wraps
from typing import Annotated, Any, NamedTuple

from typer import Option

from zoo.core.load_options import MEASURED, LoadOptions
from zoo.core.sizes import parse_size

HELP_SECTION = "Loading"
DEFAULT_LORA_RANK = 16
TP_RANKS = "tp"  # what `--expert-parallel` stands for without a number

# What a command receives: the keyword arguments of `zoo.load` whose flags were given.
Loading = dict[str, Any]
Command = Callable[..., None]


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")


def parse_json(flag: str, text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise ValueError(f"{flag} is not JSON: {error}") from None


def parse_sizes(flag: str, text: str) -> int | list[int | None]:
    """One size, or a list in which "auto" leaves a rank's size to zoo."""
    entries = _entries(text)
    if len(entries) == 1:
        return parse_size(flag, entries[0])
    return [None if entry == "auto" else parse_size(flag, entry) for entry in entries]


def parse_devices(flag: str, text: str) -> str | list[str]:
    entries = _entries(text)
    return entries[0] if len(entries) == 1 else entries


def _parse_layers(flag: str, text: str) -> str | list[int]:
    if text == MEASURED:
        return text
    try:
        return [int(count) for entry in _entries(text) for count in entry.split() or [entry]]
    except ValueError:
        raise ValueError(
            f"{flag} must be numbers of layers, such as 4,12,14, or {MEASURED}, not {text!r}"
        ) from None


def _entries(text: str) -> list[str]:
    """The entries of a list with commas, which may have the brackets and quotes that Python would give it."""
    return [entry.strip(" '\"") for entry in text.strip(" []()").split(",")]


def _parse_ranks(flag: str, text: str) -> int | bool:
    if text == TP_RANKS:
        return True
    if not text.isdecimal():
        raise ValueError(f"{flag} must be a number of ranks, or stand alone for the tp ranks, not {text!r}")
    return int(text)


def _parse_names(flag: str, text: str) -> list[str]:
    return _entries(text)


def _parse_adapter(flag: str, text: str) -> str | bool:
    return False if text.lower() == "false" else text


def _parse_lora(flag: str, text: str) -> Any:
    if text.lstrip("-").isdecimal():
        rank = int(text)
        return {"r": rank, "lora_alpha": 2 * rank, "target_modules": "all-linear"}
    if text.lstrip().startswith("{"):
        return parse_json(flag, text)
    return text


class _Kind(NamedTuple):
    """How one kind of flag is read: typer makes a `type` of its text, and `parse` the option's value."""

    type: type
    metavar: str | None = None
    parse: Callable[[str, str], Any] | None = None


_KINDS = {
    "text": _Kind(str),
    "integer": _Kind(int),
    "number": _Kind(float),
    "switch": _Kind(bool),
    "sizes": _Kind(str, "SIZE", parse_sizes),
    "layers": _Kind(str, "[COUNTS|measured]", _parse_layers),
    "json": _Kind(str, "JSON", parse_json),
    "devices": _Kind(str, "DEVICE", parse_devices),
    "adapter": _Kind(str, "FOLDER", _parse_adapter),
    "lora": _Kind(str, "[RANK|JSON|FOLDER]", _parse_lora),
    "ranks": _Kind(str, "[N]", _parse_ranks),
    "names": _Kind(str, "NAMES", _parse_names),
}


def with_load_flags(refused: Mapping[str, str] | None = None) -> Callable[[Command], Command]:
    """Give a command a flag for each load option, and pass it those that were given as `loading`.

    A parameter of the command's own, such as a sampling `seed`, takes the place of the option of its name.
    `refused` gives the reason for each option that the command cannot follow. Its help leaves those out.
    """
    reasons = refused or {}

    def decorate(command: Command) -> Command:
        parameters = dict(inspect.signature(command).parameters)
        del parameters["loading"]
        options = [option for option in fields(LoadOptions) if option.metadata]
        options = [option for option in options if option.name not in parameters]

        @wraps(command)
        def run(**arguments: Any) -> None:
            loading = {}
            for option in options:
                value = arguments.pop(option.name)
                if value is None or value == option.default:
                    continue
                flag = flag_of(option.name)
                if option.name in reasons:
                    raise ValueError(f"zoo {command.__name__} cannot take {flag}: {reasons[option.name]}")
                parse = _KINDS[option.metadata["flag"]].parse
                loading[option.name] = parse(flag, value) if parse else value
            command(**arguments, loading=loading)

        flags = [_parameter(option, is_hidden=option.name in reasons) for option in options]
        run.__signature__ = inspect.Signature([*parameters.values(), *flags])  # type: ignore[attr-defined]
        return run

    return decorate


def _parameter(option: Field, is_hidden: bool) -> inspect.Parameter:
    """The parameter from which typer makes the option's flag."""
    kind = _KINDS[option.metadata["flag"]]
    # typer gives a switch a --no- form too, unless its flag is named. One that is off by default needs none.
    names = [flag_of(option.name)] if option.default is False else []
    default = None if option.default is False and kind.type is not bool else option.default
    flag = Option(
        *names,
        help=option.metadata["summary"],
        metavar=kind.metavar,
        hidden=is_hidden,
        rich_help_panel=HELP_SECTION,
    )
    annotation: Any = Annotated[kind.type | None, flag]
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )
