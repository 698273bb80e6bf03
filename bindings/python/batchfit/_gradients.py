"""Setting gradients aside, saving, summing and clipping them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from ._classify import classify
from ._errors import OneWarning, logger
from ._snapshot import NoRoom, TensorSnapshot

_NARROW_TYPES = (torch.float16, torch.bfloat16)
_MAX_NARROW_SLICES = 16
_STEPS_WITHOUT_ROOM = 256


@contextmanager
def gradients_set_aside(leaves: Sequence[torch.Tensor]) -> Iterator[None]:
    """The leaves start without gradients, and get their own back."""
    gradients = [leaf.grad for leaf in leaves]
    try:
        for leaf in leaves:
            leaf.grad = None
        yield
    finally:
        for leaf, gradient in zip(leaves, gradients, strict=True):
            leaf.grad = gradient


def clip_gradients(parameters: Sequence[torch.Tensor], max_norm: float) -> torch.Tensor:
    """Gives their norm before. PyTorch cannot clip a sparse one, but can its stored values."""
    holders = []
    for parameter in parameters:
        holder, grad = parameter, parameter.grad
        if grad is not None and grad.is_sparse:
            parameter.grad = grad = grad.coalesce()
            holder = grad.values().detach()
            holder.grad = grad.values()
        holders.append(holder)
    return torch.nn.utils.clip_grad_norm_(holders, max_norm)


class SavedGradients:
    def __init__(self) -> None:
        self._snapshot = TensorSnapshot()
        self._bindings: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self.is_whole = True

    def save(self, leaves: Sequence[torch.Tensor]) -> None:
        self._bindings = [(leaf, leaf.grad) for leaf in leaves]
        self.is_whole = True
        try:
            self._snapshot.save([grad for _, grad in self._bindings if grad is not None])
        except NoRoom as error:
            logger.warning(
                "no host memory to save gradients (%s); a fault cannot be retried", error
            )
            self.is_whole = False

    def restore(self) -> None:
        """What could not be saved is cleared, since it may hold part of a failed attempt."""
        self._snapshot.restore()
        for leaf, grad in self._bindings:
            leaf.grad = grad if self.is_whole else None

    def release(self) -> None:
        if self._bindings:
            self._bindings = []
            self._snapshot.release()
        self.is_whole = True


class WideSums:
    """Adds many slices' 16-bit gradients in float32, where late ones are not rounded away."""

    def __init__(self) -> None:
        self._sums: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._reached: set[int] = set()
        self._paused_for = 0
        self._warn_of_no_room = OneWarning(
            "no room to sum 16-bit gradients in float32, so many slices lose accuracy; "
            "raise min_slice or free memory"
        )
        self._was_used = False

    def begin(self, parameters: Sequence[torch.Tensor], slices: int) -> None:
        self._was_used = False
        if slices <= _MAX_NARROW_SLICES:
            return
        if self._paused_for > 0:
            self._paused_for -= 1
            return
        narrow = [p for p in parameters if p.requires_grad and p.dtype in _NARROW_TYPES]
        self._was_used = bool(narrow)
        try:
            self._sums = [(p, torch.zeros_like(p, dtype=torch.float32)) for p in narrow]
        except RuntimeError as error:
            if classify(error) != "out_of_memory":
                raise
            self.give_up()

    def add_slice(self, is_last: bool) -> None:
        for parameter, total in self._sums:
            grad = parameter.grad
            if grad is not None and not grad.is_sparse:
                total.add_(grad)
                self._reached.add(id(parameter))
                parameter.grad = None
        while is_last and self._sums:
            parameter, total = self._sums.pop()
            if id(parameter) in self._reached:
                parameter.grad = total.to(parameter.dtype)
        if is_last:
            self.release()

    def give_up(self) -> bool:
        """Does without for a while. Tells whether that leaves the next attempt more room."""
        was_used, self._was_used = self._was_used, False
        if was_used:
            self._paused_for = _STEPS_WITHOUT_ROOM
            self._warn_of_no_room()
        return was_used

    def release(self) -> None:
        self._sums = []
        self._reached = set()
