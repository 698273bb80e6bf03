"""One search for an exact way to slice, over the ways in which a batch can be cut."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._classify import causes, classify
from .._data.batch import Batch
from .._data.layouts import find_others
from .._remedies.saved_tensors import is_refusal_of_hooks
from .._rollback.attributes import Cell
from .errors import is_fault, is_of_cutting, without_variables
from .examination import Examination
from .finding import Doubt, Finding, Program
from .passes import Work
from .pieces import Pieces
from .stage import ActivationsNeeded
from .trial import Trial
from .weights import GIVEN, UNCHECKED
from .windows import Room, Window

# A random permutation may happen to keep each part to itself. By the samples of a trial, this
# many trials bring the chance that all of them do below one in 4,000.
_RANDOM_TRIALS = {2: 12, 3: 8, 4: 5}
_FEWEST_RANDOM_TRIALS = 4
_MAX_BLANK_TRIALS = 4
_BEYOND_ALL_METHODS = 2


class _Failure(NamedTuple):
    examination: Examination
    batch: Batch
    error: BaseException | None


def _is_inconclusive(error: BaseException) -> bool:
    return is_of_cutting(error) or isinstance(error, ActivationsNeeded)


def _needs_activations(error: BaseException) -> bool:
    return any(isinstance(e, ActivationsNeeded) or is_refusal_of_hooks(e) for e in causes(error))


def _summarise(error: BaseException) -> str:
    return f"{type(error).__name__} on a slice: {error}".partition("\n")[0][:200]


class Search:
    """It works on drafts, and leaves `finding` as it is.

    Args:
        rejected: The methods that real slices have spoken against.
        unsaved: Gains what forward changes and reads, and no rollback had saved.

    Attributes:
        outdone: The methods that have failed where a dearer one has passed.
    """

    def __init__(
        self,
        program: Program,
        finding: Finding,
        doubt: Doubt | None,
        rejected: Sequence[Any],
        unsaved: list[Cell],
        clear_gradients: Callable[[], None],
    ) -> None:
        self.program = program
        self.finding = finding
        self.doubt = doubt
        self._rejected = rejected
        self.outdone: list[Any] = []
        self._unsaved = unsaved
        self._clear_gradients = clear_gradients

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
            if trial.ragged_paths or examination.finding.cells:
                wanted = max(wanted, _FEWEST_RANDOM_TRIALS)
            if all(each.is_blank for each in examination.trials):
                wanted = max(wanted, min(len(examination.trials) + 1, _MAX_BLANK_TRIALS))

    def _survey_whole(self, examination: Examination, batch: Batch, room: Room) -> Work[bool]:
        """Tells whether there was room for that."""
        draft, window = examination.finding, room.whole_window()
        if not (window and self.finding.may_try_whole) or draft.needs_activations:
            return False
        examination.whole_trial = self._make_trial(draft, batch, window)
        try:
            yield from examination.survey(examination.whole_trial)
        except Exception as error:
            if not is_fault(error):
                raise
            self.program.rollback.settle()
            return False
        return True

    def _examine(self, examination: Examination, batch: Batch, room: Room) -> Work[bool]:
        yield from self._survey(examination, batch, room)
        draft = examination.finding
        has_whole = examination.meeting is None and (
            yield from self._survey_whole(examination, batch, room)
        )
        least_effort, draft.hints_miss = 0 if has_whole else draft.least_effort, None
        if has_whole:
            draft.least_effort = _BEYOND_ALL_METHODS
        outdone: list[Any] = []
        for method in examination.list_methods():
            is_allowed = method not in self._rejected and method.effort >= least_effort
            if is_allowed and (yield from examination.test(method)):
                examination.adopt(method)
                self.outdone = outdone
                draft.least_effort = min(draft.least_effort, method.effort)
                return True
            if method is GIVEN:
                misses = [miss.reason for miss in examination.misses]
                draft.hints_miss = next(iter(misses), self.doubt.reason if self.doubt else None)
            elif is_allowed:
                outdone.append(method)
        return False

    def _draft(self, batch: Batch, multiple: int, is_same_layout: bool) -> Finding:
        finding = self.finding
        if not is_same_layout:
            finding = Finding(steps=finding.steps, generators=finding.generators)
            finding.may_try_whole = self.finding.may_try_whole
        return finding.draft(batch.layout, multiple)

    def _list_cuts(
        self, batch: Batch, room: Room, failures: list[_Failure]
    ) -> Iterator[tuple[Batch, Room]]:
        """`failures` grows on the way."""
        yield batch, room
        if self.program.is_compared_as_given:
            return
        # A slice of one loses a dimension to `squeeze`, and groups of rows may belong together.
        for coarser in room.coarser():
            if failures[-1].error is not None or failures[-1].examination.has_met_nan:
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
                if _needs_activations(error) and not draft.needs_activations:
                    draft.needs_activations = True
                    continue
                if is_first and not is_of_cutting(error):
                    raise
                if classify(error) == "device_lost":
                    raise
                self.program.rollback.settle()
                if is_fault(error):
                    return None
                return _Failure(examination, batch, without_variables(error))
            finally:
                self._unsaved += examination.unsaved
                self.program.rollback.adopt(draft.cells.values())
            return draft if has_passed else _Failure(examination, batch, None)

    def run(self, batch: Batch, room: Room) -> Work[Finding]:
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
            if outcome is None and cut is batch and (yield from self._runs_alone(cut, fitting)):
                raise MemoryError("no room to check two groups of samples together")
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
            if not _is_inconclusive(error):
                raise
            pieces = None
        draft.slicing, draft.cause, draft.hints_miss = _core.SLICING_INEXACT, cause, None
        if pieces is not None:
            examination.adopt(pieces)
            draft.slicing = _core.SLICING_EXACT_WITH_BATCH
            draft.shapes |= room.shapes
        return draft

    def _runs_alone(self, batch: Batch, room: Room) -> Work[bool]:
        """Whether the least slice does. Unchecked slices may then still save the step."""
        draft = self._draft(batch, room.multiple, is_same_layout=True)
        try:
            yield from self._make_trial(draft, batch, next(room.spare_windows(0))).survey_one(0)
        except Exception as error:
            if not (_is_inconclusive(error) or is_fault(error)):
                raise
            return False
        return True

    def _runs_elsewhere(self, batch: Batch, room: Room) -> Work[bool]:
        """Then an error has come from some samples, and not from cutting."""
        draft = self._draft(batch, room.multiple, is_same_layout=True)
        examination = Examination(self.program, draft)
        trial = self._make_trial(draft, batch, room.far_window(self.doubt, self.finding.steps))
        try:
            yield from examination.survey(trial)
            yield from examination.test(UNCHECKED)
        except Exception as error:
            if not _is_inconclusive(error):
                raise
            return False
        return True

    def confirm(self, batch: Batch, room: Room) -> Work[bool]:
        """One short trial of what has been found."""
        draft = self._draft(batch, room.multiple, is_same_layout=True)
        draft.sites.derived = self.finding.sites.derived
        examination = Examination(self.program, draft)
        window = room.choose_windows(None, draft.steps, False)[0]
        examination.trials.append(self._make_trial(draft, batch, window))
        try:
            return (yield from examination.test(draft.method, learns=False))
        except Exception as error:
            if _is_inconclusive(error):
                return False
            raise
