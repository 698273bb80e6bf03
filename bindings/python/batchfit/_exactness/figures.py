"""A pass's totals as plain numbers, with what each weighs in the gradient."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from .totals import Kind
from .watch import Key, Reading, Role

MEANS = (Kind.MEAN, Kind.QUOTIENT)
# For numbers that went through a handful of operations, by the bytes of their type.
_SCALAR_TOLERANCES = {2: 2e-2, 4: 3e-6, 8: 1e-12}


class Figure(NamedTuple):
    kind: Kind
    role: Role | None
    total: float
    """Before a mean's division. Of several values, a weighted sum. Of an operand, its value."""
    divisor: float
    magnitude: float
    has_graph: bool
    tolerance: float
    slope: float | None = None
    """The gradient of the loss by the total, as a size. None if the loss does not use it."""
    tilt: float = 0.0
    """Tells gradients of one size apart."""

    @property
    def is_empty(self) -> bool:
        """Whether it is a mean over nothing."""
        is_infinite = self.slope is not None and not math.isfinite(self.slope)
        return self.divisor == 0 or (self.total == 0 and is_infinite)


Figures = dict[Key, Figure]


def differ(left: float, right: float, tolerance: float, scale: float = 0.0) -> bool:
    """Not where one is NaN: that comes from the data, and goes into the update as it would have."""
    return abs(left - right) > tolerance * max(abs(left), abs(right), scale)


def _sum_up(values: torch.Tensor) -> tuple[float, float]:
    """A sum in which each place has a weight of its own, and the sum of their sizes."""
    if values.is_complex():
        values = torch.view_as_real(values)
    if values.numel() == 1:
        return float(values), abs(float(values))
    flat = values.flatten().cpu().double()
    ramp = torch.linspace(1, 2, len(flat), dtype=flat.dtype, device="cpu")
    return float(flat @ ramp), float(flat.abs().sum())


def _tolerance_of(*tensors: torch.Tensor | None) -> float:
    widths = [t.element_size() for t in tensors if t is not None and t.is_floating_point()]
    return _SCALAR_TOLERANCES.get(min(widths, default=8), _SCALAR_TOLERANCES[2])


def _describe(reading: Reading, samples: int, objective: torch.Tensor | None) -> Figure:
    role, (kind, _, count), _, value, edge, magnitude = reading
    if value is None:
        return Figure(kind, role, float(count), 1.0, 0.0, False, _SCALAR_TOLERANCES[8])
    if role is Role.MEAN_OF_SAMPLES:
        kind, count = Kind.MEAN, samples
    count = float(count)
    total, size = _sum_up(value)
    size = size if magnitude is None else float(magnitude)
    total, size = (total * count, size * count) if count else (0.0, 0.0)
    return Figure(kind, role, total, count, size, edge is not None, _tolerance_of(value, objective))


def measure(
    readings: Mapping[Key, Reading], samples: int, objective: torch.Tensor | None
) -> Figures:
    """Without an objective there are no slopes. Backward stops at the totals."""
    figures = {
        key: _describe(reading, samples, objective)
        for key, reading in readings.items()
        if reading.value is not None or key[1] is Kind.OPERAND
    }
    edges = {key: reading.edge for key, reading in readings.items() if reading.edge is not None}
    if objective is None or not edges:
        return figures
    slopes = torch.autograd.grad(
        objective, list(edges.values()), retain_graph=True, allow_unused=True
    )
    for key, slope in zip(edges, slopes, strict=True):
        if slope is not None:
            (tilt, size), count = _sum_up(slope), figures[key].divisor or 1
            figures[key] = figures[key]._replace(slope=size / count, tilt=tilt / (size or 1))
    return figures
