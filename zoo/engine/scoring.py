"""Runs whole prompts through the model with no cache, for logits, scores and embeddings."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from zoo.core.batch import Batch, Chunk
from zoo.core.prompt import Prompt
from zoo.engine.forward_order import forward_order
from zoo.engine.stage import Stage
from zoo.kernels.softmax import temperatures_for

# A reader takes the head, the final hidden states and their batch, and gives one result for each prompt.
Reader = Callable[[nn.Module, Tensor, Batch], Sequence[Tensor]]
# The key is a prompt's index, with a layer for that layer's hidden states, or None for the reader's result.
Results = dict[tuple[int, int | None], Tensor]

_LOGITS_AT_ONCE = 2**23


def split_by_budget(lengths: Sequence[int], budget: int) -> Iterator[range]:
    """Ranges of consecutive items whose lengths add up to at most `budget`. A longer item stands alone."""
    start = 0
    total = 0
    for index, length in enumerate(lengths):
        if total + length > budget and index > start:
            yield range(start, index)
            start = index
            total = 0
        total += length
    if lengths:
        yield range(start, len(lengths))


@torch.no_grad()
def run_passes(
    stage: Stage, prompts: Sequence[Prompt], max_tokens: int, reader: Reader | None, layers: Sequence[int]
) -> Results:
    """Run the prompts in micro-batches of about `max_tokens`. Every rank must call this at once.

    Rank 0 gets what `reader` makes of each prompt, and the prompts' hidden states at `layers`.
    """
    mesh = stage.mesh
    network = stage.network
    results: Results = {}

    def keep(indices: Sequence[int], layer: int | None, tensors: Sequence[Tensor]) -> None:
        if mesh.tp.rank == 0:
            for index, tensor in zip(indices, tensors, strict=True):
                # A view is copied, because it would keep the whole batch's tensor alive.
                results[index, layer] = tensor.to("cpu", copy=tensor._is_view())

    def keep_hidden_states(indices: Sequence[int], batch: Batch, layer: int, hidden: Tensor) -> None:
        if layer in layers:
            keep(indices, layer, split_by_prompt(hidden, batch))

    replica_indices = range(mesh.copies.rank, len(prompts), mesh.copies.size)
    lengths = [len(prompts[index].ids) for index in replica_indices]
    # There must be enough micro-batches to give every stage work.
    microbatch_tokens = min(max_tokens, math.ceil(sum(lengths) / mesh.pp.size))
    microbatches = list(split_by_budget(lengths, microbatch_tokens))
    for layer_range, number in forward_order(stage, len(microbatches)):
        microbatch = microbatches[number]
        indices = replica_indices[microbatch.start : microbatch.stop]
        batch = Batch.pack([Chunk.whole(prompts[index]) for index in indices], mesh.device)
        hidden = stage.receive_input(layer_range, batch.chunks)
        with stage.timeline.work("forward", range=layer_range.number, microbatch=number):
            hidden = network(batch, hidden, partial(keep_hidden_states, indices, batch), layer_range)
            if not layer_range.last:
                stage.send_output(layer_range, hidden)
            elif reader:
                keep(indices, None, reader(network.head, hidden, batch))

    all_results: Results = {}
    for rank_results in mesh.world.gather_objects(results):
        all_results |= rank_results
    return all_results


def split_by_prompt(values: Tensor, batch: Batch) -> Sequence[Tensor]:
    return values.split([len(chunk.ids) for chunk in batch.chunks])


def read_outputs(head: nn.Module, hidden: Tensor, batch: Batch) -> Sequence[Tensor]:
    """For each prompt, the head's output at every token."""
    return [head(states) for states in split_by_prompt(hidden, batch)]


def read_scores(skip_padding: bool, head: Any, hidden: Tensor, batch: Batch) -> Sequence[Tensor]:
    """For each prompt, a classifier's scores."""
    if head.scored is None:
        return [outputs[0] for outputs in read_outputs(head, hidden, batch)]
    scored_states = []
    for states, chunk in zip(split_by_prompt(hidden, batch), batch.chunks, strict=True):
        position = head.scored_place(chunk.prompt) if skip_padding else head.scored
        scored_states.append(states[position])
    return head(torch.stack(scored_states)).unbind()


def read_logprobs(
    vocabulary: int, temperature: float, top: int, head: Any, hidden: Tensor, batch: Batch
) -> list[Tensor]:
    """For each prompt, float32 `[length - 1, 1 + 2 * top]`.

    A row has the next token's log-prob, the `top` best log-probs, and the bits of their int32 ids.
    """
    next_ids = batch.ids.roll(-1)
    is_placeholder = next_ids >= vocabulary  # of an image, which the head cannot predict
    targets = next_ids.masked_fill(is_placeholder, 0)[:, None]

    # Nothing that is made in the loop outlives it. Small results between the logits would keep `malloc` from
    # reusing their room, and memory would grow as if all logits were held.
    results = hidden.new_empty((len(hidden), 1 + 2 * top), dtype=torch.float32)
    for rows in _row_blocks(len(hidden), vocabulary):
        logits = head(hidden[rows])
        ids = targets[rows]
        if top:
            top_ids = logits.topk(top).indices
            ids = torch.cat([ids, top_ids], 1)
            results.view(torch.int32)[rows, 1 + top :] = top_ids
        softmax = head.kernels.softmax(logits, temperatures_for(logits, temperature))
        results[rows, : 1 + top] = softmax.logprobs(logits.gather(-1, ids))
    results[:, 0].masked_fill_(is_placeholder, 0)
    return [values[:-1] for values in split_by_prompt(results, batch)]


@dataclass(eq=False)
class PromptWithTargets(Prompt):
    """A prompt whose last tokens are to predict `targets`."""

    targets: list[int] = field(default_factory=list)


def read_continuations(vocabulary: int, head: Any, hidden: Tensor, batch: Batch) -> list[Tensor]:
    """`[targets, 2]` for each prompt: a target's log-prob, and 1 if it is the likeliest token."""
    predicting_states = []
    target_ids = []
    target_counts = []
    for states, chunk in zip(split_by_prompt(hidden, batch), batch.chunks, strict=True):
        assert isinstance(chunk.prompt, PromptWithTargets)
        count = len(chunk.prompt.targets)
        predicting_states.append(states[len(states) - count :])
        target_ids += chunk.prompt.targets
        target_counts.append(count)
    states = torch.cat(predicting_states)
    targets = batch.ids.new_tensor(target_ids)

    results = hidden.new_empty((len(states), 2), dtype=torch.float32)
    for rows in _row_blocks(len(states), vocabulary):
        logits = head(states[rows])
        softmax = head.kernels.softmax(logits)
        results[rows, :1] = softmax.logprobs(logits.gather(-1, targets[rows, None]))
        results[rows, 1] = softmax.ids == targets[rows]
    return list(results.split(target_counts))


def _row_blocks(row_count: int, vocab_size: int) -> Iterator[slice]:
    """Slices of rows that are few enough for their logits to take little memory."""
    block_rows = max(_LOGITS_AT_ONCE // vocab_size, 1)
    for start in range(0, row_count, block_rows):
        yield slice(start, start + block_rows)
