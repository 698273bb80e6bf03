"""One call's work with ranks that each have the whole model, and sum their gradients."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .._data.batch import Batch
from .._data.embeddings import map_tensors
from .._errors import BatchError
from .._exactness.stage import entering
from .._inventory import Inventory
from .._results import Result
from .._update.updater import Updater
from .channel import Tally
from .joining import join, pack
from .lockstep import Lockstep
from .overlap import Overlap
from .replicas import Replicas
from .sharing import Sharing
from .sync_points import SyncPoint

# Among a ballot's wishes, above those of Sharing.
_SPOILED, _STEADY_SLICES = 1 << 8, 1 << 9


class Summing(Sharing):
    """A call that does not update leaves the gradients to be summed later, unless the tuner has no
    optimizer: then the caller's own update comes next."""

    def __init__(
        self,
        replicas: Replicas,
        lockstep: Lockstep,
        inventory: Inventory,
        updater: Updater,
        call: str,
    ) -> None:
        super().__init__(
            replicas.sync_points,
            lockstep,
            replicas.buckets,
            replicas.home,
            inventory,
            updater,
            call,
        )
        self._replicas = replicas
        self._sums_gradients = self._sends_gradients = self._updates or not inventory.optimizers
        self._is_coupled = call == "step_coupled"
        self._overlap: Overlap | None = None
        if call == "step" and replicas.buckets.take_turns:
            # Backward comes to the last ones first.
            trained = [p for p in reversed(inventory.parameters) if p.requires_grad]
            if len({p.device for p in trained}) == 1:
                parts = replicas.habits, replicas.buckets, replicas.sync_points, updater
                self._overlap = Overlap(trained, *parts)

    def around_pass(self, is_of_check: bool, slices: int) -> AbstractContextManager[None]:
        if self._is_coupled:
            return nullcontext()
        shared = super().around_pass(is_of_check, slices)
        return shared if self._overlap is None else entering([shared, self._overlap.around_pass()])

    def expect_last_backward(self, slices: int) -> None:
        if self._overlap is not None and not self.in_lockstep:
            self._overlap.watch(slices)

    def end_backward(self) -> None:
        if self._overlap is not None:
            self._overlap.end_backward()

    def prepare(self, terms: Mapping[str, torch.Tensor], exact: bool | None) -> None:
        slices, has_spoiled = self._overlap.judge() if self._overlap else (0, False)
        super().prepare(terms, exact)
        self._wishes |= _STEADY_SLICES * slices + _SPOILED * has_spoiled

    def _needs_redo(self, tally: Tally) -> bool:
        slices, *others = {ballot.wishes // _STEADY_SLICES for ballot in tally}
        self._replicas.habits.steady_slices = agreed = 0 if others else slices
        self._wishes = self._wishes % _STEADY_SLICES + _STEADY_SLICES * agreed
        needs_redo = super()._needs_redo(tally) or bool(self._wishes & _SPOILED)
        if needs_redo and self._overlap is not None:
            self._overlap.has_round = False
        return needs_redo

    def around_update(self) -> AbstractContextManager[None]:
        talks = self.in_lockstep or self._inventory.has_collective_optimizer
        return super().around_update() if talks else nullcontext()

    def begin_attempt(self) -> None:
        """What has been summed already must count once in the next sum."""
        if self._overlap is not None:
            self._overlap.begin_attempt()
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

    def _describe_tensors(self) -> Any:
        self._buffers, has_gradient = [], b""
        if self._sums_gradients:
            self._buffers = self._replicas.shared_buffers(self._inventory)
            has_gradient = bytes(map(self._lay_out, self._inventory.parameters))
        return has_gradient, [(tuple(each.shape), each.element_size()) for each in self._buffers]

    def _lay_out(self, parameter: torch.Tensor) -> bool:
        grad = parameter.grad
        if grad is None:
            return False
        if grad.layout != torch.strided:
            raise BatchError("a sparse gradient cannot be summed over ranks; make it dense")
        if self._buckets.needs_laying_out(grad, parameter):
            parameter.grad = torch.empty_like(parameter).copy_(grad)
        return True

    def _align_tensors(self, descriptions: Sequence[Any]) -> None:
        gradients, shapes = zip(*descriptions, strict=True)
        for parameter, *has in zip(self._inventory.parameters, *gradients, strict=False):
            if any(has) and parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        if len(set(map(len, shapes))) > 1:
            self._buffers = []
        each_buffer = zip(self._buffers, *shapes, strict=False)
        self._buffers = [buffer for buffer, *seen in each_buffer if len(set(seen)) == 1]

    def _send(self) -> None:
        parameters = self._inventory.parameters if self._sends_gradients else []
        if self._overlap is not None and self._overlap.has_round:
            parameters, self._overlap.has_round = [], False
        gradients = [p.grad for p in reversed(parameters) if p.grad is not None]
        # A sum's rounding depends on where in a bucket it lies, so a round's buckets are kept.
        if self._buckets.take_turns:
            self._buckets.sum(gradients)
            gradients = []
        self._buckets.sum([*gradients, self._losses])
        self._buckets.broadcast(self._buffers)

    def sum_pending(self, result: Result) -> None:
        self._sends_gradients = not self._replicas.are_gradients_summed
        self.sum(result)
        self._replicas.are_gradients_summed = True

    def commit(self) -> None:
        self._replicas.are_gradients_summed = self._sums_gradients and not self._updates
