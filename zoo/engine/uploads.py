"""Small arrays that one step after another needs on the device."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor

from zoo.core.batch import upload

_KEPT = 64  # a few for each micro-batch of a deep pipeline


class UploadCache:
    """Copies an array to a GPU only if it is new. The results must not be changed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kept: OrderedDict[tuple, Tensor] = OrderedDict()

    def __call__(self, values: np.ndarray) -> Tensor:
        if self._device.type == "cpu":
            return torch.from_numpy(values)
        tensor = self._kept.pop(_key(values), None)
        return self._keep(values, upload(values, self._device) if tensor is None else tensor)

    def counters(self, values: np.ndarray) -> Tensor:
        """For integers that each step raises by one."""
        before = None if self._device.type == "cpu" else self._kept.pop(_key(values - 1), None)
        return self(values) if before is None else self._keep(values, before + 1)

    def _keep(self, values: np.ndarray, tensor: Tensor) -> Tensor:
        self._kept[_key(values)] = tensor
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
        return tensor


def _key(values: np.ndarray) -> tuple:
    return values.dtype, values.shape, values.tobytes()
