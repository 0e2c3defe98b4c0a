"""Teach a model a few facts, and save it with its optimizer.

torchrun --standalone --nproc-per-node 2 examples/finetune.py --tp 2 --output tuned

Ranks beyond tp x pp become replicas. Every rank runs this whole program, with the same samples.
"""

import argparse
import os

import torch
from transformers import AutoTokenizer

import zoo

FACTS = {
    "The zoo opens at": " nine in the morning.",
    "The otters are fed at": " noon, beside the waterfall.",
    "The oldest tortoise is named": " Marmalade.",
    "The penguins live behind": " the glass house.",
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--lr", type=float, default=1e-4)
parser.add_argument("--output", default="tuned")
args = parser.parse_args()
say = print if os.environ.get("RANK", "0") == "0" else lambda *_: None

tokenizer = AutoTokenizer.from_pretrained(args.model)
samples = []
for start, end in FACTS.items():
    given, learnt = tokenizer.encode(start), tokenizer.encode(end, add_special_tokens=False)
    samples.append({"input_ids": given + learnt, "labels": [-100] * len(given) + learnt})

with zoo.load(args.model, args.tp, args.pp, trainable=True) as model:
    optimizer = model.optimizer(torch.optim.AdamW, lr=args.lr, schedule=lambda step: 1 - step / args.steps)
    for step in range(args.steps):
        loss = model.forward_backward(samples)
        norm = optimizer.step(max_grad_norm=1.0)
        say(f"step {step + 1}  loss {loss:.4f}  norm {norm:.3f}")
    for start, output in zip(FACTS, model.generate(list(FACTS), max_tokens=6, temperature=0), strict=True):
        say(start + output.text)
    model.save(args.output, optimizer=optimizer)
