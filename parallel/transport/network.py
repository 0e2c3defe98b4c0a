"""Chooses the network interface on which a rank listens.

The hostname is no guide: on one host it may name a public address, and Debian resolves it to 127.0.1.1.
"""

import ipaddress
import os
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from parallel.transport.store import StoreGroup

_INTERFACE_VARIABLE = "GLOO_SOCKET_IFNAME"
_ANY_PORT = 9  # a route is looked up for an address and a port, but the port makes no difference
_variable_lock = threading.Lock()


class Interface(NamedTuple):
    name: str  # as Gloo takes it, so this may list several, with commas between them
    address: str


LOOPBACK = Interface("lo", "127.0.0.1")


def network_identity() -> str:
    """A text that is equal for processes that reach each other on loopback."""
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id} {os.readlink('/proc/self/ns/net')}"


def choose_interface(ranks: StoreGroup) -> Interface:
    """Loopback if all ranks are on one host, and otherwise the interface that leads to the other hosts.

    All ranks must call this together.
    """
    network = network_identity()
    networks = ranks.all_gather(network)
    if set(networks) == {network}:
        return LOOPBACK

    address = _address_towards(_store_host(ranks.store))
    addresses = ranks.all_gather(address)
    if chosen_name := os.environ.get(_INTERFACE_VARIABLE):
        return _interface_named(chosen_name)
    # The store's own host may reach it on loopback, and then looks for the way to one of the others.
    for other_network, other_address in zip(networks, addresses, strict=True):
        if address is None and other_address is not None and other_network != network:
            address = _address_towards(other_address)
    for interface in _interfaces():
        if interface.address == address:
            return interface
    raise ValueError(
        f"rank {ranks.rank} cannot tell which network interface leads to the other hosts; "
        f"set {_INTERFACE_VARIABLE} to one of {_interface_names()}"
    )


@contextmanager
def gloo_listening_on(interface: Interface) -> Iterator[None]:
    """Gloo groups that are made in the block use `interface`. torch takes it only from the environment."""
    with _variable_lock:
        original = os.environ.get(_INTERFACE_VARIABLE)
        os.environ[_INTERFACE_VARIABLE] = interface.name
        try:
            yield
        finally:
            if original is None:
                del os.environ[_INTERFACE_VARIABLE]
            else:
                os.environ[_INTERFACE_VARIABLE] = original


def listen(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def _store_host(store: dist.Store) -> str:
    """The name by which this process reached the store. For a store in a file, the hostname."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else socket.gethostname()


def _address_towards(host: str) -> str | None:
    """This host's address on the route to `host`, or None if there is no route but loopback."""
    try:
        candidates = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
    except socket.gaierror:
        return None
    for family, kind, _, _, target in sorted(candidates):  # IPv4 comes first, as it does for Gloo
        # Connecting a datagram socket looks up the route, and sends nothing.
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            address = probe.getsockname()[0]
            if not ipaddress.ip_address(address).is_loopback:
                return address
    return None


def _interface_named(names: str) -> Interface:
    first_name = names.partition(",")[0]
    for interface in _interfaces():
        if interface.name == first_name:
            return Interface(names, interface.address)
    raise ValueError(
        f"{_INTERFACE_VARIABLE} is {names!r}, but this host has addresses only on {_interface_names()}"
    )


def _interface_names() -> str:
    return ", ".join(sorted({interface.name for interface in _interfaces()}))


def _interfaces() -> Iterator[Interface]:
    import psutil  # a host that runs only on GPUs may lack it

    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if entry.family in (socket.AF_INET, socket.AF_INET6):
                yield Interface(name, entry.address)
