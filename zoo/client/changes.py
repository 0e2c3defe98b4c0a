"""Calls that change the ranks, and with them what the caller knows about the ranks.

Ctrl-C may end the caller's wait at any point. The ranks therefore keep a receipt of each such call, from
which the caller learns whether the change was made, was never begun, or was left half made.
"""

from collections.abc import Callable
from typing import Any

from zoo.client.client import Client
from zoo.rank.changes import CallId, Receipt, receipt_for, with_receipt


def apply_change(
    client: Client,
    function: Callable[..., Any],
    *args: Any,
    record: Callable[[Any], object],
    recovers: bool = False,
) -> Any:
    """`client.call`, whose result goes to `record` if the ranks got to its end, even if the call then raises.

    `function` says by a `Refusal` that it has left the model sound. If anything else cuts it short, the
    model is closed, unless `function` itself `recovers` from that.
    """
    call_id = CallId()
    with client.uninterrupted():
        try:
            result = client.call(with_receipt, call_id, function, *args)
        except BaseException as error:
            receipt = _fetch_receipt(client, call_id)
            if receipt and receipt.is_finished:
                record(receipt.result)
            elif receipt and not recovers:
                reason = f"the model is closed, since {type(error).__name__} left a change half made"
                client.close(reason)
                error.add_note(reason)
            raise
        record(result)
    return result


def _fetch_receipt(client: Client, call_id: CallId) -> Receipt | None:
    if client.ranks.ended or client.is_closed:
        return None
    # A launched rank may be the only one that was interrupted, so it must not make a call.
    if runtime := client.local_runtime:
        return receipt_for(runtime, call_id)
    try:
        return client.call(receipt_for, call_id)
    except BaseException:
        client.close("the model is closed, since the end of a change is unknown")
        raise
