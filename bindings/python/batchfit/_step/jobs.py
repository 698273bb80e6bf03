"""What each kind of call does in a slice, an update and a rollback."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from .._data.batch import Batch
from .._inventory import Inventory
from .._parallel.one_process import ALONE, Alone
from .._results import Result
from .._rollback.rollback import Rollback
from .._update.updater import Updater
from . import batch_norm

UNCHANGED = nullcontext()


class Job:
    """One call's work. The driver sets `first`, `count`, `index` and `slices` for each slice, and
    calls `open_slice`, then `run_slice` inside `around_slice`, then `close_slice`."""

    evaluates = False
    updates = False
    runs_backward = True
    has_samples = True
    """Without any, there is no forward or backward between opening a slice and closing it."""
    sharing: Alone = ALONE

    def __init__(self, inventory: Inventory, batch: Batch, rollback: Rollback) -> None:
        self.inventory = inventory
        self.batch = batch
        self.rollback = rollback
        self.result = Result()
        self.first = self.count = self.index = self.slices = 0
        self.min_slice = batch_norm.MIN_SLICE if inventory.batch_norms else 1

    def prepare(self) -> None:
        self.rollback.save(self.inventory)

    def open_slice(self) -> None:
        pass

    def around_slice(self) -> AbstractContextManager[object]:
        return UNCHANGED

    def run_slice(self) -> None:
        pass

    def close_slice(self) -> None:
        pass

    def update(self) -> None:
        pass

    def drop_attempt(self) -> None:
        """Lets go of what the failed attempt holds, before anything else needs memory."""

    def commit(self, counts: tuple[int, ...]) -> None:
        """`counts` are those of the last attempt's slices."""

    def skip(self) -> None:
        """In place of `commit`, if the policy skips the batch."""


class FunctionJob(Job):
    """Gives each slice to a function. A caller who drives the call from outside takes the place of
    `run_slice`, with `take_data` and then `accept` or `report`."""

    function: Callable[..., Any]
    _data: Any = None

    def take_data(self) -> Any:
        """The job lets go of the slice, so that a copy is freed as soon as it has been used."""
        data, self._data = self._data, None
        return data

    def share(self) -> float:
        """The factor on this slice's loss."""
        raise NotImplementedError

    def accept(self, returned: Any) -> None:
        """Takes what the function returned."""
        raise NotImplementedError

    def report(self, loss: Any, outputs: Any) -> None:
        """Takes a loss, or None, that needs no backward."""
        raise NotImplementedError

    def drop_attempt(self) -> None:
        self._data = None


class UpdateJob(Job):
    """Applies pending gradients. They cannot be computed again, so a rollback restores them."""

    updates = True
    has_samples = False

    def __init__(
        self, inventory: Inventory, rollback: Rollback, updater: Updater, sharing: Alone
    ) -> None:
        super().__init__(inventory, Batch.of_nothing(), rollback)
        self._updater = updater
        self.sharing = sharing

    def close_slice(self) -> None:
        self.sharing.prepare({})

    def update(self) -> None:
        self.sharing.sum_pending(self.result)
        self._updater.guard_update(self.inventory, self.sharing.needs_snapshot)
        if self._updater.edits_gradients:
            self.rollback.gradients.save(self.inventory.parameters)
        self._updater.apply(self.inventory, self.result, self.sharing.meet_before_step)

    def commit(self, counts: tuple[int, ...]) -> None:
        self._updater.commit(self.inventory, self.result)
        self.sharing.commit()
        self.skip()

    def skip(self) -> None:
        self.inventory.clear_gradients()
        self._updater.has_pending = False
