"""Runs whole prompts through the model with no cache, for logits, scores and embeddings."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from parallel.mesh import Mesh
from zoo.core.batch import Batch, Chunk, filler_for
from zoo.core.prompt import Prompt
from zoo.engine.forward_order import forward_order
from zoo.engine.readers import ChunkResults, Reader, split_by_chunk
from zoo.engine.stage import Stage

# A prompt's index, with a layer for that layer's hidden states, or None for the reader's result.
_Key = tuple[int, int | None]
Results = dict[_Key, Tensor]
_Part = tuple[_Key, int, Tensor]  # a chunk's result, with the position at which the chunk starts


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
    """Run the prompts in micro-batches of about `max_tokens` for each cp rank. All ranks must call this.

    Rank 0 gets what `reader` makes of each prompt, and the prompts' hidden states at `layers`.
    """
    mesh = stage.mesh
    network = stage.network
    parts: list[_Part] = []

    def keep(indices: Sequence[int], batch: Batch, layer: int | None, results: ChunkResults) -> None:
        if mesh.tp.rank != 0 or batch.is_filler:
            return
        if batch.context is not None:
            indices = [indices[span.document] for span in batch.context.spans]
        for index, chunk, result in zip(indices, batch.chunks, results, strict=True):
            if result is not None:
                # A view is copied, because it would keep the whole batch's tensor alive.
                parts.append(((index, layer), chunk.start, result.to("cpu", copy=result._is_view())))

    def keep_hidden_states(indices: Sequence[int], batch: Batch, layer: int, hidden: Tensor) -> None:
        if layer in layers:
            keep(indices, batch, layer, split_by_chunk(hidden, batch))

    microbatches = _microbatches([len(prompt.ids) for prompt in prompts], mesh, max_tokens)
    for layer_range, number in forward_order(stage, len(microbatches)):
        indices = microbatches[number]
        documents = [Chunk.whole(prompts[index]) for index in indices] or [filler_for(prompts[0])]
        batch = Batch.share(documents, mesh.cp, mesh.device)
        hidden = stage.receive_input(layer_range, batch.chunks)
        with stage.timeline.work("forward", range=layer_range.number, microbatch=number):
            hidden = network(batch, hidden, partial(keep_hidden_states, indices, batch), layer_range)
            if not layer_range.last:
                stage.send_output(layer_range, hidden)
            elif reader and indices:
                keep(indices, batch, None, reader(network.head, hidden, batch))

    return _joined([part for rank_parts in mesh.world.gather_objects(parts) for part in rank_parts])


def _microbatches(lengths: Sequence[int], mesh: Mesh, max_tokens: int) -> list[range]:
    """The indices of the prompts in each of this rank's micro-batches. One that has none runs a filler."""

    def of_dp_rank(dp_rank: int) -> list[range]:
        indices = range(dp_rank, len(lengths), mesh.dp.size)
        chosen_lengths = [lengths[index] for index in indices]
        # There must be enough micro-batches to give every stage work.
        budget = min(max_tokens * mesh.cp.size, math.ceil(sum(chosen_lengths) / mesh.pp.size))
        return [indices[run.start : run.stop] for run in split_by_budget(chosen_lengths, budget)]

    microbatches = of_dp_rank(mesh.dp.rank)
    if mesh.layout.experts_span_replicas:
        # The replicas trade tokens in every pass, so all must run equally many.
        most = max(len(of_dp_rank(dp_rank)) for dp_rank in range(mesh.dp.size))
        microbatches += [range(0)] * (most - len(microbatches))
    return microbatches


def _joined(parts: list[_Part]) -> Results:
    """The results of each prompt's chunks, end to end."""
    by_key = defaultdict(list)
    for key, _, result in sorted(parts, key=lambda part: part[1]):
        by_key[key].append(result)
    return {key: results[0] if len(results) == 1 else torch.cat(results) for key, results in by_key.items()}
