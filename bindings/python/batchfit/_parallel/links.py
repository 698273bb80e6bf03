"""Connecting a group's ranks in a tree of sockets, by way of the group's store."""

import hmac
import marshal
import os
import secrets
import socket
import struct
import time
import weakref
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from .._errors import Error

FAN_OUT = 8

_TOKEN_BYTES = 16
_RANK = struct.Struct("<I")
_GREETING_SECONDS = 10
_SIOCGIFADDR = 0x8915
_OPEN: "weakref.WeakSet[Link]" = weakref.WeakSet()


def parent_of(rank: int) -> int:
    return (rank - 1) // FAN_OUT


def depth_of(rank: int) -> int:
    return rank and 1 + depth_of(parent_of(rank))


class Link:
    """To one other rank. Its methods raise OSError or EOFError once that is gone or late."""

    def __init__(self, rank: int, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.rank = rank
        self._connection, self._reader = connection, connection.makefile("rb")
        self.close = weakref.finalize(self, _close, self._reader, connection)
        _OPEN.add(self)

    def send(self, message: bytes, seconds: float) -> None:
        self._connection.settimeout(seconds)
        self._connection.sendall(message)

    def receive(self, deadline: float) -> Any:
        self._connection.settimeout(max(deadline - time.monotonic(), 0.001))
        return marshal.load(self._reader)


def _close(*files: Any) -> None:
    for file in files:
        file.close()


def _close_inherited() -> None:
    """A data loader's worker would keep them open after its rank has died."""
    for link in list(_OPEN):
        link.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def _find_store_host(store: Any) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def _find_chosen_address() -> str | None:
    """That of the interface which gloo has been told to use."""
    name = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    with suppress(OSError, ImportError), socket.socket() as probe:
        import fcntl

        answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("40s", name.encode()))
        return socket.inet_ntoa(answer[20:24])
    return None


def _find_address_towards(host: str | None) -> str | None:
    """None on the store's own machine, which every rank knows by a name of its own."""
    if host is None:
        return socket.gethostname()
    family, kind, _, _, place = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        probe.connect(place)  # It sends nothing.
        address: str = probe.getsockname()[0]
    return None if address == place[0] or address.startswith("127.") else address


def _listen(chosen: str | None) -> socket.socket:
    if chosen is None and socket.has_dualstack_ipv6():
        return socket.create_server(("", 0), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server((chosen or "", 0))


def _accept(listener: socket.socket, token: bytes, deadline: float) -> Link:
    """Only a process that can read the store knows the token."""
    while True:
        listener.settimeout(max(deadline - time.monotonic(), 0.001))
        connection, _ = listener.accept()
        connection.settimeout(_GREETING_SECONDS)
        with suppress(OSError, struct.error), connection.makefile("rb", 0) as reader:
            greeting = reader.read(_TOKEN_BYTES + _RANK.size)
            if hmac.compare_digest(greeting[:_TOKEN_BYTES], token):
                return Link(*_RANK.unpack(greeting[_TOKEN_BYTES:]), connection)  # type: ignore[call-arg]
        connection.close()


def _accept_children(store: Any, rank: int, count: int, seconds: float) -> list[Link]:
    chosen, token = _find_chosen_address(), secrets.token_bytes(_TOKEN_BYTES)
    address = chosen or _find_address_towards(_find_store_host(store))
    with _listen(chosen) as listener:
        store.set(str(rank), marshal.dumps((address, listener.getsockname()[1], token)))
        deadline = time.monotonic() + seconds
        children = [_accept(listener, token, deadline) for _ in range(count)]
    store.delete_key(str(rank))
    return children


def _call_parent(store: Any, rank: int, seconds: float) -> Link:
    address, port, token = marshal.loads(store.get(str(parent_of(rank))))
    host = "localhost" if address == socket.gethostname() else address or _find_store_host(store)
    connection = socket.create_connection((host, port), seconds)
    connection.sendall(token + _RANK.pack(rank))
    return Link(parent_of(rank), connection)


def connect(group: Any, seconds: float) -> tuple[Link | None, list[Link]]:
    """Gives this rank's parent and children. Every rank of the group calls it."""
    c10d: Any = dist.distributed_c10d
    store = c10d.PrefixStore("batchfit", c10d._get_process_group_store(group))
    rank = group.rank()
    count = len(range(rank * FAN_OUT + 1, group.size())[:FAN_OUT])
    try:
        children = _accept_children(store, rank, count, seconds) if count else []
        return _call_parent(store, rank, seconds) if rank else None, children
    except OSError as error:
        raise Error(
            f"the ranks cannot reach each other ({error}). Every rank must make the tuner; on "
            "several machines, GLOO_SOCKET_IFNAME names the network to use"
        ) from error
