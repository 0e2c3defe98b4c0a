"""Generate on several GPUs, or on CPU processes where there are none.

    torchrun --standalone --nproc-per-node 4 examples/generate.py --tp 2 --pp 2

Ranks beyond tp x pp become replicas, which share out the prompts.
"""

import argparse
import os

import zoo

PROMPTS = ["Tides are caused by", "The capital of Peru is", "To boil an egg,"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--max-tokens", type=int, default=32)
args = parser.parse_args()

# Every rank makes the same calls, and every rank gets the results.
with zoo.load(args.model, args.tp, args.pp) as model:
    outputs = model.generate(PROMPTS, max_tokens=args.max_tokens, temperature=0)

if os.environ.get("RANK", "0") == "0":
    for prompt, output in zip(PROMPTS, outputs, strict=True):
        print(prompt + output.text)
