"""Carries out the state machine's actions. It decides nothing.

The life of a call. `begin` starts it. `advance` carries actions out until the user's function is
due, for a slice or for a trial of the check, and stops there. Whoever drives the call runs that
pass's forward and backward inside `around_pass`, and tells `end_pass` how it went. When `advance`
finds no more passes, `conclude` gives the result or raises. `run` is that loop for a job that has
its own function, and attempts.py hands the same loop to the caller.

All of it happens within `take_turn`. A loop of the caller's is paused between its blocks, and its
owner may never come back. Whatever cuts a call short, `end` rolls it back. An interrupt may cut
that short too, so it can be repeated: by the loop's finaliser, or at the latest by the next call.
"""

import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch

from .. import _core
from .._classify import classify
from .._data.layouts import Batches
from .._devices.memory import Devices
from .._errors import Error, OptionError, TornUpdate, logger, summarise
from .._exactness.errors import without_variables
from .._exactness.finding import Doubt
from .._exactness.passes import Pass, Work
from .._exactness.stage import entering
from .._log import show_messages
from .._remedies.eager import running_eagerly
from .._remedies.remedies import Remedies
from .._results import Result
from .._update.updater import Updater
from .failures import Failures
from .jobs import Job
from .modes import SavedModes
from .offers import Levels
from .reclaim import Reclaimer
from .settings import Settings
from .turns import Turn, Turns

Returned = TypeVar("Returned")

_NOTHING = nullcontext()
_NAP_SECONDS = 0.05
_INTERRUPTS = (KeyboardInterrupt, SystemExit)
# In place of an action: a pass is open, and the action's outcome is still to be reported.
_IN_PASS = -1
_EXACT = {_core.EXACT: True, _core.INEXACT: False, _core.UNCHECKED: None}
_LEFT_EARLY = "the loop over tuner.attempts was left before its end, so the step was rolled back"
_ENDED = (
    "this step has been rolled back: its loop was left, it raised an error, or the tuner has been "
    "called again since; call tuner.attempts anew"
)


class Driver:
    """Runs one call at a time. Each action's method reports the outcome, and gives the next action.

    Attributes:
        is_interrupted: Set from any thread or signal handler, and cleared when it takes effect.
    """

    _job: Job
    current: Pass
    turn: Turn

    def __init__(
        self,
        machine: _core.Machine,
        messages: list[tuple[int, str]],
        settings: Settings,
        devices: Devices,
        updater: Updater,
        remedies: Remedies,
        levels: Levels,
        batches: Batches,
        failures: Failures,
        reclaimer: Reclaimer,
        bypassing: Callable[[bool], AbstractContextManager[None]],
    ) -> None:
        self._machine = machine
        self._messages = messages
        self._devices = devices
        self._updater = updater
        self._remedies = remedies
        self._levels = levels
        self._in_force: dict[str, int] = {}
        self._batches = batches
        self._failures = failures
        self._reclaimer = reclaimer
        self._bypassing = bypassing
        self._bypass: AbstractContextManager[None] = _NOTHING
        self._settings = settings
        self._began_at = self._retried_at = 0.0
        self._turns = Turns()
        self._modes: SavedModes | None = None
        self._has_job = self._has_begun = self._is_dirty = self._is_retry = False
        self._action = _core.FINISH
        self._work: Work[None] | None = None
        self._is_checking = False
        self._counted = 0
        self.is_interrupted = False

    def is_running(self, turn: Turn) -> bool:
        return self._has_job and self._turns.holds(turn)

    def take_turn(self, work: Callable[..., Returned], /, *args: Any, **kwargs: Any) -> Returned:
        """If `work` leaves a job unfinished, the call is paused and keeps its turn."""
        turn = Turn(sys._getframe())
        try:
            while (left := self._turns.take(turn)) is not None:
                self._modes = None
                self.end(left)
            self.turn, self._modes = turn, SavedModes()
            returned = work(*args, **kwargs)
            self.pause(turn)
        except BaseException as error:
            self.end(turn, error)
            raise
        return returned

    def resume(self, turn: Turn) -> None:
        """Goes on with a paused call, from the caller's frame."""
        if not self.is_running(turn):
            raise Error(_ENDED)
        turn.thread, turn.frame, self._modes = threading.get_ident(), sys._getframe(1), SavedModes()
        self._bypass_wrappers()

    def pause(self, turn: Turn) -> None:
        """A call whose job is done gives its turn up."""
        self._bypass.__exit__(None, None, None)
        self._bypass, self._modes, turn.frame = _NOTHING, None, None
        if not self._has_job:
            self._turns.release()
            self._devices.uncap()
            self._updater.held_interruptions.deliver()

    def end(self, turn: Turn, error: BaseException | None = None) -> None:
        """Rolls back what is left of the turn's call. Without an error, its owner has left it."""
        if not self._turns.holds(turn):
            self._updater.held_interruptions.deliver()
            return
        if self._modes is not None:
            self._modes.restore(error)
        try:
            if self._has_job:
                if error is None:
                    logger.warning(_LEFT_EARLY)
                self._abandon(error or Error(_LEFT_EARLY))
        finally:
            self._bypass = _NOTHING
            self.pause(turn)

    def _bypass_wrappers(self) -> None:
        self._bypass = self._bypassing(self._job.runs_backward)
        self._bypass.__enter__()

    def begin(self, job: Job, name: str) -> None:
        if self._devices.check_for_capture():
            raise Error("a CUDA graph is being captured, where a fault cannot be rolled back")
        self._devices.cap(self._settings.refuses_spill)
        batch, across_ranks = job.batch, job.sharing.across_ranks
        self._is_dirty = self._is_retry = self._has_begun = False
        self._job, self._has_job = job, True
        self._began_at = self._retried_at = time.perf_counter()
        try:
            self._action = self._machine.begin(
                name,
                batch.samples,
                batch.size if len(job.batches) == 1 else max(b.size for b in job.batches),
                job.min_slice,
                job.evaluates,
                job.only_updates,
                across_ranks,
                job.sharing.in_lockstep,
                self._levels.of(job),
                job.verdict(),
                job.slicing is not None,
            )
        except (ValueError, TypeError, OverflowError) as error:
            raise OptionError(f"name, samples or size is not valid: {error}") from None
        self._has_begun = True
        if job.slicing is not None and (job.slicing.finding or job.inventory.batch_norms):
            self._tell_cause(job)
        self._reclaimer.begin()

    def _tell_cause(self, job: Job) -> None:
        if job.slicing is not None and (cause := job.slicing.cause):
            self._machine.set_cause(cause.encode(errors="replace"))

    def run(self) -> Result:
        job = self._job
        self._bypass_wrappers()
        while self.advance():
            try:
                with self.around_pass():
                    job.run_pass(self.current)
            except BaseException as error:
                self.end_pass(error)
            else:
                self.end_pass(None)
        return self.conclude()

    def advance(self) -> bool:
        """Tells whether it has stopped at a pass, and not at the end."""
        action, messages = self._action, self._messages
        while True:
            if messages:
                # A wait must be seen even where only warnings are.
                show_messages(
                    messages, self._settings.is_debugging, logging.WARNING * (action == _core.WAIT)
                )
            if action == _IN_PASS or action == _core.FINISH:
                return action == _IN_PASS
            self._action = action = _ACTIONS[action](self)

    def around_pass(self) -> AbstractContextManager[object]:
        """Goes around every pass's forward and backward, in every kind of call."""
        # A CUDA graph would overwrite the gradients and outputs of the slice before.
        is_eager = self.current.slices > 1 and self._devices.replay_graphs()
        own = self._with_changes(is_eager) if is_eager or self._in_force else self.current.around
        shared = self._job.sharing.around_pass(self._is_checking, self._job.slices)
        return own if shared is None else entering([shared, own])

    @contextmanager
    def _with_changes(self, is_eager: bool) -> Iterator[None]:
        compiling = running_eagerly() if is_eager else _NOTHING
        with compiling, self.current.around, self._remedies.around_slice():
            yield

    def end_pass(self, error: BaseException | None) -> bool:
        """Tells whether the call may still commit."""
        del self.current
        # The contexts around a pass may fail to end, if an interrupt has struck in one of them.
        if isinstance(error, Exception) and isinstance(error.__context__, _INTERRUPTS):
            error = error.__context__
        self._action = action = self._resume(error)
        return action != _core.ROLL_BACK or self._failures.latest is None or self._failures.may_pass

    def _resume(self, error: BaseException | None) -> int:
        """Goes on with the job's work, up to its next pass or the end of the machine's action."""
        job, work = self._job, self._work
        assert work is not None
        if isinstance(error, StopIteration):
            # A generator would turn it into another error.
            return self._fail(error)
        try:
            found = next(work, None) if error is None else work.throw(error)
        except StopIteration:
            found = None
        except Doubt as doubt:
            assert job.slicing is not None
            job.slicing.doubt(without_variables(doubt).with_traceback(None))
            return self._machine.redo()
        except BaseException as raised:
            return self._fail(raised)
        finally:
            del error
        if found is None:
            return self._end_check() if self._is_checking else self._end_slice()
        if self.is_interrupted:
            return self._take_interruption()
        self.current = found
        return _IN_PASS

    def conclude(self) -> Result:
        job = self._job
        try:
            status, attempts = self._machine.ending()
            if status == _core.OK:
                job.commit(self._machine.counts())
                job.result.attempts = attempts
                job.result.lost_seconds = self._retried_at - self._began_at
                job.result.remedies = tuple(self._in_force)
                return job.result
            if status != _core.SKIPPED:
                self._failures.raise_for(status, job)
            logger.warning("%s", self._failures.explain(job))
            job.skip()
            return Result(attempts=attempts, skipped=True)
        finally:
            self._clean_up()

    def _abandon(self, error: BaseException) -> None:
        sharing, owes_vote = self._job.sharing, False
        try:
            self._machine.set_detail(summarise(error))
            # Before it has begun, the other ranks are told by `attending`.
            owes_vote = self._machine.abandon() and self._has_begun
            # Ctrl-C can strike between two actions, too.
            if self._is_dirty and self._updater.undoable:
                self._restore()
        finally:
            try:
                if owes_vote:
                    sharing.withdraw(error)
            finally:
                self._clean_up()

    def _clean_up(self) -> None:
        job, self._work, self._is_dirty = self._job, None, False
        vars(self).pop("current", None)
        self._failures.forget()
        job.rollback.release()
        self._updater.release()
        self._updater.undoable = True
        torch.clear_autocast_cache()
        for batch in job.batches:
            self._batches.notice_edits(batch)
        self._has_job = False
        del self._job

    def _fail(self, error: BaseException) -> int:
        job = self._job
        if (
            job.sharing.is_outrun
            and isinstance(error, Exception)
            and job.rollback.gradients.is_whole
        ):
            without_variables(error).with_traceback(None)
            return self._machine.follow()
        has_saved_gradients = self._job.rollback.gradients.is_whole
        return self._failures.report(error, has_saved_gradients, self._updater.undoable)

    def _take_interruption(self) -> int:
        self.is_interrupted = False
        return self._failures.report_interruption()

    def _measure(self) -> int:
        return self._machine.report_reading(*self._devices.read())

    def _prepare(self) -> int:
        self._is_dirty = False
        self._job.prepare()
        return self._machine.succeed()

    def _start(self, is_check: bool) -> int:
        job = self._job
        job.first, job.count, job.index, job.slices = self._machine.slice()
        self._is_dirty, self._is_checking = True, is_check
        if self.is_interrupted:
            return self._take_interruption()
        try:
            if job.index == 0 or self._is_retry:
                self._begin_attempt()
            self._work = job.check() if is_check else job.work()
        except BaseException as error:
            return self._fail(error)
        return self._resume(None)

    def _check(self) -> int:
        self._counted = self._job.batch.samples
        return self._start(is_check=True)

    def _run_slice(self) -> int:
        return self._start(is_check=False)

    def _begin_attempt(self) -> None:
        is_retry, self._is_retry = self._is_retry, False
        self._in_force, guard, exactness = self._machine.attempt()
        self._job.is_exact = _EXACT[exactness]
        self._updater.begin_attempt(self._in_force, guard)
        if is_retry:
            self._retried_at = time.perf_counter()
            self._devices.cap(self._settings.refuses_spill)
            for batch in self._job.batches:
                batch.refuse_edited()
        self._remedies.begin_attempt(self._in_force, self._job.updates)
        if self._settings.watches_peak:
            self._devices.watch_peak()

    def _end_check(self) -> int:
        job = self._job
        self._tell_cause(job)
        samples, size = job.batch.samples, max(batch.size for batch in job.batches)
        recount = () if samples == self._counted else (samples, size)
        return self._machine.report_verdict(job.verdict(), *recount)

    def _end_slice(self) -> int:
        job = self._job
        self._is_dirty = not job.evaluates or job.sharing.in_lockstep
        return self._machine.succeed(job.index == job.slices - 1 and self._devices.have_flushed())

    def _update(self) -> int:
        try:
            self._job.update()
        except BaseException as error:
            return self._fail(error)
        self._is_dirty = False
        return self._machine.succeed(False, self._updater.undoable)

    def _report_votes(self, votes: list[Any], redo: bool) -> int:
        for other in self._job.sharing.reasons.values():
            self._machine.set_detail(other.encode())
        return self._machine.report_votes(votes, redo)

    def _propose(self) -> int:
        answers, has_failure = self._job.sharing.propose(self._machine.proposal())
        if has_failure:
            return self._report_votes(answers, False)
        return self._machine.report_proposals(answers)

    def _agree(self) -> int:
        vote = self._machine.vote()
        reason = b"" if vote[0] == _core.OK else self._failures.own_reason()
        return self._report_votes(*self._job.sharing.vote(vote, reason))

    def _restore(self) -> None:
        rollback = self._job.rollback
        work, self._work = self._work, None
        if work is not None:
            work.close()
        vars(self).pop("current", None)
        self._job.drop_attempt()
        self._remedies.drop_attempt()
        rollback.settle()
        self._updater.roll_back()
        rollback.restore()
        self._is_dirty = False
        rollback.announce()

    def _roll_back(self) -> int:
        self._is_retry = True
        try:
            self._restore()
        except Exception as error:
            self._is_dirty = False
            if classify(error) == "device_lost":
                return self._failures.report_lost_device(error)
            if self._updater.has_snapshot:
                raise TornUpdate(
                    "a failed update could not be undone; reload a checkpoint"
                ) from error
            raise
        return self._machine.succeed()

    def _reclaim(self) -> int:
        return self._reclaimer.reclaim(self._job, self._failures.latest)

    def _wait(self) -> int:
        seconds = self._machine.wait_seconds()
        naps = math.ceil(seconds / _NAP_SECONDS)
        for _ in range(naps):
            if self.is_interrupted:
                return self._take_interruption()
            time.sleep(seconds / naps)
        return self._machine.succeed()

    def _give_up(self) -> int:
        self._failures.call_on_give_up(self._job)
        return self._machine.succeed()


_ACTIONS = {
    _core.SURVEY: Driver._measure,
    _core.MEASURE: Driver._measure,
    _core.PREPARE: Driver._prepare,
    _core.PROPOSE: Driver._propose,
    _core.CHECK: Driver._check,
    _core.RUN_SLICE: Driver._run_slice,
    _core.AGREE: Driver._agree,
    _core.UPDATE: Driver._update,
    _core.ROLL_BACK: Driver._roll_back,
    _core.RECLAIM: Driver._reclaim,
    _core.WAIT: Driver._wait,
    _core.GIVE_UP: Driver._give_up,
}
