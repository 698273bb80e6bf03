"""The callbacks' events around an update that the tuner makes."""

from collections.abc import Callable
from typing import Any

from transformers.trainer_callback import CallbackHandler


def _only_stop(control: Any) -> Any:
    control.should_training_stop = True
    control.should_log = control.should_save = control.should_evaluate = False
    return control


class Events(CallbackHandler):
    """Takes over from the Trainer's handler.

    By the time the Trainer's loop comes to the update, it has been made. The loop's own call of the
    optimizer falls between these two events, and does nothing unless `sync_gradients` is set.

    After a stop, the loop still counts the step that did not run, and may want to save or evaluate.
    The events that follow take that back, and tell callbacks of no update.

    Attributes:
        rewind: After a stop, puts the trainer's counters back. Otherwise it is None.
    """

    def __init__(self, handler: CallbackHandler, accelerator: Any) -> None:
        vars(self).update(vars(handler))
        self._accelerator = accelerator
        self.rewind: Callable[[], None] | None = None

    def announce_update(self, args: Any, state: Any, control: Any) -> Any:
        return super().on_pre_optimizer_step(args, state, control)

    def skip_clipping(self, norm: Any) -> None:
        """The loop's own call gets the norm that the update has found."""
        self._accelerator.clip_grad_norm_ = lambda *_, **__: norm

    def allow_clipping(self) -> None:
        vars(self._accelerator).pop("clip_grad_norm_", None)

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        self.allow_clipping()
        self._accelerator.sync_gradients = False
        return control

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        self._accelerator.sync_gradients = True
        if self.rewind is not None:
            return control
        return super().on_optimizer_step(args, state, control, **kwargs)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if self.rewind is None:
            return super().on_step_end(args, state, control, **kwargs)
        self.rewind()
        return _only_stop(control)

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> Any:
        if self.rewind is None:
            return super().on_epoch_end(args, state, control, **kwargs)
        self.rewind()
        return _only_stop(super().on_epoch_end(args, state, control, **kwargs))
