"""Keeps the ranks in step. Each casts one ballot at every sync point.

A rank that has failed casts its vote at whichever point the others have come to, and that ends
their part too. In lockstep, a rank that has had a fault casts its next proposal there instead. The
others are then outrun: they roll back and propose too, while it casts the same again."""

import enum
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import _core
from .._errors import OptionError, Overruled, summarise
from .channel import LOST, Ballot, Channel, Tally, first_rank_in
from .links import parent_of

Vote = tuple[int, bool, bool]
"""Status, suspect and undoable."""


class SyncPoint(enum.IntEnum):
    START = enum.auto()
    PROPOSAL = enum.auto()
    WEIGHTS = enum.auto()
    PASSES = enum.auto()
    COLLECTIVE = enum.auto()
    EMBEDDINGS = enum.auto()
    EXCHANGE = enum.auto()
    OVERLAP = enum.auto()
    LAYOUT = enum.auto()
    ALIGNED = enum.auto()
    READY = enum.auto()
    VOTE = enum.auto()


_OTHER_CALL = b"it has another model, or has come to another call of the tuner"
_NAMES = {SyncPoint.EXCHANGE: "tuner.exchange", SyncPoint.READY: "the optimizer's step"}


def _name_place(ballot: Ballot) -> str:
    if ballot.sync_point == SyncPoint.COLLECTIVE:
        return str(ballot.payload)
    return _NAMES.get(SyncPoint(ballot.sync_point), "the end of its forward, backward or update")


def _are_together(left: Ballot, right: Ballot) -> bool:
    """New embeddings may meet votes, whose ranks then compute theirs again."""
    points = {left.sync_point, right.sync_point}
    if points == {SyncPoint.COLLECTIVE}:
        return bool(left.payload == right.payload)
    is_mixable = SyncPoint.PROPOSAL in points or points == {SyncPoint.EMBEDDINGS, SyncPoint.VOTE}
    return len(points) == 1 or is_mixable


def _has_proposal(tally: Tally) -> bool:
    return any(ballot.sync_point == SyncPoint.PROPOSAL for ballot in tally)


def _is_passing(tally: Tally) -> bool:
    """Whether some rank goes on from here without the others, which must then cast again."""
    points = {ballot.sync_point for ballot in tally}
    return SyncPoint.OVERLAP in points and LOST not in points


def _has_failure(tally: Tally) -> bool:
    return any(ballot.status for ballot in tally)


class SyncPoints:
    """
    Attributes:
        program: Stands for the model and the kind of call, which must be the same on all ranks.
        is_outrun: Until this rank proposes its next attempt.
        runs_slices: Whether ranks that part ways may do so only because the batch is cut.
        obstacle: Where they have done so in this call.
        before_ballot: Completes collectives in which other ranks may be waiting for this one.
    """

    def __init__(self, channel: Channel, max_wait_seconds: Callable[[], float]) -> None:
        self._channel = channel
        self._max_wait_seconds = max_wait_seconds
        self.rank, self.count = channel.rank, channel.count
        self.program = 0
        self.before_ballot: Callable[[], None] = lambda: None
        self._begin_call()

    def _begin_call(self) -> None:
        self.reasons: dict[int, str] = {}
        self._verdict: Tally | None = None
        self.is_outrun = self.runs_slices = False
        self.obstacle: str | None = None

    @property
    def is_overruled(self) -> bool:
        return self.is_outrun or self._verdict is not None

    def by_rank(self, tally: Tally) -> list[Ballot]:
        ballots = [Ballot(SyncPoint.VOTE)] * self.count
        for ballot, ranks in tally.items():
            while ranks:
                ballots[first_rank_in(ranks)] = ballot
                ranks &= ranks - 1
        return ballots

    @staticmethod
    def _blame(rank: int, reason: bytes) -> Tally:
        return {Ballot(SyncPoint.VOTE, _core.FAILED, payload=reason): 1 << rank}

    def _judge_strays(self, own: Ballot, tally: Tally) -> Tally:
        for other, ranks in tally.items():
            if other.program != own.program:
                return self._blame(first_rank_in(ranks), _OTHER_CALL)
        stray = next((other for other in tally if not _are_together(own, other)), None)
        if stray is None or _has_proposal(tally):
            return tally
        rank = first_rank_in(tally[stray])
        if SyncPoint.COLLECTIVE not in (own.sync_point, stray.sync_point) and not self.runs_slices:
            return self._blame(rank, _OTHER_CALL)
        reason = (
            f"rank {rank} has come to {_name_place(stray)}, and rank {self.rank} to "
            f"{_name_place(own)}"
        )
        if not self.runs_slices or self.obstacle is not None:
            return self._blame(rank, reason.encode())
        self.obstacle = reason
        return {Ballot(SyncPoint.PROPOSAL): 1 << rank}

    def _cast(self, own: Ballot) -> Tally:
        self.before_ballot()
        channel = self._channel
        if channel.lasting_verdict is not None:
            return channel.lasting_verdict
        # An exchange that Ctrl-C cuts short leaves a message under way.
        channel.lasting_verdict = self._blame(
            (self.rank + 1) % self.count, b"an exchange with it was cut short"
        )
        # The attempts between waits take time too.
        extra_seconds = 2 * self._max_wait_seconds()
        tally = channel.exchange(own, extra_seconds)
        while own.sync_point != SyncPoint.OVERLAP and _is_passing(tally):
            tally = channel.exchange(own, extra_seconds)
        for other, ranks in tally.items():
            if other.sync_point == LOST:
                lost, reason = first_rank_in(ranks), other.payload
                if lost == self.rank:
                    lost, reason = parent_of(lost), b"it has stopped waiting for this rank"
                channel.lasting_verdict = self._blame(lost, b"contact is lost: " + reason)
                return channel.lasting_verdict
        channel.lasting_verdict = None
        if len(tally) == 1 or _has_failure(tally) or own.sync_point == SyncPoint.OVERLAP:
            return tally
        return self._judge_strays(own, tally)

    def _hold(self, own: Ballot) -> Tally:
        tally = self._cast(own)
        if not own.status and not _has_failure(tally):
            return tally
        # A verdict that was made up in place of the others' ballots must not hide this rank's.
        tally = {**tally, own: tally.get(own, 0) | 1 << self.rank}
        for ballot, ranks in tally.items():
            if ballot.status and ballot.payload:
                self.reasons[first_rank_in(ranks)] = ballot.payload.decode(errors="replace")
        return tally

    def attend(self, sync_point: SyncPoint, payload: Any, undoable: bool = True) -> Tally:
        """Inside an action. It returns if all ranks are there, and else raises Overruled."""
        own = Ballot(sync_point, _core.OK, False, undoable, 0, self.program, 0, payload)
        while not self.is_overruled:
            tally = self._hold(own)
            if _has_failure(tally):
                self._verdict = tally
            elif all(ballot.sync_point == sync_point for ballot in tally):
                return tally
            else:
                self.is_outrun = _has_proposal(tally)
        raise Overruled(self.reasons)

    def meet(self, sync_point: SyncPoint, payload: Any = b"") -> list[Any]:
        """The same, and it gives each rank's payload: bytes, a number or a tuple of such."""
        return [ballot.payload for ballot in self.by_rank(self.attend(sync_point, payload))]

    def agree_to_overlap(self, is_willing: bool) -> bool:
        """Unlike other sync points, the other ranks need not come to this one."""
        own = Ballot(SyncPoint.OVERLAP, program=self.program, payload=is_willing)
        return not self.is_overruled and list(self._cast(own)) == [own] and is_willing

    def start(self, fingerprint: int) -> None:
        """For a model that is new or has changed."""
        self.program = fingerprint
        try:
            self.attend(SyncPoint.START, b"")
        except Overruled:
            rank, reason = min(self.reasons.items())
            raise OptionError(f"rank {rank} cannot train with this one: {reason}") from None

    def fail(self, reason: str, undoable: bool) -> Overruled:
        """Inside an action, after an error that another rank's death may have caused."""
        own = Ballot(SyncPoint.VOTE, _core.FAILED, False, undoable, payload=reason.encode())
        tally = self._hold(own)
        if self._channel.lasting_verdict is not None:
            del tally[own], self.reasons[self.rank]
            tally[Ballot(SyncPoint.VOTE, undoable=undoable)] = 1 << self.rank
        self._verdict = tally
        return Overruled(reason)

    def propose(self, proposal: tuple[int, ...]) -> Tally:
        """Gives only proposals, unless some rank has failed."""
        own = Ballot(SyncPoint.PROPOSAL, program=self.program, payload=proposal)
        self.is_outrun = self.runs_slices = False
        tally, self._verdict = self._verdict or self._hold(own), None
        while not _has_failure(tally) and any(b.sync_point != own.sync_point for b in tally):
            tally = self._hold(own)
        return tally

    def vote(self, vote: Vote, reason: bytes, wishes: int, layout: int) -> Tally:
        """After another's failure, this rank has already been to the sync point that counts."""
        verdict, self._verdict = self._verdict, None
        own = Ballot(SyncPoint.VOTE, *vote, wishes, self.program, layout, reason)
        tally = verdict or self._hold(own)
        self.is_outrun = self.runs_slices = False
        return tally

    def withdraw(self, error: BaseException) -> None:
        """Leaves a call in which the others expect a vote."""
        self.vote((_core.FAILED, False, False), summarise(error), 0, 0)

    @contextmanager
    def attending(self) -> Iterator[None]:
        """Around the start of a call that the others make too, so that no error leaves them
        waiting. From then on, the machine knows whether a vote is owed."""
        self._begin_call()
        try:
            yield
        except BaseException as error:
            self.withdraw(error)
            raise
