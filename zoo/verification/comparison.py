"""Comparing a checkpoint in zoo with the same one in transformers, layer by layer, in float32."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loaders.formats import sentence_transformers
from zoo.api.load import load
from zoo.api.model import Model
from zoo.checkpoint.checkpoint import Checkpoint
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
_SHORT_PROMPT_TOKENS = 48
_DECODED_TOKENS = 4
_IMAGE_SHAPE = (336, 644, 3)  # not square, and wide enough for two tiles and for several windows of patches
_TEXTS = ["Tides", "The Moon pulls on the oceans, and so they rise and fall twice a day."]
# These override the checkpoint's generation config, so that the likeliest token is always drawn.
_GREEDY: Any = {"temperature": 0, "repetition_penalty": 1, "ignore_eos": True, "stop": []}

Inputs = Mapping[str, Tensor]


@dataclass(frozen=True)
class Difference:
    part: str  # what was compared, such as "layer 3"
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
    """Compare every part on a short prompt, then on prompts past each length limit, and then on an image.

    No prompt is longer than `max_tokens`. `options` go to `zoo.load`.
    """
    whole_number("max_tokens", max_tokens)
    checkpoint = Checkpoint(
        arch,
        revision=options.get("revision"),
        subfolder=options.get("subfolder"),
        adapter=options.get("adapter"),
    )
    if checkpoint.folder is None:
        raise ValueError(f"{arch!r} is a registered name; verify needs a checkpoint")
    model_class = reference_class(checkpoint)
    reference_config = model_class.config_class.from_pretrained(checkpoint.folder).get_text_config()

    # The model is closed before the reference is loaded, so that the two never share the memory.
    with load(arch, tp, pp, dtype="float32", **options) as model:
        trials = _Trials(model)
        short_length = trials.run_short_prompt(prompt)
        for limit in length_limits(model.blueprint, reference_config.to_dict()):
            is_covered = limit.tokens <= short_length // 2  # the short prompt went well past it
            if not is_covered:
                trials.run_past_limit(limit, max_tokens)
        if checkpoint.family.sees_images:
            trials.run_image()
        if model.task == "embed" and checkpoint.root and sentence_transformers.detect(checkpoint.root):
            trials.run_sentence_transformers(checkpoint)
        labels = model.blueprint.task.labels if model.task == "value" else None

    reference = load_reference(checkpoint, model_class, labels)
    differences: list[Difference] = []
    with torch.no_grad():
        for comparison in trials.comparisons:
            differences += comparison(reference)
    return Report(differences, trials.unchecked)


class _Trials:
    """Runs zoo's model. Each run leaves a function that later compares its results with a reference's."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.family = model.blueprint.family
        self.generates = model.task == "generate"
        self.max_prompt_length = model.max_length - _DECODED_TOKENS if self.generates else model.max_length
        self.comparisons: list[Callable[[Any], Iterator[Difference]]] = []
        self.unchecked: list[str] = []

    def run_short_prompt(self, prompt: str | None) -> int:
        """Every layer and the head, on `prompt` or on random tokens. Returns the prompt's length."""
        model = self.model
        if prompt is None:
            ids = self._random_ids(min(_SHORT_PROMPT_TOKENS, self.max_prompt_length))
        else:
            ids = model.tokenize(prompt)[0]
        inputs = {"input_ids": torch.tensor([ids])}
        if self.family.config.get("type_vocab_size", 0) > 1:
            is_second_half = torch.arange(len(ids)) >= len(ids) // 2
            inputs["token_type_ids"] = is_second_half.long()[None]
        states = model.hidden_states([inputs])[0]
        logits = model.logits([inputs])[0] if self.generates else None
        values = model.values([inputs])[0] if model.task == "value" else None
        score = model.score([inputs], truncate=False)[0] if model.task == "value" else None

        def comparison(reference: Any) -> Iterator[Difference]:
            output = reference(**inputs, output_hidden_states=True)
            for name, actual, expected in self._pair_layers(states, output.hidden_states):
                yield Difference(name, _max_error(actual, expected))
            if logits is not None:
                yield Difference("the head", _max_error(logits, output.logits[0]))
            if values is not None and score is not None:
                yield Difference("the value head", _value_error(values, score, output.logits[0]))

        self.comparisons.append(comparison)
        self._run_decoding(inputs, "cached decoding")
        return len(ids)

    def run_past_limit(self, limit: Limit, max_tokens: int) -> None:
        """Every layer, on the tokens of a long prompt that lie past `limit`."""
        # The margin grows with the limit, since a few keys too many would be lost among a long window's.
        margin = max(_SHORT_PROMPT_TOKENS, limit.tokens // 8)
        length = min(limit.tokens + margin, self.max_prompt_length)
        if length <= limit.tokens:
            self.unchecked.append(f"{limit}: the model's longest prompt does not reach past it")
            return
        if length > max_tokens:
            self.unchecked.append(f"{limit}: pass --max-tokens {length}")
            return
        inputs = {"input_ids": torch.tensor([self._random_ids(length)])}
        states = [rows[limit.tokens :].clone() for rows in self.model.hidden_states([inputs])[0]]
        memory_savers = {"logits_to_keep": 1, "use_cache": False} if self.generates else {}

        def comparison(reference: Any) -> Iterator[Difference]:
            output = reference(**inputs, output_hidden_states=True, **memory_savers)
            worst_error = 0.0
            for name, actual, expected in self._pair_layers(states, output.hidden_states):
                # The median, because among thousands of tokens a few choose other experts by rounding alone.
                error = _token_errors(actual, expected[limit.tokens :]).median().item()
                difference = Difference(f"{name}, past {limit}", error)
                if not difference.matches:
                    yield difference
                    return
                worst_error = max(worst_error, error)
            yield Difference(f"every layer, past {limit}", worst_error)

        self.comparisons.append(comparison)
        self._run_decoding(inputs, f"cached decoding, past {limit}")

    def run_image(self) -> None:
        """The vision tower, by the first and last hidden states of a conversation with a random image."""
        reader = self.model.prompt_reader
        message = _message_with_image()
        try:
            inputs: Any = reader.tokenizer.chat([message])
            length = len(reader.one(inputs, "the prompt with an image").ids)
        except (ValueError, OSError) as error:
            self.unchecked.append(f"the vision tower: no image can be prepared, since {error}")
            return
        if any("video" in key for key in self.family.input_keys):
            self.unchecked.append("videos: the vision tower was shown an image only")
        # For some families with a tower, transformers records the states in between at other places than zoo.
        first, last = self.model.hidden_states([inputs], layers=[0, -1])[0]

        def comparison(reference: Any) -> Iterator[Difference]:
            expected = reference(**inputs, output_hidden_states=True, use_cache=False).hidden_states
            errors = torch.cat([_token_errors(first, expected[0][0]), _token_errors(last, expected[-1][0])])
            yield Difference("the vision tower, through every layer", errors.max().item())

        self.comparisons.append(comparison)
        if length <= self.max_prompt_length:
            self._run_decoding(inputs, "cached decoding, after an image")
        elif self.generates:
            self.unchecked.append("cached decoding, after an image: the image fills the model's length")

    def run_sentence_transformers(self, checkpoint: Checkpoint) -> None:
        """The modules that follow the transformer, against the sentence-transformers library."""
        part = "the sentence-transformers modules"
        if checkpoint.adapter or not self.model.prompt_reader.has_tokenizer:
            self.unchecked.append(f"{part}: their reference needs a whole model with its tokenizer")
            return
        if not importlib.util.find_spec("sentence_transformers"):
            self.unchecked.append(f"{part}: pip install sentence-transformers")
            return
        assert checkpoint.root is not None
        folder = checkpoint.root.path
        vectors = self.model.embed(_TEXTS)

        def comparison(_reference: Any) -> Iterator[Difference]:
            yield Difference(part, _max_error(vectors, sentence_vectors(folder, _TEXTS)))

        self.comparisons.append(comparison)

    def _run_decoding(self, inputs: Inputs, part: str) -> None:
        """The log-probs of a few greedy tokens, which go through the KV cache."""
        if not self.generates:
            return
        output = self.model.generate([inputs], max_tokens=_DECODED_TOKENS, **_GREEDY)[0]
        final_length = inputs["input_ids"].shape[1] + _DECODED_TOKENS
        # Once rotary angles depend on the length, cached keys keep the angles of the length at which they
        # were made, so one longer pass of the reference would give other results.
        is_stepwise = self._passes_rotary_switch(final_length) or "pixel_values" in inputs

        def comparison(reference: Any) -> Iterator[Difference]:
            if is_stepwise:
                logits = logits_step_by_step(reference, inputs, output.token_ids)
            else:
                logits = logits_in_one_pass(reference, inputs["input_ids"], output.token_ids)
            best_logprobs = logits.log_softmax(-1).amax(-1)
            errors = (torch.tensor(output.logprobs) - best_logprobs).abs()
            yield Difference(part, errors.max().item())

        self.comparisons.append(comparison)

    def _passes_rotary_switch(self, length: int) -> bool:
        rotaries = self.model.blueprint.rotaries
        return any(rotary.stable_length and rotary.stable_length < length for rotary in rotaries)

    def _pair_layers(
        self, states: Sequence[Tensor], reference_states: Sequence[Tensor]
    ) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each layer's name, with its output in zoo and in the reference, for a prompt with no image."""
        # The reference has no entry for a layer that attends only to images.
        image_layers = self.family.config.get("cross_attention_layers", ())
        text_layers = [index for index in range(self.family.depth) if index not in image_layers]
        outputs = {"the embedding": states[0]}
        for index in text_layers[:-1]:
            outputs[f"layer {index}"] = states[index + 1]
        outputs[f"layer {self.family.depth - 1} with the final norm"] = states[-1]
        for name, batch in zip(outputs, reference_states, strict=True):
            yield name, outputs[name], batch[0]

    def _random_ids(self, length: int) -> list[int]:
        # The upper half of a vocabulary holds the placeholders for images, and the first ids are special too.
        lowest = self.family.vocabulary // 8
        highest = self.family.vocabulary // 2
        generator = torch.Generator().manual_seed(0)
        return torch.randint(lowest, highest + 1, (max(length, 1),), generator=generator).tolist()


def _message_with_image() -> dict[str, Any]:
    from PIL import Image

    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, _IMAGE_SHAPE, dtype=torch.uint8, generator=generator)
    image = {"type": "image", "image": Image.fromarray(pixels.numpy())}
    return {"role": "user", "content": [image, {"type": "text", "text": "What is this?"}]}


def _token_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """For each token, its distance from the reference as a share of the reference's length."""
    expected = expected.reshape(actual.shape)  # transformers gives several residual streams an axis
    return (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(1e-12)


def _max_error(actual: Tensor, expected: Tensor) -> float:
    return _token_errors(actual, expected).max().item()


def _value_error(values: Tensor, score: Tensor, expected: Tensor) -> float:
    """A reference that classifies tokens gives all their `values`. One for sequences gives the `score`."""
    actual = values if expected.dim() == 2 else score
    # A single value may lie near zero by chance, so the measure is the usual length of a token's values.
    usual_length = values.norm(dim=-1).mean().clamp(1e-12)
    distance = (actual - expected).norm(dim=-1).max()
    return (distance / usual_length).item()
