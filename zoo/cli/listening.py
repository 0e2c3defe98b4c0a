"""Where a server of either engine listens, and whom it lets in."""

import os
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from zoo.server.access import Access


class Listening(NamedTuple):
    host: str
    port: int
    no_key: bool
    allow_host: list[str]

    def access(self, keys: list[str]) -> "Access":
        """Refuses to open a server to other hosts by accident. An empty key counts as none."""
        from zoo.server.access import Access

        return Access.of(self.host, [key for key in keys if key], self.no_key, self.allow_host)


def api_key_from(*variables: str) -> str:
    """The key in the first of the environment's `variables` that has one, or else an empty text."""
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            return key
    return ""
