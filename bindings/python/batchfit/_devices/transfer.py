"""Copying between a device and ordinary host memory, while the device computes.

A device can only copy in the background to and from pinned memory, which the system cannot page
out and which PyTorch never gives back. So a copy goes in chunks through a small ring of pinned
slots. A thread of its own drives the ring: while the device fills or drains one slot on a side
stream, the thread copies another to or from ordinary memory.

Two rules keep the side stream safe. A copy first waits for what its tensor's own stream had queued
when the copy was asked for, which covers both the kernel that writes a source and the last user of
a target's memory. And it holds its tensors until the device has finished with them.
"""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

SLOTS = 4
SLOT_BYTES = 16 << 20

Wait = Callable[[], object]


def current_stream(device: torch.device) -> Any:
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


def note_use(tensor: torch.Tensor) -> None:
    """Keeps its memory from being reused too early, if another stream allocated it."""
    if tensor.is_cuda:
        tensor.record_stream(current_stream(tensor.device))


class Lane:
    """A device's way to copy. This one, for any device but CUDA's, finishes each copy at once."""

    def make_slot(self) -> torch.Tensor:
        return torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cpu")

    def mark(self, stream: Any) -> Any:
        """On the caller's thread: stands for the work that the stream has queued so far."""

    @contextmanager
    def after(self, mark: Any) -> Iterator[None]:
        """Copies started within follow that work, and have ended on leaving."""
        yield

    def start_copy(self, target: torch.Tensor, source: torch.Tensor) -> Wait:
        target.copy_(source)
        return lambda: None


class _CudaLane(Lane):
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    def make_slot(self) -> torch.Tensor:
        return torch.empty(SLOT_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)

    def mark(self, stream: Any) -> Any:
        return stream.record_event()

    @contextmanager
    def after(self, mark: Any) -> Iterator[None]:
        # A new thread starts on device 0, and going back there would open a context on it.
        torch.cuda.set_device(self._device)
        with torch.cuda.stream(self._stream):
            self._stream.wait_event(mark)
            try:
                yield
            finally:
                self._stream.synchronize()

    def start_copy(self, target: torch.Tensor, source: torch.Tensor) -> Wait:
        target.copy_(source, non_blocking=True)
        wait: Wait = self._stream.record_event().synchronize
        return wait


def lane_for(device: torch.device) -> Lane:
    return _CudaLane(device) if device.type == "cuda" else Lane()


class Transfer:
    """Copies flat tensors of bytes, one after another in the order asked for."""

    def __init__(self, device: torch.device) -> None:
        self._lane = lane_for(device)
        self._slots = [self._lane.make_slot() for _ in range(SLOTS)]
        self._thread = ThreadPoolExecutor(1, "batchfit-transfer")

    def to_host(self, host: torch.Tensor, source: torch.Tensor, stream: Any) -> Future[None]:
        """`stream` is the one that writes the source."""
        return self._thread.submit(self._run, self._drain, [host, source], self._lane.mark(stream))

    def to_device(self, target: torch.Tensor, host: torch.Tensor) -> Future[None]:
        """The target has been allocated on the current stream."""
        mark = self._lane.mark(current_stream(target.device))
        return self._thread.submit(self._run, self._fill, [host, target], mark)

    def _run(self, copy: Callable[..., None], tensors: list[torch.Tensor], mark: Any) -> None:
        with self._lane.after(mark):
            copy(*tensors)
        # The thread keeps its arguments for a moment after it has reported the end.
        tensors.clear()

    def _chunks(
        self, host: torch.Tensor, on_device: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]:
        """Each part of the host's tensor, its slot, and the same part of the device's."""
        for index, start in enumerate(range(0, len(host), SLOT_BYTES)):
            part = host[start : start + SLOT_BYTES]
            slot = self._slots[index % SLOTS][: len(part)]
            yield part, slot, on_device[start : start + SLOT_BYTES]

    def _drain(self, host: torch.Tensor, source: torch.Tensor) -> None:
        busy: deque[tuple[Wait, torch.Tensor, torch.Tensor]] = deque()

        def empty_oldest_slot() -> None:
            wait, part, slot = busy.popleft()
            wait()
            part.copy_(slot)

        for part, slot, on_device in self._chunks(host, source):
            if len(busy) == SLOTS:
                empty_oldest_slot()
            busy.append((self._lane.start_copy(slot, on_device), part, slot))
        while busy:
            empty_oldest_slot()

    def _fill(self, host: torch.Tensor, target: torch.Tensor) -> None:
        busy: deque[Wait] = deque()
        for part, slot, on_device in self._chunks(host, target):
            if len(busy) == SLOTS:
                busy.popleft()()
            slot.copy_(part)
            busy.append(self._lane.start_copy(on_device, slot))

    def finish(self) -> None:
        """Waits for all copies, whether or not they succeed."""
        self._thread.submit(lambda: None).result()
