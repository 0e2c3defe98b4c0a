"""A loaded model for the evaluation harness `lm_eval`, which must be installed. Public."""

import json
from collections import defaultdict
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from zoo.api.load import Model
from zoo.client.handle import AdapterName

_MAX_TOKENS = 256  # the harness's default
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "seed")


class ZooLM(TemplateLM):
    """Cuts long contexts from the left, as the harness's own `hf` model does."""

    def __init__(self, model: Model, *, adapter: AdapterName = None) -> None:
        super().__init__()
        if model.task != "generate" or model.tokenizer is None:
            raise ValueError(f"lm_eval needs a language model with a tokenizer, unlike {model!r}")
        self.model, self.adapter = model, adapter
        self.tokenizer, self.max_length = model.tokenizer, model.max_length

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self.eot_token_id if self.tokenizer.bos_token_id is None else self.tokenizer.bos_token_id

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:  # a chat template writes them itself
            add_special_tokens = not (
                self.tokenizer.bos_token and string.startswith(self.tokenizer.bos_token)
            )
        return self.tokenizer(string, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        ending = {
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": not add_generation_prompt,
        }
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, **ending)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = []
        for _texts, context, continuation in requests:
            if (room := self.max_length + 1 - len(continuation)) < 1:
                raise ValueError(
                    f"a continuation has {len(continuation)} tokens; the limit is {self.max_length}"
                )
            pairs.append((context[-room:], continuation))
        results = self.model.loglikelihoods(pairs, adapter=self.adapter)
        for (texts, *_rest), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [request.args[0] for request in requests]
        windows = [
            list(get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self.max_length, 1))
            for text in texts
        ]
        pairs = [make_disjoint_window(window) for own in windows for window in own]
        found = iter(self.model.loglikelihoods(pairs, adapter=self.adapter))
        totals = [sum((next(found)[0] for _ in own), 0.0) for own in windows]
        for text, total in zip(texts, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", (text,), total)
        return totals

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike, texts = defaultdict(list), [""] * len(requests)
        for index, request in enumerate(requests):
            alike[json.dumps(request.args[1], sort_keys=True)].append(index)
        for settings, indices in alike.items():
            contexts = [requests[index].args[0] for index in indices]
            for index, text in zip(indices, self._generate(contexts, json.loads(settings)), strict=True):
                texts[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
        return texts

    def _generate(self, contexts: list[str], given: dict[str, Any]) -> list[str]:
        settings = dict(normalize_gen_kwargs(given, _MAX_TOKENS))
        stops, count = [stop for stop in settings.pop("until") if stop], settings.pop("max_gen_toks")
        if not settings.pop("do_sample"):
            settings["temperature"] = 0
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        if unknown := sorted(settings.keys() - _SAMPLING):
            raise ValueError(
                f"the task's generation_kwargs has {', '.join(unknown)}, which zoo does not follow"
            )
        if count >= self.max_length:
            raise ValueError(
                f"the task asks for {count} new tokens, which fill the limit of {self.max_length}"
            )
        prompts = [
            self.tok_encode(text)[count - self.max_length :] or [self.prefix_token_id] for text in contexts
        ]
        ends = [*stops, *([] if self.eot_token_id is None else [self.eot_token_id])]
        outputs = self.model.generate(prompts, max_tokens=count, stop=ends, adapter=self.adapter, **settings)
        # The harness decodes the new tokens alone, which may drop a leading space.
        texts = (self.tokenizer.decode(output.token_ids, skip_special_tokens=True) for output in outputs)
        return [postprocess_generated_text(text, stops, None) for text in texts]
