"""Giving up in a validation, which Lightning leaves without undoing what its start has done."""

import logging
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from .. import GaveUp
from ._base import is_kind
from ._evaluation import evaluate
from ._steps import Steps

logger = logging.getLogger("batchfit")


class Validation:
    """`abandon_window` is told of a give-up in the middle of a window of accumulation."""

    def __init__(self, steps: Steps, abandon_window: Callable[[Exception], None]) -> None:
        self._steps = steps
        self._abandon_window = abandon_window
        self._is_running = False
        self._postponed: Callable[[], object] | None = None

    def postponing(self, on_give_up: Callable[..., object]) -> Callable[..., None]:
        """Its checkpoint must wait until the model is the one that was being trained."""

        @wraps(on_give_up)
        def call(*arguments: Any) -> None:
            if self._is_running:
                self._postponed = partial(on_give_up, *arguments)
            else:
                on_give_up(*arguments)

        return call

    def run(self, *arguments: Any) -> Any:
        """Stands in for the strategy's validation_step."""
        self._is_running = True
        try:
            return evaluate(self._steps, "validation_step", *arguments)
        except Exception as error:
            if isinstance(error, GaveUp) or self._postponed is not None:
                self._give_up(error)
            raise
        finally:
            self._is_running, self._postponed = False, None

    def _give_up(self, error: Exception) -> None:
        try:
            self._leave(error)
            if self._postponed is not None:
                self._postponed()
        except Exception:
            logger.exception("could not leave the validation, or on_give_up failed")

    def _leave(self, error: Exception) -> None:
        """Other hooks stay out of it, or they would judge the model by a part of the data."""
        trainer = self._steps.trainer
        is_in_epoch = trainer.state.fn == "fit" and trainer.validating
        if is_in_epoch and trainer.fit_loop._should_accumulate():
            self._abandon_window(error)
        for callback in trainer.callbacks:
            if is_kind(callback, "WeightAveraging"):
                callback.on_validation_epoch_end(trainer, self._steps.module)
        trainer._evaluation_loop._on_evaluation_model_train()
