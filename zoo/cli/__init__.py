"""The `zoo` command. Its modules import torch only once a command runs, so that `--help` answers at once."""

import os
import re
import runpy
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from zoo.cli import calibrate, chat, embed, eval, export, generate, plan, serve, train, verify
from zoo.cli.load_flags import DEFAULT_LORA_RANK, HELP_SECTION, TP_RANKS, Command
from zoo.core.terminal import printable

# The commands that take a model, in the order of the help.
COMMANDS: dict[str, Command] = {
    "generate": generate.generate,
    "chat": chat.chat,
    "embed": embed.embed,
    "train": train.train,
    "eval": eval.eval,
    "export": export.export,
    "serve": serve.serve,
    "plan": plan.plan,
    "verify": verify.verify,
    "calibrate": calibrate.calibrate,
}


class _ModelCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """typer has no option whose value may be left out, so such a flag gets one here."""
        completed = list(args)
        for index, argument in enumerate(args):
            following = args[index + 1] if index + 1 < len(args) else "-"
            if argument == "--lora" and following.startswith("-"):
                completed[index] = f"--lora={DEFAULT_LORA_RANK}"
            if argument == "--expert-parallel" and not following.isdecimal():
                completed[index] = f"--expert-parallel={TP_RANKS}"
        return super().parse_args(ctx, completed)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        """The command's own options come first, apart from the many that all commands share."""
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": [], HELP_SECTION: []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def get_help(self, ctx: Any) -> str:
        """Without the Python type that typer prints after an argument that may be repeated."""
        return re.sub(r" <list\[\w+\]>", lambda match: "...".ljust(len(match[0])), super().get_help(ctx))


app = typer.Typer(
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _name, _command in COMMANDS.items():
    # A summary that is given outright is wrapped in the list of commands, and not cut short.
    _summary, _, _ = (_command.__doc__ or "").partition("\n")
    app.command(_name, cls=_ModelCommand, short_help=_summary)(_command)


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
