"""What each kind of call does in a slice, an update and a rollback."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import torch

from .._data.batch import Batch
from .._data.loss import UNNAMED, BatchLoss, unpack
from .._data.nest import spell
from .._data.outputs import Device, Outputs
from .._errors import BatchError
from .._inventory import Inventory
from .._results import Result
from . import batch_norm
from .context import Context

if TYPE_CHECKING:
    from .._parallel.sharing import Sharing

_UNCHANGED = nullcontext()


class Job:
    evaluates = False
    sharing: "Sharing | None" = None

    def __init__(self, context: Context, inventory: Inventory, batch: Batch) -> None:
        self.context = context
        self.inventory = inventory
        self.batch = batch
        self.result = Result()
        self.min_slice = batch_norm.MIN_SLICE if inventory.batch_norms else 1

    def prepare(self) -> None:
        self.context.state.save(self.inventory, self.context.devices.accelerators)

    def run_slice(self, first: int, count: int, index: int, slices: int) -> None:
        raise NotImplementedError

    def update(self) -> None:
        pass

    def drop_attempt(self) -> None:
        """Lets go of what the failed attempt holds, before anything else needs memory."""

    def roll_back(self) -> None:
        self.context.state.restore()

    def finish(self) -> None:
        """After a commit."""

    def aging(self, index: int, slices: int) -> AbstractContextManager[None]:
        """Goes around backward too, where checkpointing runs the forward pass again."""
        if slices == 1 or not self.inventory.batch_norms:
            return _UNCHANGED
        self.context.warn_of_batch_norm()
        return batch_norm.aging_by_slice(self.inventory.batch_norms, index, slices)


class MapJob(Job):
    evaluates = True

    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        batch: Batch,
        function: Callable[[Any], Any],
        device: Device,
    ) -> None:
        super().__init__(context, inventory, batch)
        self._function = function
        self._outputs = Outputs(device)

    def run_slice(self, first: int, count: int, index: int, slices: int) -> None:
        self._outputs.drop_from(index)
        self.batch.refuse_edited(shared_only=True)
        with torch.no_grad(), self.aging(index, slices):
            outputs = self._function(self.batch.cut(first, count))
            self._outputs.put(index, count, outputs, slices == 1)
            del outputs
            if index == slices - 1:
                self.result.outputs = self._outputs.join()


class UpdateJob(Job):
    """Applies pending gradients. They cannot be computed again, so a rollback restores them."""

    def run_slice(self, first: int, count: int, index: int, slices: int) -> None:
        pass

    def update(self) -> None:
        self.apply(None, None)

    def apply(self, needs_snapshot: bool | None, before_step: Callable[[], None] | None) -> None:
        updater, saved = self.context.updater, self.context.saved_gradients
        updater.guard_update(self.inventory, needs_snapshot)
        if updater.edits_gradients:
            saved.save(self.inventory.parameters)
        updater.apply(self.inventory, self.result, before_step)

    def roll_back(self) -> None:
        self.context.saved_gradients.restore()
        super().roll_back()

    def finish(self) -> None:
        self.context.updater.commit(self.inventory, self.result)
        self.inventory.clear_gradients()


class GradientJob(Job):
    """With `updates` it starts from cleared gradients; without, it adds to those that are there."""

    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        batch: Batch,
        loss_fn: Callable[..., Any],
        loss: BatchLoss,
        updates: bool,
    ) -> None:
        super().__init__(context, inventory, batch)
        self.loss_fn = loss_fn
        self.loss = loss
        self.updates = updates
        self.samples_in_all = batch.samples
        self._outputs: Outputs | None = None
        self._inputs = [entry for entry in batch.tensors if entry[0].requires_grad]
        for tensor, _, path, _ in self._inputs:
            if not tensor.is_leaf:
                raise BatchError(
                    f"{spell('batch', path)} carries a graph, which cannot be run through once for "
                    "each slice; compute it inside the function, or .detach() it"
                )

    def prepare(self) -> None:
        kept = [entry[0] for entry in self._inputs] + self.context.state.leaves
        if self.updates:
            self.inventory.clear_gradients()
        else:
            kept += self.inventory.parameters
        if kept:
            self.context.saved_gradients.save(kept)
        super().prepare()

    def run_slice(self, first: int, count: int, index: int, slices: int) -> None:
        if index > 0:
            self.batch.refuse_edited(shared_only=True)
        else:
            self.context.float32_accumulation.begin(self.inventory.parameters, slices)
        self.differentiate(first, count, index, slices)
        if slices > 1:
            self.context.float32_accumulation.add_slice(is_last=index == slices - 1)
        if index < slices - 1:
            return
        self.result.loss = self.loss.finish()
        if UNNAMED not in self.loss.terms:
            self.result.losses = self.loss.terms
        if self._outputs is not None:
            self.result.outputs, self._outputs = self._outputs.join(), None

    def differentiate(self, first: int, count: int, index: int, slices: int) -> None:
        batch = self.batch
        data = batch.cut(first, count)
        shares = self.loss.shares_of(
            data, None if slices == 1 else lambda: batch.cut(0, batch.samples)
        )
        with self.aging(index, slices):
            terms, outputs = unpack(self.loss_fn(data))
            del data
            self.keep_outputs(outputs, count, index, slices)
            del outputs
            self.backward(self.loss.add(terms, shares, count / self.samples_in_all))

    def keep_outputs(self, outputs: Any, count: int, index: int, slices: int) -> None:
        if index == 0 and outputs is not None:
            self._outputs = Outputs()
        if self._outputs is not None:
            self._outputs.put(index, count, outputs, slices == 1)

    def backward(self, objective: torch.Tensor | None) -> None:
        if objective is not None:
            self.context.updater.scale(objective).backward()

    def update(self) -> None:
        if self.updates:
            self.context.updater.guard_update(self.inventory)
            self.context.updater.apply(self.inventory, self.result)

    def drop_attempt(self) -> None:
        self.result = Result()
        self._outputs = None
        self.loss.restart()
        self.context.float32_accumulation.release()
        if self.updates:
            self.inventory.clear_gradients()

    def roll_back(self) -> None:
        self.context.saved_gradients.restore()
        super().roll_back()

    def finish(self) -> None:
        self.result.slices = self.context.machine.counts()
        if self.updates:
            self.context.updater.commit(self.inventory, self.result)
            self.inventory.clear_gradients()
