"""The options of a generation call, checked, with the checkpoint's defaults filled in."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypedDict

from zoo.core.checks import number, one_of, whole_number
from zoo.engine.sampling.params import SamplingParams
from zoo.loading.settings import check_generation
from zoo.text.grammars import read_grammar

DEFAULT_MAX_TOKENS = 256
MOST_TOP_LOGPROBS = 1024
_MOST_SAMPLES = 2**16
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


@dataclass(frozen=True)
class CallOptions:
    """What the requests of one call have in common."""

    sampling: SamplingParams
    max_tokens: int
    samples: int
    streams: list[str | None]  # for each prompt, the name of its random numbers
    stop_ids: tuple[int, ...]
    stop_texts: tuple[str, ...]
    constraint: str | None  # the option that gave the grammar


def read_options(
    options: SamplingOptions,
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
    check_generation(stored, has_max_tokens=options.get("max_tokens") is not None)
    given = {name: value for name, value in options.items() if value is not None}
    stops = _as_list(given.get("stop", stored.get("stop_strings")))
    texts = tuple(stop for stop in stops if isinstance(stop, str))
    ids = [stop for stop in stops if not isinstance(stop, str)]
    if "" in texts:
        raise ValueError("stop holds an empty string")
    if texts:
        ids += _special_stops(texts, special_tokens())
    constraint, grammar = read_grammar(given) or (None, None)
    if not one_of("ignore_eos", given.get("ignore_eos", False), (False, True)):
        ids += eos()
    elif constraint:
        raise ValueError(f"ignore_eos cannot go with {constraint}, whose output ends when it is complete")
    sampling = _sampling(given, stored, vocabulary)._replace(grammar=grammar)
    usual = stored.get("max_new_tokens") or max(DEFAULT_MAX_TOKENS, sampling.min_tokens)
    max_tokens = whole_number("max_tokens", given.get("max_tokens", usual))
    if "min_tokens" in given and sampling.min_tokens > max_tokens:
        raise ValueError(f"min_tokens={sampling.min_tokens} is more than max_tokens={max_tokens}")
    return CallOptions(
        sampling,
        max_tokens,
        whole_number("n", given.get("n", 1), 1, _MOST_SAMPLES),
        _streams(given.get("seed"), prompts),
        tuple(sorted({whole_number("a stop token", token, -1, 2**62) for token in ids})),
        texts,
        constraint,
    )


def eos_ids(stored: Mapping[str, Any], more: Iterable[int]) -> list[int]:
    return [*_as_list(stored.get("eos_token_id")), *more]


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


def _biases(given: Any, vocabulary: int) -> tuple[tuple[int, float], ...]:
    if not isinstance(given, Mapping):
        raise ValueError(f"logit_bias must be a dict from token ids to numbers, not {given!r:.80}")
    return tuple(
        (
            whole_number("a token of logit_bias", token, 0, vocabulary - 1),
            bias if bias == -math.inf else _signed(f"logit_bias[{token}]", bias, 100),
        )
        for token, bias in given.items()
    )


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
