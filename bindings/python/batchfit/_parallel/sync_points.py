"""Keeps the ranks in step. Each casts one ballot at every sync point. A rank that has failed casts
its vote at whichever point the others have come to, and that ends their part too."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from .. import _core
from .._errors import Overruled, summarise
from .channel import LOST, Ballot, Channel

Vote = tuple[int, bool, bool]
"""Status, suspect and undoable."""

_YES: Vote = (_core.OK, False, True)


class SyncPoint(enum.IntEnum):
    START = enum.auto()
    WEIGHTS = enum.auto()
    EMBEDDINGS = enum.auto()
    EXCHANGE = enum.auto()
    LAYOUT = enum.auto()
    ALIGNED = enum.auto()
    READY = enum.auto()
    VOTE = enum.auto()


class SyncPoints:
    def __init__(self, channel: Channel, max_wait_seconds: float) -> None:
        self._channel = channel
        # The attempts between waits take time too.
        self._extra_time = timedelta(seconds=2 * max_wait_seconds)
        self.rank, self.count = channel.rank, channel.count
        self.program = 0
        """Stands for the model and the kind of call, which must be the same on all ranks."""
        self.reasons: dict[int, str] = {}
        self._verdict: list[Ballot] | None = None

    def _blame(self, rank: int, reason: bytes) -> list[Ballot]:
        ballots = [Ballot(SyncPoint.VOTE)] * self.count
        ballots[rank] = Ballot(SyncPoint.VOTE, _core.FAILED, payload=reason)
        return ballots

    def _find_stray(self, ballots: list[Ballot]) -> int | None:
        """New embeddings may meet votes, whose ranks then compute theirs again."""
        own, mixable = ballots[self.rank], {SyncPoint.EMBEDDINGS, SyncPoint.VOTE}
        for rank, other in enumerate(ballots):
            is_same_point = (
                other.sync_point == own.sync_point or {other.sync_point, own.sync_point} == mixable
            )
            if other.program != own.program or not is_same_point:
                return rank
        return None

    def _cast(self, ballot: Ballot) -> list[Ballot]:
        if self._channel.lasting_verdict is not None:
            return self._channel.lasting_verdict
        # An exchange that Ctrl-C cuts short leaves a message under way.
        self._channel.lasting_verdict = self._blame(
            (self.rank + 1) % self.count, b"an exchange with it was cut short"
        )
        ballots = self._channel.exchange(ballot, self._extra_time)
        for rank, other in enumerate(ballots):
            if other.sync_point == LOST:
                self._channel.lasting_verdict = self._blame(
                    rank, b"contact is lost: " + other.payload
                )
                return self._channel.lasting_verdict
        self._channel.lasting_verdict = None
        if any(other.status for other in ballots) or (stray := self._find_stray(ballots)) is None:
            return ballots
        return self._blame(stray, b"it has another model, or has come to another call of the tuner")

    def _hold(
        self, sync_point: SyncPoint, vote: Vote, payload: bytes, wishes: int = 0, layout: int = 0
    ) -> list[Ballot]:
        own = Ballot(sync_point, *vote, wishes, self.program, layout, len(payload), payload)
        # A verdict that was made up in place of the others' ballots must not hide this rank's.
        ballots = [
            own if rank == self.rank and not ballot.status else ballot
            for rank, ballot in enumerate(self._cast(own))
        ]
        for rank, ballot in enumerate(ballots):
            if ballot.status and ballot.payload:
                self.reasons[rank] = ballot.payload.decode(errors="replace")
        return ballots

    def meet(self, sync_point: SyncPoint, payload: bytes = b"") -> list[bytes]:
        """Inside an action. Gives each rank's payload, or raises Overruled."""
        while True:
            ballots = self._hold(sync_point, _YES, payload)
            if any(ballot.status for ballot in ballots):
                self._verdict = ballots
                raise Overruled(self.reasons)
            if all(ballot.sync_point == sync_point for ballot in ballots):
                return self._channel.complete(ballots, payload)

    def vote(self, vote: Vote, reason: bytes, wishes: int, layout: int) -> list[Ballot]:
        """After Overruled, this rank has already been to the sync point that counts."""
        verdict, self._verdict = self._verdict, None
        return verdict or self._hold(SyncPoint.VOTE, vote, reason, wishes, layout)

    def withdraw(self, error: BaseException) -> None:
        """Leaves a call in which the others expect a vote."""
        self.vote((_core.FAILED, False, False), summarise(error), 0, 0)

    @contextmanager
    def attending(self) -> Iterator[None]:
        """Around the start of a call that the others make too, so that no error leaves them
        waiting. From then on, the machine knows whether a vote is owed."""
        self.reasons, self._verdict = {}, None
        try:
            yield
        except BaseException as error:
            self.withdraw(error)
            raise
