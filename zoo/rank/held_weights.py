"""The parts of the weights that a rank contributes when they are saved or read."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple, cast

from torch import Tensor, nn

from parallel.placement import Piece, Region, Sharded, placed_weights
from zoo.rank.runtime import Runtime

if TYPE_CHECKING:  # a worker that only runs inference does not import training
    from zoo.rank.lora import LoraRuntime
    from zoo.rank.trainable import TrainableRuntime

# Unpacking a weight copies it. Experts are stored one by one, so reads go back and forth between two stacks.
_UNPACKED_WEIGHTS = 2


class HeldPiece(NamedTuple):
    forms: tuple[Region, ...]
    read: Callable[[], Tensor]  # the values as the model uses them, which the caller must not change


def held_pieces(runtime: Runtime, key: str | None = None, merges_lora: bool = False) -> list[HeldPiece]:
    """Between them, the ranks' pieces cover every weight. Replicas repeat none, though tp ranks may.

    With `key`, pieces of other tensors may be left out. If it `merges_lora`, the adapter of `lora=` is added
    to its base, and every rank must call this at once.
    """
    if not runtime.blueprint.lora and not runtime.options.trainable:
        return list(_pieces_of_first_copies(runtime, runtime.module, factors={}))
    shards = cast("TrainableRuntime", runtime).trainer.shards
    pieces = [HeldPiece(shard.forms, view.detach) for shard, view in shards.owned(key)]
    if runtime.blueprint.lora:
        adapted = cast("LoraRuntime", runtime)
        factors = adapted.whole_factors() if merges_lora else {}
        pieces += _pieces_of_first_copies(runtime, adapted.frozen, factors)
    return pieces


def _pieces_of_first_copies(
    runtime: Runtime, network: nn.Module, factors: Mapping[nn.Module, tuple[Tensor, Tensor]]
) -> Iterator[HeldPiece]:
    """For a network whose weights are whole in every replica."""

    @lru_cache(_UNPACKED_WEIGHTS)
    def read_weight(module: Sharded, name: str) -> Tensor:
        weight = module.read(name)
        if name != "weight" or module not in factors:
            return weight
        down, up = factors[module]
        return weight + up @ down

    def read_piece(module: Sharded, name: str, piece: Piece) -> Tensor:
        return piece.view(read_weight(module, name))

    for module, name, placement in placed_weights(network):
        if placement.copies(runtime.mesh).rank == 0:
            for piece in placement.pieces:
                yield HeldPiece(piece.forms, partial(read_piece, module, name, piece))
