"""Reading and freeing the memory that PyTorch holds."""

import re
import sys
from collections.abc import Sequence

import torch

from .._core import UNKNOWN
from .._errors import logger
from .gauges import Gauge, Reading

NO_READING: Reading = (UNKNOWN, UNKNOWN, UNKNOWN, UNKNOWN)

_UNITS = {"bytes": 1, "KiB": 1 << 10, "MiB": 1 << 20, "GiB": 1 << 30}
_AMOUNT = r"\b(\d{1,9}(?:\.\d+)?) (bytes|KiB|MiB|GiB)"
_REFUSAL_PATTERNS = (
    f"Tried to allocate {_AMOUNT}",
    f"{_AMOUNT} is reserved by PyTorch but unallocated",
)
_CANNOT_CAP = (
    "this allocator cannot be capped, so the driver may spill into system memory and training may"
    " crawl; use PyTorch 2.6 or later with its own allocator, or set the driver's CUDA Sysmem"
    " Fallback Policy to no fallback, and the option spill to allow"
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


class Devices:
    """The accelerators that hold the model. With none, every method is cheap."""

    def __init__(self, accelerators: Sequence[torch.device]) -> None:
        self._capped: list[Gauge] = []
        self.use(accelerators)

    def use(self, accelerators: Sequence[torch.device]) -> None:
        self.accelerators = accelerators
        self._cuda = [device for device in accelerators if device.type == "cuda"]
        self._gauges = list(map(Gauge, accelerators))
        self._flushes = self._count_flushes()
        self._has_warned_of_spill = False

    def cap(self, refuses_spill: bool) -> None:
        """Until `uncap`, an allocation that would spill is a fault. Free memory is read anew."""
        if not refuses_spill:
            return
        if not self._capped:
            pairs = zip(self.accelerators, self._gauges, strict=True)
            cards = [gauge for device, gauge in pairs if device.type == "cuda"]
            self._capped = [gauge for gauge in cards if gauge.can_cap]
            if len(self._capped) < len(cards) and not self._has_warned_of_spill:
                self._has_warned_of_spill = True
                logger.warning(_CANNOT_CAP)
        for gauge in self._capped:
            gauge.cap()

    def uncap(self) -> None:
        while self._capped:
            self._capped.pop().uncap()

    def _count_flushes(self) -> int:
        return sum([gauge.read_statistics().flushes for gauge in self._gauges])

    def have_flushed(self) -> bool:
        """Whether an allocation has had to flush the cache since the last call."""
        if not self._gauges:
            return False
        before, self._flushes = self._flushes, self._count_flushes()
        return self._flushes > before

    def read_caches(self) -> object:
        """Equal as long as no allocator takes memory from its device, or gives any back."""
        found = [gauge.read_statistics() for gauge in self._gauges]
        return [(each.flushes, each.reserved_bytes) for each in found]

    def watch_peak(self) -> None:
        for gauge in self._gauges:
            gauge.watch_peak()

    def read(self) -> Reading:
        """Of the device with the least room."""
        readings = [gauge.read() for gauge in self._gauges if gauge.capacity_bytes != UNKNOWN]
        return min(readings, default=NO_READING)

    def capacity_bytes(self) -> int:
        return min((gauge.capacity_bytes for gauge in self._gauges), default=UNKNOWN)

    def synchronise(self) -> None:
        """Raises if a device is dead."""
        for device in self.accelerators:
            module = torch.get_device_module(device)
            module.synchronize(*([] if device.type == "mps" else [device]))

    def check_for_capture(self) -> bool:
        return bool(self._cuda) and torch.cuda.is_current_stream_capturing()

    def replay_graphs(self) -> bool:
        """Whether torch.compile replays CUDA graphs, each of which overwrites its last outputs."""
        trees = sys.modules.get("torch._inductor.cudagraph_trees") if self._cuda else None
        return trees is not None and any(
            trees.get_manager(device.index, create_if_none_exists=False) for device in self._cuda
        )

    def _count_reserved_bytes(self) -> int:
        return sum(gauge.read_statistics().reserved_bytes for gauge in self._gauges)

    def empty_caches(self) -> bool:
        """Tells whether an allocator is known to have given memory back."""
        reserved = self._count_reserved_bytes()
        for kind in {device.type for device in self.accelerators}:
            getattr(torch.get_device_module(kind), "empty_cache", lambda: None)()
        return self._count_reserved_bytes() < reserved
