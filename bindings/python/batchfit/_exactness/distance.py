"""Comparing gradients and outputs, without a second copy of them."""

import math
from collections.abc import Iterable

import torch

from .._local import local_of

Sketch = list[float]
"""A few numbers that depend linearly on every value of some tensors."""

_NUMBERS_PER_TENSOR = 64
# By the bytes of the narrowest type that a program computes in.
_TOLERANCES = {2: 3e-2, 4: 1e-4, 8: 1e-9}
# A GPU may round float32 products to 10 bits.
_ACCELERATOR_TOLERANCE = 3e-3


def tolerance_for(narrowest_bytes: int, has_accelerator: bool) -> float:
    if narrowest_bytes == 4 and has_accelerator:
        return _ACCELERATOR_TOLERANCE
    return _TOLERANCES.get(narrowest_bytes, _TOLERANCES[2])


def _sketch_one(tensor: torch.Tensor) -> Sketch:
    if tensor.is_sparse:
        tensor = tensor.coalesce().values().sum(0)
    tensor = tensor.detach().to_dense()
    rows = (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).reshape(
        -1
    )
    if len(rows) > _NUMBERS_PER_TENSOR:
        width = max(n for n in range(1, _NUMBERS_PER_TENSOR + 1) if len(rows) % n == 0)
        matrix = rows.view(-1, width)
        # Weights that follow no pattern, so that nothing cancels but by chance.
        weights = (
            torch.arange(len(matrix), dtype=torch.float32, device=rows.device).mul_(2.4).cos_()
        )
        rows = weights.to(rows.dtype) @ matrix
    return list(rows.tolist())


def sketch(tensors: Iterable[torch.Tensor | None]) -> list[Sketch]:
    """None stands for zeros."""
    with torch.autocast("cpu", enabled=False):
        return [[] if tensor is None else _sketch_one(local_of(tensor)) for tensor in tensors]


def add(left: list[Sketch], right: list[Sketch], factor: float = 1.0) -> list[Sketch]:
    """`left` times the factor, plus `right`."""
    return [
        [
            a * factor + b
            for a, b in zip(ours or [0.0] * len(its), its or [0.0] * len(ours), strict=True)
        ]
        for ours, its in zip(left, right, strict=True)
    ]


def norm(sketches: list[Sketch]) -> float:
    return math.hypot(*(math.hypot(*each) for each in sketches))


def distance(expected: list[Sketch], found: list[Sketch], scale: float = 0.0) -> float:
    """Relative to the expected norm, or to `scale` if that is more."""
    try:
        miss = norm(add(expected, found, -1.0))
    except ValueError:
        return math.inf
    return miss / (max(norm(expected), scale) or 1) if math.isfinite(miss) else math.inf
