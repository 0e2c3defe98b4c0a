"""Times one rank's work on each kind of layer and on the model's ends, for `layers="measured"`."""

import gc
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from parallel.layer_cut import Costs
from zoo.core.batch import Batch, Chunk
from zoo.core.bundle import Bundle
from zoo.kernels.capture_lock import working_on
from zoo.rank.cutting.random_weights import random_values
from zoo.rank.cutting.specimens import Specimen, Specimens
from zoo.rank.runtime import Runtime
from zoo.training.losses import Loss, LossTotals
from zoo.training.samples import Group, Sample

# Hundreds of the system's time slices pass in this time, so a rank that shares its core shows it.
SECONDS = 1.5
# The layers that are timed have about this many weights together, and so has each end. That is more than a
# device's cache holds, so they are read from memory as those of a whole model are.
_WEIGHTS = {"cpu": 2**25, "cuda": 2**29}
_BYTES_PER_WEIGHT = 32  # what the layers and an end may take for each of those, with gradients and copies
_TRAINING_SHARE = 4  # training takes one in this many of them, as each has a float32 value and gradient
_MOST_COPIES = 16  # of one kind of layer
# The passes that stand for generation: one of prompts, and decode steps that have half as many tokens in all.
_PROMPT_TOKENS = 128
_DECODE_STEPS = 4
_DECODE_ROWS = 16
_GPU_FACTOR = 16  # GPUs run passes this many times as large
_TRAINING_TOKENS = 512


class _Pass(NamedTuple):
    """A forward pass over one document. A short one multiplies as a decode step of as many sequences does."""

    tokens: int
    has_logits: bool


def time_parts(runtime: Runtime, kinds: Sequence[int]) -> Costs:
    """The nanoseconds that this rank would take for each part. Every rank must call this at once.

    `kinds` has for each layer the number of the first one like it.
    """
    world = runtime.mesh.world
    with world.together(), working_on(runtime.mesh.device):
        timer = _Timer(runtime, kinds)
        timer.warm_up()
    # The ranks are timed side by side, so that they compete for cores and memory as they will at work.
    with world.together(), working_on(runtime.mesh.device):
        timer.run(SECONDS)
    costs = timer.costs()
    # The specimens' memory must be free before the real weights come.
    del timer
    gc.collect()
    if runtime.options.on_gpu:
        torch.cuda.empty_cache()
    return costs


class _Timer:
    def __init__(self, runtime: Runtime, kinds: Sequence[int]) -> None:
        self._runtime = runtime
        self._kinds = kinds
        self._device = runtime.mesh.device
        self._trains = runtime.options.trainable or runtime.blueprint.lora is not None
        self._passes = self._choose_passes()
        self._times: dict[tuple[Specimen, _Pass], list[int]] = defaultdict(list)

        memories = [size // _BYTES_PER_WEIGHT + 1 for size in runtime.options.memory_sizes if size]
        usual_weights = _WEIGHTS[self._device.type] // (_TRAINING_SHARE if self._trains else 1)
        most_weights = min([usual_weights, *memories])
        specimens = Specimens(runtime, self._trains)
        weights_per_kind = most_weights // len(set(kinds)) + 1
        self._layers = {kind: self._copies(specimens, kind, weights_per_kind) for kind in set(kinds)}
        network = runtime.stage.network
        self._embedding = [specimens.embedding(most_weights)] if network.first else []
        self._tower_weights = specimens.tower_weight_count() if network.first else 0
        self._head = [specimens.head(most_weights)] if network.last else []
        layers = [specimen for copies in self._layers.values() for specimen in copies]
        self._specimens = [*self._embedding, *layers, *self._head]

    def _choose_passes(self) -> list[_Pass]:
        options = self._runtime.options
        factor = _GPU_FACTOR if options.all_on_gpus else 1

        def tokens(count: int) -> int:
            return min(count * factor, options.pass_tokens, options.max_length)

        generates = self._runtime.blueprint.task.name == "generate"
        if self._trains:
            return [_Pass(tokens(_TRAINING_TOKENS), has_logits=generates)]
        decode_steps = [_Pass(tokens(_DECODE_ROWS), has_logits=True)] * _DECODE_STEPS if generates else []
        return [_Pass(tokens(_PROMPT_TOKENS), has_logits=False), *decode_steps]

    def _copies(self, specimens: Specimens, kind: int, most_weights: int) -> list[Specimen]:
        """As many layers of a kind as have `most_weights` together."""
        first = specimens.layer(kind, most_weights)
        count = min(most_weights // first.weight_count, self._kinds.count(kind), _MOST_COPIES)
        return [first, *(specimens.layer(kind, most_weights) for _ in range(count - 1))]

    def warm_up(self) -> None:
        """The first pass of each size compiles kernels and touches new memory."""
        for work in set(self._passes):
            self._run_pass(work)
        self._times.clear()

    def run(self, seconds: float) -> None:
        """Repeat the passes for that long, and until each size has run."""
        deadline = time.perf_counter() + seconds
        untimed = set(self._passes)
        for work in cycle(self._passes):
            if not untimed and time.perf_counter() > deadline:
                return
            self._run_pass(work)
            untimed.discard(work)

    def costs(self) -> Costs:
        by_kind = {kind: self._mean_time(copies) for kind, copies in self._layers.items()}
        # No image is run. As in the default cut, a tower's weight counts as much as one of a layer.
        layer_weights = sum(copies[0].weight_count * copies[0].scale for copies in self._layers.values())
        tower = round(self._tower_weights * sum(by_kind.values()) / layer_weights)
        layers = [by_kind[kind] for kind in self._kinds]
        return Costs(layers, self._mean_time(self._embedding) + tower, self._mean_time(self._head))

    def _mean_time(self, copies: Sequence[Specimen]) -> int:
        """What all the passes take in one such part. A median would hide the waits for a shared core."""
        total = 0.0
        for work, count in Counter(self._passes).items():
            for specimen in copies:
                total += count * specimen.scale * fmean(self._times[specimen, work]) / len(copies)
        return round(total)

    def _run_pass(self, work: _Pass) -> None:
        """Run all specimens in turn, so that none finds its weights in the processor's cache."""
        family = self._runtime.blueprint.family
        # Low ids, since a placeholder for images is among the last. Some families choose experts by the id.
        prompt = family.prompt([index % (family.vocabulary // 2 + 1) for index in range(work.tokens)], {})
        chunk = Chunk.whole(prompt)
        with torch.inference_mode(not self._trains), torch.set_grad_enabled(self._trains):
            shared = Batch.pack([chunk], self._device)
            states = random_values(
                (work.tokens, family.hidden_width), self._runtime.stage.dtype, self._device
            )
            for specimen in self._specimens:
                # The layers of a stage share one memo, so a pass pays for what is in it only once.
                batch = replace(shared, bundle=Bundle())
                hidden = self._input(specimen, states)
                self._wait()
                start = time.perf_counter_ns()
                self._compute(specimen, batch, hidden, work)
                self._wait()
                self._times[specimen, work].append(time.perf_counter_ns() - start)

    def _input(self, specimen: Specimen, states: Tensor) -> Tensor | None:
        """The bundle's entries are zeros, which are valid as indices too."""
        (layer_range,) = specimen.network.ranges
        if layer_range.first:
            return None
        _, width = layer_range.inbound.shape(len(states))
        return F.pad(states, (0, width - states.shape[1])).requires_grad_(self._trains)

    def _compute(self, specimen: Specimen, batch: Batch, hidden: Tensor | None, work: _Pass) -> None:
        network = specimen.network
        output = network(batch, hidden)
        if network.last and work.has_logits and self._trains:
            sample = Sample(batch.chunks[0].prompt, targets=torch.zeros(work.tokens, dtype=torch.int64))
            loss = Loss(function=None, targets=work.tokens, temperature=1, scale=1)
            output = loss(network.head, output, [Group("", [sample])], specimen.tp, LossTotals())
        elif network.last and work.has_logits:
            network.head(output)
        if output.requires_grad:
            output.backward(torch.ones_like(output))

    def _wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
