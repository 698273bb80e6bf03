"""What each kind of call does in a check, a slice, an update and a rollback."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from .. import _core
from .._data.batch import Batch
from .._data.loss import Terms, unpack
from .._exactness.passes import Pass, Work
from .._inventory import Inventory
from .._parallel.one_process import ALONE, Alone
from .._results import Result
from .._rollback.rollback import Rollback
from .._update.updater import Updater
from . import batch_norm
from .slicing import Slicing

UNCHANGED = nullcontext()


class Job:
    """One call's work. For each slice the driver sets `first`, `count`, `index` and `slices`, and
    makes the passes that `work` yields.

    Attributes:
        is_exact: Whether the machine holds the running attempt for exact. None if it is unchecked.
    """

    evaluates = False
    updates = False
    only_updates = False
    runs_backward = True
    has_samples = True
    sharing: Alone = ALONE
    slicing: Slicing | None = None
    function: Callable[..., Any]

    def __init__(self, inventory: Inventory, batch: Batch, rollback: Rollback) -> None:
        self.inventory = inventory
        self.batches = [batch]
        self.rollback = rollback
        self.result = Result()
        self.first = self.count = self.index = self.slices = 0
        self.is_exact: bool | None = True
        self.min_slice = batch_norm.MIN_SLICE if inventory.batch_norms else 1

    @property
    def batch(self) -> Batch:
        """Of several, the machine plans for the one with the most samples."""
        batches = self.batches
        return batches[0] if len(batches) == 1 else max(batches, key=lambda batch: batch.samples)

    def prepare(self) -> None:
        self.rollback.save(self.inventory)

    def verdict(self) -> tuple[int, int]:
        return (_core.SLICING_UNCHECKED, 0) if self.slicing is None else self.slicing.verdict()

    def check(self) -> Work[None]:
        yield from ()

    def work(self) -> Work[None]:
        yield from ()

    def run_pass(self, current: Pass) -> None:
        # In two statements, so that backward runs with the slice and the raw outputs let go of.
        objective = self.weigh(self.function(current.take_data()), current)
        self.backward(objective, current)

    def weigh(self, returned: Any, current: Pass) -> torch.Tensor | None:
        return current.take(*self.unpack(returned))

    def unpack(self, returned: Any) -> tuple[Terms, Any]:
        return unpack(returned)

    def scale(self, objective: torch.Tensor) -> torch.Tensor:
        return objective

    def backward(self, objective: torch.Tensor | None, current: Pass) -> None:
        if objective is not None:
            self.scale(objective).backward(retain_graph=current.retains_graph)

    def excuse_loss(self, has_loss: bool) -> None:
        """The caller has differentiated this pass itself, or has no loss for it."""

    def update(self) -> None:
        pass

    def drop_attempt(self) -> None:
        """Lets go of what the failed attempt holds, before anything else needs memory."""

    def commit(self, counts: tuple[int, ...]) -> None:
        """`counts` are those of the last attempt's slices."""

    def skip(self) -> None:
        """In place of `commit`, if the policy skips the batch."""


class UpdateJob(Job):
    """Applies pending gradients. They cannot be computed again, so a rollback restores them."""

    updates = True
    only_updates = True
    has_samples = False

    def __init__(
        self, inventory: Inventory, rollback: Rollback, updater: Updater, sharing: Alone
    ) -> None:
        super().__init__(inventory, Batch.of_nothing(), rollback)
        self._updater = updater
        self.sharing = sharing

    def work(self) -> Work[None]:
        self.sharing.prepare({}, self._updater.is_pending_exact)
        yield from ()

    def update(self) -> None:
        self.result.exact = self._updater.is_pending_exact
        self.sharing.sum_pending(self.result)
        self._updater.guard_update(self.inventory, self.sharing.needs_snapshot)
        if self._updater.edits_gradients:
            self.rollback.gradients.save(self.inventory.parameters)
        with self.sharing.around_update():
            self._updater.apply(self.inventory, self.result, self.sharing.meet_before_step)

    def commit(self, counts: tuple[int, ...]) -> None:
        self._updater.commit(self.inventory)
        self.sharing.commit()
        self.skip()

    def skip(self) -> None:
        self.inventory.clear_gradients()
        self._updater.note_pending(None)
