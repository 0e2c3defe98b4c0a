"""One rank's part in a step of generation."""

import secrets
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zoo.core.batch import PAGE, Batch, CacheIndex, Chunk, Decoding, ImageIndex, Sequences, upload
from zoo.core.bundle import DRAFTED_FROM
from zoo.core.prompt import Prompt
from zoo.engine.graphs import DecodeGraphs
from zoo.engine.limits import SchedulerLimits
from zoo.engine.plan import Prefill, StepPlan
from zoo.engine.sampling.sampler import Sampler
from zoo.engine.sampling.tokens import PendingTokens, SampledTokens
from zoo.engine.speculation.drafter import MOST_DRAFTS, Drafter
from zoo.engine.speculation.verification import verified
from zoo.engine.stage import Stage
from zoo.engine.state.recurrent import ZEROS
from zoo.engine.state.storage import Storage
from zoo.engine.state.tables import SlotTables, places_in
from zoo.engine.uploads import UploadCache
from zoo.kernels.capture_lock import working_on

DrawnTokens = PendingTokens | SampledTokens


class Runner:
    """A replica's ranks are given the same plans in the same order, so they agree on what is kept."""

    def __init__(
        self, stage: Stage, storage: Storage, limits: SchedulerLimits, max_length: int, vocabulary: int
    ) -> None:
        self.stage, self.storage, self.limits = stage, storage, limits
        self.mesh, self.device = stage.mesh, stage.mesh.device
        self.tables = SlotTables(limits, storage.strides, max_length)
        self.graphs = DecodeGraphs(stage.kernels, self.mesh, self.tables)
        self.prompts: dict[int, Prompt] = {}
        self.stores: dict[int, dict[Any, Any]] = {}  # what blocks leave for a prompt's next chunks
        self.sampler = None
        if stage.network.last and self.mesh.tp.rank == 0:
            self.sampler = Sampler(stage.kernels, self.device, limits.seats, vocabulary)
        self.drafter: Drafter | None = None  # beside the sampler
        self.states: Tensor | None = None  # the last step's final hidden states, once `keep_states` is called
        self._decoded_states: Tensor | None = None
        # With lookahead, each seat's latest token, which the scheduler does not know yet.
        self._latest = torch.zeros(limits.seats + 1, dtype=torch.int64, device=self.device)
        self._upload = UploadCache(self.device)

    def keep_states(self, width: int) -> None:
        rows = 2 * self.limits.chunk_tokens + 4  # a captured step has padding
        self._decoded_states = torch.zeros(rows, width, dtype=self.stage.dtype, device=self.device)

    def forget(self) -> None:
        self.prompts.clear()
        self.stores.clear()

    def release(self) -> None:
        self.graphs.steps.clear()
        self.storage.release()
        if self.drafter:
            self.drafter.release()

    @torch.inference_mode()
    def capture_steps(self, adapters: bool = False, given_states: bool = False) -> None:
        """Make a GPU's cache and its graphs. Draft layers are `given_states` in each step."""
        limits, network = self.limits, self.stage.network
        rows_for_a_seat = MOST_DRAFTS + 1 if limits.drafts else 1
        most_rows = min(limits.seats * rows_for_a_seat, limits.chunk_tokens)
        with working_on(self.device):
            self._allocate()
            hidden = self._decoded_states if given_states else None
            if not network.first:
                hidden = torch.zeros(network.inbound.shape(1, 0), dtype=self.stage.dtype, device=self.device)
            self.graphs.capture_all(self._decode, most_rows, hidden, adapters)

    def run(self, plan: StepPlan, given: Tensor | None = None) -> DrawnTokens | None:
        """The last stage's first rank returns the tokens, if the step draws any.

        A model's draft layers are `given` its hidden states.
        """
        with working_on(self.device):
            self._catch_up(plan)
            drawn = self._step(plan, given) if plan.rows else None
            if self.drafter and plan.rows:
                self.drafter.follow(plan, drawn.wait() if drawn else None, self.states)
        for number in plan.spent_prompts:
            del self.prompts[number]
            self.stores.pop(number, None)
        return drawn

    def _allocate(self) -> None:
        if self.storage.slots is None:
            self.storage.allocate(self.limits.pages, self.limits.slots, self.device)

    def _catch_up(self, plan: StepPlan) -> None:
        self._allocate()
        self.prompts |= plan.prompts
        self.tables.update(plan)
        for own in plan.admissions:
            if self.drafter:
                # A drafter that races against the same noise draws the same token far more often.
                own = own._replace(stream=own.stream or secrets.token_hex(8))
                self.drafter.admit(own)
            if self.sampler:
                self.sampler.admit(
                    own.seat, own.sampling, own.stream, own.history, own.prompt_length, own.stop_ids
                )
        if plan.slot_copies and self.storage.slot_bytes:
            slots = self.storage.slots
            assert slots is not None
            targets, sources = upload(np.array(list(plan.slot_copies.items())), self.device).T
            slots[targets] = slots[sources].masked_fill_((sources == ZEROS)[:, None], 0)

    def _step(self, plan: StepPlan, given: Tensor | None) -> DrawnTokens | None:
        network, chunks = self.stage.network, [self._chunk(prefill) for prefill in plan.prefills]
        hidden = given if network.first else self.stage.receive(chunks, plan.decodes.shape[1])
        self.states = self._decoded_states
        out = None if chunks else self.graphs.run(self._decode, plan.decodes, hidden)
        if out is None and not chunks:
            out = self._decode(self._batch(plan, chunks), hidden)
        elif out is None:
            out = self._forward(self._batch(plan, chunks), hidden)
            self.states = None if self._decoded_states is None else out
            if network.last and len(plan.draws[0]):
                out = network.head(out[upload(_drawing_rows(plan), self.device)])
        if not network.last:
            self.stage.send(out)
            return None
        return self._draw(out, plan) if len(plan.draws[0]) else None

    def _draw(self, logits: Tensor, plan: StepPlan) -> DrawnTokens | None:
        if self.sampler and self.drafter:
            return verified(self.sampler, logits, plan.drawing)
        seats, lengths = plan.draws
        drawn = self.sampler(logits, seats, lengths) if self.sampler else None
        if self.limits.lookahead:
            tp, count = self.mesh.tp, len(seats)
            known = drawn.ids if drawn else self._latest.new_zeros(count)
            known = known if tp.size == 1 else tp.all_gather(known, [count] * tp.size)[:count]
            self._latest[self._upload(seats)] = known.clamp(0, logits.shape[1] - 1)
        return drawn

    def _forward(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        if (
            self.limits.lookahead
            and batch.cache is not None
            and len(seats := batch.cache.slots[len(batch.chunks) :])
        ):
            batch.ids = torch.cat([batch.ids[: -len(seats)], self._latest[seats]])
        if self.stage.network.first and hidden is not None:
            batch.bundle.tensors[DRAFTED_FROM], hidden = hidden, None
        return self.stage.network(batch, hidden)

    def _decode(self, batch: Batch, hidden: Tensor | None) -> Tensor:
        network, out = self.stage.network, self._forward(batch, hidden)
        if self._decoded_states is not None:
            self._decoded_states[: len(out)] = out
        return network.head(out) if network.last else out

    def _chunk(self, prefill: Prefill) -> Chunk:
        prompt = self.prompts[prefill.prompt]
        image_rows = 0 if prefill.prompt in self.stores else prompt.image_rows
        store = self.stores.setdefault(prefill.prompt, {})
        return Chunk(prompt, prefill.ids, prefill.start, prefill.horizon, image_rows, store)

    def _batch(self, plan: StepPlan, chunks: list[Chunk]) -> Batch:
        tables, device, (decoding, positions, ids) = self.tables, self.device, plan.decodes
        rows = Decoding(ids, positions, tables.axis_offsets[decoding], tables.adapters[decoding])
        batch = Batch.pack(chunks, device, rows)
        seats = np.concatenate([np.array([prefill.seat for prefill in plan.prefills], np.int64), decoding])
        counts = np.concatenate(
            [np.array([len(chunk.ids) for chunk in chunks], np.int64), np.ones_like(decoding)]
        )
        positions = np.concatenate([*(np.arange(chunk.start, chunk.stop) for chunk in chunks), positions])
        batch.cache = CacheIndex(
            upload(np.ascontiguousarray(tables.tokens[:, seats, : positions.max() // PAGE + 1]), device),
            upload(places_in(tables.tokens, seats.repeat(counts), positions), device),
            upload(seats, device),
            self._image_index(plan) if tables.image_rows[seats].any() else None,
        )
        return batch

    def _image_index(self, plan: StepPlan) -> ImageIndex:
        tables, device, seats = self.tables, self.device, plan.decodes[0]
        starts = torch.arange(len(seats) + 1, dtype=torch.int32, device=device)
        places = {
            number: upload(places_in(tables.images, own.seat, np.arange(tables.image_rows[own.seat])), device)
            for number, own in enumerate(plan.prefills)
            if own.draws and tables.image_rows[own.seat]
        }
        return ImageIndex(
            upload(np.ascontiguousarray(tables.images[:, seats]), device),
            Sequences(starts, upload(tables.image_rows[seats], device), 1),
            upload(tables.blind[seats], device),
            places,
        )


def _drawing_rows(plan: StepPlan) -> np.ndarray:
    ends = np.cumsum([len(prefill.ids) for prefill in plan.prefills])
    spans = (
        np.arange(end - 1 - own.drafts, end)
        for end, own in zip(ends, plan.prefills, strict=True)
        if own.draws
    )
    return np.concatenate([*spans, np.arange(ends[-1], plan.rows)])
