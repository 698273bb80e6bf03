"""Messages between ranks, over a CPU group, in memory that PyTorch's allocators do not own."""

import struct
from contextlib import suppress
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from .. import _core

INLINE_BYTES = 216
_FORMAT = struct.Struct(f"<BB??BIIQ{INLINE_BYTES}s")
LOST = 255


class Ballot(NamedTuple):
    meeting: int
    status: int = _core.OK
    suspect: bool = False
    undoable: bool = True
    wishes: int = 0
    program: int = 0
    layout: int = 0
    length: int = 0
    payload: bytes = b""


class Channel:
    """The first rank collects the ballots and sends them all back. Unlike a ring, that tells every
    rank which one has died, as soon as its connection closes."""

    def __init__(self, group: dist.ProcessGroup, timeout: timedelta) -> None:
        members = dist.get_process_group_ranks(group)
        self.rank, self.count = dist.get_rank(group), len(members)
        is_subgroup = self.count < dist.get_world_size()
        self._group = dist.new_group(
            members, timeout, backend="gloo", use_local_synchronization=is_subgroup
        )
        self._members = members
        self._bytes = bytearray(_FORMAT.size * self.count)
        self._table = torch.frombuffer(self._bytes, dtype=torch.uint8)
        self._rows = self._table.split(_FORMAT.size)

    def _write(self, rank: int, ballot: Ballot) -> None:
        _FORMAT.pack_into(self._bytes, rank * _FORMAT.size, *ballot)

    def _mark_lost(self, rank: int, error: RuntimeError) -> None:
        reason = b"it did not answer in time" if "imed out" in str(error) else b"it has exited"
        self._write(rank, Ballot(LOST, length=len(reason), payload=reason))

    def _relay(self) -> None:
        for rank in range(1, self.count):
            try:
                self._group.recv([self._rows[rank]], rank, 0).wait()
            except RuntimeError as error:
                self._mark_lost(rank, error)
        sends = []
        for rank in range(1, self.count):
            # A rank that is gone by now is found at the next meeting, when all can be told.
            with suppress(RuntimeError):
                sends.append(self._group.send([self._table], rank, 0))
        for send in sends:
            with suppress(RuntimeError):
                send.wait()

    def _ask(self) -> None:
        try:
            self._group.send([self._rows[self.rank]], 0, 0).wait()
            self._group.recv([self._table], 0, 0).wait()
        except RuntimeError as error:
            self._mark_lost(0, error)

    def exchange(self, own: Ballot) -> list[Ballot]:
        """Payloads come back cut to INLINE_BYTES."""
        self._write(self.rank, own)
        if self.rank == 0:
            self._relay()
        else:
            self._ask()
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
                dist.broadcast(carrier, self._members[rank], self._group)
                payloads[rank] = bytes(whole)
        return payloads
