"""Calls that compute gradients. A fault in any slice starts the whole batch again."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from .._data.batch import Batch
from .._data.loss import UNNAMED, BatchLoss, terms_of, unpack
from .._data.nest import spell
from .._data.outputs import Outputs
from .._errors import BatchError
from .._inventory import Inventory
from .._parallel.one_process import Alone
from .._results import Result
from .._rollback.rollback import Rollback
from .._update.updater import Updater
from .batch_norm import Aging
from .float32_accumulation import Float32Accumulation
from .jobs import UNCHANGED, FunctionJob


class GradientJob(FunctionJob):
    """With `updates` it starts from cleared gradients; without, it adds to those that are there."""

    def __init__(
        self,
        inventory: Inventory,
        batch: Batch,
        rollback: Rollback,
        aging: Aging,
        loss: BatchLoss,
        accumulation: Float32Accumulation,
        updater: Updater,
        sharing: Alone,
        updates: bool,
    ) -> None:
        super().__init__(inventory, batch, rollback)
        self.aging = aging
        self.loss = loss
        self.sharing = sharing
        self._accumulation = accumulation
        self._updater = updater
        self.updates = updates
        self._samples_in_all = 0
        self._outputs: Outputs | None = None
        self._inputs = []
        for tensor, _, path, _ in batch.tensors:
            if not tensor.requires_grad:
                continue
            if not tensor.is_leaf:
                raise BatchError(
                    f"{spell('batch', path)} carries a graph, which cannot be run through once for "
                    "each slice; compute it inside the function, or .detach() it"
                )
            self._inputs.append(tensor)

    def prepare(self) -> None:
        kept = self._inputs + self.rollback.tracked_leaves
        if self.updates:
            self.inventory.clear_gradients()
        else:
            kept += self.inventory.parameters
        if kept:
            self.rollback.gradients.save(kept)
        self.rollback.save(self.inventory)

    def open_slice(self) -> None:
        batch = self.batch
        if not self._samples_in_all:
            self._samples_in_all = self.sharing.weigh(batch.samples, self.loss, batch.whole)
        self.begin_gradients()
        self._data = batch.cut(self.first, self.count)
        self._shares = self.loss.shares_of(self._data, None if self.slices == 1 else batch.whole)

    def begin_gradients(self) -> None:
        if self.index > 0:
            self.batch.refuse_edited(shared_only=True)
        else:
            self.sharing.begin_attempt()
            self._accumulation.begin(self.inventory.parameters, self.slices)

    def around_slice(self) -> AbstractContextManager[object]:
        if self.slices == 1:
            return UNCHANGED
        return self.aging.by_slice(self.inventory.batch_norms, self.index, self.slices)

    def run_slice(self) -> None:
        # In two statements, so that backward runs with the slice and the raw outputs let go of.
        objective = self._weigh(*unpack(self.function(self.take_data())))
        self.backward(objective)

    def share(self) -> float:
        return self.loss.share_of(UNNAMED, self._shares, self.count / self._samples_in_all)

    def accept(self, returned: Any) -> None:
        objective = self._weigh(*unpack(returned))
        del returned
        self.backward(objective)

    def report(self, loss: Any, outputs: Any) -> None:
        self.loss.note_own_backward(loss is not None)
        self._weigh({} if loss is None else terms_of(loss), outputs)

    def _weigh(self, terms: Any, outputs: Any) -> torch.Tensor | None:
        if outputs is not None or self._outputs is not None:
            self.keep_outputs(outputs, self.count, self.index, self.slices)
        return self.loss.add(terms, self._shares, self.count / self._samples_in_all)

    def keep_outputs(self, outputs: Any, count: int, index: int, slices: int) -> None:
        if index == 0 and outputs is not None:
            self._outputs = Outputs()
        if self._outputs is not None:
            self._outputs.put(index, count, outputs, slices == 1)

    def backward(self, objective: torch.Tensor | None) -> None:
        if objective is not None:
            self._updater.scale(objective).backward()

    def close_slice(self) -> None:
        is_last = self.index == self.slices - 1
        if self.slices > 1:
            self._accumulation.add_slice(is_last)
        if not is_last:
            return
        self.loss.check()
        self.result.loss, self.result.losses = self.loss.total()
        if self._outputs is not None:
            self.result.outputs, self._outputs = self._outputs.join(), None
        self.sharing.prepare(self.loss.terms)

    def update(self) -> None:
        self.sharing.sum(self.result)
        if self.updates:
            self._updater.guard_update(self.inventory, self.sharing.needs_snapshot)
            self._updater.apply(self.inventory, self.result, self.sharing.meet_before_step)

    def drop_attempt(self) -> None:
        self.result = Result()
        self._data = self._outputs = None
        self.loss.restart()
        self._accumulation.release()
        if self.updates:
            self.inventory.clear_gradients()

    def commit(self, counts: tuple[int, ...]) -> None:
        self.result.slices = counts if self.has_samples else ()
        self.sharing.commit()
        self._updater.has_pending = not self.updates
        if self.updates:
            self._updater.commit(self.inventory, self.result)
            self.inventory.clear_gradients()

    def skip(self) -> None:
        self._updater.has_pending = not self.updates


class IdleJob(GradientJob):
    """For a rank whose batch is empty, as the last one of an epoch may be."""

    has_samples = False

    def open_slice(self) -> None:
        if not self._samples_in_all:
            self._samples_in_all = self.sharing.weigh(0, self.loss, None)
        self.sharing.begin_attempt()

    def close_slice(self) -> None:
        self.sharing.prepare({})
