"""Weights that were quantised while loading, in the form of compressed-tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from loaders.names import Inventory
from loaders.quantized.layer import Scheme
from loaders.quantized.local import codes_of
from loaders.quantized.patterns import spellings
from loaders.quantized.weight import ceil_div
from loaders.tensors.sources import Source, Stored
from parallel.placement import Index, Region

_EXPERTS = ".experts."


class Compression(NamedTuple):
    keys: set[str]  # that a save packs
    config: dict[str, Any]
    widened: set[str]  # the quantised keys that the format has no place for


class _Layer(NamedTuple):
    region: Region  # where it lies in the source
    shape: tuple[int, ...]
    scheme: Scheme


class CompressedLayers(Source):
    """The parts of each layer that the format can hold. `keys` are the tensors of `source` that they replace.

    It has no place for a transposed layer, or for experts that have no keys of their own. `names` are what
    the checkpoint calls the keys.
    """

    def __init__(
        self, source: Source, schemes: Mapping[str, Scheme], inventory: Inventory, names: Mapping[str, str]
    ) -> None:
        self.source, self.tensors, self.keys = source, {}, set()
        self._layers: dict[str, _Layer] = {}
        for usual, *others in inventory.needs:
            stored = next(form for form in (usual, *others) if form.key in source.tensors)
            if stored.key in schemes and not usual.transposed and len(usual.box) == 2:
                region = stored if len(stored.box) == 3 else Region.whole(stored.key, stored.stored_shape)
                name = names.get(usual.key, usual.key).removesuffix(".weight")
                self._layers[name] = _Layer(region, usual.stored_shape, schemes[stored.key])
                self.keys |= {stored.key, usual.key}
        self._widened = schemes.keys() & source.tensors.keys() - self.keys
        # The format's groups must divide the width, so ours are cut into such, with the same scale.
        self._groups: dict[str, int] = defaultdict(int)
        for name, (_, (_, inputs), scheme) in self._layers.items():
            self._groups[_kind(name)] = math.gcd(self._groups[_kind(name)], scheme.columns or 0, inputs)
        for name, (_, (outputs, inputs), scheme) in self._layers.items():
            self.tensors |= {
                f"{name}.weight_packed": Stored((outputs, ceil_div(inputs * scheme.bits, 32)), torch.int32),
                f"{name}.weight_scale": Stored(
                    (outputs, inputs // self._groups[_kind(name)]), torch.bfloat16
                ),
                f"{name}.weight_shape": Stored((2,), torch.int64),
            }
        self._last: tuple[str, dict[str, Tensor]] | None = None

    @property
    def summary(self) -> Compression:
        patterns: dict[tuple[int, int, bool], set[str]] = defaultdict(set)
        for name, layer in self._layers.items():
            form = layer.scheme.bits, self._groups[_kind(name)], _kind(name) == _EXPERTS
            patterns[form].update(map(_in_any_layer, spellings(name)))
        common = {"type": "int", "symmetric": True, "strategy": "group"}
        groups = [
            {
                "targets": [f"re:({'|'.join(sorted(own))})$"],
                "weights": {"num_bits": bits, "group_size": size, **common},
            }
            for (bits, size, _), own in patterns.items()
        ]
        config = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": [],
        }
        return Compression(self.keys, config, self._widened)

    def read(self, name: str, index: Index = ()) -> Tensor:
        layer, _, part = name.rpartition(".")
        if self._last is None or self._last[0] != layer:
            region, _, scheme = self._layers[layer]
            bits, group = scheme.bits, self._groups[_kind(layer)]
            own = codes_of(self.source, region)
            parts = {"weight_packed": _packed(own.codes, bits), "weight_shape": torch.tensor(own.codes.shape)}
            self._last = layer, parts | {"weight_scale": own.scales[:, own.groups[::group]].bfloat16()}
        return self._last[1][part][index]


def _in_any_layer(name: str) -> str:
    return r"\.".join(r"\d+" if step.isdigit() else re.escape(step) for step in name.split("."))


def _kind(name: str) -> str:
    """The layers of a kind share a group size. transformers gives all experts one."""
    return _EXPERTS if _EXPERTS in name else _in_any_layer(name)


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Int32 words, the first field in the lowest bits. Fields may straddle words."""
    fields = 8 // math.gcd(bits, 8)  # that fill whole bytes
    runs = F.pad(codes, (0, -codes.shape[1] % 32)).unflatten(1, (-1, fields))
    octets = runs.new_zeros(*runs.shape[:2], fields * bits // 8)
    for field in range(fields):
        byte, shift = divmod(field * bits, 8)
        octets[..., byte] |= runs[..., field] << shift
        if shift + bits > 8:
            octets[..., byte + 1] |= runs[..., field] >> 8 - shift
    return octets.flatten(1).view(torch.int32)[:, : ceil_div(codes.shape[1] * bits, 32)].contiguous()
