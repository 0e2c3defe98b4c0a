"""Training, as the caller sees it."""

from zoo.api.handle import Handle


class Training(Handle):
    pass
