"""Comparing a checkpoint in zoo with the same one in transformers, layer by layer, in float32."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loaders.formats import sentence_transformers
from zoo.api.load import Model, load
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.client.generation.output import Output
from zoo.core.checks import whole_number
from zoo.verification.limits import Limit, length_limits
from zoo.verification.reference import (
    load_reference,
    logits_in_one_pass,
    logits_step_by_step,
    reference_class,
    sentence_vectors,
)

TOLERANCE = 1e-3  # rounding stays far below this in float32, and real faults far above
MAX_TOKENS = 5000  # enough to pass the common window of 4096
_TOKENS, _DECODED = 48, 4
_IMAGE_SHAPE = (336, 644, 3)  # not square, and wide enough for two tiles and for several windows of patches
_TEXTS = ["Tides", "The Moon pulls on the oceans, and so they rise and fall twice a day."]

Inputs = Mapping[str, Tensor]


@dataclass(frozen=True)
class Difference:
    part: str
    error: float  # a token's distance from the reference, as a share of the reference's length

    @property
    def matches(self) -> bool:
        return self.error <= TOLERANCE


class Report(NamedTuple):
    differences: list[Difference]
    unchecked: list[str]  # each part that was not compared, with the reason


def compare(
    arch: str, tp: int, pp: int, prompt: str | None = None, max_tokens: int = MAX_TOKENS, **options: Any
) -> Report:
    """Every part on a short prompt. Then prompts of up to `max_tokens` past each limit, and an image."""
    whole_number("max_tokens", max_tokens)
    naming: dict[str, Any] = {name: options.get(name) for name in ("revision", "subfolder", "adapter")}
    checkpoint = Checkpoint(arch, **naming)
    if checkpoint.folder is None:
        raise ValueError(f"{arch!r} is a registered name; verify needs a checkpoint")
    kind = reference_class(checkpoint)
    fields = kind.config_class.from_pretrained(checkpoint.folder).get_text_config().to_dict()
    # The model is closed before the reference is loaded, so that the two never share the memory.
    with load(arch, tp, pp, dtype="float32", **options) as model:
        trials = _Trials(model)
        length = trials.run_short(prompt)
        for limit in length_limits(model.blueprint, fields):
            if limit.tokens > length // 2:
                trials.run_past(limit, max_tokens)
        if checkpoint.family.sees_images:
            trials.run_image()
        if model.task == "embed" and checkpoint.root and sentence_transformers.detect(checkpoint.root):
            trials.run_modules(checkpoint)
        labels = model.blueprint.task.labels if model.task == "value" else None
    reference = load_reference(checkpoint, kind, labels)
    with torch.no_grad():
        differences = [found for comparison in trials.comparisons for found in comparison(reference)]
    return Report(differences, trials.unchecked)


class _Trials:
    """Runs the model. Each run leaves a function that compares its results with a reference's."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.blueprint = model.blueprint
        self.generates = model.task == "generate"
        self.longest = model.max_length - _DECODED if self.generates else model.max_length
        self.comparisons: list[Callable[[Any], Iterator[Difference]]] = []
        self.unchecked: list[str] = []

    def run_short(self, prompt: str | None) -> int:
        """Returns the number of tokens that it ran."""
        model = self.model
        ids = self._random_ids(min(_TOKENS, self.longest)) if prompt is None else model.tokenize(prompt)[0]
        inputs = {"input_ids": torch.tensor([ids])}
        if self.blueprint.family.config.get("type_vocab_size", 0) > 1:
            inputs["token_type_ids"] = (torch.arange(len(ids)) >= len(ids) // 2).long()[None]
        states = model.hidden_states([inputs])[0]
        logits = model.logits([inputs])[0] if self.generates else None
        values = model.values([inputs])[0] if model.task == "value" else None
        score = model.score([inputs], truncate=False)[0] if model.task == "value" else None

        def comparison(reference: Any) -> Iterator[Difference]:
            expected = reference(**inputs, output_hidden_states=True)
            for name, own, theirs in self._layers(states, expected.hidden_states):
                yield Difference(name, _errors(own, theirs).max().item())
            if logits is not None:
                yield Difference("the head", _errors(logits, expected.logits[0]).max().item())
            if values is not None and score is not None:
                yield Difference("the value head", _value_error(values, score, expected.logits[0]))

        self.comparisons.append(comparison)
        self._decode(inputs, "cached decoding")
        return len(ids)

    def run_past(self, limit: Limit, max_tokens: int) -> None:
        # A few keys more or fewer would be lost among those of a long window.
        length = min(limit.tokens + max(_TOKENS, limit.tokens // 8), self.longest)
        if length <= limit.tokens:
            self.unchecked.append(f"{limit}: the model's longest prompt does not reach past it")
            return
        if length > max_tokens:
            self.unchecked.append(f"{limit}: pass --max-tokens {length}")
            return
        inputs = {"input_ids": torch.tensor([self._random_ids(length)])}
        states = [rows[limit.tokens :].clone() for rows in self.model.hidden_states([inputs])[0]]
        few_logits = {"logits_to_keep": 1, "use_cache": False} if self.generates else {}

        def comparison(reference: Any) -> Iterator[Difference]:
            expected = reference(**inputs, output_hidden_states=True, **few_logits).hidden_states
            # The median, because among thousands of tokens a few choose other experts by rounding alone.
            found = [
                Difference(f"{name}, past {limit}", _errors(own, theirs[limit.tokens :]).median().item())
                for name, own, theirs in self._layers(states, expected)
            ]
            faulty = [difference for difference in found if not difference.matches]
            worst = max(difference.error for difference in found)
            yield faulty[0] if faulty else Difference(f"every layer, past {limit}", worst)

        self.comparisons.append(comparison)
        self._decode(inputs, f"cached decoding, past {limit}")

    def run_image(self) -> None:
        from PIL import Image

        generator = torch.Generator().manual_seed(0)
        pixels = torch.randint(256, _IMAGE_SHAPE, dtype=torch.uint8, generator=generator)
        image = {"type": "image", "image": Image.fromarray(pixels.numpy())}
        message = {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}
        try:
            inputs: Any = self.model.prompt_reader.tokenizer.chat([message])
            length = len(self.model.prompt_reader.one(inputs, "the prompt with an image").ids)
        except (ValueError, OSError) as error:
            self.unchecked.append(f"the vision tower: no image can be prepared, since {error}")
            return
        if any("video" in key for key in self.blueprint.family.input_keys):
            self.unchecked.append("videos: the vision tower was shown an image only")
        # The states between the two ends are not the same ones for every family with a tower.
        first, last = self.model.hidden_states([inputs], layers=[0, -1])[0]

        def comparison(reference: Any) -> Iterator[Difference]:
            expected = reference(**inputs, output_hidden_states=True, use_cache=False).hidden_states
            errors = torch.cat([_errors(first, expected[0][0]), _errors(last, expected[-1][0])])
            yield Difference("the vision tower, through every layer", errors.max().item())

        self.comparisons.append(comparison)
        if length <= self.longest:
            self._decode(inputs, "cached decoding, after an image")
        elif self.generates:
            self.unchecked.append("cached decoding, after an image: the image fills the model's length")

    def run_modules(self, checkpoint: Checkpoint) -> None:
        part = "the sentence-transformers modules"
        if checkpoint.adapter or not self.model.prompt_reader.has_tokenizer:
            self.unchecked.append(f"{part}: their reference needs a whole model with its tokenizer")
        elif not importlib.util.find_spec("sentence_transformers"):
            self.unchecked.append(f"{part}: pip install sentence-transformers")
        else:
            assert checkpoint.root is not None
            vectors = self.model.embed(_TEXTS)
            folder = checkpoint.root.path

            def comparison(_: Any) -> Iterator[Difference]:
                yield Difference(part, _errors(vectors, sentence_vectors(folder, _TEXTS)).max().item())

            self.comparisons.append(comparison)

    def _decode(self, inputs: Inputs, part: str) -> None:
        if not self.generates:
            return
        plain: Any = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "stop": []}
        output = self.model.generate([inputs], max_tokens=_DECODED, **plain)[0]
        # Past a rotary's switch, the keys in a cache keep the angles of the length at which they were made.
        length = inputs["input_ids"].shape[1] + _DECODED
        has_switched = any((own.stable_length or length) < length for own in self.blueprint.rotaries)
        stepwise = has_switched or "pixel_values" in inputs
        self.comparisons.append(partial(_compare_decoding, part, inputs, output, stepwise))

    def _layers(
        self, states: Sequence[Tensor], expected: Sequence[Tensor]
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """The name of each layer, with its output here and in the reference, for a prompt with no image."""
        family = self.blueprint.family
        # The reference has no entry for a layer that attends only to images.
        skipped = family.config.get("cross_attention_layers", ())
        *inner, _ = (index for index in range(family.depth) if index not in skipped)
        names = ["the embedding", *(f"layer {index}" for index in inner)]
        names.append(f"layer {family.depth - 1} with the final norm")
        own = [states[0], *(states[index + 1] for index in inner), states[-1]]
        return zip(names, own, (batch[0] for batch in expected), strict=True)

    def _random_ids(self, length: int) -> list[int]:
        # The upper half of a vocabulary holds the placeholders for images, and the first ids are special too.
        vocabulary = self.blueprint.family.vocabulary
        generator = torch.Generator().manual_seed(0)
        ids = torch.randint(vocabulary // 8, vocabulary // 2 + 1, (max(length, 1),), generator=generator)
        return ids.tolist()


def _compare_decoding(
    part: str, inputs: Inputs, output: Output, stepwise: bool, reference: Any
) -> Iterator[Difference]:
    if stepwise:
        logits = logits_step_by_step(reference, inputs, output.token_ids)
    else:
        logits = logits_in_one_pass(reference, inputs["input_ids"], output.token_ids)
    best = logits.log_softmax(-1).amax(-1)
    yield Difference(part, (torch.tensor(output.logprobs) - best).abs().max().item())


def _errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each token, its distance from the reference as a share of the reference's length."""
    expected = expected.reshape(actual.shape)  # transformers gives residual streams an axis
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-12)


def _value_error(values: Tensor, score: Tensor, expected: Tensor) -> float:
    """A classifier of tokens gives every token's values, and one of sequences gives the score alone."""
    actual = values if expected.dim() == 2 else score
    # A single value may lie near zero by chance, so the measure is the usual length of a token's values.
    usual_length = values.norm(dim=-1).mean().clamp(1e-12)
    return ((actual - expected).norm(dim=-1).max() / usual_length).item()
