"""A call that changes a model leaves a receipt, which tells the caller after an exception how far it got."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from uuid import UUID, uuid4
from weakref import WeakKeyDictionary

from parallel.communicator import Refusal
from zoo.rank.runtime import Runtime


@dataclass(frozen=True)
class CallId:
    """Tells one call from every other."""

    number: UUID = field(default_factory=uuid4)

    def fingerprint(self) -> None:
        """Launched callers each make their own id, so it plays no part when their calls are compared."""


class Receipt(NamedTuple):
    call_id: CallId
    is_finished: bool
    result: Any = None


_latest_receipts: WeakKeyDictionary[Runtime, Receipt] = WeakKeyDictionary()


def with_receipt(runtime: Runtime, call_id: CallId, function: Callable[..., Any], *args: Any) -> Any:
    """Call `function(runtime, *args)`, and record that it began and that it finished."""
    _latest_receipts[runtime] = Receipt(call_id, is_finished=False)
    try:
        result = function(runtime, *args)
    except Refusal:
        del _latest_receipts[runtime]  # a refused call has changed nothing
        raise
    _latest_receipts[runtime] = Receipt(call_id, is_finished=True, result=result)
    return result


def receipt_for(runtime: Runtime, call_id: CallId) -> Receipt | None:
    """The call's receipt, or None if the call never began or was refused."""
    receipt = _latest_receipts.get(runtime)
    return receipt if receipt and receipt.call_id == call_id else None
