"""What one accelerator tells about its memory.

An allocator may keep no statistics, as RMM's does not, and a kind of device may not tell its free
memory. So each question is tried once, and one that fails is not asked again."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from .._core import SPILL_MARGIN_BYTES, UNKNOWN

Reading = tuple[int, int, int, int]
"""Free, total, peak and held bytes."""


class Statistics(NamedTuple):
    flushes: int = 0
    allocated_bytes: int = UNKNOWN
    peak_bytes: int = UNKNOWN
    reserved_bytes: int = UNKNOWN


class _Cap(NamedTuple):
    programs_fraction: float
    holders: set["Gauge"]


_CAPS: dict[torch.device, _Cap] = {}
"""A device has one allocator, and the steps of several tuners may overlap in any order."""


def _read_cuda(device: torch.device) -> Statistics:
    """torch.accelerator would flatten over a hundred figures first, in every step."""
    found = torch.cuda.memory_stats_as_nested_dict(device)
    allocated, reserved = found["allocated_bytes"]["all"], found["reserved_bytes"]["all"]
    flushes = found.get("num_alloc_retries", 0)
    return Statistics(flushes, allocated["current"], allocated["peak"], reserved["current"])


def _read_other(device: torch.device) -> Statistics:
    found = torch.accelerator.memory_stats(device)
    return Statistics(
        found.get("num_alloc_retries", 0),
        found["allocated_bytes.all.current"],
        found["allocated_bytes.all.peak"],
        found["reserved_bytes.all.current"],
    )


def _answers(question: Callable[[], Any]) -> bool:
    try:
        question()
    except (RuntimeError, AttributeError, KeyError):
        return False
    return True


class Gauge:
    """ROCm's devices are of the type "cuda" too."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._is_cuda = device.type == "cuda"
        read = partial(_read_cuda if self._is_cuda else _read_other, device)
        self._has_statistics = _answers(read)
        self.read_statistics: Callable[[], Statistics] = (
            read if self._has_statistics else Statistics
        )
        self._has_fraction = _answers(self._read_fraction)
        self.capacity_bytes = self._read_device()[1] if _answers(self._read_device) else UNKNOWN
        self._baseline: int | None = None

    @property
    def can_cap(self) -> bool:
        return self._has_statistics and self._has_fraction and self.capacity_bytes != UNKNOWN

    def cap(self) -> None:
        """Makes the allocator refuse what the card has no room for, before the driver is asked."""
        if self._device not in _CAPS:
            _CAPS[self._device] = _Cap(self._read_fraction(), set())
        cap = _CAPS[self._device]
        cap.holders.add(self)
        free, total = self._read_device()
        if free == 0:
            # The cache may hold blocks that have spilled, and no cap keeps those from being used.
            torch.cuda.empty_cache()
            free, total = self._read_device()
        room = self.read_statistics().reserved_bytes + max(free - SPILL_MARGIN_BYTES, 0)
        fraction = min(room / total, cap.programs_fraction)
        torch.cuda.set_per_process_memory_fraction(fraction, self._device)

    def uncap(self) -> None:
        if (cap := _CAPS.get(self._device)) is not None:
            cap.holders.discard(self)
            if not cap.holders:
                del _CAPS[self._device]
                torch.cuda.set_per_process_memory_fraction(cap.programs_fraction, self._device)

    def _read_device(self) -> tuple[int, int]:
        """Its free and total bytes."""
        if self._is_cuda:
            return torch.cuda.mem_get_info(self._device)
        return torch.accelerator.get_memory_info(self._device)

    def _read_fraction(self) -> float:
        module = torch.get_device_module(self._device)
        # Until one has been set, cudaMallocAsync gives a number in the billions.
        return min(float(module.get_per_process_memory_fraction(self._device)), 1.0)

    def watch_peak(self) -> None:
        if self._has_statistics:
            (torch.cuda if self._is_cuda else torch.accelerator).reset_peak_memory_stats(
                self._device
            )
            self._baseline = self.read_statistics().allocated_bytes

    def read(self) -> Reading:
        free, total = self._read_device()
        if not self._has_statistics:
            return free, total, UNKNOWN, UNKNOWN
        if (cap := _CAPS.get(self._device)) is not None:
            free, total = max(free - SPILL_MARGIN_BYTES, 0), int(total * cap.programs_fraction)
        elif self._has_fraction:
            total = int(total * self._read_fraction())
        _, allocated, peak, reserved = self.read_statistics()
        peak = UNKNOWN if self._baseline is None else peak - self._baseline
        return max(min(free + reserved, total) - allocated, 0), total, peak, allocated
