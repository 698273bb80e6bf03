"""One call's work with the other ranks, whatever they share of the model."""

import pickle
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from .._data.loss import UNNAMED, BatchLoss
from .._errors import BatchError
from .._inventory import Inventory
from .._results import Result
from .._update.updater import Updater
from .buckets import Buckets
from .channel import Tally
from .lockstep import Lockstep
from .one_process import Alone
from .sync_points import SyncPoint, SyncPoints, Vote

# What one rank's update needs, all ranks do.
_SNAPSHOT, _SYNC_BEFORE_STEP = 1, 2
# And what holds for one rank's slices, holds for the sum.
_EXACTNESS = {False: 4, None: 8, True: 0}
_RESTARTS = (SyncPoint.EMBEDDINGS, SyncPoint.PROPOSAL)


class Sharing(Alone):
    """It adds up the losses. `home` is the device on which it does."""

    across_ranks = True
    _divisor = 1
    _has_weights = False

    def __init__(
        self,
        sync_points: SyncPoints,
        lockstep: Lockstep,
        buckets: Buckets,
        home: torch.device,
        inventory: Inventory,
        updater: Updater,
        call: str,
    ) -> None:
        self._sync_points = sync_points
        self.reasons = sync_points.reasons
        self._lockstep = lockstep
        self._buckets, self._home = buckets, home
        self._updates = call not in ("backward", "map")
        self._inventory = inventory
        self._updater = updater
        self._wishes = self._layout = 0
        self._is_aligned = False

    @property
    def in_lockstep(self) -> bool:
        return self._lockstep.is_on

    @property
    def is_outrun(self) -> bool:
        return self._sync_points.is_outrun

    @property
    def obstacle(self) -> str | None:
        return self._sync_points.obstacle

    @property
    def shares_gradients(self) -> bool:
        return self._lockstep.stand_ins.share_gradients

    def around_pass(self, is_of_check: bool, slices: int) -> AbstractContextManager[None]:
        if is_of_check:
            return self._lockstep.stand_ins.around_pass()
        self._sync_points.runs_slices = self.in_lockstep and slices > 1
        return self._lockstep.around_pass()

    def around_update(self) -> AbstractContextManager[None]:
        return self._lockstep.around_update()

    def pool(self, value: Any) -> Sequence[Any]:
        if not self.in_lockstep:
            return [value]
        return [ballot.payload for ballot in self._sync_points.attend(SyncPoint.PASSES, value)]

    def weigh(self, samples: int, loss: BatchLoss, whole: Callable[[], Any] | None) -> float:
        totals = loss.measure(whole)
        tally = self._sync_points.attend(SyncPoint.WEIGHTS, (samples, tuple(totals.items())))
        all_samples, sums = 0, dict.fromkeys(totals, 0.0)
        for ballot, ranks in tally.items():
            count, weights = ballot.payload[0], dict(ballot.payload[1])
            if weights.keys() != totals.keys():
                raise BatchError("every rank must pass weight= for the same terms")
            all_samples += count * ranks.bit_count()
            for name, weight in weights.items():
                sums[name] += weight * ranks.bit_count() / self._divisor
        if all_samples == 0:
            raise BatchError("the batch is empty on every rank; leave it out")
        loss.widen(totals, sums)
        self._has_weights = bool(totals)
        return all_samples / self._divisor

    def count_in_all(self, own: int, by_samples: float) -> float:
        """A program that talks to other ranks may have allowed for their counts already. So in
        lockstep the ranks count equally, as they do without batchfit."""
        return own * self._sync_points.count / self._divisor if self.in_lockstep else by_samples

    def _describe_tensors(self) -> Any:
        """Those that travel with the losses. It may take memory for them."""
        return None

    def prepare(self, terms: Mapping[str, torch.Tensor], exact: bool | None) -> None:
        """Takes the memory that the collectives need, while a fault is still this rank's own."""
        if self._has_weights:
            self._lockstep.warn_of_own_counts()
        self._terms = terms
        self._place_losses(sorted(terms))
        self._description = self._names, self._describe_tensors()
        self._layout = zlib.crc32(repr(self._description).encode())
        self._wishes = _EXACTNESS[exact]
        if self._updates:
            self._wishes |= _SYNC_BEFORE_STEP * self._updater.prepares_gradients
            if self._updater.wants_snapshot(self._inventory):
                self._wishes |= _SNAPSHOT | _SYNC_BEFORE_STEP

    def _place_losses(self, names: list[str]) -> None:
        """The last place is for their sum."""
        is_double = self._inventory.parameters[0].dtype == torch.float64
        dtype = torch.float64 if is_double else torch.float32
        self._names = names
        self._losses = torch.zeros(len(names) + 1, dtype=dtype, device=self._home)
        for index, name in enumerate(names):
            if name in self._terms:
                self._losses[index] = self._terms[name]
        if self._divisor != 1:
            self._losses /= self._divisor
        self._losses[-1] = self._losses.sum()

    def _list_votes(self, tally: Tally) -> list[Vote]:
        """If none has failed, it does not matter whose they are."""
        has_failure = any(ballot.status for ballot in tally)
        ballots = self._sync_points.by_rank(tally) if has_failure else tally
        return [(ballot.status, ballot.suspect, ballot.undoable) for ballot in ballots]

    def propose(self, proposal: tuple[int, ...]) -> tuple[list[Any], bool]:
        tally = self._sync_points.propose(proposal)
        if any(ballot.status for ballot in tally):
            return self._list_votes(tally), True
        return [ballot.payload for ballot in tally], False

    def _needs_redo(self, tally: Tally) -> bool:
        return any(ballot.sync_point in _RESTARTS for ballot in tally)

    def vote(self, vote: Vote, reason: bytes) -> tuple[list[Vote], bool]:
        tally = self._sync_points.vote(vote, reason, self._wishes, self._layout)
        self._is_aligned = all(ballot.layout == self._layout for ballot in tally)
        for ballot in tally:
            self._wishes |= ballot.wishes
        self.needs_snapshot = bool(self._wishes & _SNAPSHOT)
        return self._list_votes(tally), self._needs_redo(tally)

    def withdraw(self, error: BaseException) -> None:
        self._sync_points.withdraw(error)

    def _align_tensors(self, descriptions: Sequence[Any]) -> None:
        pass

    def _align(self) -> None:
        """Some rank lacks a gradient or a term that another has, or has other buffers."""
        payloads = self._sync_points.meet(SyncPoint.LAYOUT, pickle.dumps(self._description))
        names, tensors = zip(*map(pickle.loads, payloads), strict=True)
        self._place_losses(sorted(set().union(*names)))
        self._align_tensors(tensors)
        self._sync_points.meet(SyncPoint.ALIGNED)

    def _send(self) -> None:
        if self._names:
            self._buckets.sum([self._losses])

    def sum(self, result: Result) -> None:
        if not self._is_aligned:
            self._align()
        # A rank that left half way would keep the others in the collective.
        with self._updater.held_interruptions:
            self._send()
        result.exact = next((e for e, flag in _EXACTNESS.items() if self._wishes & flag), True)
        if self._names:
            *terms, result.loss = self._losses.unbind()
            if UNNAMED not in self._names:
                result.losses = dict(self._terms) | dict(zip(self._names, terms, strict=True))

    def sum_pending(self, result: Result) -> None:
        self.sum(result)

    def meet_before_step(self) -> None:
        """So that no rank changes its weights after another has failed to get this far."""
        if self._wishes & _SYNC_BEFORE_STEP:
            self._sync_points.attend(SyncPoint.READY, b"")


class Averaging(Sharing):
    """For a model that takes the mean of the ranks' gradients, so a rank's share is about 1."""

    def __init__(self, sync_points: SyncPoints, *others: Any) -> None:
        super().__init__(sync_points, *others)
        self._divisor = sync_points.count
