"""One batch of the Trainer's data loader, and how it is cut."""

from collections.abc import Mapping
from typing import Any

import torch

from .._data.batch import Batch
from .._data.nest import rebuild
from .._errors import BatchError
from .._markers import PerSample


def _mark_lists(inputs: Any) -> Any:
    """A collator gives what it cannot stack, such as a detector's labels, as a list by sample."""
    if not isinstance(inputs, Mapping):
        return inputs
    values = list(inputs.values())
    rows = next((len(v) for v in values if isinstance(v, torch.Tensor) and v.ndim > 0), None)
    marked = [PerSample(v) if isinstance(v, list) and len(v) == rows else v for v in values]
    return rebuild(inputs, marked)


class MicroBatch:
    """One that cannot be cut counts as one sample, and `obstacle` says why."""

    def __init__(self, inputs: Any) -> None:
        self.inputs = inputs
        self.obstacle: str | None = None
        try:
            self._batch = Batch(_mark_lists(inputs), None, None, None, copies=False)
        except BatchError as error:
            self.obstacle = str(error).partition(";")[0]
            self._batch = Batch(inputs, lambda *_: inputs, 1, None, copies=False)
        self.samples = self._batch.samples
        self.size = self._batch.size

    def cut(self, first: int, count: int) -> Any:
        return self._batch.cut(first, count)

    def copy(self, first: int, count: int) -> Any:
        return Batch(self._batch.data, None, None, None, copies=True).cut(first, count)
