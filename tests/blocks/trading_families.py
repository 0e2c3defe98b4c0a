"""Mixtrals whose experts are a user's own modules. Workers import this file."""

import torch
from torch import nn

import zoo
from zoo import blocks
from zoo.models.mixtral import Mixtral


class Reversed(nn.Module):
    """Gives its experts each token's choices in reverse, so it needs each choice's own output back."""

    def __init__(self, weights):
        super().__init__()
        self.weights = weights

    def forward(self, x, experts):
        return self.weights(x, experts.flip(1)).flip(1)


@zoo.register("ReversedExpertsForCausalLM", model_type="reversed_experts")
class ReversedExperts(Mixtral):
    def mlp(self, at, index, **parts):
        experts = super().mlp(at, index, **parts)
        return blocks.ComposedExperts(at, experts.router, Reversed(experts.weights))


@zoo.register("IndivisibleExpertsForCausalLM", model_type="indivisible_experts")
class IndivisibleExperts(Mixtral):
    def mlp(self, at, index, **parts):
        return blocks.ComposedExperts(at, super().mlp(at, index, **parts).router, nn.Identity())


def serve_in_reverse(runtime):
    """Have an idle replica go through its layers' experts in the wrong order."""
    runtime.engine.runner._trading_experts.reverse()


def kept_values(runtime, experts):
    """How many activations each rank's first experts keep for the backward pass, given these choices."""
    weights = runtime.module.layers[0].mlp.block.weights
    parameters = {weight.untyped_storage() for weight in weights.parameters()}
    kept = []

    def note(tensor):
        if tensor.is_floating_point() and tensor.untyped_storage() not in parameters:
            kept.append(tensor.numel())

    x = torch.ones(len(experts), weights.width, requires_grad=True)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(note, lambda _: None):
        weights(x, experts, torch.ones(experts.shape))
    return runtime.mesh.world.all_gather_objects(sum(kept))


def held_experts(runtime):
    """How many of the first layer's experts each rank's network for inference holds."""
    stack = runtime.stage.network.layers[0].mlp.block.weights.down.read("weight")
    return runtime.mesh.world.all_gather_objects(len(stack))
