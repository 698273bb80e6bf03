"""Finding the state that a rollback leaves changed."""

from collections.abc import Callable
from typing import Any

from .._data.batch import Batch
from .._data.loss import BatchLoss, Hints
from .._exactness.distance import Sketch, distance, sketch
from .._exactness.passes import Pass, Work
from .._exactness.traces import find_changes, take_fingerprints
from .._inventory import Inventory
from .._results import DrillReport
from .._rollback.gradients import gradients_set_aside
from .._rollback.rollback import Rollback
from .jobs import UNCHANGED, Job

_TOLERANCE = 1e-6
# A GPU adds in an order that varies, and may do so in 16 bits.
_GPU_TOLERANCE = 1e-2


class DrillJob(Job):
    """The first slice that fits is run, rolled back as after a fault, and run again."""

    evaluates = True

    def __init__(
        self,
        inventory: Inventory,
        batch: Batch,
        rollback: Rollback,
        loss_fn: Callable[[Any], Any],
        hints: Hints,
        model: Any,
    ) -> None:
        super().__init__(inventory, batch, rollback)
        self.function = loss_fn
        self._loss = BatchLoss(hints)
        self._roots = [("model", model), ("loss_fn", loss_fn)]
        self._leaves = [p for p in inventory.parameters if p.requires_grad]
        self.report: DrillReport | None = None

    def _run_and_roll_back(self, count: int) -> Work[list[Sketch]]:
        with gradients_set_aside(self._leaves):
            self._loss.restart()
            data = self.batch.cut(0, count)
            shares = self._loss.shares_of(data, None, 1)
            yield Pass(
                data,
                0,
                count,
                0,
                1,
                lambda terms, _: self._loss.add(terms, shares, False),
                UNCHANGED,
            )
            computed = sketch(leaf.grad for leaf in self._leaves)
        self.rollback.settle()
        self.rollback.restore()
        self.rollback.announce()
        return computed

    def work(self) -> Work[None]:
        if self.index > 0:
            return
        start = take_fingerprints(self._roots)
        clean = yield from self._run_and_roll_back(self.count)
        between = take_fingerprints(self._roots)
        retried = yield from self._run_and_roll_back(self.count)
        # What is only filled in on first use, such as a cache, shows in neither comparison.
        traces = find_changes(start, between, True) + find_changes(
            between, take_fingerprints(self._roots), False
        )
        tolerance = _GPU_TOLERANCE if self.inventory.accelerators() else _TOLERANCE
        same_gradient = distance(clean, retried) <= tolerance
        self.report = DrillReport(tuple(dict.fromkeys(traces)), same_gradient)
