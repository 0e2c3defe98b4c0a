"""A submitted request, as its caller holds it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager
from typing import Any

from zoo.client.client import Client
from zoo.client.generation.output import Delta, Output
from zoo.client.generation.tracker import TrackedRequest
from zoo.text.replies.reply import ReplyParser

_due: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}  # events that each loop has yet to set
_due_lock = threading.Lock()


class Request:
    """What `model.submit` returns. It runs whether or not anyone waits, and any thread or task may use it."""

    def __init__(self, client: Client, tracked: TrackedRequest) -> None:
        self._client = client
        self._tracked = tracked

    def done(self) -> bool:
        return self._tracked.done

    def abort(self) -> bool:
        """End the request with the tokens so far. Returns False if it had ended already."""
        return self._client.abort([self._tracked.request.id])

    def result(self, timeout: float | None = None) -> Output:
        """Wait for the request to end. After a `TimeoutError` it goes on running."""
        ended = threading.Event()
        with self._listening(ended.set, at_end=True):
            if not self.done():
                self._client.require_usable()
                if not ended.wait(timeout):
                    raise TimeoutError(f"the request did not end within {timeout} s")
        if self._tracked.call.error:
            raise self._tracked.call.error
        return self._tracked.builder.output

    def parser(self) -> ReplyParser:
        """For a conversation: a new parser that turns its deltas into content, reasoning and tool calls."""
        new_parser = self._tracked.builder.new_reply_parser
        if new_parser is None:
            raise ValueError("only the reply to a conversation can be parsed")
        return new_parser()

    def __iter__(self) -> Iterator[Delta]:
        """The request's deltas from its start, which add up to its result."""
        changed = threading.Event()
        with self._listening(changed.set):
            for delta in deltas(self._tracked):
                if delta:
                    yield delta
                else:
                    changed.wait()
                    changed.clear()

    async def __aiter__(self) -> AsyncIterator[Delta]:
        changed = asyncio.Event()
        loop = asyncio.get_running_loop()
        with self._listening(lambda: _set_soon(loop, changed)):
            for delta in deltas(self._tracked):
                if delta:
                    yield delta
                else:
                    await self._abort_if_cancelled(changed)
                    changed.clear()

    def __await__(self) -> Generator[Any, None, Output]:
        ended = asyncio.Event()
        loop = asyncio.get_running_loop()
        with self._listening(lambda: _set_soon(loop, ended), at_end=True):
            if not self.done():
                yield from self._abort_if_cancelled(ended).__await__()
        return self.result()

    def __repr__(self) -> str:
        builder = self._tracked.builder
        state = "failed" if self._tracked.call.error else builder.finish_reason or "unfinished"
        return f"<zoo request: {state}, {len(builder.token_ids)} tokens>"

    async def _abort_if_cancelled(self, event: asyncio.Event) -> None:
        try:
            await event.wait()
        except asyncio.CancelledError:
            self.abort()
            raise

    @contextmanager
    def _listening(self, on_change: Callable[[], object], at_end: bool = False) -> Iterator[None]:
        """Within the block, call `on_change` after each change to the request, or only `at_end`."""

        def listener() -> None:
            if self.done() or not at_end:
                on_change()

        self._tracked.listeners.add(listener)
        try:
            yield
        finally:
            self._tracked.listeners.discard(listener)


def deltas(tracked: TrackedRequest) -> Iterator[Delta | None]:
    """All of a request's deltas, with None wherever the reader must wait for a change."""
    tokens = characters = 0
    while True:
        error = tracked.call.error
        delta, ended = tracked.builder.since(tokens, characters)
        tokens += len(delta.token_ids)
        characters += len(delta.text)
        has_news = bool(delta.token_ids or delta.text)
        if has_news:
            yield delta
        if error:
            raise error
        if ended:
            return
        if not has_news:
            yield None


def _set_soon(loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
    """Set `event` from another thread.

    One step has news for many requests. Their loop is woken only once, since each waking is a system call.
    """
    with _due_lock:
        due = _due.setdefault(loop, [])
        due.append(event)
        if len(due) > 1:
            return
    try:
        loop.call_soon_threadsafe(_set_due, loop)
    except RuntimeError:  # the loop has closed
        _take_due(loop)


def _set_due(loop: asyncio.AbstractEventLoop) -> None:
    for event in _take_due(loop):
        event.set()


def _take_due(loop: asyncio.AbstractEventLoop) -> list[asyncio.Event]:
    with _due_lock:
        return _due.pop(loop, [])
