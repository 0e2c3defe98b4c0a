"""What the user asks of a fine-tuning run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zoo.core.checks import number


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The flags of `zoo train`, whose help explains each. Error messages call them by those flags."""

    model: str
    load_options: Mapping[str, Any]  # keyword arguments of `zoo.load`, such as tp, dtype and revision
    lora: Mapping[str, Any] | str | None  # as `zoo.load` takes it
    data: Path
    ignore: Sequence[str]
    output: Path
    resume: bool
    save_every: int
    keep: int | None
    eval_data: Path | None
    eval_every: int | None
    epochs: int
    steps: int | None
    batch_size: int
    seed: int
    lr: float
    warmup: int
    weight_decay: float
    max_grad_norm: float
    freeze: Sequence[str]
    router_loss: float | str | None
    dpo: bool
    beta: float
    microbatch_tokens: int
    activation_checkpointing: bool

    def __post_init__(self) -> None:
        number("--lr", self.lr)
        number("--weight-decay", self.weight_decay)
        number("--max-grad-norm", self.max_grad_norm, zero=False)
        if self.eval_every and not self.eval_data:
            raise ValueError("--eval-every needs --eval FILE")
