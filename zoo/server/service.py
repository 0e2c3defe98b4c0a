"""What all requests to one server share."""

import logging
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakKeyDictionary

from zoo.client.client import QueueFull
from zoo.client.generation.captures import never_capture_on_this_thread
from zoo.client.prompt_formats import PromptFormat
from zoo.core.terminal import printable
from zoo.server.errors import ApiError
from zoo.server.metrics import Metrics
from zoo.server.served_model import ServedModel
from zoo.server.token_texts import TokenTexts

_PREPARING_THREADS = 4  # so that one long prompt or large image holds up no other
_log = logging.getLogger("zoo.server")


class Service:
    def __init__(self, served: ServedModel, name: str, max_queue: int) -> None:
        self.served = served
        self.name = name
        self.max_queue = max_queue
        self.created = int(time.time())
        self._texts: WeakKeyDictionary[PromptFormat, TokenTexts] = WeakKeyDictionary()
        self.texts(served)  # a damaged tokenizer is found before the first request
        self.queued = 0  # only the event loop changes it
        self.metrics = Metrics(served.stats)
        self.metrics.queue.set_function(lambda: self.queued)
        # Calls that wait for the ranks share one thread, since the ranks take one call at a time anyway.
        self.scoring = ThreadPoolExecutor(1, "zoo-scoring")
        self.preparing = ThreadPoolExecutor(_PREPARING_THREADS, "zoo-preparing", never_capture_on_this_thread)

    def texts(self, served: ServedModel) -> TokenTexts:
        """How the model or the adapter spells its tokens. The first call for each reads its tokenizer."""
        if served.prompt_format not in self._texts:
            self._texts[served.prompt_format] = TokenTexts(served.tokenizer)
        return self._texts[served.prompt_format]

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys([self.name, *self.served.adapter_names]))

    def adapter(self, name: str) -> str | None:
        """The adapter that a request's `model` names, if it is not the model itself."""
        if name and name not in self.names:
            message = f"there is no model {name!r:.80} here, only {', '.join(map(repr, self.names))}"
            raise ApiError(404, message, "model", "model_not_found")
        return name if name and name != self.name else None

    def require_health(self) -> None:
        if failure := self.served.failure:
            raise ApiError(503, failure)

    def take_places(self, count: int) -> None:
        if self.queued + count > self.max_queue:
            raise ApiError(429, f"the queue of {self.max_queue} is full; try again soon", code="queue_full")
        self.queued += count

    def explain(self, error: Exception) -> ApiError:
        """The answer for a request that met `error`."""
        if isinstance(error, ApiError):
            return error
        if isinstance(error, QueueFull):
            return ApiError(429, str(error), code="queue_full")
        if isinstance(error, ValueError):
            return ApiError(400, str(error))
        if self.served.failure:
            return ApiError(503, str(error))
        _log.error("a request failed\n%s", printable("".join(traceback.format_exception(error))))
        return ApiError(500, f"{type(error).__name__}: {error}")

    def close(self) -> None:
        for pool in self.scoring, self.preparing:
            pool.shutdown(wait=False, cancel_futures=True)
