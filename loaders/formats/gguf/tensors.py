"""GGUF's tensors under the names, and with the order of rows, that transformers has.

Each tensor is a source of its own, in which it is called "weight".
"""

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
from loaders.quantized.layer import Scheme
from loaders.quantized.sources import CodedMatrix, CodedStack, ExpertStack, quantize_in_chunks
from loaders.quantized.weight import Quantized
from loaders.tensors.sources import Source, Stored, full_index
from loaders.tensors.views import Joined
from parallel.placement import Index

# transformers' name for each of GGUF's modules, outside the layers and within one. {} is an expert's number.
_OUTER_MODULES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_LAYER_MODULES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}
_LAYER_MODULES_BY_MODEL_TYPE = {
    "mixtral": {
        "ffn_gate_exps": "mlp.experts.{}.w1",
        "ffn_down_exps": "mlp.experts.{}.w2",
        "ffn_up_exps": "mlp.experts.{}.w3",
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
_TENSOR_NAME = re.compile(r"(?:blk\.(?P<layer>\d+)\.)?(?P<module>\w+)\.(?P<parameter>weight|bias)")
_FLOAT_TYPES = ("F32", "F16", "BF16")
_ROWS_AT_ONCE = 4096


class Weights(Joined):
    """All of a file's tensors."""

    def __init__(self, container: Container, config: Mapping[str, Any]) -> None:
        sources: dict[str, Source] = {}
        for name in container.tensors:
            sources.update(_sources_for(name, container, config))
        super().__init__({name: (source, "weight") for name, source in sources.items()})
        self.schemes: dict[str, Scheme] = {}  # of the tensors that stay packed
        for name, source in sources.items():
            if isinstance(source, _PackedMatrix | _PackedStack):
                self.schemes[name] = PACKED[source.matrix.type_name].scheme
        # How many tensors there are of each quantised type that does not stay packed.
        type_names = (entry.kind.name for entry in container.tensors.values())
        self.widened_counts = Counter(name for name in type_names if name not in (*_FLOAT_TYPES, *PACKED))


def _sources_for(name: str, container: Container, config: Mapping[str, Any]) -> Iterator[tuple[str, Source]]:
    """The tensors that transformers has for the file's tensor `name`, with their names."""
    model_type = config["model_type"]
    is_gpt_oss = model_type == "gpt_oss"
    if name in ROTARY_TENSORS:
        return  # these have gone into the config
    if is_gpt_oss and ".ffn_up_exps." in name:
        return  # it is read together with the gate
    entry = container.tensors[name]
    match = _TENSOR_NAME.fullmatch(name)
    path = _module_path(match["layer"], match["module"], model_type) if match else None
    if match is None or path is None or len(entry.shape) > 3:
        raise CheckpointError(f"{container.path} has {name}, which a {model_type} model has no place for")
    module = match["module"]

    entries: tuple[Entry, ...] = (entry,)
    if is_gpt_oss and module == "ffn_gate_exps":
        entries = (entry, _up_entry(name, container))
    has_rotary_pairs = model_type in ("llama", "mixtral") and module in ("attn_q", "attn_k")
    head_size = config["head_dim"] if has_rotary_pairs else None
    if head_size and (head_size % 2 or entry.shape[0] % head_size):
        raise CheckpointError(f"{name} in {container.path} does not consist of heads of {head_size}")
    matrix = _StoredMatrix(entries, head_size=head_size)
    stays_stacked = is_gpt_oss and module.endswith("_exps")

    if len(entry.shape) == 1 or match["parameter"] == "bias":
        shape = (1, entry.shape[0]) if module == "ffn_gate_inp_shexp" else entry.shape
        # The converter adds 1 to Gemma's norm weights, which transformers adds when it runs them.
        offset = 1.0 if model_type.startswith("gemma") and module.endswith("norm") else 0.0
        vector = _Vector(entries, shape, head_size, offset)
        if module == "attn_sinks":
            yield path, vector
        elif stays_stacked:
            yield f"{path}_bias", vector
        else:
            yield f"{path}.{match['parameter']}", vector
    elif stays_stacked:
        yield path, _PackedStack(matrix) if matrix.stays_packed else _Stack(matrix)
    else:
        expert_count = entry.shape[0] if len(entry.shape) == 3 else 1
        for expert in range(expert_count):
            yield f"{path.format(expert)}.weight", _matrix_source(replace(matrix, expert=expert))


def _module_path(layer: str | None, module: str, model_type: str) -> str | None:
    """transformers' name for one of GGUF's modules, if it has such a module."""
    if layer is None:
        return _OUTER_MODULES.get(module)
    names = _LAYER_MODULES | _LAYER_MODULES_BY_MODEL_TYPE.get(model_type, {})
    return f"model.layers.{layer}.{names[module]}" if module in names else None


def _up_entry(gate_name: str, container: Container) -> Entry:
    up_name = gate_name.replace("gate", "up")
    up = container.tensors.get(up_name)
    if up is None or up.shape != container.tensors[gate_name].shape:
        raise CheckpointError(f"{container.path} has no {up_name} like {gate_name}")
    return up


@dataclass(frozen=True)
class _StoredMatrix:
    """A matrix, or that of one `expert`. With several `entries`, its rows are taken from each in turn."""

    entries: tuple[Entry, ...]
    expert: int = 0
    head_size: int | None = None  # given if each head's rotary pairs are stored side by side

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = self.entries[0].shape[-2:]
        return rows * len(self.entries), columns

    @property
    def type_name(self) -> str:
        return self.entries[0].kind.name

    @property
    def stays_packed(self) -> bool:
        return self.type_name in PACKED and all(entry.kind.name == self.type_name for entry in self.entries)

    def read(self, rows: range, as_bytes: bool) -> Tensor:
        """Some rows, as they are stored or as float32 values."""
        stored_rows = _stored_order(np.array(rows, np.int64), self.head_size)
        row_in_entry, entry_of_row = np.divmod(stored_rows, len(self.entries))
        result = None
        for number, entry in enumerate(self.entries):
            is_in_entry = entry_of_row == number
            entry_rows = row_in_entry[is_in_entry] + self.expert * entry.shape[-2]
            part = entry.raw_bytes(entry_rows) if as_bytes else entry.values(entry_rows)
            if result is None:
                result = np.empty((len(rows), part.shape[1]), part.dtype)
            result[is_in_entry] = part
        return torch.from_numpy(result)


def _stored_order(rows: np.ndarray, head_size: int | None) -> np.ndarray:
    """The file's numbers for `rows`. transformers puts a rotary pair's rows in the two halves of a head."""
    if head_size is None:
        return rows
    row_in_head = rows % head_size
    half, pair = np.divmod(row_in_head, head_size // 2)
    return rows - row_in_head + 2 * pair + half


def _matrix_source(matrix: _StoredMatrix) -> Source:
    return _PackedMatrix(matrix) if matrix.stays_packed else _PlainMatrix(matrix)


class _PackedMatrix(CodedMatrix):
    def __init__(self, matrix: _StoredMatrix) -> None:
        self.matrix = matrix
        self.tensors = {"weight": Stored(matrix.shape, torch.float32)}

    def quantized(self, rows: range, columns: range) -> Quantized:
        block_type = PACKED[self.matrix.type_name]

        def read_chunk(chunk_rows: range) -> Quantized:
            return block_type.quantized(self.matrix.read(chunk_rows, as_bytes=True), columns)

        # Bytes are far cheaper to work on than float32 values, so a chunk may have more of them.
        weight = quantize_in_chunks(read_chunk, rows, width=self.matrix.shape[1] // 8)
        if not weight.scales.isfinite().all():
            path = self.matrix.entries[0].file.path
            raise CheckpointError(f"{path} is damaged: some scales are not finite")
        return weight


class _PlainMatrix(Source):
    """A matrix of floats, or of a quantised type that is widened to floats as it is read."""

    def __init__(self, matrix: _StoredMatrix) -> None:
        self.matrix = matrix
        self.tensors = {"weight": Stored(matrix.shape, torch.float32)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        row_index, columns = full_index(index, 2)
        rows = range(self.matrix.shape[0])[row_index]
        if isinstance(rows, int):
            return self.matrix.read(range(rows, rows + 1), as_bytes=False)[0, columns]
        chunks = []
        for start in range(0, max(len(rows), 1), _ROWS_AT_ONCE):
            chunk = self.matrix.read(rows[start : start + _ROWS_AT_ONCE], as_bytes=False)
            chunks.append(chunk[:, columns])
        return torch.cat(chunks)


class _Stack(ExpertStack):
    """gpt-oss's experts, as `[experts, in, out]`."""

    is_transposed = True

    def __init__(self, matrix: _StoredMatrix) -> None:
        self.matrix = matrix
        expert_count = matrix.entries[0].shape[0]
        outputs, inputs = matrix.shape
        self.tensors = {"weight": Stored((expert_count, inputs, outputs), torch.float32)}

    def expert(self, index: int) -> Source:
        return _matrix_source(replace(self.matrix, expert=index))


class _PackedStack(_Stack, CodedStack):
    """gpt-oss's experts, in a type that stays packed."""


class _Vector(Source):
    """A vector, or the experts' biases, less `offset`. The last axes of several `entries` are interleaved."""

    def __init__(
        self, entries: tuple[Entry, ...], shape: tuple[int, ...], head_size: int | None, offset: float
    ) -> None:
        self.entries = entries
        self.head_size = head_size
        self.offset = offset
        self.tensors = {"weight": Stored((*shape[:-1], shape[-1] * len(entries)), torch.float32)}

    def read(self, name: str, index: Index = ()) -> Tensor:
        values = np.stack([entry.values() for entry in self.entries], -1).reshape(self.tensors[name].shape)
        order = _stored_order(np.arange(values.shape[-1]), self.head_size)
        return torch.from_numpy(values[..., order] - np.float32(self.offset))[index]
