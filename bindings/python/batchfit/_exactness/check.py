"""Finding out whether slices are exact.

The life of a finding. Nothing is known until the machine first plans slices. The check then takes a
few samples, as many as a slice of that plan, and runs them whole and in two parts:

1. A survey, with forward alone, finds where the program adds samples up, what its forward changes,
   and whether samples meet by its very form.
2. Each way of slicing is tried in turn, by the code that would run the real slices, until one gives
   the whole's totals, gradient, loss and state. Weights come first, then two passes over totals.
3. If none does, the batch is cut in other ways, and last the model alone is sliced.

Every real slice is then watched, and raises Doubt at anything that no trial has covered. The step is
rolled back, the check runs on the samples in question, and the step starts again. The same doubt
twice makes that step's slices inexact. Besides, a short trial repeats at growing intervals.
"""

import copy
import traceback
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from .. import _core
from .._classify import causes, classify
from .._data.batch import Batch
from .._data.layouts import find_others
from .._errors import Error, Unjoinable
from .._remedies.failure import RemedyFailed
from .._remedies.saved_tensors import is_refusal_of_hooks
from .._rollback.attributes import Cell
from .._rollback.randomness import is_generator, save_generator
from .examination import Examination
from .finding import MAX_INTERVAL, Doubt, Finding, Program
from .passes import Work
from .pieces import Pieces
from .places import may_come_from_cutting
from .stage import ActivationsNeeded
from .state import Rule, id_of
from .traces import walk
from .trial import Trial
from .watch import Sites
from .weights import GIVEN, UNCHECKED
from .windows import Room, Window

_MAX_SEARCHED_VALUES = 20_000
# A random permutation may happen to keep each part to itself. By the samples of a trial, this
# many trials bring the chance that all of them do below one in 4,000.
_RANDOM_TRIALS = {2: 12, 3: 8, 4: 5}
_FEWEST_RANDOM_TRIALS = 4
_MAX_BLANK_TRIALS = 4


class _Failure(NamedTuple):
    examination: Examination
    batch: Batch
    error: BaseException | None


def is_fault(error: BaseException) -> bool:
    is_remedys = any(isinstance(each, RemedyFailed) for each in causes(error))
    return is_remedys or classify(error) in ("out_of_memory", "too_large", "suspect")


def is_of_cutting(error: BaseException) -> bool:
    if isinstance(error, Error):
        return isinstance(error, Unjoinable)
    return classify(error) == "other" and not is_fault(error) and may_come_from_cutting(error)


def without_variables(error: BaseException) -> BaseException:
    for each in causes(error):
        traceback.clear_frames(each.__traceback__)
    return error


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
        self._reasons: set[str] = set()
        self._rejected: list[Any] = []
        self._pending: set[int] = set()

    def _clear_gradients(self) -> None:
        """Those that are pending have been saved, and their memory serves the trials."""
        for leaf in self.program.leaves:
            if id(leaf) in self._pending and leaf.grad is not None:
                leaf.grad.zero_()
            else:
                leaf.grad = None

    def _make_trial(self, draft: Finding, batch: Batch, window: Window) -> Trial:
        return Trial(self.program, draft, batch, *window, self._clear_gradients)

    def _survey(self, examination: Examination, batch: Batch, room: Room) -> Work[None]:
        for restore in self.doubt.random_state if self.doubt else ():
            restore()
        windows = room.choose_windows(self.doubt, self.finding.steps, not self.finding.is_exact)
        spares = room.spare_windows(self.finding.steps)
        wanted = len(windows)
        while len(examination.trials) < wanted:
            window = windows.pop(0) if windows else next(spares)
            trial = self._make_trial(examination.finding, batch, window)
            yield from examination.survey(trial)
            for restore in trial.random_state_after:
                restore()
            if examination.meeting is not None:
                return
            if trial.is_random:
                wanted = max(wanted, _RANDOM_TRIALS.get(trial.samples, _FEWEST_RANDOM_TRIALS))
            if all(each.is_blank for each in examination.trials):
                wanted = max(wanted, min(len(examination.trials) + 1, _MAX_BLANK_TRIALS))

    def _examine(self, examination: Examination, batch: Batch, room: Room) -> Work[bool]:
        yield from self._survey(examination, batch, room)
        draft = examination.finding
        draft.hints_miss = None
        for method in examination.list_methods():
            if method not in self._rejected and (yield from examination.test(method)):
                examination.adopt(method)
                return True
            if method is GIVEN:
                misses = [miss.reason for miss in examination.misses]
                draft.hints_miss = next(iter(misses), self.doubt.reason if self.doubt else None)
        return False

    def _draft(self, batch: Batch, multiple: int, is_same_layout: bool) -> Finding:
        finding = self.finding
        if not is_same_layout:
            finding = Finding(steps=finding.steps, generators=finding.generators)
        copies = {
            k: copy.copy(v) for k, v in vars(finding).items() if isinstance(v, (set, dict, list))
        }
        sites = Sites({path: dict(roles) for path, roles in finding.sites.roles.items()}, set())
        return replace(finding, **copies, sites=sites, layout=batch.layout, multiple=multiple)

    def _list_cuts(
        self, batch: Batch, room: Room, failures: list[_Failure]
    ) -> Iterator[tuple[Batch, Room]]:
        """`failures` grows on the way."""
        yield batch, room
        if self.program.is_compared_as_given:
            return
        # A slice of one loses a dimension to `squeeze`, and pairs of rows may belong together.
        has_broken = failures[0].error is not None or failures[0].examination.has_met_nan
        if has_broken and (coarser := room.coarser()) is not None:
            yield batch, coarser
        for other in find_others(batch):
            if (fitting := room.for_samples(other.samples)) is not None:
                yield other, fitting

    def _try_cut(
        self, batch: Batch, room: Room, is_first: bool, is_same: bool
    ) -> Work[_Failure | Finding | None]:
        """None if there is no room for it. A fault with the first cut is the attempt's."""
        draft = self._draft(batch, room.multiple, is_same)
        while True:
            examination = Examination(self.program, draft)
            try:
                has_passed = yield from self._examine(examination, batch, room)
            except Exception as error:
                needs = any(
                    isinstance(e, ActivationsNeeded) or is_refusal_of_hooks(e)
                    for e in causes(error)
                )
                if needs and not draft.needs_activations:
                    draft.needs_activations = True
                    continue
                if is_first and not is_of_cutting(error):
                    raise
                if classify(error) == "device_lost":
                    raise
                self.program.rollback.settle()
                return (
                    None
                    if is_fault(error)
                    else _Failure(examination, batch, without_variables(error))
                )
            finally:
                self.unsaved += examination.unsaved
                self.program.rollback.adopt(draft.cells.values())
            return draft if has_passed else _Failure(examination, batch, None)

    def _search(self, batch: Batch, room: Room) -> Work[Finding]:
        failures: list[_Failure] = []
        for cut, fitting in self._list_cuts(batch, room, failures):
            outcome = yield from self._try_cut(cut, fitting, not failures, cut is batch)
            while outcome is None and (tighter := fitting.tighter()) is not None:
                fitting = tighter
                outcome = yield from self._try_cut(cut, fitting, False, cut is batch)
            if isinstance(outcome, Finding):
                outcome.slicing, outcome.cause = _core.SLICING_EXACT, None
                outcome.shapes |= fitting.shapes
                return outcome
            if outcome is not None:
                failures.append(outcome)
                if outcome.error is None and outcome.examination.has_batch_norm:
                    break
        return (yield from self._settle_for_less(failures, batch, room))

    def _settle_for_less(self, failures: list[_Failure], batch: Batch, room: Room) -> Work[Finding]:
        # A layout that had to be guessed, and gives another result, is the wrong one.
        ran = [each for each in failures if each.error is None and each.batch is batch]
        if not ran or batch.layout.anchor is not None or batch.layout.dim:
            examination, _, error = failures[0]
            if error is not None and (yield from self._runs_elsewhere(batch, room)):
                raise error
            draft = examination.finding
            problem = (yield from examination.explain()) if error is None else _summarise(error)
            draft.slicing, draft.cause = _core.SLICING_IMPOSSIBLE, f"it cannot be cut: {problem}"
            return draft
        examination = ran[0].examination
        draft, cause = examination.finding, (yield from examination.explain())
        try:
            is_allowed = not any(isinstance(method, Pieces) for method in self._rejected)
            pieces = (yield from examination.find_pieces()) if is_allowed else None
        except Exception as error:
            if not (is_of_cutting(error) or isinstance(error, ActivationsNeeded)):
                raise
            pieces = None
        draft.slicing, draft.cause, draft.hints_miss = _core.SLICING_INEXACT, cause, None
        if pieces is not None:
            examination.adopt(pieces)
            draft.slicing = _core.SLICING_EXACT_WITH_BATCH
            draft.shapes |= room.shapes
        return draft

    def _runs_elsewhere(self, batch: Batch, room: Room) -> Work[bool]:
        """Then an error has come from some samples, and not from cutting."""
        draft = self._draft(batch, room.multiple, is_same_layout=True)
        examination = Examination(self.program, draft)
        trial = self._make_trial(draft, batch, room.far_window(self.doubt, self.finding.steps))
        try:
            yield from examination.survey(trial)
            yield from examination.test(UNCHECKED)
        except Exception as error:
            if not (is_of_cutting(error) or isinstance(error, ActivationsNeeded)):
                raise
            return False
        return True

    def _confirm(self, batch: Batch, room: Room) -> Work[bool]:
        """One short trial of what has been found."""
        draft = self._draft(batch, room.multiple, is_same_layout=True)
        draft.sites.derived = self.finding.sites.derived
        examination = Examination(self.program, draft)
        window = room.choose_windows(None, draft.steps, False)[0]
        examination.trials.append(self._make_trial(draft, batch, window))
        try:
            has_passed = yield from examination.test(draft.method, learns=False)
        except Exception as error:
            if is_of_cutting(error) or isinstance(error, ActivationsNeeded):
                return False
            raise
        self.finding.shapes |= room.shapes
        return has_passed

    def _renew(self, batch: Batch, room: Room) -> Work[None]:
        finding, doubt = self.finding, self.doubt
        tries_cheaper = finding.is_escalated and finding.steps >= MAX_INTERVAL and finding.is_due
        if finding.is_exact and doubt is None and not tries_cheaper:
            if (yield from self._confirm(batch, room)):
                return
        before = finding.slicing, finding.layout, finding.multiple
        found = yield from self._search(batch, room)
        if doubt is not None and doubt.error is not None:
            if before == (found.slicing, found.layout, found.multiple) or (
                before[1] is None
                and found.is_exact
                and found.layout == batch.layout
                and found.multiple == room.multiple
            ):
                raise doubt.error
        found.is_escalated = bool(self._rejected)
        vars(finding).update(vars(found), due_step=finding.due_step)
        if doubt is not None and doubt.accept is not None:
            doubt.accept()

    def note(self, doubt: Doubt) -> None:
        self.doubt = doubt
        if doubt.rejects_method:
            self._rejected.append(self.finding.method)

    def run(self, batch: Batch, room: Room) -> Work[None]:
        """Brings the finding up to date, as far as this plan's slices need that."""
        finding, doubt, rollback = self.finding, self.doubt, self.program.rollback
        if doubt is not None and not doubt.rejects_method and doubt.reason in self._reasons:
            self.obstacle, self.doubt = doubt.reason, None
        is_new_shape = finding.is_exact and not room.shapes <= finding.shapes
        if self.obstacle or not (self.doubt or finding.is_due or is_new_shape):
            return
        if finding.generators is None:
            values = walk([("", self.program.function)], _MAX_SEARCHED_VALUES)
            finding.generators = [value for _, value in values if is_generator(value)]
        restores = list(map(save_generator, finding.generators))
        self._pending = {id(leaf) for leaf in self.program.leaves if leaf.grad is not None}
        self._clear_gradients()
        try:
            yield from self._renew(batch.copying(), room)
        except Exception as error:
            # What has been found stands, and smaller slices would not make room for a trial.
            if not (is_fault(error) and finding.is_exact and not room.has_gradient):
                raise
            finding.shapes |= room.shapes
            self.obstacle = doubt and f"{doubt.reason}, and there is no room for another"
        finally:
            for restore in restores:
                restore()
        self._reasons.update([doubt.reason] if doubt else [])
        self.doubt = None
        finding.postpone()
        # A change that leaves the same values when it is repeated has done no harm.
        self.unsaved = [
            c
            for c in self.unsaved
            if not (finding.is_exact and finding.rules.get(id_of(c)) is Rule.FLOW)
        ]
        rollback.settle()
        rollback.gradients.restore()
        rollback.state.restore_random()
        rollback.save(self.program.inventory)


def _summarise(error: BaseException) -> str:
    return f"{type(error).__name__} on a slice: {error}".partition("\n")[0][:200]
