"""The sentence-transformers modules that follow pooling. They are small, so the caller runs them."""

from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.files.folder import Files
from loaders.formats.sentence_transformers import within
from loaders.tensors.sources import WEIGHT_FILES, parse_tensors
from zoo.kernels.activations import FUNCTIONS

# A folder names a torch class. Only these are known, and none is imported by its name.
_ACTIVATIONS = {
    "Identity": "linear",
    "Tanh": "tanh",
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Mish": "mish",
    "Sigmoid": "sigmoid",
}


class Step:
    """A module that changes nothing, as dropout does outside training."""

    harmless: ClassVar[tuple[str, ...]] = ("dropout",)  # fields of its config that it does not read

    def __init__(self, files: Files, place: str, config: Fields, inputs: int) -> None:
        self.width = inputs

    def __call__(self, vectors: Tensor) -> Tensor:
        return vectors


class Normalize(Step):
    harmless = ()

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class LayerNormStep(Step):
    harmless = ("dimension",)

    def __init__(self, files: Files, place: str, config: Fields, inputs: int) -> None:
        self.width = inputs
        self.weights = _weights(files, place, {"norm.weight": (inputs,), "norm.bias": (inputs,)})

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.layer_norm(vectors, (self.width,), self.weights["norm.weight"], self.weights["norm.bias"])


class Dense(Step):
    harmless = ("in_features",)

    def __init__(self, files: Files, place: str, config: Fields, inputs: int) -> None:
        self.width, self.residual = config.size("out_features"), config.flag("use_residual")
        named = config.text("activation_function", "torch.nn.Tanh")
        if not named.startswith("torch.nn.") or (name := named.rpartition(".")[2]) not in _ACTIVATIONS:
            raise config.wrong("activation_function", f"one of torch's {', '.join(_ACTIVATIONS)}")
        self.activation = FUNCTIONS[_ACTIVATIONS[name]]
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (self.width, inputs)}
        if config.flag("bias", True):
            shapes["linear.bias"] = (self.width,)
        if self.residual and inputs != self.width:
            shapes["residual.weight"] = (self.width, inputs)
        self.weights = _weights(files, place, shapes)

    def __call__(self, vectors: Tensor) -> Tensor:
        weights = self.weights
        out = self.activation(F.linear(vectors, weights["linear.weight"], weights.get("linear.bias")))
        if "residual.weight" in weights:
            vectors = F.linear(vectors, weights["residual.weight"])
        return out + vectors if self.residual else out


STEPS = {"Dense": Dense, "Normalize": Normalize, "LayerNorm": LayerNormStep, "Dropout": Step}


def _weights(files: Files, place: str, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    file = next(filter(files.has, (within(place, name) for name in WEIGHT_FILES)), None)
    if file is None:
        raise CheckpointError(f"{files.path / place} has no {' or '.join(WEIGHT_FILES)}")
    tensors = parse_tensors(files.read(file), files.path / file)
    if (stored := {name: tuple(tensor.shape) for name, tensor in tensors.items()}) != shapes:
        raise CheckpointError(f"the weights in {files.path / place} are {stored}, but must be {shapes}")
    return {name: tensor.detach().float() for name, tensor in tensors.items()}
