"""Carries out the state machine's actions for one job. It decides nothing."""

import inspect
import logging
import math
import time
import traceback

import torch

from .. import _core
from .._classify import causes, classify
from .._devices.garbage import Collector
from .._devices.memory import flush_autograd, read_refusal
from .._errors import (
    Error,
    GaveUp,
    Interrupted,
    OptionError,
    Overruled,
    TornUpdate,
    logger,
    summarise,
)
from .._parallel.wrappers import bypassing
from .._results import Result
from .jobs import Job, MapJob
from .machine import log_messages

_FOREIGN_ERRORS = {_core.TORN_UPDATE: TornUpdate, _core.INTERRUPTED: Interrupted}
_NAP_SECONDS = 0.05
_STATUSES = {
    "out_of_memory": _core.OUT_OF_MEMORY,
    "too_large": _core.TOO_LARGE,
    "device_lost": _core.DEVICE_LOST,
}


def _drop_frames(error: BaseException) -> None:
    """A traceback holds the failed attempt's activations. Where it led stays, as text."""
    if hasattr(error, "add_note") and not getattr(error, "__notes__", None):
        error.add_note(
            "Raised at:\n" + "".join(traceback.format_tb(error.__traceback__, -8)).rstrip()
        )
    for cause in causes(error):
        traceback.clear_frames(cause.__traceback__)
        cause.__traceback__ = cause.__context__ = None


class Driver:
    """The method for each action reports its outcome, and gives the next action."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._context = job.context
        self._machine = job.context.machine
        self._first_fault: BaseException | None = None
        self._error: BaseException | None = None
        self._is_dirty = False
        self._is_retry = False
        self._update_faults = 0
        self._collector = Collector()

    def run(self, name: str) -> Result:
        job, context = self._job, self._context
        if context.devices.check_for_capture():
            raise Error("a CUDA graph is being captured, where a fault cannot be rolled back")
        try:
            action = self._machine.begin(
                name,
                job.batch.samples,
                job.batch.size,
                job.min_slice,
                job.evaluates,
                job.sharing is not None,
            )
        except (ValueError, TypeError, OverflowError) as error:
            raise OptionError(f"name, samples or size is not valid: {error}") from None
        context.is_running = True
        try:
            if context.may_meet_wrappers:
                with bypassing(context.wrappers, not isinstance(job, MapJob)):
                    self._follow(action)
            else:
                self._follow(action)
            return self._conclude()
        finally:
            self._clean_up()

    def _follow(self, action: int) -> None:
        messages, owes_vote = self._context.messages, False
        try:
            while action != _core.FINISH:
                action = _ACTIONS[action](self)
                if messages:
                    # A wait must be seen even where logging has not been set up.
                    log_messages(
                        messages, logging.WARNING if action == _core.WAIT else logging.DEBUG
                    )
        except BaseException as error:
            self._machine.set_detail(summarise(error))
            owes_vote = self._machine.abandon()
            # Ctrl-C can strike between two actions, too.
            if self._is_dirty and self._context.updater.undoable:
                self._restore()
            raise
        finally:
            if self._job.sharing is not None:
                self._job.sharing.sync_points.owes_vote = owes_vote

    def _clean_up(self) -> None:
        context = self._context
        self._first_fault = self._error = None
        context.state.release()
        context.saved_gradients.release()
        context.updater.release()
        context.updater.undoable = True
        context.is_running = False
        torch.clear_autocast_cache()
        if not context.copies_slices and self._job.batch.find_edit() is not None:
            context.copies_slices = True
            logger.info("the function edits its slice in place, so it gets copies from now on")
        context.updater.held_interruptions.deliver()

    def _conclude(self) -> Result:
        status, attempts = self._machine.ending()
        if status == _core.OK:
            self._job.finish()
            self._job.result.attempts = attempts
            return self._job.result
        if status == _core.SKIPPED:
            logger.warning("%s", self._explain())
            return Result(attempts=attempts, skipped=True)
        if status == _core.GAVE_UP:
            raise GaveUp(self._explain()) from self._first_fault
        if (blamed := self._explain_blame()) is not None:
            raise _FOREIGN_ERRORS.get(status, Error)(blamed)
        assert self._error is not None
        if status == _core.TORN_UPDATE:
            kind = type(self._error).__name__
            message = self._machine.explain(f"the update raised {kind}")
            logger.error("%s", message)
            raise TornUpdate(f"{message}. update_guard='snapshot' prevents this") from self._error
        raise self._error

    def _explain_blame(self) -> str | None:
        """If it is another rank that has ended the step."""
        rank, sharing = self._machine.blamed_rank(), self._job.sharing
        if rank is None or sharing is None:
            return None
        return self._machine.explain(sharing.sync_points.reasons.get(rank))

    def _explain(self) -> str:
        if (blamed := self._explain_blame()) is not None:
            return blamed
        first_line = str(self._first_fault or "made up by the drill").partition("\n")[0][:300]
        inputs = self._job.batch.describe()
        return f"{self._machine.explain(None)}. Inputs: {inputs}. First fault: {first_line}"

    def _fail(self, error: BaseException) -> int:
        kind = classify(error)
        if kind != "other" and not self._context.saved_gradients.is_whole:
            lost = Error("a fault struck gradients that could not be saved, so they were cleared")
            lost.__cause__, error, kind = error, lost, "other"
        if kind not in ("other", "device_lost"):
            _drop_frames(error)
            self._first_fault = self._first_fault or error
        else:
            self._machine.set_detail(summarise(error))
        self._error = error
        status = _STATUSES.get(kind, _core.FAILED)
        return self._machine.fail(status, kind == "suspect", self._context.updater.undoable)

    def _take_interruption(self) -> int:
        self._context.is_interrupted = False
        self._error = Interrupted("the step was interrupted, and rolled back")
        return self._machine.fail(_core.INTERRUPTED, False, True)

    def _measure(self) -> int:
        return self._machine.report_reading(*self._context.devices.read())

    def _prepare(self) -> int:
        self._is_dirty = False
        self._job.prepare()
        return self._machine.succeed()

    def _run_slice(self) -> int:
        first, count, index, slices = self._machine.slice()
        devices = self._context.devices
        self._is_dirty = True
        if self._context.is_interrupted:
            return self._take_interruption()
        try:
            if self._context.watches_peak and (index == 0 or self._is_retry):
                devices.watch_peak()
            if self._is_retry:
                self._is_retry = False
                self._job.batch.refuse_edited()
            self._job.run_slice(first, count, index, slices)
        except BaseException as error:
            return self._fail(error)
        self._is_dirty = not self._job.evaluates
        return self._machine.succeed(index == slices - 1 and devices.have_flushed())

    def _update(self) -> int:
        try:
            self._job.update()
        except BaseException as error:
            return self._fail(error)
        self._is_dirty = False
        return self._machine.succeed(False, self._context.updater.undoable)

    def _agree(self) -> int:
        sharing, vote = self._job.sharing, self._machine.vote()
        assert sharing is not None
        error = None if vote[0] == _core.OK or isinstance(self._error, Overruled) else self._error
        votes, redo = sharing.vote(vote, b"" if error is None else summarise(error))
        for other in sharing.sync_points.reasons.values():
            self._machine.set_detail(other.encode())
        return self._machine.report_votes(votes, redo)

    def _restore(self) -> None:
        context = self._context
        self._job.drop_attempt()
        flush_autograd()
        context.devices.synchronise()
        torch.clear_autocast_cache()
        context.updater.roll_back()
        self._job.roll_back()
        self._is_dirty = False
        if context.on_roll_back is not None:
            context.on_roll_back()

    def _roll_back(self) -> int:
        self._is_retry = True
        try:
            self._restore()
        except Exception as error:
            self._is_dirty = False
            if classify(error) != "device_lost":
                if self._context.updater.has_snapshot:
                    raise TornUpdate(
                        "a failed update could not be undone; reload a checkpoint"
                    ) from error
                raise
            if self._error is None or classify(self._error) != "device_lost":
                self._error = error
            return self._machine.fail(_core.DEVICE_LOST, False, True)
        return self._machine.succeed()

    def _reclaim(self) -> int:
        context = self._context
        in_update, was_probe, had_fit, is_smallest = self._machine.fault()
        self._update_faults += in_update
        if in_update:
            # The first fault may have been a passing one, and another update gives other bits.
            freed_own = self._update_faults > 1 and context.updater.use_single_tensor(
                self._job.inventory.optimizers
            )
        else:
            freed_own = is_smallest and context.float32_accumulation.give_up()
        collected = self._collector.collect(was_probe, had_fit or in_update or is_smallest)
        emptied = context.devices.empty_caches()
        context.devices.have_flushed()
        reading = (*context.devices.read(), *read_refusal(self._error))
        return self._machine.report_reading(*reading, freed_own, collected or emptied)

    def _wait(self) -> int:
        seconds = self._machine.wait_seconds()
        naps = math.ceil(seconds / _NAP_SECONDS)
        for _ in range(naps):
            if self._context.is_interrupted:
                return self._take_interruption()
            time.sleep(seconds / naps)
        return self._machine.succeed()

    def _give_up(self) -> int:
        callback = self._context.on_give_up
        if callback is None:
            return self._machine.succeed()
        error = GaveUp(self._explain())
        try:
            inspect.signature(callback).bind()
            arguments = []
        except TypeError:
            arguments = [error]
        except ValueError:
            arguments = []
        try:
            callback(*arguments)
        except Exception:
            logger.exception("on_give_up failed")
        return self._machine.succeed()


_ACTIONS = {
    _core.SURVEY: Driver._measure,
    _core.MEASURE: Driver._measure,
    _core.PREPARE: Driver._prepare,
    _core.RUN_SLICE: Driver._run_slice,
    _core.AGREE: Driver._agree,
    _core.UPDATE: Driver._update,
    _core.ROLL_BACK: Driver._roll_back,
    _core.RECLAIM: Driver._reclaim,
    _core.WAIT: Driver._wait,
    _core.GIVE_UP: Driver._give_up,
}
