"""The time from starting a fresh process to its first token, with the model already on disk."""

import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.process import isolated

_PROMPT = "Tides are caused by"


def startup_seconds(first_token: Callable[[Path], float], folder: Path, repeats: int) -> float:
    def once() -> float:
        start = time.time()
        return isolated(first_token, folder) - start

    return min(once() for _ in range(repeats))


def zoo_first_token(folder: Path) -> float:
    import zoo

    with zoo.load(folder, tp=2, pp=2, device="cpu") as model:
        model.generate(_PROMPT, max_tokens=1, temperature=0)
        return time.time()


def transformers_first_token(folder: Path) -> float:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    tokenizer.batch_decode(model.generate(**tokenizer(_PROMPT, return_tensors="pt"), max_new_tokens=1))
    return time.time()
