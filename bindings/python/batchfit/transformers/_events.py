"""The callbacks' events around an update that the tuner makes."""

from typing import Any

from transformers.trainer_callback import CallbackHandler


class Events(CallbackHandler):
    """Takes over from the Trainer's handler.

    By the time the Trainer's loop comes to the update, it has been made. The loop's own call of the
    optimizer falls between these two events, and does nothing unless `sync_gradients` is set.
    """

    def __init__(self, handler: CallbackHandler, accelerator: Any) -> None:
        vars(self).update(vars(handler))
        self._accelerator = accelerator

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
        return super().on_optimizer_step(args, state, control, **kwargs)
