"""A cache of the small arrays that one step after another needs on the device."""

from collections import OrderedDict

import numpy as np
import torch
from torch import Tensor

from zoo.core.batch import upload

_CAPACITY = 64  # a few arrays for each micro-batch of a deep pipeline


class UploadCache:
    """Calling it copies an array to a GPU only if its values are new. The results must not be changed."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._tensors: OrderedDict[tuple, Tensor] = OrderedDict()  # the least recently used first

    def __call__(self, values: np.ndarray) -> Tensor:
        if self._device.type == "cpu":
            return torch.from_numpy(values)
        tensor = self._tensors.pop(_key(values), None)
        if tensor is None:
            tensor = upload(values, self._device)
        return self._keep(values, tensor)

    def counters(self, values: np.ndarray) -> Tensor:
        """Upload integers that each step raises by one. A GPU adds that one to the last step's itself."""
        if self._device.type == "cpu":
            return torch.from_numpy(values)
        previous = self._tensors.pop(_key(values - 1), None)
        if previous is None:
            return self(values)
        return self._keep(values, previous + 1)

    def _keep(self, values: np.ndarray, tensor: Tensor) -> Tensor:
        self._tensors[_key(values)] = tensor
        if len(self._tensors) > _CAPACITY:
            self._tensors.popitem(last=False)
        return tensor


def _key(values: np.ndarray) -> tuple:
    return values.dtype, values.shape, values.tobytes()
