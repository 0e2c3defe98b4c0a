"""Weights in and out of a loaded model."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from math import prod

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from loaders.names import unwrapped
from loaders.tensors.kv_scales import SCALE_NAME, stored_scales
from loaders.tensors.load import pieces_of, slices_of
from loaders.tensors.sources import InMemory
from parallel.launch import ByRank
from parallel.placement import Piece
from parallel.transport.wire import SharedTensor, has_own_entries
from zoo.client.changes import Changing
from zoo.client.handle import Loaded
from zoo.rank import weights
from zoo.rank.edits import ModuleWatch


class Weights(Changing):
    def __init__(self, loaded: Loaded) -> None:
        super().__init__(loaded)
        if rank := loaded.ranks.local:
            runtime = rank.state[loaded.key]
            runtime.watch = ModuleWatch(runtime.module, has_copy=runtime.module is not runtime.stage.network)

    @property
    def dtype(self) -> torch.dtype:
        """What the model computes in."""
        return self._loaded.blueprint.dtype

    @property
    def module(self) -> nn.Module:
        """This rank's part of the model, where the caller is itself a rank.

        The next call follows an edit to it, or refuses the edit. See docs/blocks.md.
        """
        self._require_open()
        if (rank := self._loaded.ranks.local) is None:
            raise RuntimeError("the model's ranks are worker processes; `module` needs one rank, or torchrun")
        runtime = rank.state[self._loaded.key]
        if not runtime.watch.is_active:
            with self._client.turn():  # another thread's call may have changed the module for a while
                runtime.watch.start(runtime.weight_version)
                self._client.pauses_for_requests = True
        return runtime.module

    def get_weight(self, name: str) -> Tensor:
        """The whole tensor, under the name and in the shape that it has in the checkpoint."""
        tensor = self._as_stored(name, self._call(weights.get_weight, key := self._key(name)))
        return tensor.long() if key in self._loaded.blueprint.inventory.index_bounds else tensor

    def update_weights(self, pairs: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor]) -> None:
        """Replace some or all weights, or none if any name or shape is wrong. Cached prefixes are dropped.

        DTensors are gathered, so every rank of their mesh must make the call.
        """
        loaded, inventory = self._loaded, self._loaded.blueprint.held_inventory
        tensors: dict[str, Tensor] = {}
        scales: dict[str, Tensor] = {}
        holder = _Holder(loaded.options.on_gpu)
        for name, given in pairs.items() if isinstance(pairs, Mapping) else pairs:
            if SCALE_NAME.search(str(name)):
                scales[unwrapped(name)] = _whole(name, given).to("cpu", copy=True)
            elif not inventory.ignores(str(name)):
                key = self._key(name)
                if key in inventory.index_bounds and isinstance(given, Tensor):
                    if fault := inventory.index_fault(name, given):
                        raise ValueError(fault)
                    given = given.float()
                tensor = _whole(name, given)
                if (
                    self._is_factor(key)
                    and tensor.shape[:1] == inventory.shapes[key][:1]
                    and tensor.numel() == prod(inventory.shapes[key])
                ):
                    tensor = tensor.reshape(
                        inventory.shapes[key]
                    )  # PEFT joins the last axes of the experts' B
                if tensor.shape != (shape := inventory.shapes[key]) and not inventory.transposed_stacks(
                    {key: tensor.shape}
                ):
                    raise ValueError(
                        f"{name} has shape {list(tensor.shape)}, but the model's is {list(shape)}"
                    )
                if key in tensors:
                    raise ValueError(f"{name} is given twice")
                if _overflows(tensor, self.dtype):
                    raise ValueError(f"{name} has values too large for {self.dtype}")
                # A stream may fill one buffer again and again.
                fleeting = isinstance(pairs, Iterator) and not isinstance(given, nn.Parameter)
                tensors[key] = holder.keep(tensor, fleeting, gathered=hasattr(given, "full_tensor"))
        holder.finish()
        for key in inventory.transposed_stacks(
            {key: tensor.shape for key, tensor in tensors.items()}, loaded.transposed
        ):
            tensors[key] = tensors[key].mT
        if clash := inventory.clash(InMemory(tensors)):
            raise ValueError(clash)
        if fixed := tensors.keys() & loaded.quantized:
            raise ValueError(f"{min(fixed)} is quantised, and cannot be updated")
        tp, layers = loaded.blueprint.layout.tp, loaded.blueprint.specs
        with self._alone():  # or two threads could lose each other's scales
            new_scales = stored_scales(scales, self._family.heads, tp, layers, loaded.kv_scales)

            def record(_: None) -> None:
                loaded.updated_keys.update(tensors)
                if new_scales:
                    loaded.kv_scales |= new_scales
                    loaded.scale_tensors |= scales

            kv_scales = loaded.kv_scales | new_scales if new_scales else None
            self._change(weights.update_weights, self._update(tensors), kv_scales, record=record)

    def get_embed_and_head(self) -> tuple[Tensor, Tensor]:
        """The token embedding and the output head, each `[vocabulary, width]`, for a draft model to share."""
        embedding, head = map(self.get_weight, self._end_keys("get_embed_and_head"))
        return embedding, head

    def set_embed_and_head(self, embedding: Tensor, head: Tensor) -> None:
        self.update_weights(zip(self._end_keys("set_embed_and_head"), (embedding, head), strict=True))

    def _update(self, tensors: Mapping[str, Tensor]) -> weights.WholeTensors | ByRank:
        if self._loaded.ranks.local:
            return weights.WholeTensors(tensors)
        replica = [
            weights.Slices({form: SharedTensor(own) if own.is_cuda else own for form, own in slices.items()})
            for slices in (slices_of(pieces, tensors) for pieces in self._pieces_by_rank)
        ]
        return ByRank(replica * self._loaded.blueprint.layout.dp)

    @cached_property
    def _pieces_by_rank(self) -> list[list[Piece]]:
        """What each rank of a replica holds."""
        blueprint = self._loaded.blueprint
        layout = blueprint.layout
        pieces_by_rank = []
        for rank in layout.replica_ranks(0):
            tp_rank = layout.coordinates(rank).tp
            parts = [blueprint.sketch(layout.tp, tp_rank, layers) for layers in layout.layer_ranges(rank)]
            pieces_by_rank.append([piece for part in parts for piece in pieces_of(blueprint.adapted(part))])
        return pieces_by_rank

    def _end_keys(self, call: str) -> list[str]:
        self._require_task(call, "generate")
        return [f"{key}.weight" for key in (self._family.table_key, self._family.head_key)]


class _Holder:
    """Keeps an update's tensors until all have been checked. Those on a GPU stay there, while it has room."""

    def __init__(self, for_gpu: bool) -> None:
        self._for_gpu = for_gpu
        self._room: dict[torch.device, int] = {}

    def keep(self, tensor: Tensor, fleeting: bool, gathered: bool) -> Tensor:
        if not tensor.is_cuda:
            return tensor.clone() if fleeting else tensor
        if not self._for_gpu:
            return tensor.cpu()
        gpu = tensor.device
        if gpu not in self._room:
            self._room[gpu] = torch.cuda.mem_get_info(gpu)[0] // 2
        if not fleeting and not gathered:
            return tensor
        self._room[gpu] -= tensor.nbytes
        return tensor.to(gpu if self._room[gpu] >= 0 else "cpu", copy=fleeting)

    def finish(self) -> None:
        """The ranks read the tensors from other streams."""
        for gpu in self._room:
            torch.cuda.current_stream(gpu).synchronize()


def _whole(name: str, tensor: object) -> Tensor:
    """All of a weight's values, as a plain tensor."""
    if not isinstance(tensor, Tensor):
        raise ValueError(f"{name} must be a floating-point tensor with values, not {tensor!r:.60}")
    given = f"a {type(tensor).__name__} of {tensor.dtype}"
    if tensor.is_floating_point() and not (is_lazy(tensor) or tensor.is_meta or tensor.is_nested):
        found = tensor.detach()
        if hasattr(found, "full_tensor"):  # a DTensor
            found = found.full_tensor()
        if hasattr(found, "trigger_wait"):  # the result of a collective that may still be running
            found = found.trigger_wait()
        if found.layout != torch.strided:
            found = found.to_dense()
        if has_own_entries(found):
            return found.as_subclass(Tensor)
    raise ValueError(f"{name} must be a floating-point tensor with values of its own, unlike this: {given}")


def _overflows(tensor: Tensor, dtype: torch.dtype) -> bool:
    # bfloat16 has the range of float32, so most updates need no look at their values.
    if torch.finfo(tensor.dtype).max < 2 * torch.finfo(dtype).max:
        return False
    return bool((tensor.to(dtype).isinf() & tensor.isfinite()).any())
