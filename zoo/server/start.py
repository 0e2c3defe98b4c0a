"""Checks the options of `model.serve`, and starts the server."""

import os
from collections.abc import Sequence

from zoo.core.checks import number, one_of, whole_number
from zoo.server.access import Access
from zoo.server.served_model import ServedModel
from zoo.server.server import Server

API_KEY_VARIABLE = "ZOO_API_KEY"


def start_server(
    served: ServedModel,
    *,
    host: str,
    port: int,
    name: str,
    api_key: str | None,
    no_key: bool,
    allow_host: str | Sequence[str],
    max_queue: int,
    drain_seconds: float,
) -> Server:
    served.require_may_serve()
    for option, value in {"host": host, "name": name}.items():
        if not isinstance(value, str) or not value:
            raise ValueError(f"{option} must be a text that is not empty, not {value!r:.80}")
    port = whole_number("port", port, 0, 65535)
    max_queue = whole_number("max_queue", max_queue)
    drain_seconds = number("drain_seconds", drain_seconds)
    access = _access(host, api_key, no_key, allow_host)
    served.get_ready()
    return Server(served, host, port, name, access, max_queue, drain_seconds)


def _access(host: str, api_key: str | None, no_key: bool, allow_host: str | Sequence[str]) -> Access:
    if api_key is None:
        api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not isinstance(api_key, str):
        raise ValueError(f"api_key must be a text, not {type(api_key).__name__}")
    names = [allow_host] if isinstance(allow_host, str) else allow_host
    if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"allow_host must be a list of names, not {allow_host!r:.80}")
    one_of("no_key", no_key, (False, True))
    keys = [api_key] if api_key else []
    return Access.of(host, keys, no_key, names)
