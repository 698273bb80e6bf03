"""What a step keeps outside buffers: the module's plain attributes, and its metrics' state."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from ..integration import SavedTensors

# A larger dict is a table, such as a vocabulary, and too slow to copy in every step.
_MAX_ENTRIES = 256
_MAX_DEPTH = 3
_TORCHS_OWN = frozenset(vars(nn.Module()))


class SavedAttributes:
    """Lives as long as a run, so that the snapshot's storage is reused."""

    def __init__(self) -> None:
        self._snapshot = SavedTensors()
        self.release()

    def save(self, module: nn.Module, others: Iterable[Metric] = ()) -> None:
        self.release()
        self._save_dict(vars(module), 0)
        for part in (*module.modules(), *others):
            if isinstance(part, Metric):
                self._save_metric(part)
            elif type(part).__name__ == "MetricCollection":
                # Which of its metrics share their state is settled by the first update.
                self._save_dict(vars(part), 0)
        self._snapshot.save(self._tensors.values())

    def _save_metric(self, metric: Metric) -> None:
        if id(metric) in self.metrics:
            return
        self.metrics[id(metric)] = metric
        self._dicts.append((vars(metric), vars(metric).copy()))
        for name in metric._defaults:
            state = getattr(metric, name)
            if isinstance(state, list):
                # A metric's forward empties the list in place.
                self._lists.append((state, 0, state.copy()))
            else:
                self._tensors[id(state)] = state

    def _save_dict(self, entries: dict[Any, Any], depth: int) -> None:
        self._dicts.append((entries, entries.copy()))
        for name, value in entries.items():
            if depth == 0 and name in _TORCHS_OWN:
                continue
            if isinstance(value, list):
                # It may hold a whole epoch's outputs, so only its length is kept.
                self._lists.append((value, len(value), []))
            elif isinstance(value, dict):
                if depth < _MAX_DEPTH and len(value) <= _MAX_ENTRIES:
                    self._save_dict(value, depth + 1)
            elif isinstance(value, Metric):
                self._save_metric(value)
            elif isinstance(value, torch.Tensor) and value.ndim == 0:
                self._tensors[id(value)] = value

    def restore(self) -> None:
        for entries, saved in self._dicts:
            for added in entries.keys() - saved.keys():
                del entries[added]
            entries.update(saved)
        for items, start, tail in self._lists:
            items[start:] = tail
        self._snapshot.restore()

    def release(self) -> None:
        self.metrics: dict[int, Metric] = {}
        self._dicts: list[tuple[dict[Any, Any], dict[Any, Any]]] = []
        self._lists: list[tuple[list[Any], int, list[Any]]] = []
        self._tensors: dict[int, torch.Tensor] = {}
        self._snapshot.release()
