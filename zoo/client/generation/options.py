"""The options of a generation call, checked, with the checkpoint's defaults filled in."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from zoo.checkpoint.config import check_generation
from zoo.client.prompt_formats import PromptFormat
from zoo.core.checks import number, one_of, whole_number
from zoo.engine.sampling.params import BIAS, SamplingParams
from zoo.text.grammars.constraint import Constraint, read_constraint
from zoo.text.stop_texts import stop_list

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
    total_tokens: int | None  # the most for a prompt and its output together, if nothing else limits it
    samples: int
    noise_names: list[str | None]  # for each prompt, the text that seeds its sampling, if it has a seed
    stop_ids: tuple[int, ...]
    given_stop_ids: tuple[int, ...]  # those among them that `stop` gave
    stop_texts: tuple[str, ...]
    constraint: Constraint | None


def read_options(
    options: Mapping[str, Any], prompt_format: PromptFormat, prompt_count: int, vocabulary: int
) -> CallOptions:
    """Check a call's `options`, and take those that it leaves out from the generation config."""
    defaults = prompt_format.generation
    if unknown := set(options) - set(SamplingOptions.__annotations__):
        known = ", ".join(SamplingOptions.__annotations__)
        raise ValueError(f"{', '.join(sorted(unknown))} is no sampling option; these are: {known}")
    given = {name: value for name, value in options.items() if value is not None}
    constraint = read_constraint(given)
    check_generation(defaults, given)

    # A checkpoint's stop texts and lengths are meant for free text, so a constrained output ignores them.
    default_stops = None if constraint else defaults.get("stop_strings")
    stops = stop_list(given.get("stop", default_stops))
    stop_texts = _stop_texts(stops)
    stop_tokens = [stop for stop in stops if not isinstance(stop, str)]
    stop_tokens += _special_stop_ids(stop_texts, prompt_format)
    given_stop_ids = _ids_in_vocabulary(stop_tokens, vocabulary)
    stop_ids = given_stop_ids
    if not one_of("ignore_eos", given.get("ignore_eos", False), (False, True)):
        eos_ids = _ids_in_vocabulary(_eos_ids(prompt_format), vocabulary)
        stop_ids = tuple(sorted({*given_stop_ids, *eos_ids}))
    elif constraint:
        raise ValueError(
            f"ignore_eos cannot go with {constraint.kind}, whose output ends when it is complete"
        )
    if constraint and not stop_ids:
        raise ValueError("a constrained output needs an end-of-sequence token, and the model has none")

    sampling = _sampling_params(given, defaults, vocabulary)
    max_tokens = total_tokens = None
    if "max_tokens" in given:
        max_tokens = _max_tokens(given, defaults, sampling.min_tokens)
    elif constraint:
        pass  # the output runs until it is complete
    elif defaults.get("max_length") and not defaults.get("max_new_tokens"):
        total_tokens = whole_number("the generation config's max_length", defaults["max_length"])
    else:
        max_tokens = _max_tokens(given, defaults, sampling.min_tokens)

    return CallOptions(
        sampling=sampling,
        max_tokens=max_tokens,
        total_tokens=total_tokens,
        samples=whole_number("n", given.get("n", 1), 1, _MOST_SAMPLES),
        noise_names=_noise_names(given.get("seed"), prompt_count),
        stop_ids=stop_ids,
        given_stop_ids=given_stop_ids,
        stop_texts=stop_texts,
        constraint=constraint,
    )


def _eos_ids(prompt_format: PromptFormat) -> list[int]:
    ids = stop_list(prompt_format.generation.get("eos_token_id"))
    if prompt_format.reader.has_tokenizer:
        ids += prompt_format.reader.tokenizer.stop_ids
    return ids


def _max_tokens(given: Mapping[str, Any], defaults: Mapping[str, Any], min_tokens: int) -> int:
    default = defaults.get("max_new_tokens") or max(DEFAULT_MAX_TOKENS, min_tokens)
    max_tokens = whole_number("max_tokens", given.get("max_tokens", default))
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


def _special_stop_ids(stop_texts: Sequence[str], prompt_format: PromptFormat) -> list[int]:
    """The ids of the stop texts that are special tokens. Text leaves those out, so only ids can match."""
    if not stop_texts:
        return []
    added = prompt_format.reader.tokenizer.backend.added_tokens_decoder
    special_ids = {token.content: token_id for token_id, token in added.items() if token.special}
    ids = []
    for text in stop_texts:
        if text in special_ids:
            ids.append(special_ids[text])
        elif contained := [token for token in special_ids if token and token in text]:
            raise ValueError(
                f"the stop text {text!r} holds the special token {contained[0]!r}, which the text leaves "
                "out; give that token as a stop of its own"
            )
    return ids


def _ids_in_vocabulary(stop_ids: Sequence[Any], vocabulary: int) -> tuple[int, ...]:
    """Checkpoints list -1 and other ids outside their vocabulary, which can never end an output."""
    ids = _token_ids("a stop token", stop_ids, -1, 2**62)
    return tuple(np.unique(ids[(ids >= 0) & (ids < vocabulary)]).tolist())


def _token_ids(name: str, ids: Collection[Any], least: int, most: int) -> np.ndarray:
    # A check of each id in Python would keep the engine's thread waiting for the interpreter's lock.
    are_plainly_right = set(map(type, ids)) == {int} and min(ids) >= least and max(ids) <= most
    if not are_plainly_right:
        ids = [whole_number(name, token, least, most) for token in ids]
    return np.fromiter(ids, np.int64)


def _sampling_params(
    given: Mapping[str, Any], defaults: Mapping[str, Any], vocabulary: int
) -> SamplingParams:
    values = {name: value for name, value in defaults.items() if value is not None} | dict(given)
    # A caller who asks for a filter means to sample, even if the checkpoint is greedy.
    if not defaults.get("do_sample") and not given.keys() & {"temperature", "top_k", "top_p", "min_p"}:
        values["temperature"] = 0
    penalty = number("repetition_penalty", values.get("repetition_penalty", 1), most=1e6, zero=False)
    if penalty < _LEAST_PENALTY:
        raise ValueError(f"repetition_penalty must be at least {_LEAST_PENALTY}, not {penalty!r}")
    most_top_logprobs = min(MOST_TOP_LOGPROBS, vocabulary)
    min_tokens = given.get("min_tokens", values.get("min_new_tokens") or 0)
    return SamplingParams(
        temperature=number("temperature", values.get("temperature", 1)),
        top_k=whole_number("top_k", values.get("top_k", 0), -1),
        top_p=number("top_p", values.get("top_p", 1), most=1, zero=False),
        min_p=number("min_p", values.get("min_p", 0), most=1),
        repetition_penalty=penalty,
        presence_penalty=_signed_number("presence_penalty", given.get("presence_penalty", 0), 2),
        frequency_penalty=_signed_number("frequency_penalty", given.get("frequency_penalty", 0), 2),
        top_logprobs=whole_number("top_logprobs", given.get("top_logprobs", 0), 0, most_top_logprobs),
        logit_bias=_packed_biases(given.get("logit_bias", {}), vocabulary),
        min_tokens=whole_number("min_tokens", min_tokens, 0),
    )


def _signed_number(name: str, value: Any, most: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not abs(float(value)) <= most:
        raise ValueError(f"{name} must be a number from {-most} to {most}, not {value!r}")
    return float(value)


def _packed_biases(logit_bias: Any, vocabulary: int) -> bytes:
    if not isinstance(logit_bias, Mapping):
        raise ValueError(f"logit_bias must be a dict from token ids to numbers, not {logit_bias!r:.80}")
    biases = np.zeros(len(logit_bias), BIAS)
    biases["token"] = _token_ids("a token of logit_bias", logit_bias.keys(), 0, vocabulary - 1)
    for token, bias in logit_bias.items():
        is_plainly_right = type(bias) in (int, float) and -_MOST_BIAS <= bias <= _MOST_BIAS
        if not is_plainly_right and bias != -math.inf:
            _signed_number(f"logit_bias[{token}]", bias, _MOST_BIAS)
    biases["bias"] = np.fromiter(logit_bias.values(), np.float32)
    return biases.tobytes()


def _noise_names(seed: Any, prompt_count: int) -> list[str | None]:
    """One seed gives each prompt other noise. With a seed for each, a prompt's place plays no part."""
    if seed is None:
        return [None] * prompt_count
    if hasattr(seed, "tolist"):  # an array or a tensor
        seed = seed.tolist()
    if not isinstance(seed, list | tuple | range):
        seed = whole_number("seed", seed, -math.inf)
        return [f"{seed}/{index}" for index in range(prompt_count)]
    if len(seed) != prompt_count:
        raise ValueError(f"seed lists {len(seed)} seeds for {prompt_count} prompts")
    return [f"{whole_number('seed', prompt_seed, -math.inf)}/0" for prompt_seed in seed]
