"""Embed a query and some passages on several GPUs, and rank the passages.

    torchrun --standalone --nproc-per-node 4 examples/embed.py --tp 2 --pp 2

With no GPU, the same command runs on the CPU. Ranks beyond tp x pp become replicas that share out the texts.
"""

import argparse
import os

import torch.nn.functional as F

import zoo

QUERY = "What causes the tides?"
PASSAGES = [
    "Sourdough rises because wild yeast ferments the flour.",
    "The Moon's gravity pulls on the oceans, and the tides follow it.",
    "A pipeline gives each device some of a model's layers.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", nargs="?", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, default=1)
    args = parser.parse_args()

    # Every rank makes the same calls, and every rank gets the result.
    with zoo.load(args.model, args.tp, args.pp, task="embed") as model:
        vectors = model.embed([QUERY, *PASSAGES])

    if os.environ.get("RANK", "0") == "0":
        similarities = F.cosine_similarity(vectors[:1], vectors[1:]).tolist()
        for similarity, passage in sorted(zip(similarities, PASSAGES, strict=True), reverse=True):
            print(f"{similarity:7.4f}  {passage}")


if __name__ == "__main__":
    main()
