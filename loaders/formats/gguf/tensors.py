"""GGUF's tensors under the names, and with the order of rows, that transformers has."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.formats.gguf.blocks import PACKED
from loaders.formats.gguf.container import Container, Entry
from loaders.formats.gguf.rotary import ROTARY_TENSORS
from loaders.quantized.sources import CodedMatrix, CodedStack, in_pieces
from loaders.quantized.weight import Quantized
from loaders.tensors.sources import Joined, Source, Stored
from parallel.placement import Index

_ENDS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYERS = {
    "attn_norm": "input_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in ("q", "k", "v", "qkv")},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_BY_MODEL_TYPE = {
    "mixtral": {
        f"ffn_{part}_exps": f"mlp.experts.{{}}.w{n}" for n, part in enumerate(("gate", "down", "up"), 1)
    },
    "gemma2": {"ffn_norm": "pre_feedforward_layernorm"},
    "gemma3_text": {"ffn_norm": "pre_feedforward_layernorm"},
    "phi3": {"ffn_up": "mlp.gate_up_proj"},
    "gpt_oss": {
        "ffn_gate_inp": "mlp.router",
        "ffn_gate_exps": "mlp.experts.gate_up_proj",
        "ffn_down_exps": "mlp.experts.down_proj",
    },
}
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")
_FLOATS = ("F32", "F16", "BF16")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class _Rows:
    """A matrix of one `expert`, whose rows are taken from the `entries` in turn."""

    entries: tuple[Entry, ...]
    expert: int = 0
    head_size: int | None = None  # if each head's rotary pairs are stored side by side

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.entries[0].shape[-2:]
        return rows * len(self.entries), columns

    def read(self, rows: range, as_bytes: bool) -> Tensor:
        numbers, count = _stored_order(np.array(rows, np.int64), self.head_size), len(self.entries)
        out = None
        for place, entry in enumerate(self.entries):
            own = numbers[here := numbers % count == place] // count + self.expert * entry.shape[-2]
            part = entry.rows(own) if as_bytes else entry.values(own)
            out = np.empty((len(numbers), part.shape[1]), part.dtype) if out is None else out
            out[here] = part
        return torch.from_numpy(out)


def _stored_order(rows: np.ndarray, head_size: int | None) -> np.ndarray:
    if head_size is None:
        return rows
    half, pair = np.divmod(rows % head_size, head_size // 2)
    return rows - rows % head_size + 2 * pair + half


class _Packed(CodedMatrix):
    def __init__(self, rows: _Rows) -> None:
        self.rows, self.kind = rows, rows.entries[0].kind.name
        self.tensors = {"weight": Stored(rows.shape, torch.float32)}

    def quantized(self, rows: range, columns: range) -> Quantized:
        def piece(own: range) -> Quantized:
            return PACKED[self.kind].quantized(self.rows.read(own, as_bytes=True), columns)

        found = in_pieces(piece, rows, self.rows.shape[1] // 8)
        if not found.scales.isfinite().all():
            raise CheckpointError(f"{self.rows.entries[0].file.path} is damaged: some scales are not finite")
        return found


class _Widened(Source):
    def __init__(self, rows: _Rows) -> None:
        self.rows, self.tensors = rows, {"weight": Stored(rows.shape, torch.float32)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        side, *rest = index or (slice(None),)
        if isinstance(rows := range(self.rows.shape[0])[side], int):
            return self.rows.read(range(rows, rows + 1), as_bytes=False)[(0, *rest)]
        pieces = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows) or 1, _ROWS_AT_ONCE))
        return torch.cat([self.rows.read(own, as_bytes=False)[(slice(None), *rest)] for own in pieces])


class _Stack(Source):
    """gpt-oss's experts, as `[experts, in, out]`."""

    is_transposed, read = True, CodedStack.read

    def __init__(self, rows: _Rows) -> None:
        self.rows = rows
        self.tensors = {"weight": Stored((rows.entries[0].shape[0], *rows.shape[::-1]), torch.float32)}

    def expert(self, index: int) -> Source:
        return _matrix(replace(self.rows, expert=index))


class _PackedStack(_Stack, CodedStack):
    pass


class _Small(Source):
    """A vector, or the experts' biases, with the last axes of `entries` interleaved."""

    def __init__(
        self, entries: tuple[Entry, ...], shape: tuple[int, ...], head_size: int | None, shift: float
    ) -> None:
        self.entries, self.head_size, self.shift = entries, head_size, shift
        self.tensors = {"weight": Stored((*shape[:-1], shape[-1] * len(entries)), torch.float32)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        values = np.stack([entry.values() for entry in self.entries], -1).reshape(self.tensors[name].shape)
        order = _stored_order(np.arange(values.shape[-1]), self.head_size)
        return torch.from_numpy(values[..., order] - np.float32(self.shift))[index]


def _is_packed(rows: _Rows) -> bool:
    return len(kinds := {entry.kind.name for entry in rows.entries}) == 1 and kinds <= PACKED.keys()


def _matrix(rows: _Rows) -> Source:
    return _Packed(rows) if _is_packed(rows) else _Widened(rows)


class Weights(Joined):
    """`schemes` are for the tensors that stay packed. `widened` counts other quantised ones by type."""

    def __init__(self, container: Container, config: Mapping[str, Any]) -> None:
        found = dict(_sources(container, config))
        super().__init__({name: (source, "weight") for name, source in found.items()})
        packed = {
            name: own.rows.entries[0].kind.name
            for name, own in found.items()
            if isinstance(own, _Packed | _PackedStack)
        }
        self.schemes = {name: PACKED[kind].scheme for name, kind in packed.items()}
        kinds = (entry.kind.name for entry in container.tensors.values())
        self.widened = Counter(kind for kind in kinds if kind not in (*_FLOATS, *PACKED))


def _sources(container: Container, config: Mapping[str, Any]) -> Iterator[tuple[str, Source]]:
    model_type = config["model_type"]
    layers, is_oss = _LAYERS | _BY_MODEL_TYPE.get(model_type, {}), model_type == "gpt_oss"
    for name, entry in container.tensors.items():
        if name in ROTARY_TENSORS or (is_oss and ".ffn_up_exps." in name):
            continue
        found = _NAME.fullmatch(name)
        if found is None or found[2] not in (layers if found[1] else _ENDS) or len(entry.shape) > 3:
            raise CheckpointError(f"{container.path} has {name}, which a {model_type} model has no place for")
        layer, part, ending = found.groups()
        key = f"model.layers.{layer}.{layers[part]}" if layer else _ENDS[part]
        entries: tuple[Entry, ...] = (entry,)
        if is_oss and part == "ffn_gate_exps":
            if (up := container.tensors.get(name.replace("gate", "up"))) is None or up.shape != entry.shape:
                raise CheckpointError(f"{container.path} has no {name.replace('gate', 'up')} like {name}")
            entries = (entry, up)
        is_paired = model_type in ("llama", "mixtral") and part in ("attn_q", "attn_k")
        head_size = config["head_dim"] if is_paired else None
        if head_size and (head_size % 2 or entry.shape[0] % head_size):
            raise CheckpointError(f"{name} in {container.path} does not consist of heads of {head_size}")
        rows, is_stack = _Rows(entries, head_size=head_size), is_oss and part.endswith("_exps")
        if len(entry.shape) == 1 or ending == "bias":
            shape = (1, entry.shape[0]) if part == "ffn_gate_inp_shexp" else entry.shape
            shift = 1.0 if model_type.startswith("gemma") and part.endswith("norm") else 0.0
            key = key if part == "attn_sinks" else f"{key}_bias" if is_stack else f"{key}.{ending}"
            yield key, _Small(entries, shape, head_size, shift)
        elif is_stack:
            yield key, (_PackedStack if _is_packed(rows) else _Stack)(rows)
        else:
            for expert in range(entry.shape[0] if len(entry.shape) == 3 else 1):
                yield f"{key.format(expert)}.weight", _matrix(replace(rows, expert=expert))
