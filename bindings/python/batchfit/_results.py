from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass
class Result:
    """What one call did. Tensors are detached, and cover the whole batch."""

    loss: Tensor | None = None
    """None after a skip."""
    losses: dict[str, Tensor] = field(default_factory=dict)
    """Each term, if the function returned several."""
    outputs: Any = None
    slices: tuple[int, ...] = ()
    attempts: int = 1
    updated: bool = False
    """False after a skip, a loss-scale overflow or `backward`. Drive schedulers from this."""
    skipped: bool = False
    grad_norm: Tensor | None = None
    """Before clipping. None without `max_grad_norm`."""


@dataclass(frozen=True)
class Verdict:
    """Whether slicing changes a gradient."""

    exact: bool
    """Equal up to rounding."""
    error: float
    """The norm of the difference, over the norm of the whole batch's gradient."""
    cause: str | None
    """The likely cause and the way out; None if it is exact."""
