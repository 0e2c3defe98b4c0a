"""Two hosts made of network namespaces, for benchmarks and tests. Making them needs root."""

import fcntl
import os
import secrets
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple, Self

import psutil

_PIPE_BYTES = 1 << 20  # Linux's usual limit, which holds 256 packets


def ip(*arguments: str) -> None:
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


def kill_tree(process: subprocess.Popen[Any]) -> None:
    """SIGKILL a `Popen` and its descendants, all stopped first so that none sees another die."""
    if process.poll() is None:
        root = psutil.Process(process.pid)
        family = [root, *root.children(recursive=True)]
        for act in psutil.Process.suspend, psutil.Process.kill:
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    act(member)
    process.wait()


class Namespaces:
    """Hosts 0 and 1, which one virtual cable joins to each other and to nothing else.

    With `delay_ms`, the cable goes through vde's `wirefilter`, which holds each packet for that long. Not
    every kernel has netem.
    """

    ADDRESSES = ("192.0.2.1", "192.0.2.2")
    PORT = "29500"

    def __init__(self, delay_ms: int | None = None) -> None:
        token = secrets.token_hex(4)
        self.names = [f"zoo-{token}-{host}" for host in range(2)]
        self._delay_ms = delay_ms
        self._cable: list[subprocess.Popen[bytes]] = []
        self._processes: list[list[subprocess.Popen[str]]] = [[], []]

    def __enter__(self) -> Self:
        try:
            self._create()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for host in range(2):
            self.kill(host)
            for process in self._processes[host]:
                process.__exit__(None, None, None)  # which closes its pipes
        for part in self._cable:
            kill_tree(part)
        for name in self.names:
            with suppress(subprocess.CalledProcessError):
                ip("netns", "delete", name)

    def start(self, host: int, *command: Any, env: Mapping[str, str]) -> subprocess.Popen[str]:
        """Start a program on `host`. Its output and errors are text on the result's `stdout`."""
        process = subprocess.Popen(
            [*self._on(host), *map(str, command)],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._processes[host].append(process)
        return process

    def variables(self, rank: int, size: int) -> dict[str, str]:
        """What torchrun would put in the environment of `rank`."""
        master = {"MASTER_ADDR": self.ADDRESSES[0], "MASTER_PORT": self.PORT}
        return master | {"RANK": str(rank), "WORLD_SIZE": str(size)}

    def cut_link(self) -> None:
        ip("-n", self.names[1], "link", "set", "eth0", "down")

    def kill(self, host: int) -> None:
        for process in self._processes[host]:
            kill_tree(process)

    def _on(self, host: int) -> list[str]:
        return ["ip", "netns", "exec", self.names[host]]

    def _create(self) -> None:
        first, second = self.names
        for name in self.names:
            ip("netns", "add", name)
        if self._delay_ms is None:
            ip("-n", first, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        else:
            self._lay_slow_cable()
        for name, address in zip(self.names, self.ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "eth0")
            ip("-n", name, "link", "set", "eth0", "up")
            ip("-n", name, "link", "set", "lo", "up")

    def _lay_slow_cable(self) -> None:
        for name in self.names:
            ip("-n", name, "tuntap", "add", "eth0", "mode", "tap")
        with ExitStack() as stack:
            from_hosts = [_packet_pipe(stack) for _ in range(2)]
            to_hosts = [_packet_pipe(stack) for _ in range(2)]
            # The way back drops what it has no room for, or a plug and the filter could wait for each other.
            os.set_blocking(from_hosts[1].writer, False)
            os.set_blocking(to_hosts[0].writer, False)
            for host in range(2):
                plug = [*self._on(host), "vde_plug", "tap://eth0"]
                self._add_to_cable(plug, stdin=to_hosts[host].reader, stdout=from_hosts[host].writer)
            second_side = {"ALTERNATE_STDIN": from_hosts[1].reader, "ALTERNATE_STDOUT": to_hosts[1].writer}
            self._add_to_cable(
                ["wirefilter", "--delay", str(self._delay_ms)],
                stdin=from_hosts[0].reader,
                stdout=to_hosts[0].writer,
                pass_fds=second_side.values(),
                env=os.environ | {name: str(descriptor) for name, descriptor in second_side.items()},
            )

    def _add_to_cable(self, command: list[str], **options: Any) -> None:
        # A real cable takes no turns on the ranks' cores, so this one comes before them.
        process = subprocess.Popen(["nice", "-n", "-20", *command], stderr=subprocess.DEVNULL, **options)
        self._cable.append(process)


class _Pipe(NamedTuple):
    reader: int
    writer: int


def _packet_pipe(stack: ExitStack) -> _Pipe:
    """A pipe that keeps packets apart, and is open until `stack` closes.

    Over the plain pipes of vde's `dpipe`, wirefilter may garble a packet that it reads in two pieces.
    """
    pipe = _Pipe(*os.pipe2(os.O_DIRECT | os.O_CLOEXEC))
    for descriptor in pipe:
        stack.callback(os.close, descriptor)
    fcntl.fcntl(pipe.writer, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return pipe
