"""Turns a step's plan into the batch that the network takes. A captured step has `DecodeInputs` instead."""

from typing import Any

import numpy as np
import torch

from zoo.core.batch import PAGE, Batch, CacheIndex, Chunk, DecodeRows, ImageIndex, Sequences, upload
from zoo.core.prompt import Prompt
from zoo.engine.plan import Prefill, StepPlan
from zoo.engine.state.tables import SlotTables, cache_places


class BatchBuilder:
    """Holds the prompts that still have chunks to come, by their numbers."""

    def __init__(self, tables: SlotTables, device: torch.device) -> None:
        self.tables = tables
        self.device = device
        self.prompts: dict[int, Prompt] = {}
        self.stores: dict[int, dict[Any, Any]] = {}  # what blocks leave for a prompt's next chunks

    def drop_prompt(self, number: int) -> None:
        del self.prompts[number]
        self.stores.pop(number, None)

    def forget_prompts(self) -> None:
        self.prompts.clear()
        self.stores.clear()

    def chunk(self, prefill: Prefill) -> Chunk:
        number = prefill.prompt_number
        prompt = self.prompts[number]
        # A prompt's image states travel between the stages only with its first chunk.
        image_rows = 0 if number in self.stores else prompt.image_rows
        store = self.stores.setdefault(number, {})
        return Chunk(prompt, prefill.ids, prefill.start, prefill.horizon, image_rows, store)

    def build(self, plan: StepPlan, chunks: list[Chunk]) -> Batch:
        """`chunks` are those of the plan's prefills."""
        slots, positions, ids = plan.decodes
        decode_rows = DecodeRows(ids, positions, self.tables.axis_offsets[slots], self.tables.adapters[slots])
        batch = Batch.pack(chunks, self.device, decode_rows)
        batch.cache = self._cache_index(plan, chunks)
        return batch

    def _cache_index(self, plan: StepPlan, chunks: list[Chunk]) -> CacheIndex:
        tables = self.tables
        decode_slots, decode_positions, _ = plan.decodes
        chunk_slots = np.array([prefill.slot for prefill in plan.prefills], np.int64)
        chunk_lengths = np.array([len(chunk.ids) for chunk in chunks], np.int64)
        chunk_positions = [np.arange(chunk.start, chunk.stop) for chunk in chunks]

        slots = np.concatenate([chunk_slots, decode_slots])
        slot_of_token = np.concatenate([chunk_slots.repeat(chunk_lengths), decode_slots])
        positions = np.concatenate([*chunk_positions, decode_positions])
        table_width = positions.max() // PAGE + 1
        page_tables = np.ascontiguousarray(tables.token_pages[:, slots, :table_width])
        places = cache_places(tables.token_pages, slot_of_token, positions)
        return CacheIndex(
            tables=upload(page_tables, self.device),
            places=upload(places, self.device),
            slots=upload(slots, self.device),
            images=self._image_index(plan) if tables.image_rows[slots].any() else None,
        )

    def _image_index(self, plan: StepPlan) -> ImageIndex:
        tables = self.tables
        device = self.device
        # The chunk that ends a prompt writes its images' keys into the cache.
        places_by_chunk = {}
        for index, prefill in enumerate(plan.prefills):
            image_rows = tables.image_rows[prefill.slot]
            if prefill.samples and image_rows:
                places = cache_places(tables.image_pages, prefill.slot, np.arange(image_rows))
                places_by_chunk[index] = upload(places, device)

        slots = plan.decodes[0]
        starts = torch.arange(len(slots) + 1, dtype=torch.int32, device=device)
        return ImageIndex(
            tables=upload(np.ascontiguousarray(tables.image_pages[:, slots]), device),
            sequences=Sequences(starts, upload(tables.image_rows[slots], device), longest_query=1),
            sees_no_image=upload(tables.sees_no_image[slots], device),
            places=places_by_chunk,
        )


def sampling_row_indices(plan: StepPlan) -> np.ndarray:
    """Where the plan's `sampling_rows` lie on its batch's token axis."""
    spans = []
    chunk_end = 0
    for prefill in plan.prefills:
        chunk_end += len(prefill.ids)
        if prefill.samples:
            spans.append(np.arange(chunk_end - 1 - prefill.draft_count, chunk_end))
    decode_span = np.arange(chunk_end, plan.row_count)
    return np.concatenate([*spans, decode_span])
