"""What each kind of call adds when there are other ranks."""

import pickle
from typing import Any

import torch

from .._data.loss import unpack
from .._errors import BatchError
from .._step.coupled import CoupledJob, map_tensors
from .._step.jobs import GradientJob, UpdateJob
from .joining import join, pack
from .sharing import Sharing
from .sync_points import SyncPoint


class SharedStep(GradientJob):
    sharing: Sharing
    _is_weighed = False

    def weigh_together(self, samples: int, totals: dict[str, float]) -> None:
        payloads = self.sharing.sync_points.meet(SyncPoint.WEIGHTS, pickle.dumps((samples, totals)))
        counts, weights = zip(*map(pickle.loads, payloads), strict=True)
        self._is_weighed = True
        if any(each.keys() != totals.keys() for each in weights):
            raise BatchError("every rank must pass weight= for the same terms")
        if sum(counts) == 0:
            raise BatchError("the batch is empty on every rank; leave it out")
        self.samples_in_all = sum(counts)
        self.loss.widen(totals, {name: sum(each[name] for each in weights) for name in totals})

    def keep_one_sum(self) -> None:
        """What has been summed already must count once in the next sum."""
        if self.sharing.peers.are_gradients_summed and self.sharing.sync_points.rank > 0:
            for parameter in self.inventory.parameters:
                if parameter.grad is not None:
                    parameter.grad.zero_()

    def run_slice(self, first: int, count: int, index: int, slices: int) -> None:
        if not self._is_weighed:
            whole = self.loss.measure(lambda: self.batch.cut(0, self.batch.samples))
            self.weigh_together(self.batch.samples, whole)
        if index == 0:
            self.keep_one_sum()
        super().run_slice(first, count, index, slices)
        if index == slices - 1:
            self.sharing.prepare(self.loss.terms)

    def update(self) -> None:
        self.sharing.sum(self.result, self.sharing.sums_gradients)
        if self.updates:
            updater = self.context.updater
            updater.guard_update(self.inventory, self.sharing.needs_snapshot)
            updater.apply(self.inventory, self.result, self.sharing.meet_before_step)

    def finish(self) -> None:
        super().finish()
        self.sharing.peers.are_gradients_summed = self.sharing.sums_gradients and not self.updates


class IdleStep(SharedStep):
    """For a rank whose batch is empty, as the last one of an epoch may be."""

    def run_slice(self, first: int, count: int, index: int, slices: int) -> None:
        if not self._is_weighed:
            self.weigh_together(0, self.loss.measure(None))
        self.keep_one_sum()
        self.sharing.prepare({})

    def finish(self) -> None:
        super().finish()
        self.result.slices = ()


class SharedUpdate(UpdateJob):
    sharing: Sharing

    def run_slice(self, first: int, count: int, index: int, slices: int) -> None:
        self.sharing.prepare({})

    def update(self) -> None:
        peers = self.sharing.peers
        self.sharing.sum(self.result, not peers.are_gradients_summed)
        peers.are_gradients_summed = True
        self.apply(self.sharing.needs_snapshot, self.sharing.meet_before_step)

    def finish(self) -> None:
        super().finish()
        self.sharing.peers.are_gradients_summed = False


class SharedCoupledStep(SharedStep, CoupledJob):
    """Each rank takes the loss on all embeddings, and sends the gradient back through its own.

    Other slices draw other dropout masks, so a rank that retries shares its embeddings anew, and
    the others then run their slices again."""

    _is_weighed = True

    def weigh(self, embeddings: Any) -> torch.Tensor | None:
        sync_points = self.sharing.sync_points

        # Every rank's loss counts for a part, but a row's gradient comes from its own rank alone.
        def count_fully(rows: torch.Tensor) -> torch.Tensor:
            rows = rows.view_as(rows)
            if rows.requires_grad:
                rows.register_hook(lambda grad: None if grad is None else grad * sync_points.count)
            return rows

        data = self.batch.data if self.for_loss is None else self.for_loss(self.batch.data)
        payload = pickle.dumps((self.batch.samples, pack(embeddings), pack(data)))
        payloads = sync_points.meet(SyncPoint.EMBEDDINGS, payload)
        counts, all_embeddings, all_data = zip(*map(pickle.loads, payloads), strict=True)
        returned = self.loss_fn(
            join(map_tensors(embeddings, count_fully), all_embeddings, sync_points.rank),
            join(data, all_data, sync_points.rank),
        )
        terms, outputs = unpack(returned)
        self.keep_outputs(outputs, sum(counts), 0, 1)
        return self.loss.add(terms, {}, 1 / sync_points.count)
