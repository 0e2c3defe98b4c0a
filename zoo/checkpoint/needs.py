"""Which of a checkpoint's tensors one rank reads. Their names tell, so no shard has to be opened for it."""

from collections.abc import Collection, Iterable

from loaders.names import Inventory
from loaders.quantized import format_of
from loaders.quantized.format import Format
from loaders.tensors.kv_scales import SCALE_NAME
from loaders.tensors.load import pieces_of
from zoo.definition.blueprint import Blueprint


def needed_names(
    names: Collection[str],
    blueprint: Blueprint,
    rank: int,
    untied_keys: Collection[str] = (),
    draft_layers: Blueprint | None = None,
) -> set[str]:
    """Those of the checkpoint's `names` that `rank` reads, or checks for all ranks.

    `untied_keys` are the embedding and the head, if they are one weight on disk and an adapter parts them.
    `draft_layers` is given if the rank holds the checkpoint's own.
    """
    needed = _weight_names(names, blueprint, rank, untied_keys) | _scale_names(names, blueprint, rank)
    if draft_layers:
        needed |= _weight_names(names, draft_layers, 0, untied_keys)
    return needed


def _weight_names(
    names: Collection[str], blueprint: Blueprint, rank: int, untied_keys: Collection[str]
) -> set[str]:
    network = blueprint.sketch_rank(rank)
    format = format_of(blueprint.quantization) if blueprint.quantization else None
    key_by_name = {name: _key_served_by(name, blueprint.inventory, format) for name in names}
    stored_keys = set(key_by_name.values())

    head_key = f"{blueprint.family.head_key}.weight"
    keys: set[str] = set()
    for piece in pieces_of(network):
        piece_keys = [form.key for form in piece.forms if form.key in stored_keys]
        if not piece_keys and piece.forms[0].key in untied_keys:
            piece_keys = list(untied_keys)
        # A weight that is stored twice is compared with its copy. For a tied head, the last stage does that.
        keys.update(piece_keys[:1])
        keys.update(key for key in piece_keys[1:] if network.last or key != head_key)
    return {name for name, key in key_by_name.items() if key in keys}


def _key_served_by(name: str, inventory: Inventory, format: Format | None) -> str | None:
    """The key of the weight that the tensor `name` is, or is a quantised part of."""
    candidates = [name]
    if format:
        # The last two are no parts of a weight, but the reader of a quantised layer looks at them.
        for part in (*format.marker_parts, *format.other_parts, "bias", "output_scale"):
            if name.endswith(f".{part}"):
                candidates.append(f"{name.removesuffix(part)}weight")
        candidates += [name.removesuffix(end) for end in format.stack_suffixes.values() if name.endswith(end)]
    return next(filter(None, map(inventory.key, candidates)), None)


def _scale_names(names: Iterable[str], blueprint: Blueprint, rank: int) -> set[str]:
    """The KV scales of the rank's layers. Any for a layer past the model's last go with that one."""
    layout = blueprint.layout
    layers = set(layout.stage_layers(layout.coordinates(rank).pp))
    last_layer = blueprint.family.depth - 1
    matches = {name: SCALE_NAME.search(name) for name in names}
    return {
        name for name, match in matches.items() if match and min(int(match["layer"]), last_layer) in layers
    }
