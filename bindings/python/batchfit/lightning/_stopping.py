"""Saving and resuming a fit that the policy has stopped."""

import logging
from contextlib import ExitStack
from typing import Any

from ..integration import replacing
from ._base import is_kind

logger = logging.getLogger("batchfit")

# With "last" in its name, ckpt_path="last" finds it.
_NAME = "last-stopped"


def end_savers_first(trainer: Any, until_teardown: ExitStack) -> None:
    """ModelCheckpoint may write last.ckpt when training ends, after other hooks have made the
    model final, as WeightAveraging does. A resume would go on from that model."""
    for saver in trainer.checkpoint_callbacks:
        saver.on_train_end(trainer, trainer.lightning_module)
        until_teardown.enter_context(replacing(saver, on_train_end=lambda *_: None))


def resume_accumulation(trainer: Any) -> None:
    """Lightning does not start a resumed epoch again, and no checkpoint holds the window's size."""
    if getattr(trainer.fit_loop, "restarted_mid_epoch", False):
        for callback in trainer.callbacks:
            if is_kind(callback, "GradientAccumulationScheduler"):
                callback.on_train_epoch_start(trainer, trainer.lightning_module)


def save_checkpoint(trainer: Any) -> None:
    """Not through OnExceptionCheckpoint, which removes its file when a fit ends normally."""
    savers = [each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None)]
    if savers and not trainer.fast_dev_run:
        path = f"{savers[0].dirpath}/{_NAME}{getattr(savers[0], 'FILE_EXTENSION', '.ckpt')}"
        trainer.save_checkpoint(path)
        logger.warning("saved %s, to resume from", path)
