"""The options of a generation call, checked, with the checkpoint's defaults filled in."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from zoo.checkpoint.config import check_generation
from zoo.core.checks import number, one_of, whole_number
from zoo.engine.sampling.params import BIAS, SamplingParams
from zoo.text.grammars.constraint import Constraint, read_constraint

DEFAULT_MAX_TOKENS = 256
MOST_TOP_LOGPROBS = 1024
MOST_STOP_CHARACTERS = 4096  # of all stop texts, which the engine's thread looks for after every token
_MOST_SAMPLES = 2**16
_MOST_BIAS = 100
_LEAST_PENALTY = 1e-30  # a logit divided by less could overflow


class SamplingOptions(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    min_tokens: int | None
    top_logprobs: int | None
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    stop: str | Sequence[str | int] | None
    seed: int | Sequence[int] | None
    n: int
    ignore_eos: bool
    adapter: str | bool | None


class ChatOptions(SamplingOptions, total=False):
    tools: Sequence[Mapping[str, Any] | Callable[..., Any]] | None
    continue_final_message: bool
    template_options: Mapping[str, Any] | None


@dataclass(frozen=True)
class CallOptions:
    """What the requests of one call have in common."""

    sampling: SamplingParams
    max_tokens: int | None  # None for an output that runs to its end, or to `total_tokens`
    samples: int
    streams: list[str | None]  # for each prompt, the name of its random numbers
    stop_ids: tuple[int, ...]
    given_stop_ids: tuple[int, ...]  # those among them that `stop` gave
    stop_texts: tuple[str, ...]
    constraint: Constraint | None
    total_tokens: int | None  # the most for a prompt and its output together, if nothing else limits it


def read_options(
    options: Mapping[str, Any],
    stored: Mapping[str, Any],
    prompts: int,
    vocabulary: int,
    eos: Callable[[], Iterable[int]],
    special_tokens: Callable[[], Mapping[str, int]],
) -> CallOptions:
    """`stored` is the generation config. `special_tokens` gives the ids of those that text leaves out.

    It and `eos` may have to read the tokenizer's files, so each is called only if the options need it.
    """
    if unknown := set(options) - set(SamplingOptions.__annotations__):
        known = ", ".join(SamplingOptions.__annotations__)
        raise ValueError(f"{', '.join(sorted(unknown))} is no sampling option; these are: {known}")
    given = {name: value for name, value in options.items() if value is not None}
    constraint = read_constraint(given)
    check_generation(stored, given)
    # A checkpoint's defaults for where to stop are meant for free text.
    stops = _as_list(given.get("stop", None if constraint else stored.get("stop_strings")))
    texts = _stop_texts(stops)
    ids = [stop for stop in stops if not isinstance(stop, str)]
    if texts:
        ids += _special_stops(texts, special_tokens())
    given_ids = stop_ids = _drawable(ids, vocabulary)
    if not one_of("ignore_eos", given.get("ignore_eos", False), (False, True)):
        stop_ids = tuple(sorted({*given_ids, *_drawable(list(eos()), vocabulary)}))
    elif constraint:
        raise ValueError(
            f"ignore_eos cannot go with {constraint.kind}, whose output ends when it is complete"
        )
    if constraint and not stop_ids:
        raise ValueError("a constrained output needs an end-of-sequence token, and the model has none")
    sampling = _sampling(given, stored, vocabulary)
    total_tokens = None
    if stored.get("max_length") and not (constraint or "max_tokens" in given or stored.get("max_new_tokens")):
        total_tokens = whole_number("the generation config's max_length", stored["max_length"])
    return CallOptions(
        sampling,
        None if total_tokens else _max_tokens(given, stored, sampling.min_tokens, constraint),
        whole_number("n", given.get("n", 1), 1, _MOST_SAMPLES),
        _streams(given.get("seed"), prompts),
        stop_ids,
        given_ids,
        texts,
        constraint,
        total_tokens,
    )


def eos_ids(stored: Mapping[str, Any], more: Iterable[int]) -> list[int]:
    return [*_as_list(stored.get("eos_token_id")), *more]


def _max_tokens(
    given: Mapping[str, Any], stored: Mapping[str, Any], min_tokens: int, constraint: Constraint | None
) -> int | None:
    if constraint and "max_tokens" not in given:
        return None
    usual = stored.get("max_new_tokens") or max(DEFAULT_MAX_TOKENS, min_tokens)
    max_tokens = whole_number("max_tokens", given.get("max_tokens", usual))
    if "min_tokens" in given and min_tokens > max_tokens:
        raise ValueError(f"min_tokens={min_tokens} is more than max_tokens={max_tokens}")
    return max_tokens


def _stop_texts(stops: Sequence[Any]) -> tuple[str, ...]:
    texts = tuple(dict.fromkeys(stop for stop in stops if isinstance(stop, str)))
    if "" in texts:
        raise ValueError("stop holds an empty string")
    characters = sum(map(len, texts))
    if characters > MOST_STOP_CHARACTERS:
        raise ValueError(
            f"the stop texts have {characters} characters, and the limit is {MOST_STOP_CHARACTERS}; "
            "token ids in `stop` have no limit"
        )
    return texts


def _drawable(stop_ids: Sequence[Any], vocabulary: int) -> tuple[int, ...]:
    """Checkpoints list -1 and other ids outside their vocabulary, which can never end an output."""
    ids = _token_ids("a stop token", stop_ids, -1, 2**62)
    return tuple(np.unique(ids[(ids >= 0) & (ids < vocabulary)]).tolist())


def _token_ids(name: str, ids: Collection[Any], least: int, most: int) -> np.ndarray:
    # A check of each id in Python would keep the engine's thread waiting for the interpreter.
    if set(map(type, ids)) != {int} or min(ids) < least or max(ids) > most:
        ids = [whole_number(name, token, least, most) for token in ids]
    return np.fromiter(ids, np.int64)


def _special_stops(texts: Sequence[str], special: Mapping[str, int]) -> list[int]:
    """The ids of the stop texts that are special tokens, which never show in the text."""
    for text in texts:
        if text not in special and (token := next((token for token in special if token in text), None)):
            raise ValueError(
                f"the stop text {text!r} holds the special token {token!r}, which the text leaves out; "
                "give that token as a stop of its own"
            )
    return [special[text] for text in texts if text in special]


def _sampling(given: Mapping[str, Any], stored: Mapping[str, Any], vocabulary: int) -> SamplingParams:
    values = {name: value for name, value in stored.items() if value is not None} | dict(given)
    # Asking for a filter is asking to sample.
    if not stored.get("do_sample") and not given.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        values["temperature"] = 0
    penalty = number("repetition_penalty", values.get("repetition_penalty", 1), most=1e6, zero=False)
    if penalty < _LEAST_PENALTY:
        raise ValueError(f"repetition_penalty must be at least {_LEAST_PENALTY}, not {penalty!r}")
    return SamplingParams(
        number("temperature", values.get("temperature", 1)),
        whole_number("top_k", values.get("top_k", 0), -1),
        number("top_p", values.get("top_p", 1), most=1, zero=False),
        number("min_p", values.get("min_p", 0), most=1),
        penalty,
        _signed("presence_penalty", given.get("presence_penalty", 0), 2),
        _signed("frequency_penalty", given.get("frequency_penalty", 0), 2),
        whole_number("top_logprobs", given.get("top_logprobs", 0), 0, min(MOST_TOP_LOGPROBS, vocabulary)),
        _biases(given.get("logit_bias", {}), vocabulary),
        whole_number("min_tokens", given.get("min_tokens", values.get("min_new_tokens") or 0), 0),
    )


def _signed(name: str, value: Any, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) <= most:
        raise ValueError(f"{name} must be a number from {-most} to {most}, not {value!r}")
    return float(value)


def _biases(given: Any, vocabulary: int) -> bytes:
    if not isinstance(given, Mapping):
        raise ValueError(f"logit_bias must be a dict from token ids to numbers, not {given!r:.80}")
    biases = np.zeros(len(given), BIAS)
    biases["token"] = _token_ids("a token of logit_bias", given.keys(), 0, vocabulary - 1)
    for token, bias in given.items():
        is_plainly_right = type(bias) in (int, float) and -_MOST_BIAS <= bias <= _MOST_BIAS
        if not is_plainly_right and bias != -math.inf:
            _signed(f"logit_bias[{token}]", bias, _MOST_BIAS)
    biases["bias"] = np.fromiter(given.values(), np.float32)
    return biases.tobytes()


def _streams(seed: Any, prompts: int) -> list[str | None]:
    """Each prompt's name for its random numbers. With a seed of its own, its place in the list is no part."""
    if seed is None:
        return [None] * prompts
    seed = seed.tolist() if hasattr(seed, "tolist") else seed
    if not isinstance(seed, list | tuple | range):
        return [f"{whole_number('seed', seed, -math.inf)}/{index}" for index in range(prompts)]
    if len(seed) != prompts:
        raise ValueError(f"seed lists {len(seed)} seeds for {prompts} prompts")
    return [f"{whole_number('seed', own, -math.inf)}/0" for own in seed]


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | set) else [value]
