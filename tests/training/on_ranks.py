"""Functions by which the tests see what training keeps on the ranks."""

from collections import defaultdict
from unittest import mock

import torch

from parallel.placement import placed_weights
from zoo.kernels.autograd.deferred import WeightGradients
from zoo.training import offload
from zoo.training.fsdp import own_rows


def _storage_bytes(tensors):
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
    return sum(storage.nbytes() for storage in storages.values())


def held_bytes(runtime):
    """For each rank, the memory behind its master weights, its gradients and its optimizer's state."""
    trainer = runtime.trainer
    weights = trainer.shards.weights
    states = [state for group in trainer.optimizer.groups for state in group.optimizer.state.values()]
    tensors = [value for state in states for value in state.values()]
    held = {
        "weights": _storage_bytes(map(own_rows, weights)),
        "gradients": _storage_bytes(own_rows(weight.grad) for weight in weights if weight.grad is not None),
        "state": _storage_bytes(tensors),
        "state_on_gpu": sum(tensor.nbytes for tensor in tensors if tensor.is_cuda),
    }
    return runtime.mesh.world.gather_objects(held)


def watch_layers(runtime):
    """Whenever a gradient arrives or is summed, count the layers that have whole weights or gradients."""
    copies = runtime.mesh.copies
    placements = [placement for _, _, placement in placed_weights(runtime.module)]
    padded_values = copies.size * sum(each.shard_values(runtime.mesh.layout) for each in placements)
    runtime.watched = watch = defaultdict(int, padded_values=padded_values, held_back_dims=set())
    whole_weights = defaultdict(set)  # by layer
    reduce_scatter_rows, hold_back = copies.reduce_scatter_rows, WeightGradients.hold_back

    def count(*_):
        layers = whole_weights.values()
        gathered = sum(any(weight.untyped_storage().nbytes() for weight in layer) for layer in layers)
        with_gradients = sum(any(weight.grad is not None for weight in layer) for layer in layers)
        watch["most_gathered"] = max(watch["most_gathered"], gathered)
        watch["most_with_gradients"] = max(watch["most_with_gradients"], with_gradients)

    def note_weights(index, module):
        weights = {weight for weight in module.parameters() if not hasattr(weight, "to_local")}
        for weight in weights - whole_weights[index]:
            weight.register_post_accumulate_grad_hook(count)
        whole_weights[index] |= weights

    def counting_sum(term, counts):
        count()
        if term.dim() == 1:
            watch["summed_values"] += len(term)
        return reduce_scatter_rows(term, counts)

    def noting_hold_back(queue, weights, then):
        watch["held_back_dims"] |= {weight.dim() for weight in weights if weight.grad is not None}
        hold_back(queue, weights, then)

    for index in runtime.module.local:
        for module in runtime.module.layers[index].modules():
            if hasattr(module, "reshard"):
                module.register_forward_pre_hook(lambda module, _, index=index: note_weights(index, module))
    mock.patch.object(copies, "reduce_scatter_rows", counting_sum).start()
    mock.patch.object(WeightGradients, "hold_back", noting_hold_back).start()


def stop_watching_layers(runtime):
    mock.patch.stopall()
    return dict(runtime.watched)


def set_bucket_values(runtime, count):
    """Returns the earlier count."""
    earlier, offload.OFFLOAD_BUCKET_VALUES = offload.OFFLOAD_BUCKET_VALUES, count
    return earlier


def start_gpu_peak(rank):
    """Returns what rank 0 has on its GPU."""
    torch.cuda.reset_peak_memory_stats(0)
    return torch.cuda.memory_allocated(0)


def gpu_peak(rank):
    return torch.cuda.max_memory_allocated(0)
