"""Comparing gradients, on the host and in double precision."""

import math

import torch

Gradient = list[torch.Tensor]


def widen(leaf: torch.Tensor) -> torch.Tensor:
    wide = torch.complex128 if leaf.is_complex() else torch.float64
    if leaf.grad is None:
        return torch.zeros(leaf.numel(), dtype=wide, device="cpu")
    return leaf.grad.cpu().to_dense().to(wide).flatten()


def _dot(left: Gradient, right: Gradient) -> float:
    return sum(float(torch.vdot(a, b).real) for a, b in zip(left, right, strict=True))


def distance(whole: Gradient, parts: list[Gradient], factors: list[float]) -> float:
    """Of a weighted sum of the parts from the whole, relative to the whole."""
    squares = 0.0
    for i, tensor in enumerate(whole):
        miss = [tensor - sum(part[i] * factor for part, factor in zip(parts, factors, strict=True))]
        squares += _dot(miss, miss)
    return math.sqrt(squares / (_dot(whole, whole) or 1))


def best_factors(whole: Gradient, parts: list[Gradient]) -> list[float]:
    """Those that bring the parts nearest to the whole."""
    gram = torch.tensor([[_dot(a, b) for b in parts] for a in parts], dtype=torch.float64)
    overlaps = torch.tensor([_dot(part, whole) for part in parts], dtype=torch.float64)
    return list((torch.linalg.pinv(gram) @ overlaps).tolist())
