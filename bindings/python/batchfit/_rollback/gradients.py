"""Setting gradients aside, clipping them, and saving them for a rollback."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch

from .._errors import logger
from .snapshot import NoRoom, TensorSnapshot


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
