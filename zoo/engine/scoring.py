"""Whole prompts through the model, with no cache: for logits, scores and embeddings."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.core.batch import Batch, Chunk
from zoo.core.prompt import Prompt
from zoo.engine.stage import Stage
from zoo.kernels.softmax import temperatures_for

# From the head, the final hidden states and their batch, to one result for each prompt.
Reader = Callable[[nn.Module, Tensor, Batch], Sequence[Tensor]]
# Results by the prompt's index, and then by the layer's, or by None for the reader's.
Results = dict[tuple[int, int | None], Tensor]

_LOGITS_AT_ONCE = 2**23


def runs(lengths: Sequence[int], budget: int) -> Iterator[range]:
    """Consecutive items whose lengths add up to at most `budget`. A longer item is a run of its own."""
    start = total = 0
    for index, length in enumerate(lengths):
        if total + length > budget and index > start:
            yield range(start, index)
            start, total = index, 0
        total += length
    if lengths:
        yield range(start, len(lengths))


@torch.no_grad()
def run_passes(
    stage: Stage, prompts: Sequence[Prompt], budget: int, reader: Reader | None, layers: Sequence[int]
) -> Results:
    """On rank 0, what `reader` makes of each prompt, and the prompts' hidden states at `layers`."""
    mesh, network = stage.mesh, stage.network
    share = range(mesh.dp.rank, len(prompts), mesh.dp.size)
    results: Results = {}

    def keep(indices: Sequence[int], slot: int | None, values: Sequence[Tensor]) -> None:
        if mesh.tp.rank == 0:
            results.update(
                {(i, slot): v.to("cpu", copy=v._is_view()) for i, v in zip(indices, values, strict=True)}
            )

    def watch(indices: Sequence[int], batch: Batch, layer: int, hidden: Tensor) -> None:
        if layer in layers:
            keep(indices, layer, by_prompt(hidden, batch))

    lengths = [len(prompts[index].ids) for index in share]
    # Enough micro-batches to give every stage work.
    for run in runs(lengths, min(budget, -(-sum(lengths) // mesh.pp.size))):
        indices = share[run.start : run.stop]
        batch = Batch.pack([Chunk.whole(prompts[index]) for index in indices], mesh.device)
        hidden = network(batch, stage.receive(batch.chunks), partial(watch, indices, batch))
        if not network.last:
            stage.send(hidden)
        elif reader:
            keep(indices, None, reader(network.head, hidden, batch))
    return {key: value for part in mesh.world.gather_objects(results) for key, value in part.items()}


def by_prompt(values: Tensor, batch: Batch) -> Sequence[Tensor]:
    return values.split([len(chunk.ids) for chunk in batch.chunks])


def read_outputs(head: nn.Module, hidden: Tensor, batch: Batch) -> Sequence[Tensor]:
    return [head(states) for states in by_prompt(hidden, batch)]


def read_scores(skip_padding: bool, head: Any, hidden: Tensor, batch: Batch) -> Sequence[Tensor]:
    if head.scored is None:
        return [values[0] for values in read_outputs(head, hidden, batch)]
    rows = []
    for states, chunk in zip(by_prompt(hidden, batch), batch.chunks, strict=True):
        place = head.scored_place(chunk.prompt) if skip_padding else head.scored
        rows.append(states[place])
    return head(torch.stack(rows)).unbind()


def read_logprobs(
    vocabulary: int, temperature: float, top: int, head: Any, hidden: Tensor, batch: Batch
) -> list[Tensor]:
    """`[length - 1, 1 + 2 * top]`: each token's log-prob, the best log-probs, and the bits of their ids."""
    rows = max(_LOGITS_AT_ONCE // vocabulary, 1)
    targets = batch.ids.roll(-1)
    given = targets >= vocabulary  # an image's placeholder, which the head cannot predict
    blocks = zip(hidden.split(rows), targets.masked_fill(given, 0)[:, None].split(rows), strict=True)
    # Nothing made in the loop outlives it. Small results between the logits would keep `malloc` from reusing
    # their room, and memory would grow as if all were held.
    results = hidden.new_empty((len(hidden), 1 + 2 * top), dtype=torch.float32)
    for (states, ids), out in zip(blocks, results.split(rows), strict=True):
        logits = head(states)
        if top:
            ids = torch.cat([ids, best := logits.topk(top).indices], 1)
            out.view(torch.int32)[:, 1 + top :] = best
        softmax = head.kernels.softmax(logits, temperatures_for(logits, temperature))
        out[:, : 1 + top] = softmax.logprobs(logits.gather(-1, ids))
    results[:, 0].masked_fill_(given, 0)
    return [values[:-1] for values in by_prompt(results, batch)]


@dataclass(eq=False)
class Continued(Prompt):
    targets: list[int] = field(default_factory=list)  # what its last tokens are to predict


def read_continuations(vocabulary: int, head: Any, hidden: Tensor, batch: Batch) -> list[Tensor]:
    """`[targets, 2]` for each `Continued`: a target's log-prob, and 1 if it is the likeliest token."""
    prompts = [chunk.prompt for chunk in batch.chunks if isinstance(chunk.prompt, Continued)]
    pairs = zip(by_prompt(hidden, batch), prompts, strict=True)
    states = torch.cat([own[len(own) - len(prompt.targets) :] for own, prompt in pairs])
    targets = batch.ids.new_tensor([token for prompt in prompts for token in prompt.targets])
    results = hidden.new_empty((len(states), 2), dtype=torch.float32)
    rows = max(_LOGITS_AT_ONCE // vocabulary, 1)
    for own, ids, out in zip(states.split(rows), targets.split(rows), results.split(rows), strict=True):
        softmax = head.kernels.softmax(logits := head(own))
        out[:, :1], out[:, 1] = softmax.logprobs(logits.gather(-1, ids[:, None])), softmax.ids == ids
    return list(results.split([len(prompt.targets) for prompt in prompts]))
