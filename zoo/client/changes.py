"""Calls that change the ranks, and with them what the caller knows about the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from zoo.client.handle import Handle
from zoo.core.interrupts import HeldSignals
from zoo.rank.changes import CallId, Receipt, receipt_for, with_receipt


class Changing(Handle):
    @contextmanager
    def _alone(self) -> Iterator[None]:
        """Neither another thread's call nor a signal handler comes between the calls in the block."""
        with HeldSignals(), self._client.turn():
            yield

    def _change(
        self,
        function: Callable[..., Any],
        *args: Any,
        record: Callable[[Any], object],
        recovers: bool = False,
    ) -> Any:
        """`_call`, whose result goes to `record` if the ranks got to its end, even if the call then raises.

        `function` says by a `Refusal` that it has left the model sound. If anything else cuts it short, the
        model is closed, unless `function` itself `recovers` from that.
        """
        call_id = CallId()
        with self._alone():
            try:
                result = self._call(with_receipt, call_id, function, *args)
            except BaseException as error:
                receipt = self._receipt(call_id)
                if receipt and receipt.is_finished:
                    record(receipt.result)
                elif receipt and not recovers:
                    reason = f"the model is closed, since {type(error).__name__} left a change half made"
                    self._client.close(self._free, reason)
                    error.add_note(reason)
                raise
            record(result)
        return result

    def _receipt(self, call_id: CallId) -> Receipt | None:
        ranks = self._loaded.ranks
        if ranks.ended or self._client.closed:
            return None
        # A launched rank may be the only one that was interrupted, so it must not make a call.
        if ranks.local:
            return receipt_for(ranks.local.state[self._loaded.key], call_id)
        try:
            return self._call(receipt_for, call_id)
        except BaseException:
            self._client.close(self._free, "the model is closed, since the end of a change is unknown")
            raise
