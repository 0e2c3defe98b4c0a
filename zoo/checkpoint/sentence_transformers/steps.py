"""The sentence-transformers modules that follow pooling. They are small, so the caller runs them."""

from collections.abc import Callable
from typing import ClassVar

import torch.nn.functional as F
from torch import Tensor

from loaders.errors import CheckpointError
from loaders.files.fields import Fields
from loaders.files.folder import Files
from loaders.formats.sentence_transformers import within
from loaders.tensors.files import parse_tensors
from loaders.tensors.folders import WEIGHT_FILES
from zoo.kernels.activations import FUNCTIONS

# A Dense module names its activation by a torch class. Importing by that name could run any code, so
# only these are known.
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
    """A module in a `subfolder` of `files`. It turns vectors of `input_width` into ones of `width`.

    This base class changes nothing, as dropout does outside training.
    """

    harmless: ClassVar[tuple[str, ...]] = ("dropout",)  # fields of its config that it does not read

    def __init__(self, files: Files, subfolder: str, config: Fields, input_width: int) -> None:
        self.width = input_width

    def __call__(self, vectors: Tensor) -> Tensor:
        return vectors


class Normalize(Step):
    harmless = ()

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.normalize(vectors)


class LayerNormStep(Step):
    harmless = ("dimension",)

    def __init__(self, files: Files, subfolder: str, config: Fields, input_width: int) -> None:
        self.width = input_width
        self.weights = _read_weights(
            files, subfolder, {"norm.weight": (self.width,), "norm.bias": (self.width,)}
        )

    def __call__(self, vectors: Tensor) -> Tensor:
        return F.layer_norm(vectors, (self.width,), self.weights["norm.weight"], self.weights["norm.bias"])


class Dense(Step):
    harmless = ("in_features",)

    def __init__(self, files: Files, subfolder: str, config: Fields, input_width: int) -> None:
        self.width = config.size("out_features")
        self.has_residual = config.flag("use_residual")
        self.activation = _activation(config)
        shapes: dict[str, tuple[int, ...]] = {"linear.weight": (self.width, input_width)}
        if config.flag("bias", True):
            shapes["linear.bias"] = (self.width,)
        if self.has_residual and input_width != self.width:
            shapes["residual.weight"] = (self.width, input_width)
        self.weights = _read_weights(files, subfolder, shapes)

    def __call__(self, vectors: Tensor) -> Tensor:
        projected = F.linear(vectors, self.weights["linear.weight"], self.weights.get("linear.bias"))
        output = self.activation(projected)
        if not self.has_residual:
            return output
        if "residual.weight" in self.weights:
            return output + F.linear(vectors, self.weights["residual.weight"])
        return output + vectors


STEPS = {"Dense": Dense, "Normalize": Normalize, "LayerNorm": LayerNormStep, "Dropout": Step}


def _activation(config: Fields) -> Callable[[Tensor], Tensor]:
    class_path = config.text("activation_function", "torch.nn.Tanh")
    class_name = class_path.rpartition(".")[2]
    if not class_path.startswith("torch.nn.") or class_name not in _ACTIVATIONS:
        raise config.wrong("activation_function", f"one of torch's {', '.join(_ACTIVATIONS)}")
    return FUNCTIONS[_ACTIVATIONS[class_name]]


def _read_weights(files: Files, subfolder: str, shapes: dict[str, tuple[int, ...]]) -> dict[str, Tensor]:
    """A module's weights in float32. They must be exactly those of `shapes`."""
    candidates = [within(subfolder, name) for name in WEIGHT_FILES]
    file = next(filter(files.has, candidates), None)
    if file is None:
        raise CheckpointError(f"{files.path / subfolder} has no {' or '.join(WEIGHT_FILES)}")
    tensors = parse_tensors(files.read(file), files.path / file)
    stored_shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    if stored_shapes != shapes:
        raise CheckpointError(
            f"the weights in {files.path / subfolder} are {stored_shapes}, but must be {shapes}"
        )
    return {name: tensor.detach().float() for name, tensor in tensors.items()}
