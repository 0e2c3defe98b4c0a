"""What the caller and the engine say to each other."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from zoo.core.prompt import Prompt
from zoo.engine.sampling.params import SamplingParams


@dataclass(frozen=True)
class EngineRequest:
    id: int
    prompt: Prompt
    max_tokens: int
    sampling: SamplingParams = SamplingParams()
    stop_ids: tuple[int, ...] = ()  # all within the vocabulary
    stream: str | None = None  # names its random numbers
    call: int = 0  # calls take turns at admitting their requests
    live: bool = False  # whether the caller wants each token as soon as it is drawn
    image_rows: int = 0  # of its images' keys that the cache holds for decoding


class Submit(NamedTuple):
    requests: list[EngineRequest]


class Abort(NamedTuple):
    ids: list[int]


class Pause(NamedTuple):
    """Asks the engine to return between steps, so that another call can run, or takes that back."""

    wanted: bool = True


Message = Submit | Abort | Pause


@dataclass
class Report:
    """What a replica has done since its last report."""

    # For each token in the order drawn: its request, its id and its log-prob.
    requests: np.ndarray
    ids: np.ndarray
    logprobs: np.ndarray
    finished: dict[int, str] = field(default_factory=dict)  # "stop", "length" or "error", by request
    errors: dict[int, str] = field(default_factory=dict)
    top: dict[int, list[dict[int, float]]] = field(default_factory=dict)  # for the requests that ask
    prefilled: dict[int, int] = field(default_factory=dict)  # how far requests have come in their prompts
    counts: dict[str, int] = field(default_factory=dict)
    running: int = 0
    weight_version: int = 0
