"""A pipeline stage's list of layers, with placeholders for the layers of the other stages."""

from collections.abc import Callable, Container
from typing import Any

from torch import nn


class PPMissingLayer(nn.Module):
    """Stands for a part that another stage holds, so that layers keep their global indices."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError("this part of the model is on another pipeline stage")


def stage_layers(count: int, local: Container[int], build: Callable[[int], nn.Module]) -> nn.ModuleList:
    """A list of `count` layers, of which only the `local` ones are built."""
    return nn.ModuleList(build(index) if index in local else PPMissingLayer() for index in range(count))
