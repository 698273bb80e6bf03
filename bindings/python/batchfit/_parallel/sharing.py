"""One call's work with the other ranks."""

import pickle
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._data.batch import Batch
from .._data.embeddings import map_tensors
from .._data.loss import UNNAMED, BatchLoss
from .._errors import BatchError
from .._inventory import Inventory
from .._results import Result
from .._update.updater import Updater
from .channel import Ballot
from .joining import join, pack
from .one_process import Alone
from .replicas import Replicas
from .sync_points import SyncPoint, Vote

# What one rank's update needs, all ranks do.
_SNAPSHOT, _SYNC_BEFORE_STEP = 1, 2
# And what holds for one rank's slices, holds for the sum.
_EXACTNESS = {False: 4, None: 8, True: 0}


class Sharing(Alone):
    """A call that does not update leaves the gradients to be summed later, unless the tuner has no
    optimizer: then the caller's own update comes next."""

    across_ranks = True

    def __init__(
        self, replicas: Replicas, inventory: Inventory, updater: Updater, updates: bool
    ) -> None:
        self._sync_points = replicas.sync_points
        self.reasons = self._sync_points.reasons
        self._replicas = replicas
        self._updates = updates
        self._sums_gradients = updates or not inventory.optimizers
        self._inventory = inventory
        self._updater = updater
        self._wishes = self._layout = 0
        self._is_aligned = False

    def weigh(self, samples: int, loss: BatchLoss, whole: Callable[[], Any] | None) -> int:
        totals = loss.measure(whole)
        payloads = self._sync_points.meet(SyncPoint.WEIGHTS, pickle.dumps((samples, totals)))
        counts, weights = zip(*map(pickle.loads, payloads), strict=True)
        if any(each.keys() != totals.keys() for each in weights):
            raise BatchError("every rank must pass weight= for the same terms")
        if sum(counts) == 0:
            raise BatchError("the batch is empty on every rank; leave it out")
        loss.widen(totals, {name: sum(each[name] for each in weights) for name in totals})
        return int(sum(counts))

    def begin_attempt(self) -> None:
        """What has been summed already must count once in the next sum."""
        if self._replicas.are_gradients_summed and self._sync_points.rank > 0:
            for parameter in self._inventory.parameters:
                if parameter.grad is not None:
                    parameter.grad.zero_()

    def join(
        self, embeddings: Any, batch: Batch, for_loss: Callable[[Any], Any]
    ) -> tuple[Any, Any, int, float]:
        """Each rank takes the loss on all embeddings, and sends the gradient back through its own.

        Other slices draw other dropout masks, so a rank that retries shares its embeddings anew,
        and the others then run their slices again."""
        rank, ranks = self._sync_points.rank, self._sync_points.count

        # Every rank's loss counts for a part, but a row's gradient comes from its own rank alone.
        def count_fully(rows: torch.Tensor) -> torch.Tensor:
            rows = rows.view_as(rows)
            if rows.requires_grad:
                rows.register_hook(lambda grad: None if grad is None else grad * ranks)
            return rows

        data = for_loss(batch.data)
        payload = pickle.dumps((batch.samples, pack(embeddings), pack(data)))
        payloads = self._sync_points.meet(SyncPoint.EMBEDDINGS, payload)
        counts, all_embeddings, all_data = zip(*map(pickle.loads, payloads), strict=True)
        joined = join(map_tensors(embeddings, count_fully), all_embeddings, rank)
        return joined, join(data, all_data, rank), sum(counts), 1 / ranks

    def prepare(self, terms: Mapping[str, torch.Tensor], exact: bool | None) -> None:
        """Takes the memory that the collectives need, while a fault is still this rank's own."""
        self._terms = terms
        self._place_losses(sorted(terms))
        self._buffers, self._has_gradient = [], b""
        if self._sums_gradients:
            self._buffers = self._replicas.shared_buffers(self._inventory)
            self._has_gradient = bytes(map(self._lay_out, self._inventory.parameters))
        self._wishes = _EXACTNESS[exact]
        if self._updates:
            self._wishes |= _SYNC_BEFORE_STEP * self._updater.prepares_gradients
            if self._updater.wants_snapshot(self._inventory):
                self._wishes |= _SNAPSHOT | _SYNC_BEFORE_STEP
        shapes = [(tuple(buffer.shape), buffer.element_size()) for buffer in self._buffers]
        self._description = (self._names, self._has_gradient, shapes)
        self._layout = zlib.crc32(repr(self._description).encode())

    def _lay_out(self, parameter: torch.Tensor) -> bool:
        grad = parameter.grad
        if grad is None:
            return False
        if grad.layout != torch.strided:
            raise BatchError("a sparse gradient cannot be summed over ranks; make it dense")
        if (
            grad.nbytes > self._replicas.buckets.bucket_bytes
            and grad.stride() != parameter.stride()
        ):
            parameter.grad = torch.empty_like(parameter).copy_(grad)
        return True

    def _place_losses(self, names: list[str]) -> None:
        """The last place is for their sum."""
        is_double = self._inventory.parameters[0].dtype == torch.float64
        dtype = torch.float64 if is_double else torch.float32
        self._names = names
        self._losses = torch.zeros(len(names) + 1, dtype=dtype, device=self._replicas.home)
        for index, name in enumerate(names):
            if name in self._terms:
                self._losses[index] = self._terms[name]
        self._losses[-1] = self._losses.sum()

    def vote(self, vote: Vote, reason: bytes) -> tuple[list[Vote], bool]:
        ballots = self._sync_points.vote(vote, reason, self._wishes, self._layout)
        self._is_aligned = all(ballot.layout == self._layout for ballot in ballots)
        for ballot in ballots:
            self._wishes |= ballot.wishes
        self.needs_snapshot = bool(self._wishes & _SNAPSHOT)
        redo = any(ballot.sync_point == SyncPoint.EMBEDDINGS for ballot in ballots)
        return list(map(_vote_in, ballots)), redo

    def withdraw(self, error: BaseException) -> None:
        self._sync_points.withdraw(error)

    def _align(self) -> None:
        """Some rank lacks a gradient or a term that another has, or has other buffers."""
        payloads = self._sync_points.meet(SyncPoint.LAYOUT, pickle.dumps(self._description))
        names, gradients, shapes = zip(*map(pickle.loads, payloads), strict=True)
        self._place_losses(sorted(set().union(*names)))
        for parameter, *has in zip(self._inventory.parameters, *gradients, strict=False):
            if any(has) and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if len(set(map(len, shapes))) > 1:
            self._buffers = []
        each_buffer = zip(self._buffers, *shapes, strict=False)
        self._buffers = [buffer for buffer, *seen in each_buffer if len(set(seen)) == 1]
        self._sync_points.meet(SyncPoint.ALIGNED)

    def sum(self, result: Result) -> None:
        self._sum(result, self._sums_gradients)

    def sum_pending(self, result: Result) -> None:
        self._sum(result, not self._replicas.are_gradients_summed)
        self._replicas.are_gradients_summed = True

    def _sum(self, result: Result, with_gradients: bool) -> None:
        if not self._is_aligned:
            self._align()
        parameters = self._inventory.parameters if with_gradients else []
        gradients = [p.grad for p in parameters if p.grad is not None]
        # A rank that left half way would keep the others in the collective.
        with self._updater.held_interruptions:
            self._replicas.buckets.sum([*gradients, self._losses])
            self._replicas.buckets.broadcast(self._buffers)
        result.exact = next((e for e, flag in _EXACTNESS.items() if self._wishes & flag), True)
        if self._names:
            *terms, result.loss = self._losses.unbind()
            if UNNAMED not in self._names:
                result.losses = dict(self._terms) | dict(zip(self._names, terms, strict=True))

    def meet_before_step(self) -> None:
        """So that no rank changes its weights after another has failed to get this far."""
        if self._wishes & _SYNC_BEFORE_STEP:
            self._sync_points.meet(SyncPoint.READY)

    def commit(self) -> None:
        self._replicas.are_gradients_summed = self._sums_gradients and not self._updates


def _vote_in(ballot: Ballot) -> Vote:
    return ballot.status, ballot.suspect, ballot.undoable
