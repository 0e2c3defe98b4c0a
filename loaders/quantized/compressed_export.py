"""Weights that were quantised while loading, in the form in which a save writes them: compressed-tensors."""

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
from loaders.quantized.patterns import spellings
from loaders.quantized.rank_slices import read_codes
from loaders.quantized.weight import ceil_div
from loaders.tensors.sources import Source, Stored
from parallel.placement import Index, Region

_EXPERTS = ".experts."


class Compression(NamedTuple):
    """What a save does with a model's quantised weights."""

    keys: set[str]  # those that it packs
    config: dict[str, Any]  # the quantization_config that describes them
    widened: set[str]  # the quantised keys that the format has no place for, which are saved as floats


class _Layer(NamedTuple):
    region: Region  # where it lies in the source
    shape: tuple[int, ...]
    scheme: Scheme


class CompressedLayers(Source):
    """The stored parts of each quantised layer that the format can hold.

    The format has no place for a transposed layer, or for experts that have no keys of their own. `names` are
    what the checkpoint calls the keys.
    """

    def __init__(
        self, source: Source, schemes: Mapping[str, Scheme], inventory: Inventory, names: Mapping[str, str]
    ) -> None:
        self.source = source
        self.keys: set[str] = set()  # of the tensors in `source` that these parts replace
        self._layers: dict[str, _Layer] = {}
        for forms in inventory.needs:
            usual = forms[0]
            stored = next(form for form in forms if form.key in source.tensors)
            if stored.key in schemes and not usual.transposed and len(usual.box) == 2:
                is_in_stack = len(stored.box) == 3
                region = stored if is_in_stack else Region.whole(stored.key, stored.stored_shape)
                name = names.get(usual.key, usual.key).removesuffix(".weight")
                self._layers[name] = _Layer(region, usual.stored_shape, schemes[stored.key])
                self.keys |= {stored.key, usual.key}
        self._widened = (schemes.keys() & source.tensors.keys()) - self.keys
        self._group_sizes = _group_sizes(self._layers)
        self.tensors = {}
        for name, layer in self._layers.items():
            outputs, inputs = layer.shape
            word_count = ceil_div(inputs * layer.scheme.bits, 32)
            group_count = inputs // self._group_sizes[name]
            self.tensors[f"{name}.weight_packed"] = Stored((outputs, word_count), torch.int32)
            self.tensors[f"{name}.weight_scale"] = Stored((outputs, group_count), torch.bfloat16)
            self.tensors[f"{name}.weight_shape"] = Stored((2,), torch.int64)
        # A layer's parts are read one after another, so those of the last layer are kept.
        self._cached_layer: str | None = None
        self._cached_parts: dict[str, Tensor] = {}

    @property
    def summary(self) -> Compression:
        config = {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "quantization_status": "compressed",
            "config_groups": self._config_groups(),
            "ignore": [],
        }
        return Compression(self.keys, config, self._widened)

    def key_of(self, name: str) -> str:
        """The key of the tensor in `source` from which the part `name` is made."""
        layer_name, _, _ = name.rpartition(".")
        return self._layers[layer_name].region.key

    def read(self, name: str, index: Index = ()) -> Tensor:
        layer_name, _, part = name.rpartition(".")
        if layer_name != self._cached_layer:
            self._cached_parts = self._compress(layer_name)
            self._cached_layer = layer_name
        return self._cached_parts[part][index]

    def _compress(self, name: str) -> dict[str, Tensor]:
        layer = self._layers[name]
        weight = read_codes(self.source, layer.region)
        our_group_of_each = weight.groups[:: self._group_sizes[name]]
        return {
            "weight_packed": _pack_fields(weight.codes, layer.scheme.bits),
            "weight_shape": torch.tensor(weight.codes.shape),
            "weight_scale": weight.scales[:, our_group_of_each].bfloat16(),
        }

    def _config_groups(self) -> dict[str, Any]:
        """One entry for each pair of bits and group size. Experts get entries apart from the other layers."""
        patterns_by_setting: dict[tuple[int, int, bool], set[str]] = defaultdict(set)
        for name, layer in self._layers.items():
            setting = (layer.scheme.bits, self._group_sizes[name], _EXPERTS in name)
            patterns_by_setting[setting].update(map(_pattern_for_any_number, spellings(name)))
        config_groups = {}
        for number, ((bits, group_size, _), patterns) in enumerate(patterns_by_setting.items()):
            config_groups[f"group_{number}"] = {
                "targets": [f"re:({'|'.join(sorted(patterns))})$"],
                "weights": {
                    "num_bits": bits,
                    "group_size": group_size,
                    "type": "int",
                    "symmetric": True,
                    "strategy": "group",
                },
            }
        return config_groups


def _group_sizes(layers: Mapping[str, _Layer]) -> dict[str, int]:
    """The format's groups must divide a layer's width, so ours are cut into parts that share a scale."""
    size_by_kind: dict[str, int] = defaultdict(int)
    for name, layer in layers.items():
        kind = _layer_kind(name)
        _, inputs = layer.shape
        size_by_kind[kind] = math.gcd(size_by_kind[kind], layer.scheme.columns or 0, inputs)
    return {name: size_by_kind[_layer_kind(name)] for name in layers}


def _layer_kind(name: str) -> str:
    """The layers of one kind share a group size. transformers gives all experts the same one."""
    return _EXPERTS if _EXPERTS in name else _pattern_for_any_number(name)


def _pattern_for_any_number(name: str) -> str:
    """A regular expression for `name` in any layer and any expert."""
    return r"\.".join(r"\d+" if part.isdigit() else re.escape(part) for part in name.split("."))


def _pack_fields(codes: Tensor, bits: int) -> Tensor:
    """Each row's codes in int32 words, the first in the lowest bits. Codes may straddle words."""
    run_length = 8 // math.gcd(bits, 8)  # the fewest codes that fill whole bytes
    padding = -codes.shape[1] % 32
    runs = F.pad(codes, (0, padding)).unflatten(1, (-1, run_length))
    octets = runs.new_zeros(*runs.shape[:2], run_length * bits // 8)
    for position in range(run_length):
        byte, shift = divmod(position * bits, 8)
        octets[..., byte] |= runs[..., position] << shift
        if shift + bits > 8:
            octets[..., byte + 1] |= runs[..., position] >> (8 - shift)
    word_count = ceil_div(codes.shape[1] * bits, 32)
    return octets.flatten(1).view(torch.int32)[:, :word_count].contiguous()
