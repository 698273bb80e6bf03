"""Summing 16-bit gradients over many slices."""

from collections.abc import Iterator, Sequence

import torch

from .._local import local_of
from .._remedies.host_memory import Arena, failing_as, padded_bytes
from .._remedies.remedies import NARROW_TYPES, Remedies

MAX_NARROW_SLICES = 16
# Adding across types or devices makes a temporary, so it is done this many values at a time.
_CPU_CHUNK = 1 << 16
_ACCELERATOR_CHUNK = 1 << 22


def _chunks(
    total: torch.Tensor, grad: torch.Tensor, most: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    most = min(most, _CPU_CHUNK if grad.is_cpu else _ACCELERATOR_CHUNK)
    if grad.numel() <= most:
        yield total, grad
        return
    side = max(range(grad.dim()), key=lambda each: (grad.shape[each] > 1, grad.stride(each)))
    rows = max(most * grad.shape[side] // grad.numel(), 1)
    for parts in zip(total.split(rows, side), grad.split(rows, side), strict=True):
        yield from _chunks(*parts, most)


def _zeros_off_device(parameters: list[torch.Tensor]) -> list[torch.Tensor]:
    arenas = {p.device: Arena(p.device) for p in parameters}
    with failing_as("offload_accumulation"):
        for device, arena in arenas.items():
            sizes = [p.numel() * torch.float32.itemsize for p in parameters if p.device == device]
            arena.reserve(sum(map(padded_bytes, sizes)))
        return [arenas[p.device].zeros_like(p, torch.float32) for p in parameters]


class Float32Accumulation:
    """Adds many slices' 16-bit gradients in float32, where late ones are not rounded away."""

    def __init__(self, remedies: Remedies) -> None:
        self._remedies = remedies
        self._sums: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._chunk = 0
        self._reached: set[int] = set()

    @property
    def sums(self) -> list[torch.Tensor]:
        return [total for _, total in self._sums]

    def begin(self, parameters: Sequence[torch.Tensor], slices: int) -> None:
        """Without the remedy offload_accumulation, no room for the sums is a fault."""
        if slices <= MAX_NARROW_SLICES:
            return
        narrow = [
            p for p in parameters if p.requires_grad and p.dtype in NARROW_TYPES and p.numel()
        ]
        if self._remedies.offloads_accumulation:
            totals = _zeros_off_device(list(map(local_of, narrow)))
        else:
            totals = [torch.zeros_like(local_of(p), dtype=torch.float32) for p in narrow]
        self._sums = list(zip(narrow, totals, strict=True))
        # Its temporary is no larger than the gradient that a sum in 16 bits would need.
        self._chunk = max([1, *(p.numel() // 2 for p in narrow)])

    def add_slice(self, is_last: bool) -> None:
        for parameter, total in self._sums:
            grad = parameter.grad
            if grad is not None and not grad.is_sparse:
                for total_part, part in _chunks(total, local_of(grad).detach(), self._chunk):
                    total_part.add_(part.to(total.device))
                self._reached.add(id(parameter))
                if not is_last:
                    parameter.grad = None
        while is_last and self._sums:
            parameter, total = self._sums.pop()
            if id(parameter) in self._reached:
                self._round_into_gradient(parameter, total)
        if is_last:
            self.release()

    def _round_into_gradient(self, parameter: torch.Tensor, total: torch.Tensor) -> None:
        """The last slice's gradient is written over, so that no second one is needed."""
        last = parameter.grad
        grad = torch.empty_like(parameter) if last is None or last.is_sparse else last.detach()
        for total_part, part in _chunks(total, local_of(grad), self._chunk):
            part.copy_(total_part)
        parameter.grad = grad.add_(last) if last is not None and last.is_sparse else grad

    def release(self) -> None:
        self._sums = []
        self._reached = set()
