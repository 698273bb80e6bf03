"""Calls of `self.log`, held back until a step commits, and merged over its slices."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .. import Whole
from ._metrics import BatchMetrics, Source

_EXTREMES = {"max": torch.maximum, "min": torch.minimum}


@dataclass
class Entry:
    hook: str
    name: str
    value: Any
    """For a logged metric, what its forward returned."""
    options: dict[str, Any]
    metric: Any = None
    source: Source | None = None
    address: int | None = None
    is_loss: bool = False
    is_forward: bool = False
    """Whether a metric's forward has returned it."""
    is_formula: bool = False
    """Whether it may be a loss of any kind, and so needs the tuner to join its slices."""


@dataclass
class Slice:
    first: int
    count: int
    weight: float
    loss: torch.Tensor | None = None
    entries: list[Entry] = field(default_factory=list)

    def logs_loss(self, entry: Entry) -> bool:
        """It may wait for the device, and so is asked only of a batch that has been cut."""
        if self.loss is None:
            return False
        if isinstance(entry.value, float):
            return entry.value == self.loss.item()
        return entry.address == self.loss.data_ptr()

    def as_mean(self, entry: Entry, evaluates: bool) -> Any:
        """What must be a mean over samples if merging is to give the whole batch's value."""
        is_joined = entry.is_formula and evaluates and self.loss is None
        is_metrics = entry.metric is not None or entry.source is not None or entry.is_forward
        is_reduced = entry.options.get("reduce_fx", "mean") != "mean"
        if is_joined or is_metrics or is_reduced or self.logs_loss(entry):
            return Whole(entry.value)
        return entry.value * (float(entry.options.get("batch_size") or self.count) / self.count)


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype != torch.float64:
        return value.float()
    return value


def _mean(values: Sequence[Any], weights: Sequence[float]) -> Any:
    if not any(isinstance(v, torch.Tensor) for v in values) and len(set(values)) == 1:
        return values[0]
    total = sum(weights)
    if total == 0:
        return values[0]
    # A mean over nothing is NaN, which a weight of 0 would not cancel.
    return sum(_widen(v) * (w / total) for v, w in zip(values, weights, strict=True) if w > 0)


def merge_losses(slices: Sequence[Slice], is_sum: bool) -> Any:
    """None if no slice has a loss."""
    slices = [each for each in slices if each.loss is not None]
    losses = [each.loss for each in slices]
    if len(losses) < 2:
        return losses[0] if losses else None
    return sum(map(_widen, losses)) if is_sum else _mean(losses, [each.weight for each in slices])


class Merger:
    """Gives the calls that the whole batch would have made."""

    def __init__(self, is_sum: bool, metrics: BatchMetrics, largest_batch: int) -> None:
        self._is_sum = is_sum
        self._metrics = metrics
        self._largest_batch = largest_batch

    def merge(self, slices: Sequence[Slice]) -> list[Entry]:
        groups: dict[tuple[str, str, int], list[tuple[Slice, Entry]]] = {}
        for each in slices:
            seen: dict[tuple[str, str], int] = {}
            for entry in each.entries:
                key = (entry.hook, entry.name)
                seen[key] = seen.get(key, 0) + 1
                groups.setdefault((*key, seen[key]), []).append((each, entry))
        return [self._merge(*zip(*group, strict=True)) for group in groups.values()]

    def _merge(self, slices: Sequence[Slice], entries: Sequence[Entry]) -> Entry:
        first, weights = entries[0], [each.weight for each in slices]
        options = first.options.copy()
        sizes: list[Any] = [entry.options.get("batch_size") for entry in entries]
        if all(size is not None for size in sizes) and not self._is_fixed(sizes, slices):
            options["batch_size"] = sum(sizes)
            weights = [float(size) for size in sizes]
        found = [each.logs_loss(entry) for each, entry in zip(slices, entries, strict=True)]
        is_loss = any(found) and all(f or not s.weight for f, s in zip(found, slices, strict=True))
        value = merge_losses(slices, self._is_sum) if is_loss else self._value(entries, weights)
        return replace(first, value=value, options=options, is_loss=is_loss)

    def _is_fixed(self, sizes: list[Any], slices: Sequence[Slice]) -> bool:
        """Whether batch_size= is a setting, and not something counted in the slice."""
        counts = {each.count for each in slices}
        if any(size != sizes[0] for size in sizes) or counts == {int(sizes[0])}:
            return False
        return len(counts) > 1 or sizes[0] in (1, self._largest_batch)

    def _value(self, entries: Sequence[Entry], weights: Sequence[float]) -> Any:
        first, values = entries[0], [entry.value for entry in entries]
        if first.source is not None and all(entry.source == first.source for entry in entries):
            return self._metrics.value_of(first.source)
        if first.metric is not None and not all(isinstance(v, torch.Tensor) for v in values):
            return values[-1]
        reduce_fx = first.options.get("reduce_fx", "mean")
        reduction = getattr(reduce_fx, "__name__", str(reduce_fx)).lower()
        if reduction == "sum":
            return sum(map(_widen, values))
        if reduction not in _EXTREMES:
            return _mean(values, weights)
        if any(isinstance(value, torch.Tensor) for value in values):
            return functools.reduce(_EXTREMES[reduction], map(torch.as_tensor, values))
        return max(values) if reduction == "max" else min(values)
