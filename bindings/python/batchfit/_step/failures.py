"""Telling the machine what went wrong in a call, and the caller how the call ended."""

import inspect
import traceback
from collections.abc import Callable
from typing import NoReturn

from .. import _core
from .._classify import causes, classify
from .._errors import Error, GaveUp, Interrupted, Overruled, Stopped, TornUpdate, logger, summarise
from .._remedies.failure import RemedyFailed
from .jobs import Job

_FOREIGN_ERRORS = {_core.TORN_UPDATE: TornUpdate, _core.INTERRUPTED: Interrupted}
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


class Failures:
    """Each `report` method gives the machine's next action.

    Attributes:
        latest: The running call's latest error.
        may_pass: Whether that was a fault, which another attempt may not meet.
    """

    def __init__(self, machine: _core.Machine, on_give_up: Callable[..., object] | None) -> None:
        self._machine = machine
        self._on_give_up = on_give_up
        self._first_fault: BaseException | None = None
        self.latest: BaseException | None = None
        self.may_pass = False

    def forget(self) -> None:
        self._first_fault = self.latest = None

    def report(self, error: BaseException, has_saved_gradients: bool, undoable: bool) -> int:
        failed = next((each for each in causes(error) if isinstance(each, RemedyFailed)), None)
        kind = classify(error) if failed is None else "out_of_memory"
        if kind != "other" and not has_saved_gradients:
            lost = Error("a fault struck gradients that could not be saved, so they were cleared")
            lost.__cause__, error, kind = error, lost, "other"
        self.may_pass = kind not in ("other", "device_lost")
        if self.may_pass:
            _drop_frames(error)
            self._first_fault = self._first_fault or error
        else:
            self._machine.set_detail(summarise(error))
        self.latest = error
        if failed is not None and self.may_pass:
            self._machine.set_detail(failed.reason.encode(errors="replace"))
            return self._machine.fail(_core.OUT_OF_MEMORY, False, undoable, failed.name)
        return self._machine.fail(_STATUSES.get(kind, _core.FAILED), kind == "suspect", undoable)

    def report_interruption(self) -> int:
        self.latest = Interrupted("the step was interrupted, and rolled back")
        return self._machine.fail(_core.INTERRUPTED, False, True)

    def report_lost_device(self, error: BaseException) -> int:
        """For one that a rollback has met. An earlier error that says so says it better."""
        if self.latest is None or classify(self.latest) != "device_lost":
            self.latest = error
        return self._machine.fail(_core.DEVICE_LOST, False, True)

    def own_reason(self) -> bytes:
        """What the other ranks are told, if this one has failed."""
        is_own = self.latest is not None and not isinstance(self.latest, Overruled)
        return summarise(self.latest) if self.latest is not None and is_own else b""

    def _explain_blame(self, job: Job) -> str | None:
        """If it is another rank that has ended the step."""
        rank = self._machine.blamed_rank()
        return None if rank is None else self._machine.explain(job.sharing.reasons.get(rank))

    def explain(self, job: Job) -> str:
        """Why the batch was skipped, or given up."""
        if (blamed := self._explain_blame(job)) is not None:
            return blamed
        account = f"{self._machine.explain(None)}. Inputs: {job.batch.describe()}"
        if self._machine.is_declined():
            return account
        first_line = str(self._first_fault or "made up by the drill").partition("\n")[0][:300]
        return f"{account}. First fault: {first_line}"

    def _make_error(self, job: Job) -> Error:
        is_stop = self._machine.ending()[0] == _core.STOPPED
        return Stopped(self._machine.explain(None)) if is_stop else GaveUp(self.explain(job))

    def call_on_give_up(self, job: Job) -> None:
        if self._on_give_up is None:
            return
        error = self._make_error(job)
        try:
            inspect.signature(self._on_give_up).bind()
            arguments = []
        except TypeError:
            arguments = [error]
        except ValueError:
            arguments = []
        try:
            self._on_give_up(*arguments)
        except Exception:
            logger.exception("on_give_up failed")

    def raise_for(self, status: int, job: Job) -> NoReturn:
        """For a call that has neither committed nor been skipped."""
        if status in (_core.GAVE_UP, _core.STOPPED):
            raise self._make_error(job) from self._first_fault
        if (blamed := self._explain_blame(job)) is not None:
            raise _FOREIGN_ERRORS.get(status, Error)(blamed)
        assert self.latest is not None
        if status == _core.TORN_UPDATE:
            message = self._machine.explain(f"the update raised {type(self.latest).__name__}")
            logger.error("%s", message)
            raise TornUpdate(f"{message}. update_guard='snapshot' prevents this") from self.latest
        raise self.latest
