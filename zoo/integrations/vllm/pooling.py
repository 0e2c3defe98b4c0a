"""The token at which a classifier is read, where that is not simply the last."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.pooler import PoolingParamsUpdate
from vllm.model_executor.layers.pooler.seqwise import SequencePoolingMethod
from vllm.v1.pool.metadata import PoolingMetadata

from zoo.core.prompt import Prompt


class LastUnpadded(SequencePoolingMethod):
    """`scored_place` is the head's. The prefix cache must be off, or that token might not be computed."""

    def __init__(self, scored_place: Callable[[Prompt], int]) -> None:
        super().__init__()
        self._scored_place = scored_place

    def get_pooling_updates(self, task: str) -> PoolingParamsUpdate:
        return PoolingParamsUpdate(requires_token_ids=True)

    def forward(self, hidden_states: Tensor, pooling_metadata: PoolingMetadata) -> Tensor:
        cursor = pooling_metadata.get_pooling_cursor()
        rows = []
        for index, ids in enumerate(pooling_metadata.get_prompt_token_ids_cpu()):
            computed = int(cursor.seq_lens_cpu[index])
            padding = computed - 1 - self._scored_place(Prompt(ids[:computed].tolist()))
            # A prompt's last chunk may be all padding, so each chunk's row is kept for the next.
            kept = pooling_metadata.pooling_states[index].hidden_states_cache
            if padding < int(cursor.num_scheduled_tokens_cpu[index]):
                kept[:] = [hidden_states[cursor.last_token_indices_gpu[index] - padding].clone()]
            rows.append(kept[0])
        return torch.stack(rows) if rows else hidden_states[:0]
