"""A loaded model for the evaluation harness `lm_eval`, which must be installed. `ZooLM` is public."""

import json
from collections import defaultdict
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from zoo.api.model import Model
from zoo.client.adapters import AdapterName

_DEFAULT_NEW_TOKENS = 256  # as in the harness's own models
_SAMPLING_OPTIONS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


class ZooLM(TemplateLM):
    """A model for `lm_eval.simple_evaluate`. Like the harness's `hf`, it cuts long contexts from the left."""

    def __init__(self, model: Model, *, adapter: AdapterName = None) -> None:
        super().__init__()
        if model.task != "generate" or model.tokenizer is None:
            raise ValueError(f"lm_eval needs a language model with a tokenizer, unlike {model!r}")
        self.model = model
        self.adapter = adapter
        self.tokenizer = model.tokenizer
        self.max_length = model.max_length

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        """The token that stands in for an empty context."""
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            bos = self.tokenizer.bos_token
            has_bos = bos and string.startswith(bos)  # a chat template writes it itself
            add_special_tokens = not has_bos
        return self.tokenizer(string, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.model.prompt_reader.tokenizer.render(
            chat_history, reply=add_generation_prompt, continue_final_message=not add_generation_prompt
        )

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        """Each request holds its two texts, then the context's ids, and then the continuation's."""
        pairs = []
        for _texts, context, continuation in requests:
            # The continuation's last token is only predicted, so it takes no position.
            context_room = self.max_length + 1 - len(continuation)
            if context_room < 1:
                raise ValueError(
                    f"a continuation has {len(continuation)} tokens; the limit is {self.max_length}"
                )
            pairs.append((context[-context_room:], continuation))
        results = self.model.loglikelihoods(pairs, adapter=self.adapter)
        for (texts, _context, _continuation), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        """Each whole text's log-likelihood, summed over windows of the model's length."""
        texts = [request.args[0] for request in requests]
        pairs = []
        text_indices = []  # of each pair
        for index, text in enumerate(texts):
            ids = self.tok_encode(text)
            for window in get_rolling_token_windows(ids, self.prefix_token_id, self.max_length, 1):
                pairs.append(make_disjoint_window(window))
                text_indices.append(index)

        totals = [0.0] * len(texts)
        results = self.model.loglikelihoods(pairs, adapter=self.adapter)
        for index, (loglikelihood, _is_greedy) in zip(text_indices, results, strict=True):
            totals[index] += loglikelihood
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        """Requests with equal `generation_kwargs` are generated as one batch."""
        batches = defaultdict(list)
        for index, request in enumerate(requests):
            batches[json.dumps(request.args[1], sort_keys=True)].append(index)

        answers = [""] * len(requests)
        for kwargs_json, indices in batches.items():
            contexts = [requests[index].args[0] for index in indices]
            texts = self._generate(contexts, json.loads(kwargs_json))
            for index, text in zip(indices, texts, strict=True):
                answers[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return answers

    def _generate(self, contexts: list[str], generation_kwargs: dict[str, Any]) -> list[str]:
        settings = dict(normalize_gen_kwargs(generation_kwargs, _DEFAULT_NEW_TOKENS))
        stop_texts = [text for text in settings.pop("until") if text]
        new_tokens = settings.pop("max_gen_toks")
        sampling = _sampling_options(settings)
        context_room = self.max_length - new_tokens
        if context_room < 1:
            raise ValueError(
                f"the task asks for {new_tokens} new tokens, which fill the limit of {self.max_length}"
            )

        prompts = [self.tok_encode(text)[-context_room:] or [self.prefix_token_id] for text in contexts]
        stop_ids = [] if self.eot_token_id is None else [self.eot_token_id]
        outputs = self.model.generate(
            prompts, max_tokens=new_tokens, stop=[*stop_texts, *stop_ids], adapter=self.adapter, **sampling
        )
        # As in the harness's `hf`, the new tokens are decoded alone, although that may drop a leading space.
        texts = [self.tokenizer.decode(output.token_ids, skip_special_tokens=True) for output in outputs]
        return [postprocess_generated_text(text, stop_texts, None) for text in texts]


def _sampling_options(settings: dict[str, Any]) -> dict[str, Any]:
    """zoo's options for a task's settings. Raises ValueError for one that zoo would not follow."""
    options = dict(settings)
    if not options.pop("do_sample"):
        options["temperature"] = 0
    if options.get("num_beams") == 1:
        del options["num_beams"]
    unknown = sorted(options.keys() - _SAMPLING_OPTIONS)
    if unknown:
        raise ValueError(f"the task's generation_kwargs has {', '.join(unknown)}, which zoo does not follow")
    return options
