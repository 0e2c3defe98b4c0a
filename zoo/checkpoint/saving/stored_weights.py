"""How the checkpoint stores each weight, so that `get_weight` and `save` can give it back in that form."""

from functools import cached_property

from loaders.names import unwrapped
from loaders.quantized import is_quantized
from loaders.tensors.sources import Source
from zoo.checkpoint.checkpoint import Checkpoint
from zoo.checkpoint.tensors import SaveOnlyTensors
from zoo.definition.blueprint import Blueprint


class StoredWeights:
    """A key is the model's name for a weight. The name on disk may differ, as by a prefix."""

    def __init__(
        self, checkpoint: Checkpoint, blueprint: Blueprint, source: Source, save_only: SaveOnlyTensors
    ) -> None:
        self.keys = list(source.tensors)  # of the tensors that were loaded
        # With `quantize=`, what a save in the format of compressed-tensors would hold.
        self.compression = save_only.compressed.summary if save_only.compressed else None
        self._keys_with_codes = {key for key in source.tensors if is_quantized(source, key)}
        self._checkpoint = checkpoint
        self._blueprint = blueprint

    @cached_property
    def names(self) -> dict[str, str]:
        """For each key that is stored as one plain tensor, its name on disk."""
        inventory = self._blueprint.inventory
        names = {}
        for name, tensor in self._checkpoint.stored.tensors.items():
            key = inventory.key(name)
            if not key or not (tensor.is_plain or key in inventory.index_bounds):
                continue
            if tensor.shape == inventory.shapes[key] or key in self.transposed:
                names[key] = unwrapped(name)
        return names

    @cached_property
    def transposed(self) -> set[str]:
        """The keys of the stacks of experts that are stored with their matrices transposed."""
        inventory = self._blueprint.inventory
        stored = self._checkpoint.stored.tensors
        shapes = {inventory.key(name) or name: tensor.shape for name, tensor in stored.items()}
        return inventory.transposed_stacks(shapes)

    @property
    def quantized(self) -> set[str]:
        """The keys of the weights that the ranks hold quantised."""
        if self._blueprint.quantization:
            return set(self.keys) - set(self.names)
        return self._keys_with_codes
