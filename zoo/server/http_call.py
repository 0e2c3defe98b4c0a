"""One HTTP request, from its body to the end of its answer."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from zoo.client.generation.request import Request
from zoo.server import limits
from zoo.server.bodies import Body
from zoo.server.errors import ApiError
from zoo.server.service import Service
from zoo.server.token_texts import TokenTexts

Result = TypeVar("Result")
AnyBody = TypeVar("AnyBody", bound=Body)

to_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode
_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_CLIENT_LEFT = 499  # as nginx counts it


class HttpCall(Response):
    """Runs `handler` until it has answered or the client has left, and then aborts what it submitted."""

    def __init__(self, service: Service, handler: Callable[["HttpCall"], Awaitable[None]]) -> None:
        super().__init__()
        self.service = service
        self.arrival = time.monotonic()
        self._handler = handler
        self.served = service.served  # once the body is read, under the adapter that it names
        self._data = b""
        self._requests: list[Request] = []
        self._places = 0
        self._status = _CLIENT_LEFT
        self._streams = False
        self._ended = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        service = self.service
        try:
            service.require_health()
            self.take_places(1)
            if await self._receive_body(Headers(scope=scope), receive):
                await self._answer_unless_left(receive)
        except asyncio.CancelledError:  # the time to drain is up
            await self._fail(ApiError(503, "the server stopped before the request ended"))
        except Exception as error:
            await self._fail(service.explain(error))
        finally:
            self._ended = True
            service.queued -= self._places
            for request in self._requests:
                if not request.done():
                    request.abort()
            service.metrics.answers.labels(scope["path"], self._status).inc()
            service.metrics.seconds.labels(scope["path"]).observe(time.monotonic() - self.arrival)

    async def read(self, kind: type[AnyBody]) -> AnyBody:
        data = self._data
        self._data = b""  # the bytes may be many, and the answer may take long
        body = await self.prepare(kind.read, data)
        self.served = self.service.served.with_adapter(self.service.adapter(body.model))
        return body

    @property
    def model_name(self) -> str:
        return self.served.adapter or self.service.name

    @property
    def texts(self) -> TokenTexts:
        return self.service.texts(self.served)

    def take_places(self, total: int) -> None:
        """Hold `total` places in the queue: one for each output."""
        limits.require_at_most(total, self.service.max_queue, "outputs", "n")
        self.service.take_places(total - self._places)
        self._places = total

    def prepare(self, work: Callable[..., Result], *args: Any) -> Awaitable[Result]:
        """Parse, tokenise or format, off the event loop."""
        return asyncio.wrap_future(self.service.preparing.submit(work, *args))

    def score(self, work: Callable[..., Result], *args: Any) -> Awaitable[Result]:
        """Make a call that waits for the ranks."""
        return asyncio.wrap_future(self.service.scoring.submit(work, *args))

    def submit(self, prompt: Any, options: Mapping[str, Any]) -> Request:
        """Called through `prepare`, whose thread may go on after the client has left."""
        request = self.served.submit(prompt, options)
        self._requests.append(request)
        if self._ended:
            request.abort()
            raise ApiError(_CLIENT_LEFT, "the client has left")
        return request

    async def answer(self, text: str, status: int = 200, headers: Mapping[str, str] | None = None) -> None:
        """`text` is ASCII, as `to_json` makes it."""
        content_headers = {"content-type": "application/json", "content-length": str(len(text))}
        await self._start(status, content_headers | dict(headers or {}))
        self._status = status
        await self._send({"type": "http.response.body", "body": text.encode()})

    async def start_stream(self) -> None:
        await self._start(200, _STREAM_HEADERS)
        self._streams = True

    def event(self, text: str) -> Awaitable[None]:
        """Waits while the client's buffers are full."""
        return self._send(
            {"type": "http.response.body", "body": f"data: {text}\n\n".encode(), "more_body": True}
        )

    async def end_stream(self, status: int = 200) -> None:
        self._status = status
        await self._send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": encoded})

    async def _fail(self, error: ApiError) -> None:
        if self._status != _CLIENT_LEFT:  # it has had its answer
            return
        if self._streams:
            await self.event(to_json(error.body))
            await self.end_stream(error.status)
        else:
            await self.answer(to_json(error.body), error.status, error.headers)

    async def _receive_body(self, headers: Headers, receive: Receive) -> bool:
        """False if the client left first."""
        # A web page can send other types to a server on loopback without asking its leave.
        if headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise ApiError(415, "the Content-Type must be application/json")
        limits.require_at_most(int(headers.get("content-length", 0)), limits.BODY_BYTES, "bytes", None)
        data = bytearray()
        try:
            async with asyncio.timeout(limits.BODY_SECONDS):
                while (message := await receive())["type"] == "http.request":
                    data += message.get("body", b"")
                    limits.require_at_most(len(data), limits.BODY_BYTES, "bytes or more", None)
                    if not message.get("more_body"):
                        self._data = bytes(data)
                        return True
        except TimeoutError:
            raise ApiError(408, f"the body did not arrive within {limits.BODY_SECONDS:g} s") from None
        return False

    async def _answer_unless_left(self, receive: Receive) -> None:
        async def departure() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering = asyncio.ensure_future(self._handler(self))
        leaving = asyncio.ensure_future(departure())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            answering.cancel()
            leaving.cancel()
