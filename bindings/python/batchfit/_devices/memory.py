"""Reading and freeing the memory that PyTorch holds."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from .._core import UNKNOWN

Reading = tuple[int, int, int, int]
"""Free, total, peak and held bytes."""

NO_READING: Reading = (UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN)

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_AMOUNT = r"\b(\d{1,9}(?:\.\d+)?) (bytes|KiB|MiB|GiB)"
_REFUSAL_PATTERNS = (
    f"Tried to allocate {_AMOUNT}",
    f"{_AMOUNT} is reserved by PyTorch but unallocated",
)


def flush_autograd() -> None:
    """A backward pass that fails leaves its queued gradients alive until the next one runs."""
    with torch.inference_mode(False), torch.enable_grad():
        nothing = torch.empty(0, device="cpu", requires_grad=True)
        torch.autograd.grad(nothing.view(0), nothing, nothing.detach())


def read_refusal(error: BaseException | None) -> tuple[int, int]:
    """The bytes that CUDA's allocator was asked for, and held unused then. Only its message tells,
    since the attempt's tensors are gone by the time that the error is caught."""
    found = [re.search(pattern, str(error)) for pattern in _REFUSAL_PATTERNS]
    refused, stranded = (int(float(m[1]) * _UNITS[m[2]]) if m else UNKNOWN for m in found)
    return refused, stranded


def _stats_of(device: torch.device) -> dict[str, Any]:
    return torch.cuda.memory_stats_as_nested_dict(device)


class Devices:
    """The accelerators that hold the model. With none, every method is cheap."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self.use(accelerators)

    def use(self, accelerators: Sequence[torch.device]) -> None:
        self.accelerators = accelerators
        self._cuda = [device for device in accelerators if device.type == "cuda"]
        self._flushes = self._count_flushes()
        self._baselines: dict[torch.device, int] = {}

    def _count_flushes(self) -> int:
        return sum([_stats_of(device)["num_alloc_retries"] for device in self._cuda])

    def have_flushed(self) -> bool:
        """Whether an allocation has had to flush the cache since the last call."""
        if not self._cuda:
            return False
        before, self._flushes = self._flushes, self._count_flushes()
        return self._flushes > before

    def watch_peak(self) -> None:
        for device in self._cuda:
            torch.cuda.reset_peak_memory_stats(device)
            self._baselines[device] = _stats_of(device)["allocated_bytes"]["all"]["current"]

    def _read_one(self, device: torch.device) -> Reading:
        stats = _stats_of(device)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        free, total = torch.cuda.mem_get_info(device)
        if hasattr(torch.cuda, "get_per_process_memory_fraction"):
            total = int(total * torch.cuda.get_per_process_memory_fraction(device))
        free = max(min(free + reserved["current"], total) - allocated["current"], 0)
        peak = allocated["peak"] - self._baselines[device] if device in self._baselines else UNKNOWN
        return free, total, peak, allocated["current"]

    def read(self) -> Reading:
        """Of the device with the least room."""
        return min(map(self._read_one, self._cuda), default=NO_READING)

    def capacity_bytes(self) -> int:
        sizes = [torch.cuda.get_device_properties(device).total_memory for device in self._cuda]
        return min(sizes, default=UNKNOWN)

    def synchronise(self) -> None:
        """Raises if a device is dead."""
        for device in self.accelerators:
            module = torch.get_device_module(device)
            module.synchronize(*([] if device.type == "mps" else [device]))

    def check_for_capture(self) -> bool:
        return bool(self._cuda) and torch.cuda.is_current_stream_capturing()

    def empty_caches(self) -> bool:
        """Tells whether CUDA's allocator gave memory back."""
        reserved = sum(map(torch.cuda.memory_reserved, self._cuda))
        for kind in {device.type for device in self.accelerators}:
            getattr(torch.get_device_module(kind), "empty_cache", lambda: None)()
        return sum(map(torch.cuda.memory_reserved, self._cuda)) < reserved
