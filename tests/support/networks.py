"""A model's network, for tests of zoo's own workings."""


def network_of(model):
    """`model.module` with no watch on it: its parameters can be listed, and hooks turn no cache off."""
    return model._client.ranks.local.state[model._client.key].module
