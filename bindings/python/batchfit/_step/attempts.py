"""A call whose slices the caller runs, in a loop of its own. See docs/driving.md."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from types import TracebackType
from typing import Any

import torch

from .._data.loss import terms_of
from .._errors import Error
from .._exactness.watch import Watch
from .._replace import replacing_in_class
from .._results import Result
from .._rollback.graphs import next_node_number, release_graphs
from .driver import Driver
from .jobs import Job
from .turns import Turn


class Part:
    """One slice of one attempt. Run its forward and backward inside `with part:`.

    A fault ends that block without an exception, and the loop goes on with another attempt.

    Attributes:
        first: The slice's first sample. With `reorders`, how many come before it.
        count: Its number of samples.
        index: Its place among the slices, from 0.
        slices: How many slices the batch takes, if nothing more fails.
        micro_batch: Which of several `MicroBatches` it is from, or 0.
        is_trial: Whether it only serves batchfit's checks. What it changes is undone.
        is_recap: Whether it is the trial that `ask_for_recap` brings.
        is_last_run: Whether no run of its micro-batch can follow in this attempt, recap included.
        has_own_totals: Whether it is the one run of a slice in which the sums are that slice's own.
        is_weighed: Whether its loss must go through `backward` or `weigh`.
    """

    def __init__(self, driver: Driver, job: Job, turn: Turn) -> None:
        self._pass = current = driver.current
        self.first, self.count = current.first, current.count
        self.index, self.slices = current.index, current.slices
        self.micro_batch = current.micro_batch
        self.is_trial, self.is_weighed = current.is_trial, current.is_weighed
        self.is_recap, self.has_own_totals = current.is_recap, current.has_own_totals
        is_last_slice = not current.is_trial and current.index == current.slices - 1
        self.is_last_run = current.is_recap or (is_last_slice and not current.offers_recap)
        self._driver, self._job, self._turn = driver, job, turn
        self._data = current.take_data()
        self._stack = ExitStack()
        self._has_begun = self._has_ended = self._has_loss = False
        # What fails this part, even if the block does not raise it.
        self._error: BaseException | None = None

    @property
    def batch(self) -> Any:
        """The slice. The part lets go of it when its block ends."""
        if self._has_ended:
            raise Error("part.batch is gone once `with part:` has ended")
        if self._error is not None:
            raise self._error
        return self._data

    def backward(self, loss: Any, before: Callable[[], object] | None = None) -> None:
        """Weighs, scales and differentiates what `step`'s function would return.

        `before` runs just ahead of backward. It is no part of the program that batchfit checks."""
        self._take(self._differentiate, loss, before)

    def weigh(self, loss: Any) -> torch.Tensor | None:
        """In place of `backward`: gives what you are to differentiate, or None for nothing."""
        objective: torch.Tensor | None = self._take(self._weigh, loss)
        return objective

    def report(self, loss: Any = None, outputs: Any = None) -> None:
        """In place of `backward`, in an evaluation or for a slice without a loss. A part that is
        not weighed may also have run its own backward. The loss and outputs go into the result."""
        self._take(self._report, loss, outputs)

    def note(self, value: Any) -> None:
        """Names something else that the block has computed, such as a figure to log. A batch is
        trimmed only if that stays the same too, and a number is a mean over samples or `Whole`."""
        if self._has_begun and not self._has_ended and self._pass.notes is not None:
            self._pass.notes.append(value)

    def ask_for_recap(self) -> None:
        """If this batch's slices are exact, one runs forward once more after the last. Every sum,
        mean and extreme over samples is then the whole batch's, as figures to log need."""
        if self._has_begun and not self._has_ended:
            self._pass.wants_recap = True

    def _weigh(self, returned: Any) -> torch.Tensor | None:
        if self._job.evaluates:
            raise Error("mode='map' computes no gradients; give outputs or a loss to part.report")
        return self._job.weigh(returned, self._pass)

    def _differentiate(self, returned: Any, before: Callable[[], object] | None) -> None:
        objective = self._weigh(returned)
        del returned
        if before is not None:
            with replacing_in_class(Watch, "allows_gradients", True):
                before()
        self._job.backward(objective, self._pass)

    def _report(self, loss: Any, outputs: Any) -> None:
        if not self.is_trial:
            self._job.excuse_loss(loss is not None)
        terms = {} if loss is None else terms_of(loss)
        self._pass.take(
            {k: v.detach() if torch.is_tensor(v) else v for k, v in terms.items()}, outputs
        )

    def _take(self, take: Callable[..., Any], *given: Any) -> Any:
        if not self._has_begun or self._has_ended:
            raise Error("call part.backward and part.report inside `with part:`")
        if self._error is not None:
            raise self._error
        try:
            if self._has_loss:
                raise Error("a part takes one backward or report; give several terms in a dict")
            taken = take(*given)
        except BaseException as error:
            self._error = error
            raise
        self._has_loss = True
        return taken

    def __enter__(self) -> "Part":
        if self._has_begun and self._driver.is_running(self._turn):
            self._error = Error("a part can be entered only once, so the step was rolled back")
            if self._has_ended:
                self._driver.end(self._turn)
            raise self._error
        self._driver.resume(self._turn)
        self._has_begun = self._turn.is_in_part = True
        self._first_node_number = next_node_number()
        try:
            self._stack.enter_context(self._driver.around_pass())
        except BaseException as error:
            # The block cannot be skipped. It meets this as soon as it asks the part for anything.
            self._error = error
        return self

    def __exit__(
        self, kind: object, raised: BaseException | None, traceback: TracebackType | None
    ) -> bool:
        driver, turn = self._driver, self._turn
        try:
            if not driver.is_running(turn):
                return False
            if not driver.end_pass(self._leave(raised)):
                driver.advance()
                driver.conclude()
            elif traceback is not None:
                release_graphs(traceback.tb_frame, self._first_node_number)
            turn.is_in_part = False
            driver.pause(turn)
        except BaseException as error:
            self._stack.close()
            driver.end(turn, error)
            raise
        return True

    def _leave(self, raised: BaseException | None) -> BaseException | None:
        """Gives what the part has failed of, if anything."""
        error = self._error if raised is None else raised
        self._has_ended, self._data, self._error = True, None, None
        if error is None and not (self._has_loss or self._job.evaluates):
            error = Error("`with part:` ended without part.backward or part.report")
        try:
            if error is None:
                if not self._has_loss:
                    self._report(None, None)
                self._stack.close()
            else:
                self._stack.__exit__(type(error), error, error.__traceback__)
        except BaseException as later:
            return later
        finally:
            del self._pass
        return error


class Attempts:
    """Gives a `Part` for each slice of each attempt, until one attempt commits."""

    def __init__(self, driver: Driver, job: Job) -> None:
        self._driver = driver
        self._turn = driver.turn
        self._job: Job | None = job
        self._result: Result | None = None

    @property
    def result(self) -> Result:
        """What the call did, once the loop has run to its end."""
        if self._result is None:
            raise Error("there is no result until the loop over the parts has run to its end")
        return self._result

    def __iter__(self) -> Iterator[Part]:
        # Only the loop holds the generator, so leaving the loop closes it at once.
        driver, job, self._job = self._driver, self._job, None
        if job is None:
            raise Error("attempts can be looped over only once; call tuner.attempts anew")
        turn, part = self._turn, None
        try:
            while True:
                driver.resume(turn)
                if part is not None and not part._has_ended:
                    raise Error("a part was not entered; run each one inside `with part:`")
                if not driver.advance():
                    self._result = driver.conclude()
                    driver.pause(turn)
                    return
                part = Part(driver, job, turn)
                driver.pause(turn)
                yield part
        except BaseException as error:
            if part is not None:
                part._stack.close()
            driver.end(turn, None if isinstance(error, GeneratorExit) else error)
            raise

    def __del__(self) -> None:
        if vars(self).get("_job") is not None:
            self._driver.end(self._turn)
