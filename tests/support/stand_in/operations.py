"""CUDA's rules for each of torch's operations."""

from functools import cache

import torch
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.stand_in import nccl, vendor
from tests.support.stand_in.machine import HOST, machine, place_of, put, spoil, storage_of, tensors_in, thread

# Their results, or the sizes of them, have to reach the host.
_WAITING = {
    *("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose"),
    *("nonzero", "nonzero_numpy", "argwhere", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_JOINING = {"cat", "stack"}
_UNINITIALISED = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_PLAIN = {torch.Tensor, torch.nn.Parameter}


class Operations(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # or torch imports it, which takes seconds

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if FakeTensor in types:  # as DTensor works out a result's shape
            return operation(*args, **kwargs or {})
        if not _PLAIN.issuperset(types):
            return NotImplemented  # a DTensor comes back with its local tensors
        with torch._C.DisableTorchFunction():
            return _run(operation, args, kwargs or {})


@cache
def _described(operation):
    """Its name, and whether it writes to an argument."""
    return operation.overloadpacket.__name__, operation._schema.is_mutable


def _run(operation, args, kwargs):
    inputs = tensors_in([*args, *kwargs.values()])
    places = [place_of(tensor) for tensor in inputs]
    if operation.namespace == "c10d":
        return nccl.communicate(operation, args, kwargs, inputs, places)
    place = max(places, default=thread.place)
    if place != HOST or any(tensor.dim() for tensor in inputs) and "lift" not in operation.__name__:
        thread.place = place
    name, writes = _described(operation)
    destination = place if thread.asked is None else thread.asked
    if destination == place == HOST:
        return operation(*args, **kwargs)

    if name == "copy_":
        destination = _copy(
            args[0], args[1], blocking=not (len(args) > 2 and args[2] or kwargs.get("non_blocking"))
        )
    elif name == "_foreach_copy_":
        for pair in zip(*args[:2], strict=True):
            _copy(*pair, blocking=True)
    elif name in _INDEXING:
        _index(name, args)
    elif place != HOST:
        _require_one_device(operation, inputs, places, name in _JOINING, writes)
        if _waits(name, args, kwargs):
            machine.wait(name)

    function = vendor.FUNCTIONS.get(operation, operation)
    result = function(*args, **kwargs)
    results = tensors_in([result])
    input_storages = {id(storage_of(tensor)) for tensor in inputs}
    made = [tensor for tensor in results if id(storage_of(tensor)) not in input_storages]
    for tensor in results:
        put(tensor, destination if id(storage_of(tensor)) not in input_storages else place_of(tensor))
    if name in _UNINITIALISED:
        if destination != HOST and not result.is_meta:
            spoil(result)
            if thread.graph is not None:
                thread.graph.keep(made)
    elif made or writes and torch.Tag.inplace_view not in operation.tags:
        if name != "copy_" or places[0] == places[1]:
            machine.note("launch")
        if thread.graph is not None:
            thread.graph.record(function, args, kwargs, results, made)
        elif name == "copy_" and destination == HOST and _is_pinned(args[0]) and len(args) > 2 and args[2]:
            machine.deliver_later(args[0])
    return result


def _is_pinned(tensor):
    return getattr(tensor.untyped_storage(), "is_page_locked", False)


def _copy(target, source, blocking):
    to, origin = place_of(target), place_of(source)
    if (to == HOST) != (origin == HOST):
        machine.note("download" if to == HOST else "upload")
        if blocking or not _is_pinned(target if to == HOST else source):
            machine.wait("a copy that blocks")
    return to


def _index(name, args):
    tensor, indices = args[0], [index for index in args[1] if index is not None]
    place, values = place_of(tensor), None if name == "index" else args[2]
    if any(place_of(index) not in (HOST, place) for index in indices):
        raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
    masks = [index for index in indices if index.dtype == torch.bool]
    if values is not None and place_of(values) != place:
        if values.dim() or place == HOST:
            raise RuntimeError("index_put: Expected all tensors to be on the same device")
        if len(masks) == len(indices) == 1 and place_of(masks[0]) == place:
            return  # torch makes a masked_fill of this
        _copy(tensor, values, blocking=True)
    for index in indices:
        _copy(tensor, index, blocking=True)
    if masks:
        machine.wait("indexing by a mask")


def _require_one_device(operation, inputs, places, joins, writes):
    """Most operations take a number that is on the host."""
    found = {
        place
        for number, (tensor, place) in enumerate(zip(inputs, places, strict=True))
        if place != HOST or tensor.dim() or joins or writes and not number
    }
    if len(found) > 1 and not any(tensor.is_meta for tensor in inputs):
        names = " and ".join("cpu" if place == HOST else f"cuda:{place}" for place in sorted(found))
        raise RuntimeError(f"{operation}: Expected all tensors to be on the same device, but found {names}")


def _waits(name, args, kwargs):
    if name == "repeat_interleave":
        return isinstance(args[:2][-1], torch.Tensor) and kwargs.get("output_size") is None
    return name in _WAITING or name == "where" and len(args) == 1 or name == "one_hot" and len(args) == 1
