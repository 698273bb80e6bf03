from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


def worst_of(exact: Collection[bool | None]) -> bool | None:
    return False if False in exact else None if None in exact else True


class _ReadLate:
    """A flag that may be a tensor, whose device is waited for only when it is read."""

    def __get__(self, result: object, _owner: object = None) -> bool:
        return result is not None and bool(vars(result)["updated"])

    def __set__(self, result: object, value: bool | Tensor) -> None:
        vars(result)["updated"] = value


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
    updated: _ReadLate = _ReadLate()
    """False after a skip, a loss-scale overflow or `backward`. Drive schedulers from this."""
    skipped: bool = False
    grad_norm: Tensor | None = None
    """Before clipping. None without `max_grad_norm`."""
    remedies: tuple[str, ...] = ()
    """The names of those that were in force in the attempt that committed."""
    exact: bool | None = True
    """Whether the result is the plain loop's, up to rounding. None for unchecked slices."""
    own_losses: tuple[Tensor | None, ...] = ()
    """This rank's loss on each of `MicroBatches`, or on a batch that has been cut."""
    lost_seconds: float = field(default=0.0, compare=False)
    """Before the attempt that committed, waits included."""


@dataclass(frozen=True)
class Verdict:
    """Whether slicing changes a gradient."""

    exact: bool
    """Equal up to rounding."""
    error: float
    """The norm of the difference, over the norm of the whole batch's gradient."""
    cause: str | None
    """The likely cause and the way out; None if it is exact."""


@dataclass(frozen=True)
class DrillReport:
    """What a rollback left behind."""

    traces: tuple[str, ...]
    """The names of the state that was not rolled back."""
    same_gradient: bool
    """Whether the retry gave the gradient of the run without a fault."""

    @property
    def passed(self) -> bool:
        return self.same_gradient and not self.traces

    def __str__(self) -> str:
        if self.passed:
            return "a fault leaves no trace"
        what = ", ".join(self.traces) or "state that Python cannot see"
        effect = "" if self.same_gradient else ", and the retry's gradient differs"
        return f"not rolled back: {what}{effect}; pass it in track=, or undo it in on_roll_back"
