"""The token at which a classifier is read, where that is not simply the last."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm.model_executor.layers.pooler import PoolingParamsUpdate
from vllm.model_executor.layers.pooler.seqwise import SequencePoolingMethod
from vllm.v1.pool.metadata import PoolingMetadata

from zoo.core.prompt import Prompt


class LastUnpadded(SequencePoolingMethod):
    """Takes the hidden state of each prompt's last token before its padding.

    `scored_place` is the value head's function that finds that token. The prefix cache must be off, or the
    token might not be computed.
    """

    def __init__(self, scored_place: Callable[[Prompt], int]) -> None:
        super().__init__()
        self._scored_place = scored_place

    def get_pooling_updates(self, task: str) -> PoolingParamsUpdate:
        return PoolingParamsUpdate(requires_token_ids=True)

    def forward(self, hidden_states: Tensor, pooling_metadata: PoolingMetadata) -> Tensor:
        cursor = pooling_metadata.get_pooling_cursor()
        rows = []
        for index, ids in enumerate(pooling_metadata.get_prompt_token_ids_cpu()):
            computed_tokens = int(cursor.seq_lens_cpu[index])
            chunk_tokens = int(cursor.num_scheduled_tokens_cpu[index])
            scored_place = self._scored_place(Prompt(ids[:computed_tokens].tolist()))
            padding = computed_tokens - 1 - scored_place
            # A prompt's last chunk may be all padding, so each chunk's row is kept for the next.
            kept_row = pooling_metadata.pooling_states[index].hidden_states_cache
            if padding < chunk_tokens:
                row_index = cursor.last_token_indices_gpu[index] - padding
                kept_row[:] = [hidden_states[row_index].clone()]
            rows.append(kept_row[0])
        return torch.stack(rows) if rows else hidden_states[:0]
