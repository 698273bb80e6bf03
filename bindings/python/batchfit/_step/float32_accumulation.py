"""Summing 16-bit gradients over many slices."""

from collections.abc import Sequence

import torch

from .._classify import classify
from .._errors import OneWarning

_NARROW_TYPES = (torch.float16, torch.bfloat16)
_MAX_NARROW_SLICES = 16
_STEPS_WITHOUT_ROOM = 256


class Float32Accumulation:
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
