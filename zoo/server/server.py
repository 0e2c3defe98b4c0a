"""A server's life: listening from a thread, watching the ranks, and draining."""

import asyncio
import signal
import socket
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Self

import uvicorn

from zoo.server.access import Access
from zoo.server.app import make_app
from zoo.server.served_model import ServedModel
from zoo.server.service import Service

_PING_SECONDS = 1.0  # between looks at idle ranks
_TICK_SECONDS = 0.05
_LAST_WORD_SECONDS = 2.0  # for requests that are cut off to be told so
_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep a connection, so that they close it first
_BACKLOG = 2048


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise OSError(f"cannot listen on port {port} of {host}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


class Server:
    """What `model.serve` returns. It answers at `url` until it is closed."""

    def __init__(
        self,
        served: ServedModel,
        host: str,
        port: int,
        name: str,
        access: Access,
        max_queue: int,
        drain_seconds: float,
    ) -> None:
        self._served = served
        self._drain_seconds = drain_seconds
        self._service = Service(served, name, max_queue)
        config = uvicorn.Config(
            make_app(self._service, access),
            http="httptools",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        config.load()
        self._uvicorn = uvicorn.Server(config)
        self._closing = threading.Event()
        self._signals = 0
        listener = listen(host, port)
        address, self.port = listener.getsockname()[:2]
        if ":" in address:  # IPv6
            address = f"[{address}]"
        self.name = name
        self.url = f"http://{address}:{self.port}/v1"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, args=[listener], name="zoo-server", daemon=True)
        self._watcher = threading.Thread(target=self._watch, name="zoo-health", daemon=True)
        self._thread.start()
        self._watcher.start()

    def wait(self, on_ready: Callable[[], object] = lambda: None) -> None:
        """Serve until SIGTERM, Ctrl-C or `close`, and drain. Raises RuntimeError if the model has failed.

        `on_ready` is called once those signals would drain the server, and no longer end the process at once.
        """
        with ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGTERM, signal.SIGINT:
                    earlier_handler = signal.signal(number, self._note_signal)
                    restore.callback(signal.signal, number, earlier_handler)
            on_ready()
            while not (self._signals or self._served.failure) and self._thread.is_alive():
                time.sleep(2 * _TICK_SECONDS)
            if failure := self._served.failure:
                time.sleep(_LAST_WORD_SECONDS)  # for /health to be seen failing
            elif not self._signals and not self._closing.is_set():
                failure = "the server's thread has failed"
            self.close()
        failure = failure or self._served.failure
        if failure:
            raise RuntimeError(failure)

    def close(self) -> None:
        """Take no more requests, and let those in flight end, for up to `drain_seconds`. The model stays."""
        self._closing.set()
        self._uvicorn.should_exit = True
        deadline = time.monotonic() + self._drain_seconds
        try:
            while self._thread.is_alive() and time.monotonic() < deadline and self._signals < 2:
                self._thread.join(_TICK_SECONDS)
        finally:
            for ending in self._cancel_requests, self._drop_connections:
                with suppress(RuntimeError):  # the loop has closed
                    self._loop.call_soon_threadsafe(ending)
                self._thread.join(_LAST_WORD_SECONDS)
            self._service.close()
            self._watcher.join(_LAST_WORD_SECONDS)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<zoo server of {self.name!r} at {self.url}>"

    def _serve(self, listener: socket.socket) -> None:
        with listener, asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._uvicorn.serve([listener]))

    def _watch(self) -> None:
        while not self._closing.wait(_PING_SECONDS) and not self._served.failure:
            self._served.ping()

    def _note_signal(self, *_: object) -> None:
        self._signals += 1

    def _cancel_requests(self) -> None:
        for task in self._uvicorn.server_state.tasks:
            task.cancel()

    def _drop_connections(self) -> None:
        for connection in list(self._uvicorn.server_state.connections):
            connection.transport.abort()
