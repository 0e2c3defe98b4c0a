"""Embedding beside sentence-transformers, from strings to vectors, on texts of mixed length."""

import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from sentence_transformers import SentenceTransformer
from torch import Tensor

import zoo
from benchmarks.report import Row, parser, report
from benchmarks.timing import REPEATS, seconds

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_BATCH = 32  # sentence-transformers' own
OTHER_BATCHES = (4, 8, 16)  # it pads less with these, which pays on a CPU


def mixed_texts(words: list[str], count: int) -> list[str]:
    """From short queries to long passages: the median has 40 words, and a few have hundreds."""
    rng = random.Random(0)
    return [" ".join(rng.choices(words, k=round(rng.lognormvariate(3.7, 0.9)) + 1)) for _ in range(count)]


def in_turns(runs: Mapping[int | None, Callable[[], Tensor]], repeats: int) -> dict[int | None, float]:
    """Each run's least time. They take turns, so that a slow spell of the machine falls on all."""
    rounds = [{name: seconds(run) for name, run in runs.items()} for _ in range(repeats)]
    return {name: min(times[name] for times in rounds) for name in runs}


def compare(name: str, dtype: str, count: int, repeats: int, notes: list[str]) -> Iterator[Row]:
    peer = SentenceTransformer(name, model_kwargs={"dtype": getattr(torch, dtype)})
    texts = mixed_texts(sorted(word for word in peer.tokenizer.get_vocab() if word.isalpha()), count)

    def encode(batch: int) -> Tensor:
        return peer.encode(texts, batch_size=batch, convert_to_tensor=True).float().cpu()

    with zoo.load(name, dtype=dtype, progress=False) as model:
        cosines = F.cosine_similarity(model.embed(texts), encode(DEFAULT_BATCH))  # also warms both up
        runs = {batch: partial(encode, batch) for batch in (DEFAULT_BATCH, *OTHER_BATCHES)}
        times = in_turns({None: partial(model.embed, texts), **runs}, repeats)
    notes.append(f"In {dtype} the least cosine between the two sides' vectors is {cosines.min():.5f}.")
    row, best = partial(Row, f"Embedding, {dtype}", "texts/s", count / times[None]), min(runs, key=times.get)
    yield row("sentence-transformers", count / times[DEFAULT_BATCH], at_least=1.5)
    yield row(f"the same at its best batch size, {best}", count / times[best])


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--model", default=MODEL, help="a sentence-transformers folder or Hub id")
    options = arguments.parse_args()
    count, repeats = (8, 1) if options.quick else (512, REPEATS)
    notes = [f"{options.model}, {count} texts, on the {'GPU' if torch.cuda.is_available() else 'CPU'}."]
    dtypes = ("float32", "bfloat16")
    rows = [row for dtype in dtypes for row in compare(options.model, dtype, count, repeats, notes)]
    report(rows, options, notes)


if __name__ == "__main__":
    main()
