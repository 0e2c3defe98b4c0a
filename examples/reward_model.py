"""Train a reward model on pairs of answers, from a language model with a fresh head.

torchrun --standalone --nproc-per-node 2 examples/reward_model.py --pp 2 --output reward
"""

import argparse
import os
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoTokenizer

import zoo

PAIRS = [  # a question, the better answer and the worse one
    ("Where is the exit?", "It is to your left, past the shop.", "Find it yourself."),
    ("May I feed the goats?", "Yes, please use the food by the gate.", "What a silly question."),
    ("When do you close?", "We close at six. Enjoy your day!", "Read the sign."),
    ("Is there a cafe?", "Yes, it is next to the lake.", "Go away."),
]


def pairwise(outs: list[Any], samples: list[dict[str, Any]]) -> tuple[torch.Tensor, dict[str, Any]]:
    better, worse = (out.score[0] for out in outs)
    return -F.logsigmoid(better - worse) / len(PAIRS), {"right": better > worse}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--lr", type=float, default=2e-5)
parser.add_argument("--output", default="reward")
args = parser.parse_args()
say = print if os.environ.get("RANK", "0") == "0" else lambda *_: None

tokenizer = AutoTokenizer.from_pretrained(args.model)
# A list of samples is a group: it stays in one micro-batch, and the loss function sees all of it.
groups = [
    [{"input_ids": tokenizer.encode(f"{question} {answer}")} for answer in pair] for question, *pair in PAIRS
]

with zoo.load(args.model, args.tp, args.pp, task="value", new_head=1, trainable=True) as model:
    optimizer = model.optimizer(torch.optim.AdamW, lr=args.lr)
    for step in range(args.steps):
        loss = model.forward_backward(groups, loss=pairwise)
        optimizer.step(max_grad_norm=1.0)
        say(f"step {step + 1}  loss {loss:.4f}  right {model.metrics['right']:.0f}/{len(PAIRS)}")
    say("scores of the first pair:", model.score(groups[0]).flatten().tolist())
    model.save(args.output)
