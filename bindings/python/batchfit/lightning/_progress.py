"""Making a checkpoint that is saved after a failed batch say that the batch is still to come."""

import copy
from typing import Any


class Progress:
    """Where the last update left the loop. A checkpoint holds no gradients, so an unfinished
    window of accumulation has to be run again."""

    def __init__(self) -> None:
        self._batches = 0
        self._loaders: list[Any] = []

    def mark(self, trainer: Any) -> None:
        loop = trainer.fit_loop
        self._batches = loop.epoch_loop.batch_progress.total.processed
        self._loaders = copy.deepcopy(loop._combined_loader._state_dicts())

    def rewind(self, checkpoint: dict[str, Any]) -> None:
        loop = checkpoint["loops"]["fit_loop"]
        batches = loop["epoch_loop.batch_progress"]
        unfinished = batches["total"]["processed"] - self._batches
        batches["is_last_batch"] = False
        updates = loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"]
        for span in ("total", "current"):
            batches[span] = dict.fromkeys(batches[span], batches[span]["processed"] - unfinished)
            updates[span]["ready"] = updates[span]["completed"]
        if self._loaders:
            loop["state_dict"]["combined_loader"] = self._loaders
