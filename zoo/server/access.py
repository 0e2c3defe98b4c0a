"""Who may use a server, on either engine. It imports nothing heavy, so that a refusal comes at once."""

import hmac
import ipaddress
import json
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

from zoo.server.errors import ApiError

Send = Callable[[dict[str, Any]], Awaitable[None]]


@dataclass(frozen=True)
class Access:
    keys: Sequence[str]  # a request must bear one, if there are any
    hosts: Sequence[str] | None  # the names that it answers to besides local ones, or None for all

    @classmethod
    def of(cls, host: str, keys: Sequence[str], no_key: bool, allow_host: Sequence[str]) -> Self:
        """For a server that is to listen on `host`. Refuses to open one to all by accident."""
        names = [_host_name(text) for text in allow_host]
        if not all(names):
            wrong = allow_host[names.index("")]
            raise ValueError(f"an allowed host must be a name such as llm.example.org, not {wrong!r:.80}")
        if keys and no_key:
            raise ValueError(
                "the server has a key, so it cannot take --no-key (no_key=True); drop one of them"
            )
        is_local = _reaches_only_loopback(host)
        if not (is_local or keys or no_key):
            raise ValueError(
                f"other hosts can reach a server on {host}, and it has no key. Set ZOO_API_KEY, or pass "
                "--no-key (no_key=True in Python) to let in anyone who reaches it"
            )
        # A web page can have its own name resolve to loopback, and then use a server that asks for no key.
        checks_names = bool(names) or (is_local and not keys)
        return cls(list(keys), [host.lower(), *names] if checks_names else None)

    def check(self, method: str, path: str, headers: Sequence[tuple[bytes, bytes]]) -> None:
        for name, value in headers:
            if name != b"host":
                continue
            host = value.decode("latin-1")
            if not self._answers_to(_host_name(host)):
                message = (
                    f"this server does not answer to the name {host!r:.80}; "
                    "start it with --allow-host NAME (allow_host=[NAME] in Python)"
                )
                raise ApiError(403, message, code="host_not_allowed")
        # A browser asks with OPTIONS, and no key, whether it may send a request.
        if not self.keys or path == "/health" or method == "OPTIONS":
            return
        scheme, _, offered_key = dict(headers).get(b"authorization", b"").partition(b" ")
        matches = [hmac.compare_digest(offered_key.strip(), key.encode()) for key in self.keys]
        if scheme.lower() != b"bearer" or not any(matches):
            message = "the API key is missing or wrong; send it as 'Authorization: Bearer KEY'"
            raise ApiError(401, message, code="invalid_api_key")

    def _answers_to(self, name: str) -> bool:
        if self.hosts is None or name in self.hosts:
            return True
        return name == "localhost" or name.endswith(".localhost") or _is_loopback(name)


class Guard:
    """ASGI middleware that turns away the requests that `access` refuses."""

    def __init__(self, app: Callable[..., Awaitable[None]], access: Access) -> None:
        self._app = app
        self._access = access

    async def __call__(self, scope: dict[str, Any], receive: Any, send: Send) -> None:
        if scope["type"] != "lifespan":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            try:
                self._access.check(scope.get("method", "GET"), path, scope["headers"])
            except ApiError as error:
                await _turn_away(scope["type"], error, send)
                return
        await self._app(scope, receive, send)


async def _turn_away(protocol: str, error: ApiError, send: Send) -> None:
    if protocol == "websocket":
        await send({"type": "websocket.close"})
        return
    body = json.dumps(error.body).encode()
    headers = {"content-type": "application/json", "content-length": str(len(body))} | error.headers
    encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
    await send({"type": "http.response.start", "status": error.status, "headers": encoded})
    await send({"type": "http.response.body", "body": body})


def _host_name(text: str) -> str:
    """The name or address in a Host header, in lower case and without its port. Empty if it is none."""
    if any(character in text for character in "/@?#* "):
        return ""
    is_bare_ipv6 = text.count(":") > 1 and not text.startswith("[")
    url = f"//[{text}]" if is_bare_ipv6 else f"//{text}"
    try:
        name = urlsplit(url).hostname or ""
    except ValueError:
        return ""
    return name.removesuffix(".")


def _reaches_only_loopback(host: str) -> bool:
    try:
        addresses = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise OSError(f"cannot listen on {host!r:.80}: {error}") from None
    return all(_is_loopback(str(address[0])) for *_, address in addresses)


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
