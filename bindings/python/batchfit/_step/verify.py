"""Running the exactness check on request."""

from collections.abc import Callable
from typing import Any

from .. import _core
from .._data.batch import Batch
from .._data.loss import BatchLoss, Hints
from .._errors import BatchError
from .._exactness.check import Check
from .._exactness.finding import Doubt, Finding, Program
from .._exactness.passes import Work
from .._exactness.windows import Room
from .._inventory import Inventory
from .._results import Verdict
from .._rollback.gradients import gradients_set_aside
from .._rollback.rollback import Rollback
from .jobs import Job


class VerifyJob(Job):
    """Each slice that fits is tried, whole and in two parts."""

    evaluates = True

    def __init__(
        self,
        inventory: Inventory,
        batch: Batch,
        rollback: Rollback,
        loss_fn: Callable[[Any], Any],
        hints: Hints,
        machine: _core.Machine,
    ) -> None:
        super().__init__(inventory, batch, rollback)
        self.function = loss_fn
        least, self._multiple = machine.rules()
        self._least = max(least, self.min_slice)
        self.min_slice = 2 * -(-self._least // self._multiple) * self._multiple
        if batch.samples < self.min_slice:
            raise BatchError(f"verify needs a batch of at least {self.min_slice} samples")
        inputs = [tensor for tensor, *_ in batch.tensors if tensor.is_leaf]
        every = (*inventory.parameters, *inputs, *rollback.tracked_leaves)
        leaves = [leaf for leaf in every if leaf.requires_grad]
        program = Program(inventory, rollback, BatchLoss(hints).hints, leaves, False, True)
        is_off = not machine.settings()["checks"]
        self._program = program._replace(function=loss_fn, is_compared_as_given=is_off)
        self._finding = Finding()
        self.verdicts: list[Verdict] = []

    def _try(self, program: Program, finding: Finding) -> Work[None]:
        check = Check(program, finding)
        check.note(Doubt("", [(self.first, self.count)]))
        room = Room(self.batch.samples, self.count, self.count, self._least, self._multiple)
        with gradients_set_aside(program.leaves):
            yield from check.run(self.batch, room)

    def work(self) -> Work[None]:
        finding = self._finding
        if not all(verdict.exact for verdict in self.verdicts) or finding.layout not in (
            None,
            self.batch.layout,
        ):
            return
        yield from self._try(self._program, finding)
        if finding.is_exact and finding.hints_miss is None:
            self.verdicts.append(Verdict(True, finding.error, None))
            return
        cause = finding.cause
        if finding.is_exact:
            cause = f"weight= is wrong, so step uses weights of its own: {finding.hints_miss}"
        as_given = Finding()
        yield from self._try(self._program._replace(is_compared_as_given=True), as_given)
        has_run = as_given.slicing != _core.SLICING_IMPOSSIBLE
        self.verdicts.append(Verdict(False, as_given.error if has_run else float("inf"), cause))
