"""Which weights `quantize=` takes, and how quantised weights are multiplied by."""

from typing import Any

from loaders.quantized.layer import Scheme
from loaders.quantized.rounding import SCHEMES
from parallel.layers import Product, VocabularyTable
from zoo.core.checks import one_of
from zoo.definition.blueprint import Blueprint


def rounding_schemes(blueprint: Blueprint, quantize: Any) -> dict[str, Scheme]:
    schemes = schemes_by_key(blueprint, quantize)
    if blueprint.is_quantized:
        raise ValueError(
            f"quantize={quantize!r} needs plain weights, but this checkpoint is quantised already"
        )
    return schemes


def schemes_by_key(blueprint: Blueprint, quantize: Any) -> dict[str, Scheme]:
    """Towers, routers and other small layers stay as they are."""
    for_layers, for_tables = SCHEMES[one_of("quantize", quantize, tuple(SCHEMES))]
    whole = blueprint.whole
    chosen = {module: for_layers for module in whole.layers.modules() if isinstance(module, Product)}
    chosen |= {module: for_tables for module in whole.modules() if isinstance(module, VocabularyTable)}
    return {
        form.key: scheme
        for module, scheme in chosen.items()
        if not (module.stays_plain or module.at.precise)
        for piece in module.placements["weight"].pieces
        for form in piece.forms
    }


def saved_schemes(blueprint: Blueprint) -> dict[str, Scheme]:
    """Those that a save keeps packed. transformers loads no packed embedding, tied to the head or not."""
    tables = (own for own in blueprint.whole.embedding.modules() if isinstance(own, VocabularyTable))
    keys = {form.key for own in tables for piece in own.placements["weight"].pieces for form in piece.forms}
    return {key: scheme for key, scheme in blueprint.schemes.items() if key not in keys}


def multiplies_integers(blueprint: Blueprint, activations: Any, on_gpu: bool, kernels: str) -> bool:
    is_possible = not on_gpu and kernels == "auto"
    if one_of("activations", activations, (None, "int8", "float")) is None:
        usual = blueprint.usual_activations or ("int8" if blueprint.schemes else "float")
        return usual == "int8" and is_possible and blueprint.is_quantized
    if activations == "float":
        return False
    if not blueprint.is_quantized:
        raise ValueError("activations='int8' is for quantised weights; pass quantize= too")
    if not is_possible:
        raise ValueError("activations='int8' needs a CPU, and kernels='auto'")
    return True
