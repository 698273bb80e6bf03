"""One call's work with the other ranks, once its own slices have run."""

import pickle
import zlib
from collections.abc import Mapping

import torch

from .._data.loss import UNNAMED
from .._errors import BatchError
from .._inventory import Inventory
from .._results import Result
from .._update.updater import Updater
from .channel import Ballot
from .peers import Peers
from .sync_points import SyncPoint, Vote

# What one rank's update needs, all ranks do.
_SNAPSHOT, _SYNC_BEFORE_STEP = 1, 2


class Sharing:
    """A call that does not update leaves the gradients to be summed later, unless the tuner has no
    optimizer: then the caller's own update comes next."""

    def __init__(self, peers: Peers, inventory: Inventory, updater: Updater, updates: bool) -> None:
        self.sync_points = peers.sync_points
        self.peers = peers
        self._updates = updates
        self.sums_gradients = updates or not inventory.optimizers
        self._inventory = inventory
        self._updater = updater
        self._wishes = self._layout = 0
        self._is_aligned = False

    def prepare(self, terms: Mapping[str, torch.Tensor]) -> None:
        """Takes the memory that the collectives need, while a fault is still this rank's own."""
        self._terms = terms
        self._place_losses(sorted(terms))
        self._buffers, self._has_gradient = [], b""
        if self.sums_gradients:
            self._buffers = self.peers.shared_buffers(self._inventory)
            self._has_gradient = bytes(map(self._lay_out, self._inventory.parameters))
        if self._updates:
            self._wishes = _SYNC_BEFORE_STEP * self._updater.prepares_gradients
            if self._updater.wants_snapshot(self._inventory):
                self._wishes = _SNAPSHOT | _SYNC_BEFORE_STEP
        shapes = [(tuple(buffer.shape), buffer.element_size()) for buffer in self._buffers]
        self._description = (self._names, self._has_gradient, shapes)
        self._layout = zlib.crc32(repr(self._description).encode())

    def _lay_out(self, parameter: torch.Tensor) -> bool:
        grad = parameter.grad
        if grad is None:
            return False
        if grad.layout != torch.strided:
            raise BatchError("a sparse gradient cannot be summed over ranks; make it dense")
        if grad.nbytes > self.peers.buckets.bucket_bytes and grad.stride() != parameter.stride():
            parameter.grad = torch.empty_like(parameter).copy_(grad)
        return True

    def _place_losses(self, names: list[str]) -> None:
        """The last place is for their sum."""
        is_double = self._inventory.parameters[0].dtype == torch.float64
        dtype = torch.float64 if is_double else torch.float32
        self._names = names
        self._losses = torch.zeros(len(names) + 1, dtype=dtype, device=self.peers.home)
        for index, name in enumerate(names):
            if name in self._terms:
                self._losses[index] = self._terms[name]
        self._losses[-1] = self._losses.sum()

    def vote(self, vote: Vote, reason: bytes) -> tuple[list[Vote], bool]:
        """Gives all ranks' votes, and whether this rank's slices must be run again."""
        ballots = self.sync_points.vote(vote, reason, self._wishes, self._layout)
        self._is_aligned = all(ballot.layout == self._layout for ballot in ballots)
        for ballot in ballots:
            self._wishes |= ballot.wishes
        redo = any(ballot.sync_point == SyncPoint.EMBEDDINGS for ballot in ballots)
        return list(map(_vote_in, ballots)), redo

    def _align(self) -> None:
        """Some rank lacks a gradient or a term that another has, or has other buffers."""
        payloads = self.sync_points.meet(SyncPoint.LAYOUT, pickle.dumps(self._description))
        names, gradients, shapes = zip(*map(pickle.loads, payloads), strict=True)
        self._place_losses(sorted(set().union(*names)))
        for parameter, *has in zip(self._inventory.parameters, *gradients, strict=False):
            if any(has) and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if len(set(map(len, shapes))) > 1:
            self._buffers = []
        each_buffer = zip(self._buffers, *shapes, strict=False)
        self._buffers = [buffer for buffer, *seen in each_buffer if len(set(seen)) == 1]
        self.sync_points.meet(SyncPoint.ALIGNED)

    def sum(self, result: Result, with_gradients: bool) -> None:
        if not self._is_aligned:
            self._align()
        parameters = self._inventory.parameters if with_gradients else []
        gradients = [p.grad for p in parameters if p.grad is not None]
        # A rank that left half way would keep the others in the collective.
        with self._updater.held_interruptions:
            self.peers.buckets.sum([*gradients, self._losses])
            self.peers.buckets.broadcast(self._buffers)
        if self._names:
            *terms, result.loss = self._losses.unbind()
            if UNNAMED not in self._names:
                result.losses = dict(self._terms) | dict(zip(self._names, terms, strict=True))

    @property
    def needs_snapshot(self) -> bool:
        return bool(self._wishes & _SNAPSHOT)

    def meet_before_step(self) -> None:
        """So that no rank changes its weights after another has failed to get this far."""
        if self._wishes & _SYNC_BEFORE_STEP:
            self.sync_points.meet(SyncPoint.READY)


def _vote_in(ballot: Ballot) -> Vote:
    return ballot.status, ballot.suspect, ballot.undoable
