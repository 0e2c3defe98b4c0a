"""Makes torch.distributed's default group from torchrun's environment variables.

Left to itself, torch would listen on whatever the hostname resolves to, and its store on every interface.
"""

import ipaddress
import os
import socket
from datetime import timedelta

import torch.distributed as dist

from parallel.transport.network import LOOPBACK, choose_interface, gloo_listening_on, listen
from parallel.transport.store import StoreGroup


def make_default_group(timeout: float) -> None:
    """Join the other ranks, which have `timeout` seconds to come."""
    rank = int(os.environ["RANK"])
    size = int(os.environ["WORLD_SIZE"])
    if not 0 <= rank < size:
        raise ValueError(f"RANK is {rank}, but a WORLD_SIZE of {size} has the ranks 0 to {size - 1}")
    patience = timedelta(seconds=timeout)
    loopback_address = _as_loopback(os.environ["MASTER_ADDR"])
    has_torchrun_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"

    store: dist.Store
    if loopback_address is not None and rank == 0 and not has_torchrun_store:
        listener = listen(loopback_address, int(os.environ["MASTER_PORT"]))
        store = _serve_store(listener, size, patience)
    else:
        store, _, _ = next(dist.rendezvous("env://", timeout=patience))
    ranks = StoreGroup(store, "zoo-world", rank, size, timeout)
    interface = choose_interface(ranks)
    if loopback_address is None and not has_torchrun_store:
        store = _move_store(ranks, interface.address, patience)
    with gloo_listening_on(interface):
        group_store = dist.PrefixStore(f"{ranks.name}-group", store)
        dist.init_process_group("gloo", store=group_store, rank=rank, world_size=size, timeout=patience)


def _as_loopback(host: str) -> str | None:
    """The address of `host` if it means loopback on every host. A hostname may do so only on its own."""
    if host == "localhost":
        return LOOPBACK.address
    try:
        return host if ipaddress.ip_address(host).is_loopback else None
    except ValueError:
        return None


def _move_store(ranks: StoreGroup, address: str, patience: timedelta) -> dist.Store:
    """A store on rank 0's `address` alone. The first one could not know where the ranks would come from."""
    if ranks.rank == 0:
        listener = listen(address)
        ranks.all_gather(listener.getsockname()[:2])
        return _serve_store(listener, ranks.size, patience)
    store_address, port = ranks.all_gather(None)[0]
    return dist.TCPStore(store_address, port, ranks.size, timeout=patience)


def _serve_store(listener: socket.socket, size: int, patience: timedelta) -> dist.Store:
    """This returns once all ranks have connected."""
    address, port = listener.getsockname()[:2]
    return dist.TCPStore(
        address, port, size, is_master=True, timeout=patience, master_listen_fd=listener.detach()
    )
