"""The checkpoint of a fit that the policy has stopped."""

import logging
from typing import Any

logger = logging.getLogger("batchfit")

# With "last" in its name, ckpt_path="last" finds it.
_NAME = "last-stopped"


def save_checkpoint(trainer: Any) -> None:
    """Not through OnExceptionCheckpoint, which removes its file when a fit ends normally."""
    savers = [each for each in trainer.checkpoint_callbacks if getattr(each, "dirpath", None)]
    if savers and not trainer.fast_dev_run:
        path = f"{savers[0].dirpath}/{_NAME}{getattr(savers[0], 'FILE_EXTENSION', '.ckpt')}"
        trainer.save_checkpoint(path)
        logger.warning("saved %s, to resume from", path)
