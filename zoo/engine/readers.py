"""What scoring makes of the final hidden states: outputs, scores and log-probs.

A reader takes the head, the final hidden states and their batch, and gives a result or None for each chunk.
Under context parallelism a prompt has several chunks, and its result is theirs end to end.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from zoo.blocks.heads import pools
from zoo.core.batch import Batch
from zoo.core.prompt import Prompt
from zoo.kernels.softmax import temperatures_for

ChunkResults = Sequence[Tensor | None]
Reader = Callable[[nn.Module, Tensor, Batch], ChunkResults]

_LOGITS_AT_ONCE = 2**23


def split_by_chunk(values: Tensor, batch: Batch) -> Sequence[Tensor]:
    return values.split([len(chunk.ids) for chunk in batch.chunks])


def read_whole_prompts(read: Callable[[Tensor], Tensor], hidden: Tensor, batch: Batch) -> ChunkResults:
    """What `read` makes of all the states of each prompt, as the result of the prompt's first chunk."""
    context = batch.context
    if context is None:
        return [read(states) for states in split_by_chunk(hidden, batch)]
    documents = context.gather(hidden).split(context.lengths)
    if batch.is_filler:
        return [None]
    return [None if positions.start else read(documents[index]) for index, positions in context.spans]


def read_outputs(head: nn.Module, hidden: Tensor, batch: Batch) -> ChunkResults:
    """The head's output at every token."""
    if pools(head):
        return read_whole_prompts(head, hidden, batch)
    return [head(states) for states in split_by_chunk(hidden, batch)]


def read_scores(skip_padding: bool, head: Any, hidden: Tensor, batch: Batch) -> ChunkResults:
    """A classifier's scores."""
    if pools(head):
        return read_whole_prompts(lambda states: head(states)[0], hidden, batch)
    scored_rows = {}
    for number, (rows, chunk) in enumerate(batch.placed_chunks()):
        position = head.scored_place(chunk.prompt) if skip_padding else head.scored
        position %= len(chunk.prompt.ids)
        if chunk.start <= position < chunk.stop:
            scored_rows[number] = rows.start + position - chunk.start
    scores = head(hidden[list(scored_rows.values())]) if scored_rows else ()
    scores_by_chunk = dict(zip(scored_rows, scores, strict=True))
    return [scores_by_chunk.get(number) for number in range(len(batch.chunks))]


def read_logprobs(
    vocabulary: int, temperature: float, top: int, head: Any, hidden: Tensor, batch: Batch
) -> ChunkResults:
    """Float32 `[length - 1, 1 + 2 * top]` for a prompt.

    A row has the next token's log-prob, the `top` best log-probs, and the bits of their int32 ids.
    """
    next_ids = batch.from_whole(lambda whole: whole.ids.roll(-1))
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

    tables = []
    for rows, chunk in batch.placed_chunks():
        is_last = chunk.stop == len(chunk.prompt.ids)
        tables.append(results[rows][:-1] if is_last else results[rows])
    return tables


@dataclass(eq=False)
class PromptWithTargets(Prompt):
    """A prompt whose last tokens are to predict `targets`."""

    targets: list[int] = field(default_factory=list)


def read_continuations(vocabulary: int, head: Any, hidden: Tensor, batch: Batch) -> ChunkResults:
    """`[targets, 2]` for a prompt: a target's log-prob, and 1 if it is the likeliest token."""
    if batch.is_filler:
        return [None]
    predicting_states = []
    target_ids = []
    for states, chunk in zip(split_by_chunk(hidden, batch), batch.chunks, strict=True):
        prompt = chunk.prompt
        assert isinstance(prompt, PromptWithTargets)
        first_predicting = len(prompt.ids) - len(prompt.targets)
        positions = range(max(first_predicting, chunk.start), chunk.stop)
        predicting_states.append(states[positions.start - chunk.start :])
        target_ids += [prompt.targets[position - first_predicting] for position in positions]
    states = torch.cat(predicting_states)
    targets = batch.ids.new_tensor(target_ids)

    results = hidden.new_empty((len(states), 2), dtype=torch.float32)
    for rows in _row_blocks(len(states), vocabulary):
        logits = head(states[rows])
        softmax = head.kernels.softmax(logits)
        results[rows, :1] = softmax.logprobs(logits.gather(-1, targets[rows, None]))
        results[rows, 1] = softmax.ids == targets[rows]
    return results.split([len(states) for states in predicting_states])


def _row_blocks(row_count: int, vocab_size: int) -> Iterator[slice]:
    """Slices of rows that are few enough for their logits to take little memory."""
    block_rows = max(_LOGITS_AT_ONCE // vocab_size, 1)
    for start in range(0, row_count, block_rows):
        yield slice(start, start + block_rows)
