"""Ballots between ranks. They take no memory of PyTorch's, and never wait for a device."""

import marshal
import time
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist

from .. import _core
from .links import Link, connect, depth_of

LOST = 255
# For each level of the tree, so that the rank next to a silent one is the first to give up on it.
_GRACE_SECONDS = 1


class Ballot(NamedTuple):
    sync_point: int
    status: int = _core.OK
    suspect: bool = False
    undoable: bool = True
    wishes: int = 0
    program: int = 0
    layout: int = 0
    payload: Any = b""


Tally = dict[Ballot, int]
"""Each different ballot, with a bit for each rank that has cast it."""


def first_rank_in(ranks: int) -> int:
    return (ranks & -ranks).bit_length() - 1


def _timeout_of(group: Any) -> float:
    try:
        timeout = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        timeout = dist.default_pg_timeout
    return float(timeout.total_seconds())


def _receive(link: Link, deadline: float) -> dict[Any, int]:
    try:
        found: dict[Any, int] = link.receive(deadline)
    except (OSError, EOFError) as error:
        is_late = isinstance(error, TimeoutError)
        reason = b"it did not answer in time" if is_late else b"it has exited"
        return {tuple(Ballot(LOST, payload=reason)): 1 << link.rank}
    return found


class Channel:
    """Ballots go up a tree and their tally comes down, so that no rank talks to more than nine
    others. Equal ballots travel as one.

    Attributes:
        lasting_verdict: Once contact is lost.
    """

    def __init__(self, group: Any) -> None:
        self.rank, self.count = group.rank(), group.size()
        self.timeout = _timeout_of(group)
        self.lasting_verdict: Tally | None = None
        self._parent, self._children = connect(group, self.timeout)
        height, depth = depth_of(self.count - 1), depth_of(self.rank)
        self._graces = _GRACE_SECONDS * (height - depth - 1), _GRACE_SECONDS * (height + depth)

    def exchange(self, own: Ballot, extra_seconds: float) -> Tally:
        seconds = self.timeout + extra_seconds
        deadline = time.monotonic() + seconds
        tally: dict[Any, int] = {(int(own.sync_point), *own[1:]): 1 << self.rank}
        for child in self._children:
            for ballot, ranks in _receive(child, deadline + self._graces[0]).items():
                tally[ballot] = tally.get(ballot, 0) | ranks
        if self._parent is not None:
            with suppress(OSError):
                self._parent.send(marshal.dumps(tally), seconds)
            tally = _receive(self._parent, deadline + self._graces[1])
        message = marshal.dumps(tally) if self._children else b""
        for child in self._children:
            # A rank that is gone by now is found at the next sync point, when all can be told.
            with suppress(OSError):
                child.send(message, seconds)
        return {Ballot._make(ballot): ranks for ballot, ranks in tally.items()}


_CHANNELS: WeakKeyDictionary[Any, Channel] = WeakKeyDictionary()


def channel_for(group: Any) -> Channel:
    """Tuners share it, since it holds sockets. Making it is collective."""
    if group not in _CHANNELS:
        _CHANNELS[group] = Channel(group)
    return _CHANNELS[group]
