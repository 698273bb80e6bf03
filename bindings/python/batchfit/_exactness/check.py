"""Finding out whether slices are exact.

The life of a finding. Nothing is known until the machine first plans slices. The check then takes a
few samples, as many as a slice of that plan, and runs them whole and in two parts:

1. A survey, with forward alone, finds where the program adds samples up, what its forward changes,
   and whether samples meet by its very form.
2. Each way of slicing is tried in turn, by the code that would run the real slices, until one gives
   the whole's totals, gradient, loss and state. Weights come first, then two passes over totals.
3. If none does, the batch is cut in other ways, and last the model alone is sliced.

Every real slice is then watched, and raises Doubt at anything that no trial has covered. The step
is rolled back, the check runs on the samples in question, and the step starts again. The same doubt
twice makes that step's slices inexact. Besides, a short trial repeats at growing intervals.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .. import _core
from .._data.batch import Batch
from .._rollback.attributes import Cell
from .._rollback.randomness import is_generator, save_generator
from .errors import is_fault
from .finding import MAX_INTERVAL, Doubt, Finding, Program
from .passes import Work
from .search import Search
from .state import FLOWS, id_of
from .traces import walk
from .watch import GradientsUsed
from .windows import Room

_MAX_SEARCHED_VALUES = 20_000


class Check:
    """For one call of the tuner.

    Attributes:
        obstacle: Why this call's slices are not exact, where the finding does not say so.
        unsaved: What forward changes and reads, and failed attempts have left changed.
    """

    def __init__(self, program: Program, finding: Finding) -> None:
        self.program = program
        self.finding = finding
        self.doubt: Doubt | None = None
        self.obstacle: str | None = None
        self.unsaved: list[Cell] = []
        # Each reason that has been looked into, with the method that it was about.
        self._settled: list[tuple[str, Any]] = []
        self._rejected: list[Any] = []
        self._pending: set[int] = set()

    def _clear_gradients(self) -> None:
        """Those that are pending have been saved, and their memory serves the trials."""
        for leaf in self.program.leaves:
            if id(leaf) in self._pending and leaf.grad is not None:
                leaf.grad.zero_()
            else:
                leaf.grad = None

    def _cuts_anew(self, found: Finding, batch: Batch, room: Room) -> bool:
        """If not, the same slice would raise the same error again."""
        old, cut = self.finding, (found.layout, found.multiple)
        if old.layout is None:
            return not found.is_exact or cut != (batch.layout, room.multiple)
        return found.slicing != old.slicing or cut != (old.layout, old.multiple)

    def _renew(self, batch: Batch, room: Room) -> Work[None]:
        finding, doubt = self.finding, self.doubt
        search = Search(
            self.program, finding, doubt, self._rejected, self.unsaved, self._clear_gradients
        )
        tries_cheaper = finding.is_escalated and finding.steps >= MAX_INTERVAL and finding.is_due
        may_stand = finding.is_exact and doubt is None and not tries_cheaper
        if may_stand and (yield from search.confirm(batch, room)):
            finding.shapes |= room.shapes
            return
        found = yield from search.run(batch, room)
        if doubt and doubt.error is not None and not self._cuts_anew(found, batch, room):
            raise doubt.error
        found.is_escalated = bool(self._rejected)
        # The next trials take other samples, on which they might pass.
        self._rejected += search.outdone
        vars(finding).update(vars(found), due_step=finding.due_step)
        if doubt is not None and doubt.accept is not None:
            doubt.accept()

    def note(self, doubt: Doubt) -> None:
        self.doubt = doubt
        if doubt.rejects_method:
            self._rejected.append(self.finding.method)

    def run(self, batch: Batch, room: Room) -> Work[None]:
        """Brings the finding up to date, as far as this plan's slices need that."""
        finding, doubt = self.finding, self.doubt
        question = doubt.reason if doubt else "", finding.method
        if doubt is not None and not doubt.rejects_method and question in self._settled:
            self.obstacle, self.doubt = doubt.reason, None
        is_new_shape = finding.is_exact and not room.shapes <= finding.shapes
        if self.obstacle or not (self.doubt or finding.is_due or is_new_shape):
            return
        with self.trying():
            try:
                yield from self._renew(batch.copying(), room)
            except GradientsUsed as used:
                finding.slicing, finding.cause = _core.SLICING_INEXACT, str(used)
            except Exception as error:
                # What has been found stands, and smaller slices would not make room for a trial.
                if not (is_fault(error) and finding.is_exact and not room.has_gradient):
                    raise
                finding.shapes |= room.shapes
                if doubt is not None:
                    self.obstacle = f"{doubt.reason}, and there is no room for another"
            self._settled.append(question)
            self.doubt = None
            finding.postpone()
            finding.blank_paddings = {}
        # A change that leaves the same values when it is repeated has done no harm.
        self.unsaved = [
            c
            for c in self.unsaved
            if not (finding.is_exact and finding.rules.get(id_of(c)) == FLOWS)
        ]

    def give_up(self) -> None:
        """On trimming, for a while, after trials that may have ended in an error."""
        self.finding.pause_trimming()
        with self.trying():
            self.program.rollback.settle()

    @contextmanager
    def trying(self) -> Iterator[Callable[[], None]]:
        """Goes around trials, and gives them a way to clear the gradients."""
        finding, rollback = self.finding, self.program.rollback
        if finding.generators is None:
            values = walk([("", self.program.function)], _MAX_SEARCHED_VALUES)
            finding.generators = [value for _, value in values if is_generator(value)]
        restores = list(map(save_generator, finding.generators))
        self._pending = {id(leaf) for leaf in self.program.leaves if leaf.grad is not None}
        self._clear_gradients()
        try:
            yield self._clear_gradients
        finally:
            for restore in restores:
                restore()
        rollback.settle()
        rollback.gradients.restore()
        rollback.state.restore_random()
        rollback.save(self.program.inventory)
