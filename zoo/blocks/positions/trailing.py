"""Rotary positions on the last columns of a head."""

from torch import Tensor

from zoo.blocks.positions.rotary import Rotary
from zoo.core.batch import Batch
from zoo.kernels.interface import Kernels


class TrailingRotary(Rotary):
    def turn(self, x: Tensor, batch: Batch, kernels: Kernels, back: bool = False) -> Tensor:
        """With `back`, by the opposite angles."""
        (cos, sin, _), width = self._factors(batch), self.frequencies.width
        rotated = kernels.rotate(x[..., -width:], cos, -sin if back else sin, self.interleaved)
        return kernels.latent.join(x[..., :-width], rotated) if self.frequencies.is_partial else rotated
