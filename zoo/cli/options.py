"""Arguments that several commands share, besides the flags of the load options."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from zoo import Model

Arch = Annotated[str, Argument(metavar="MODEL", help="A folder, a GGUF file, a Hub id or a registered name.")]

MaxTokens = Annotated[int | None, Option(help="The most new tokens.")]
Temperature = Annotated[float | None, Option(help="0 is greedy. The default is the checkpoint's.")]
TopK = Annotated[int | None, Option(help="Sample among this many tokens.")]
TopP = Annotated[
    float | None, Option(help="Sample among the likeliest tokens that hold this much probability.")
]
Seed = Annotated[int | None, Option(help="Makes sampling repeatable.")]
Images = Annotated[
    list[str] | None,
    Option("--image", metavar="FILE", help="An image file, for a vision model. May be repeated."),
]


def comma_separated(values: list[str]) -> list[str]:
    """The names in all values of a repeated flag, each of which may hold several with commas between."""
    names = [name.strip() for name in ",".join(values).split(",")]
    return [name for name in names if name]


def require_language_model(model: "Model", arch: str) -> None:
    if model.task == "embed":
        raise ValueError(f"{arch} is an embedding model, which writes no text; `zoo embed` runs it")
    if model.task != "generate":
        raise ValueError(f"{arch} is a classifier or a reward model, which writes no text")
