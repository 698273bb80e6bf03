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


def _count_bytes(value: Any, levels: int = 4) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (list, tuple)) and levels > 0:
        return sum(_count_bytes(child, levels - 1) for child in value)
    return value.numel() * value.element_size() if isinstance(value, torch.Tensor) else 0


class MicroBatch:
    """One that cannot be cut counts as one sample, and `obstacle` says why."""

    def __init__(self, inputs: Any) -> None:
        self.inputs = inputs
        self.obstacle: str | None = None
        try:
            self._cutter = Cutter(_mark_lists(inputs))
            self.samples, self.size = self._cutter.samples, self._cutter.size
        except BatchError as error:
            self.obstacle = str(error).partition(";")[0]
            self.samples, self.size = 1, _count_bytes(inputs)

    def cut(self, first: int, count: int) -> Any:
        """The tuner gives what a `split` returns new containers, so `inputs` is never popped."""
        return self._cutter.cut(first, count) if self.obstacle is None else self.inputs

    def copy(self, first: int, count: int) -> Any:
        return self._cutter.cut(first, count, copy=True)
