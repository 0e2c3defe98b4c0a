"""Notices a step that takes a tensor's values out of torch. A replay would go on using the first ones."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

_READS = {
    # As numbers or as text.
    Tensor.item,
    Tensor.tolist,
    Tensor.__bool__,
    Tensor.__int__,
    Tensor.__float__,
    Tensor.__complex__,
    Tensor.__index__,
    Tensor.__repr__,
    Tensor.__format__,
    # As memory, for another library.
    Tensor.numpy,
    Tensor.__array__,
    Tensor.__dlpack__,
    Tensor.__reduce_ex__,
    Tensor.__deepcopy__,
    Tensor.data_ptr,
    Tensor.storage,
    Tensor.untyped_storage,
    # As the arguments of a Python function.
    Tensor.apply_,
    Tensor.map_,
    Tensor.map2_,
}
# These read the tensors in a list one number at a time.
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class HostReads(TorchFunctionMode):
    """A context, after which `has_read` says whether the code within it made such a read."""

    has_read = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        reads_list = func in _CONSTRUCTORS and any(map(_lists_tensors, (*args, *kwargs.values())))
        if func in _READS or reads_list:
            self.has_read = True
        return func(*args, **kwargs)


def _lists_tensors(value: Any) -> bool:
    return isinstance(value, list | tuple) and any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))
