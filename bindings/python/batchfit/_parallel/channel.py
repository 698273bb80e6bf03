"""Messages between ranks, over a CPU group, in memory that PyTorch's allocators do not own."""

import struct
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .. import _core

INLINE_BYTES = 216
_FORMAT = struct.Struct(f"<BB??BIIQ{INLINE_BYTES}s")
LOST = 255


class Ballot(NamedTuple):
    sync_point: int
    status: int = _core.OK
    suspect: bool = False
    undoable: bool = True
    wishes: int = 0
    program: int = 0
    layout: int = 0
    length: int = 0
    payload: bytes = b""


def _timeout_of(group: Any) -> timedelta:
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return dist.default_pg_timeout
    return timeout


class Channel:
    """The first rank collects the ballots and sends them all back. Unlike a ring, that tells every
    rank which one has died, as soon as its connection closes."""

    def __init__(self, group: Any) -> None:
        self.rank, self.count = group.rank(), group.size()
        self.timeout = _timeout_of(group)
        # new_group would need every process of the job, or the same history of groups on each.
        c10d: Any = dist.distributed_c10d
        store = c10d.PrefixStore("batchfit", c10d._get_process_group_store(group))
        self._group: Any = dist.ProcessGroupGloo(store, self.rank, self.count, self.timeout)
        self.lasting_verdict: list[Ballot] | None = None
        """Once contact is lost."""
        self._bytes = bytearray(_FORMAT.size * self.count)
        self._table = torch.frombuffer(self._bytes, dtype=torch.uint8)
        self._rows = self._table.split(_FORMAT.size)
        self._under_way: list[Any] = []

    def _write(self, rank: int, ballot: Ballot) -> None:
        _FORMAT.pack_into(self._bytes, rank * _FORMAT.size, *ballot)

    def _mark_lost(self, rank: int, error: RuntimeError) -> None:
        reason = b"it did not answer in time" if "imed out" in str(error) else b"it has exited"
        self._write(rank, Ballot(LOST, length=len(reason), payload=reason))

    def _keep(self, work: Any) -> Any:
        """gloo spins on a message whose work is gone, as it would be after Ctrl-C."""
        self._under_way.append(work)
        return work

    def _relay(self, patience: timedelta) -> None:
        for rank in range(1, self.count):
            try:
                self._keep(self._group.recv([self._rows[rank]], rank, 0)).wait(patience)
            except RuntimeError as error:
                self._mark_lost(rank, error)
        sends = []
        for rank in range(1, self.count):
            # A rank that is gone by now is found at the next sync point, when all can be told.
            with suppress(RuntimeError):
                sends.append(self._keep(self._group.send([self._table], rank, 0)))
        for send in sends:
            with suppress(RuntimeError):
                send.wait(patience)

    def _ask(self, patience: timedelta) -> None:
        try:
            # gloo sends nothing until the receiver has asked, so asking first saves a round trip.
            answer = self._keep(self._group.recv([self._table], 0, 0))
            self._keep(self._group.send([self._rows[self.rank]], 0, 0)).wait(patience)
            answer.wait(patience)
        except RuntimeError as error:
            self._mark_lost(0, error)

    def exchange(self, own: Ballot, extra_time: timedelta) -> list[Ballot]:
        """Payloads come back cut to INLINE_BYTES."""
        self._write(self.rank, own)
        if self.rank == 0:
            self._relay(self.timeout + extra_time)
        else:
            self._ask(self.timeout + extra_time)
        self._under_way.clear()
        return [
            Ballot._make((*row[:-1], row[-1][: row[-2]]))
            for row in _FORMAT.iter_unpack(self._bytes)
        ]

    def complete(self, ballots: list[Ballot], own_payload: bytes) -> list[bytes]:
        """The whole payloads. Every rank calls it, or none."""
        payloads = [ballot.payload for ballot in ballots]
        for rank, ballot in enumerate(ballots):
            if ballot.length > INLINE_BYTES:
                whole = bytearray(own_payload if rank == self.rank else ballot.length)
                carrier = torch.frombuffer(whole, dtype=torch.uint8)
                self._group.broadcast(carrier, rank).wait()
                payloads[rank] = bytes(whole)
        return payloads


_CHANNELS: WeakKeyDictionary[Any, Channel] = WeakKeyDictionary()


def channel_for(group: Any) -> Channel:
    """Tuners share it, since it holds sockets and threads. Making it is collective."""
    if group not in _CHANNELS:
        _CHANNELS[group] = Channel(group)
    return _CHANNELS[group]
