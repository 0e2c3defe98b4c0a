"""GRPO with one model for rollouts and training. It learns to finish a sentence within a few tokens.

torchrun --standalone --nproc-per-node 2 examples/grpo.py --tp 2
"""

import argparse
import os
from typing import Any

import torch
from transformers import AutoTokenizer

import zoo

QUESTIONS = ["Describe the sea.", "What is a zoo?", "Tell me about rain.", "Why do birds sing?"]
ANSWERS, TOKENS, TEMPERATURE, CLIP = 8, 10, 1.0, 0.2


def reward(text: str) -> float:
    return float("." in text)


def clipped_objective(out: Any, sample: dict[str, Any]) -> tuple[torch.Tensor, dict[str, Any]]:
    rollout, advantage = sample["rollout_logprobs"], sample["advantage"]
    difference = out.logprobs[-len(rollout) :] - rollout
    ratio = difference.exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return -gain.mean(), {"gap": difference.abs().sum(), "tokens": len(rollout)}


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--pp", type=int, default=1)
parser.add_argument("--steps", type=int, default=10)
parser.add_argument("--lr", type=float, default=2e-4)
parser.add_argument("--dtype", default="auto")
args = parser.parse_args()
say = print if os.environ.get("RANK", "0") == "0" else lambda *_: None

tokenizer = AutoTokenizer.from_pretrained(args.model)
prompts = [tokenizer.encode(f"Question: {question}\nAnswer:") for question in QUESTIONS]

with zoo.load(args.model, args.tp, args.pp, trainable=True, dtype=args.dtype) as model:
    optimizer = model.optimizer(torch.optim.AdamW, lr=args.lr, weight_decay=0.0)
    for step in range(args.steps):
        outputs = model.generate(
            prompts, n=ANSWERS, max_tokens=TOKENS, temperature=TEMPERATURE, seed=step, ignore_eos=True
        )
        rewards = torch.tensor([reward(output.text) for output in outputs]).view(len(prompts), ANSWERS)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
        samples = [
            {
                "input_ids": prompts[index // ANSWERS] + output.token_ids,
                "rollout_logprobs": torch.tensor(output.logprobs),
                "advantage": advantages.flatten()[index].item(),
            }
            for index, output in enumerate(outputs)
        ]
        model.forward_backward(
            samples, loss=clipped_objective, temperature=TEMPERATURE, scale=1 / len(samples)
        )
        optimizer.step(max_grad_norm=1.0)
        gap = model.metrics["gap"] / model.metrics["tokens"]
        say(f"step {step + 1}  reward {rewards.mean():.3f}  log-prob gap {gap:.1e}  {outputs[0].text!r}")
