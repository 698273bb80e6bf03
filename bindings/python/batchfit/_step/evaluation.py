"""Calls without gradients. A slice that has run is kept, and a fault repeats only its own."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from .._data.batch import Batch
from .._data.loss import UNNAMED, BatchLoss, terms_of
from .._data.outputs import Device, Outputs
from .._errors import Error
from .._inventory import Inventory
from .._rollback.rollback import Rollback
from .batch_norm import Aging
from .jobs import FunctionJob


class MapJob(FunctionJob):
    evaluates = True
    runs_backward = False

    def __init__(
        self,
        inventory: Inventory,
        batch: Batch,
        rollback: Rollback,
        aging: Aging,
        loss: BatchLoss,
        device: Device,
    ) -> None:
        super().__init__(inventory, batch, rollback)
        self._aging = aging
        self._loss = loss
        self._outputs = Outputs(device)
        self._shares: dict[str, float] = {}
        # By slice: its terms, their shares and its share of the samples.
        self._losses: dict[int, tuple[Mapping[str, Any], dict[str, float], float]] = {}

    def open_slice(self) -> None:
        self._outputs.drop_from(self.index)
        self._losses.pop(self.index, None)
        self.batch.refuse_edited(shared_only=True)
        # A slice of a tensor that has a graph, or what `split` makes of it, must get none.
        with torch.set_grad_enabled(False):
            self._data = self.batch.cut(self.first, self.count)
        whole = None if self.slices == 1 else self.batch.whole
        self._shares = self._loss.shares_of(self._data, whole)

    def around_slice(self) -> AbstractContextManager[object]:
        return torch.no_grad() if self.slices == 1 else self._aging_without_gradients()

    @contextmanager
    def _aging_without_gradients(self) -> Iterator[None]:
        layers = self.inventory.batch_norms
        with torch.no_grad(), self._aging.by_slice(layers, self.index, self.slices):
            yield

    def run_slice(self) -> None:
        self.report(None, self.function(self.take_data()))

    def share(self) -> float:
        return self._loss.share_of(UNNAMED, self._shares, self.count / self.batch.samples)

    def accept(self, returned: Any) -> None:
        raise Error("mode='map' computes no gradients; give outputs or a loss to part.report")

    def report(self, loss: Any, outputs: Any) -> None:
        if loss is not None:
            self._losses[self.index] = terms_of(loss), self._shares, self.count / self.batch.samples
        self._outputs.put(self.index, self.count, outputs, self.slices == 1)

    def close_slice(self) -> None:
        if len(self._outputs.counts) == self.index:
            self.report(None, None)
        if self.index < self.slices - 1:
            return
        self.result.outputs = self._outputs.join()
        self.result.slices = tuple(self._outputs.counts)
        if self._losses:
            self._loss.restart()
            for each in self._losses.values():
                self._loss.add(*each)
            self.result.loss, self.result.losses = self._loss.total()
