"""Checks a LoRA against the model that is to run it apart from its weights."""

from loaders.formats.peft import Adapter
from loaders.formats.peft.lora import Lora, read_lora
from parallel.layers import Product, Table, VocabularyTable
from parallel.placement import placed_weights
from zoo.checkpoint import tasks
from zoo.definition.blueprint import Blueprint


def checked_lora(adapter: Adapter, blueprint: Blueprint) -> Lora:
    family = blueprint.family
    unused = [*tasks.unused(family, blueprint.task.name), tasks.under(*family.value_keys)]
    lora = read_lora(adapter, blueprint.inventory, unused)
    for module, name, placement in placed_weights(blueprint.whole):
        forms = [{form.key for form in piece.forms} for piece in placement.pieces]
        is_linear = isinstance(module, Product) and not isinstance(module, Table | VocabularyTable)
        if (keys := set().union(*forms) & lora.pairs.keys()) and not (is_linear and name == "weight"):
            raise ValueError(
                f"a LoRA for {min(keys)} cannot be kept apart from its base; only a linear layer's or the "
                "experts' can. Name that layer in modules_to_save, or leave it out"
            )
        copied = [own & lora.copies.keys() for own in forms]
        if any(copied) and not all(copied):
            beside = next(min(own) for own, found in zip(forms, copied, strict=True) if not found)
            raise ValueError(
                f"modules_to_save has {min(max(copied))}, so it needs {beside}, which lies with it"
            )
        if any(copied) and isinstance(module, VocabularyTable) and len(forms[0]) > 1:
            raise ValueError(f"modules_to_save has {min(copied[0])}, but the embedding and the head are tied")
    return lora
