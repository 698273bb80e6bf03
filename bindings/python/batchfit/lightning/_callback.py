"""The callback, which puts the tuner in place for each run of a trainer."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from .. import OptionError, Stopped, TornUpdate, Tuner
from ..integration import replacing
from . import _refusals
from ._base import Callback
from ._evaluation import evaluate
from ._progress import Progress
from ._steps import Settings, Split, Steps
from ._stopping import end_savers_first, resume_accumulation, save_checkpoint
from ._training import Training
from ._validation import Validation

logger = logging.getLogger("batchfit")

# Not among the callbacks' states, where a trainer without this callback would warn of it.
_CHECKPOINT_KEY = "batchfit"


class BatchFit(Callback):
    """Makes a trainer's steps survive running out of memory, at the same batch size.

    Args:
        weight: A hint: a function that counts what the loss is a mean over in a slice.
        reduction: A hint too: "sum" if the loss is a sum over samples.
        split: `split(batch, first, count)` cuts a batch that the usual rule cannot.
        samples: Counts a batch's samples, if the batch does not show them.
        size: Gives a number that grows with the memory that a batch's samples need.
        lengths: Gives the length of each sample of a batch, without its padding.
        verify: Checks on the first batch that slicing does not change the gradient.
        options: Passed to the Tuner: `track`, `on_roll_back`, `on_give_up` and any option.
    """

    def __init__(
        self,
        *,
        weight: Callable[[Any], Any] | None = None,
        reduction: str = "mean",
        split: Split | None = None,
        samples: Callable[[Any], int] | None = None,
        size: Callable[[Any], int] | None = None,
        lengths: Callable[[Any], Any] | None = None,
        verify: bool = False,
        **options: Any,
    ) -> None:
        functions = {
            "weight": weight,
            "split": split,
            "samples": samples,
            "size": size,
            "lengths": lengths,
        }
        for name, function in functions.items():
            if function is not None and not callable(function):
                raise OptionError(f"{name} must be a function of a batch, not {function!r}")
        if reduction != "mean" and (reduction != "sum" or weight is not None):
            raise OptionError(
                f"reduction must be 'mean', or 'sum' without a weight=, not {reduction!r}"
            )
        _refusals.check_options(options)
        self._settings = Settings(weight, reduction, split, samples, size, lengths, verify)
        self._options = options
        self._state: dict[str, Any] | None = None
        self._progress = Progress()
        self._failure: type[BaseException] | None = None
        self._swaps: ExitStack | None = None
        self.tuner: Tuner | None = None
        """The tuner of the run in progress."""
        self.has_stopped = False
        """Whether the policy has ended the latest fit."""
        self._has_saved_stop = False

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if sum(isinstance(callback, BatchFit) for callback in trainer.callbacks) > 1:
            raise OptionError("a trainer takes one BatchFit, not several")
        _refusals.check_trainer(trainer, pl_module, stage)
        if stage == "fit":
            self.has_stopped = self._has_saved_stop = False
        # The loop's counters stay ahead after a stop, also for a checkpoint that follows a test.
        if not self.has_stopped:
            self._failure = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        _refusals.check_classes(*trainer.optimizers)
        self._install(trainer, pl_module)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if trainer.state.fn != "fit":
            self._install(trainer, pl_module)

    on_test_start = on_predict_start = on_validation_start

    def _install(self, trainer: Any, module: Any) -> None:
        steps = Steps(trainer, module, self._settings)
        training = Training(steps)
        options = self._options.copy()
        users_roll_back = options.pop("on_roll_back", None)
        validation = Validation(steps, self._abandon_window)
        if callable(on_give_up := options.get("on_give_up")):
            options["on_give_up"] = validation.postponing(on_give_up)

        def roll_back() -> None:
            steps.roll_back()
            training.roll_back()
            if users_roll_back is not None:
                users_roll_back()

        self.tuner = steps.tuner = Tuner(
            trainer.strategy.model,
            trainer.optimizers[0] if trainer.state.fn == "fit" else None,
            scaler=training.scaler,
            before_update=training.before_update,
            on_roll_back=roll_back,
            **options,
        )
        self.tuner.finish_evaluations()
        if self._state is not None:
            self.tuner.load_state_dict(self._state)
        names = ("test_step", "predict_step")
        evaluations = {name: partial(evaluate, steps, name) for name in names}
        loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._swaps = ExitStack()
        self._swaps.enter_context(
            replacing(trainer.strategy, validation_step=validation.run, **evaluations)
        )
        self._swaps.enter_context(replacing(loop, run=partial(self._train, training)))
        epoch = partial(self._run_epoch, trainer, trainer.fit_loop.advance, self._swaps)
        self._swaps.enter_context(replacing(trainer.fit_loop, advance=epoch))

    def _run_epoch(self, trainer: Any, advance: Callable[[], None], swaps: ExitStack) -> None:
        """StopIteration ends the fit without counting this epoch as done."""
        resume_accumulation(trainer)
        try:
            advance()
        except Stopped as stop:
            logger.warning("%s", stop)
            self.has_stopped = trainer.should_stop = True
            was_saved = self._has_saved_stop
            end_savers_first(trainer, swaps)
            if not was_saved:
                save_checkpoint(trainer)
            raise StopIteration from None

    def _abandon_window(self, error: Exception) -> None:
        self._failure = type(error)

    def _train(self, training: Training, *arguments: Any) -> dict[str, Any]:
        # on_give_up may save a checkpoint before there is an error to see.
        self._failure = BaseException
        try:
            outputs = training.run(*arguments)
        except BaseException as error:
            self._failure = type(error)
            raise
        self._failure = None
        training.log_figures()
        return outputs

    def _uninstall(self) -> None:
        if self.tuner is not None and self._swaps is not None:
            self._state = self.tuner.state_dict()
            self._swaps.close()
            self.tuner.log_summary()
        self.tuner = self._swaps = None

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._uninstall()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._uninstall()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._progress.mark(trainer)

    on_train_epoch_start = on_train_start

    def on_train_batch_end(self, trainer: Any, *_: Any, **__: Any) -> None:
        if not trainer.fit_loop._should_accumulate():
            self._progress.mark(trainer)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        if self._failure is TornUpdate:
            raise TornUpdate("the last update may be half applied, so no checkpoint is saved")
        self._has_saved_stop = self.tuner is not None and self.tuner.has_stopped
        if self._failure is not None:
            self._progress.rewind(checkpoint)
        state = self._state if self.tuner is None else self.tuner.state_dict()
        if state is not None:
            checkpoint[_CHECKPOINT_KEY] = state

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._state = checkpoint.get(_CHECKPOINT_KEY, self._state)
