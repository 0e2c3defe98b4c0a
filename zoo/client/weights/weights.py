"""Reads and replaces the weights on the ranks."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from loaders.tensors.load import pieces_of, slices_of
from parallel.launch import ByRank
from parallel.placement import Piece
from parallel.transport.wire import SharedTensor
from zoo.checkpoint.saving.stored_weights import StoredWeights
from zoo.client.changes import apply_change
from zoo.client.client import Client
from zoo.client.kv_scales import KvScales
from zoo.client.tasks import require_task
from zoo.client.weights.names import is_lora_factor, key_of
from zoo.client.weights.update import NamedTensors, read_update
from zoo.core.rank_options import RankOptions
from zoo.definition.blueprint import Blueprint
from zoo.rank import weights as on_ranks
from zoo.rank.edits import ModuleWatch


class Weights:
    def __init__(
        self,
        client: Client,
        blueprint: Blueprint,
        stored: StoredWeights,
        kv_scales: KvScales,
        options: RankOptions,
    ) -> None:
        self.stored = stored
        self.kv_scales = kv_scales
        self.updated_keys: set[str] = set()  # of the weights that `update` has replaced
        self._client = client
        self._blueprint = blueprint
        self._options = options
        if runtime := client.local_runtime:
            has_copy = runtime.module is not runtime.stage.network
            runtime.watch = ModuleWatch(runtime.module, has_copy=has_copy)

    def module(self) -> nn.Module:
        """This rank's part of the model. From now on each call looks for the program's edits to it."""
        self._client.require_open()
        runtime = self._client.local_runtime
        if runtime is None or runtime.watch is None:
            raise RuntimeError("the model's ranks are worker processes; `module` needs one rank, or torchrun")
        if not runtime.watch.is_active:
            with self._client.turn():  # another thread's call may have changed the module for a while
                runtime.watch.start(runtime.weight_version)
                self._client.pauses_for_requests = True
        return runtime.module

    def get(self, name: str) -> Tensor:
        tensor = self.gather(on_ranks.get_weight, name)
        holds_indices = key_of(self._blueprint, name) in self._blueprint.inventory.index_bounds
        return tensor.long() if holds_indices else tensor

    def gather(self, gather_on_ranks: Callable[..., Tensor | None], name: str) -> Any:
        """The whole tensor that the ranks gather for the weight `name`, shaped as the checkpoint has it."""
        key = key_of(self._blueprint, name)
        tensor = self._client.call(gather_on_ranks, key)
        if tensor is None:
            return None
        if is_lora_factor(self._blueprint, key):
            return tensor.flatten(1)  # PEFT joins the last axes of the experts' B
        if key in self.stored.transposed:
            return tensor.mT.contiguous()
        return tensor

    def update(self, named_tensors: NamedTensors) -> None:
        local_rank = self._client.ranks.local
        for_gpu = self._options.for_rank(local_rank.index).on_gpu if local_rank else self._options.any_on_gpu
        tensors, scale_tensors = read_update(named_tensors, self._blueprint, self.stored, for_gpu)
        with self._client.uninterrupted():  # or two threads could lose each other's scales
            new_scales = self.kv_scales.updated_by(scale_tensors)

            def record(_: None) -> None:
                self.updated_keys.update(tensors)
                if new_scales:
                    self.kv_scales.by_layer = new_scales
                    self.kv_scales.tensors |= scale_tensors

            payload = self._payload(tensors)
            apply_change(self._client, on_ranks.update_weights, payload, new_scales, record=record)

    def embedding_and_head_names(self, call: str) -> tuple[str, str]:
        require_task(self._blueprint, "generate", for_call=call)
        family = self._blueprint.family
        return f"{family.table_key}.weight", f"{family.head_key}.weight"

    def _payload(self, tensors: Mapping[str, Tensor]) -> on_ranks.WholeTensors | ByRank:
        """A caller that is a rank has the whole tensors already. A worker is sent only its own slices."""
        if self._client.ranks.local:
            return on_ranks.WholeTensors(tensors)
        slices_by_holder = {rank: slices_of(pieces, tensors) for rank, pieces in self._pieces.items()}
        payloads = []
        for rank, holder in enumerate(self._first_holders):
            slices = slices_by_holder[holder]
            on_gpu = self._options.for_rank(rank).on_gpu
            payloads.append(on_ranks.Slices({form: _sendable(part, on_gpu) for form, part in slices.items()}))
        return ByRank(payloads, streamed=True)

    @cached_property
    def _first_holders(self) -> list[int]:
        """For each rank, the first one that holds all the same weights, its experts included."""
        layout = self._blueprint.layout
        ranks = range(layout.size)
        return [min(set(layout.copy_ranks(rank)) & set(layout.expert_copy_ranks(rank))) for rank in ranks]

    @cached_property
    def _pieces(self) -> dict[int, list[Piece]]:
        """What each of the `_first_holders` holds."""
        blueprint = self._blueprint
        pieces_by_rank = {}
        for rank in set(self._first_holders):
            network = blueprint.adapted(blueprint.sketch_rank(rank))
            pieces_by_rank[rank] = list(pieces_of(network))
        return pieces_by_rank


def _sendable(part: Tensor, to_gpu: bool) -> Tensor | SharedTensor:
    """A worker on a GPU reads a GPU's tensor in place. One on a CPU gets values, and so needs no CUDA."""
    return SharedTensor(part) if part.is_cuda and to_gpu else part
