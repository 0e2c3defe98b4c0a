"""The `zoo` command. Its modules import torch only once a command runs, so that `--help` answers at once."""

import os
import re
import runpy
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from zoo.cli.options import LORA_RANK
from zoo.core.terminal import printable

COMMANDS = ("generate", "chat", "embed", "train", "eval", "export", "serve", "plan", "verify", "calibrate")


class _Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """typer has no option whose value may be left out, so `--lora` alone gets one here."""
        pairs = zip(args, [*args[1:], "-"], strict=False)
        return super().parse_args(
            ctx, [f"{x}={LORA_RANK}" if x == "--lora" and after[:1] == "-" else x for x, after in pairs]
        )

    def get_help(self, ctx: Any) -> str:
        """Without the Python type that typer prints after an argument that may be repeated."""
        return re.sub(r" <list\[\w+\]>", lambda found: "...".ljust(len(found[0])), super().get_help(ctx))


app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _name in COMMANDS:
    _command = getattr(import_module(f"zoo.cli.{_name}"), _name)
    _summary = (_command.__doc__ or "").partition("\n")[0]  # given outright, it is wrapped and not cut short
    app.command(_name, cls=_Command, short_help=_summary)(_command)


@app.command("list")
def list_families() -> None:
    """List the registered architectures."""
    from zoo.models.registry import families

    for family in families():
        print(f"{family.model_type:<14} {', '.join(family.architectures)}")


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"zoo {version('zoo')}")
        raise typer.Exit


@app.callback(invoke_without_command=True)
def _before(
    context: typer.Context,
    define: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A Python file of yours that registers a family."),
    ] = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run, train and serve Hugging Face checkpoints at any tensor x pipeline layout."""
    for file in define or []:
        runpy.run_path(str(file))
    if context.invoked_subcommand is None:
        print(context.get_help())


def main() -> None:
    warnings.formatwarning = lambda message, *_: f"zoo: warning: {printable(str(message))}\n"  # type: ignore[assignment]
    try:
        sys.exit(app(prog_name="zoo", standalone_mode=False))
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (KeyboardInterrupt, typer.Abort):
        sys.exit(130)
    except typer.TyperException as error:
        _fail(f"{error.format_message().rstrip('.')}. See --help.", 2)
    except (ValueError, OSError, RuntimeError) as error:
        _fail(str(error), 1)


def _fail(message: str, status: int) -> None:
    print("zoo: error:", printable(" ".join(message.split())), file=sys.stderr)
    sys.exit(status)
