"""Checks a LoRA against the model that is to run it apart from its weights."""

from torch import nn

from loaders.formats.peft import Adapter
from loaders.formats.peft.lora import Lora, read_lora
from parallel.layers import Product, Table, VocabularyTable
from parallel.placement import placed_weights
from zoo.checkpoint import tasks
from zoo.definition.blueprint import Blueprint


def checked_lora(adapter: Adapter, blueprint: Blueprint) -> Lora:
    unused = tasks.unused_in_adapter(blueprint.family, blueprint.task.name)
    lora = read_lora(adapter, blueprint.inventory, unused)
    for module, name, placement in placed_weights(blueprint.whole):
        # A fused weight has a piece for each stored tensor, and a piece may be stored under several keys.
        keys_by_piece = [{form.key for form in piece.forms} for piece in placement.pieces]
        if not is_linear_weight(module, name):
            _require_no_factors(lora, keys_by_piece)
        _require_whole_copy(lora, keys_by_piece, module)
    return lora


def is_linear_weight(module: nn.Module, name: str) -> bool:
    """Whether the parameter `name` is the matrix of a linear layer or of experts, and so can have a LoRA."""
    is_linear = isinstance(module, Product) and not isinstance(module, Table | VocabularyTable)
    return is_linear and name == "weight"


def _require_no_factors(lora: Lora, keys_by_piece: list[set[str]]) -> None:
    targeted = set().union(*keys_by_piece) & lora.pairs.keys()
    if targeted:
        raise ValueError(
            f"a LoRA for {min(targeted)} cannot be kept apart from its base; only a linear layer's or the "
            "experts' can. Name that layer in modules_to_save, or leave it out"
        )


def _require_whole_copy(lora: Lora, keys_by_piece: list[set[str]], module: nn.Module) -> None:
    """A weight is trained as a whole, so `modules_to_save` must name all of its pieces or none."""
    copied = set().union(*keys_by_piece) & lora.copies.keys()
    if not copied:
        return
    for keys in keys_by_piece:
        if keys.isdisjoint(copied):
            raise ValueError(
                f"modules_to_save has {min(copied)}, so it needs {min(keys)}, which lies with it"
            )
    is_tied = isinstance(module, VocabularyTable) and len(keys_by_piece[0]) > 1
    if is_tied:
        raise ValueError(f"modules_to_save has {min(copied)}, but the embedding and the head are tied")
