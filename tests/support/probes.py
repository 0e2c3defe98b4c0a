"""Functions that count what a rank does. They run on the ranks, and so must not import transformers."""

import torch


def count_kept_bytes(runtime):
    """From now on, count the activations that each layer keeps for the backward pass."""
    network = runtime.trainer.network
    runtime.counts = dict.fromkeys(network.local, 0)

    def watch(index):
        storages = {}

        def keep(x):
            storage = x.untyped_storage()
            is_weight = isinstance(x._base if x._is_view() else x, torch.nn.Parameter)
            if not is_weight and storage.data_ptr() not in storages:
                storages[storage.data_ptr()] = storage
                runtime.counts[index] += storage.nbytes()
            return x

        hooks = torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x)
        network.layers[index].register_forward_pre_hook(lambda *_: hooks.__enter__())
        network.layers[index].register_forward_hook(lambda *_: hooks.__exit__())

    for index in network.local:
        watch(index)


def count_tower_runs(runtime):
    """From now on, count the images that go through the tower."""
    runtime.counts = {"tower": 0}

    def count(*_):
        runtime.counts["tower"] += 1

    for part in runtime.stage.network.embedding.modules():
        if hasattr(part, "tower"):
            part.tower.register_forward_hook(count)


def counts(runtime):
    return runtime.mesh.world.gather_objects(runtime.counts)
