"""One batch of the Trainer's data loader, and how it is cut."""

import copy
from collections import UserDict
from collections.abc import Mapping
from typing import Any

import torch

from .. import BatchError, PerSample
from ..integration import Cutter


def _mark_lists(inputs: Any) -> Any:
    """A collator gives what it cannot stack, such as a detector's labels, as a list by sample."""
    if not isinstance(inputs, Mapping):
        return inputs
    rows = next((len(v) for v in inputs.values() if isinstance(v, torch.Tensor) and v.ndim), None)
    lists = {k: PerSample(v) for k, v in inputs.items() if isinstance(v, list) and len(v) == rows}
    if not lists:
        return inputs
    marked = copy.copy(inputs) if isinstance(inputs, (dict, UserDict)) else dict(inputs)
    for name, items in lists.items():
        marked[name] = items
    return marked


class MicroBatch:
    """One that the tuner cannot read counts as one sample, and `obstacle` says why.

    Attributes:
        marked: What to give the tuner.
    """

    def __init__(self, inputs: Any) -> None:
        self.marked = _mark_lists(inputs)
        self.obstacle: str | None = None
        try:
            Cutter(self.marked)
        except BatchError as error:
            self.obstacle = str(error).partition(";")[0]
            self.marked = PerSample([inputs])

    def unmark(self, data: Any) -> Any:
        """Gives the inputs in a slice of it."""
        return data if self.obstacle is None else data[0]
