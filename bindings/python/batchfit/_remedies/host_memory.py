"""Room off the device: host memory for an accelerator, and a temporary file for the CPU.

The system deletes a file when it is closed, so nothing is left of it however the process ends."""

import io
import mmap
import os
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from .._core import UNKNOWN, host_room_bytes
from .failure import RemedyFailed

_ALIGNMENT_BYTES = 64
_CHECKED_EVERY_BYTES = 32 << 20
_SPARE_BYTES = 256 << 20


@contextmanager
def failing_as(remedy: str) -> Iterator[None]:
    """A full disk or host is no fault of the device, and a smaller slice is not the answer."""
    try:
        yield
    except OSError as error:
        raise RemedyFailed(remedy, f"no room off the device ({error})") from None


class HostRoom:
    """Linux grants more memory than it has, and kills the process that then uses it. So ask first.

    Asking reads several files, which is too slow to do for each small tensor."""

    def __init__(self) -> None:
        self._granted_bytes = 0

    def claim(self, nbytes: int) -> None:
        if nbytes > self._granted_bytes:
            room = host_room_bytes()
            if room != UNKNOWN and nbytes + _SPARE_BYTES > room:
                raise OSError(
                    f"the host has {room >> 20} MiB left, and {nbytes >> 20} must go there"
                )
            self._granted_bytes = nbytes + _CHECKED_EVERY_BYTES
        self._granted_bytes -= nbytes


def _is_in_memory(descriptor: int) -> bool:
    device = os.fstat(descriptor).st_dev
    if sys.platform != "linux" or os.major(device) != 0:
        return False
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    return any(f" 0:{os.minor(device)} " in line and " - tmpfs " in line for line in mounts)


class TemporaryFile:
    """It is closed once nothing refers to it."""

    def __init__(self) -> None:
        # Left to itself, tempfile reads TMPDIR only once, and passes over a folder that is full.
        with tempfile.TemporaryFile(dir=os.environ.get("TMPDIR") or None, buffering=0) as file:
            self._file = io.FileIO(os.dup(file.fileno()), "r+")
        weakref.finalize(self, self._file.close)
        self._room = HostRoom() if _is_in_memory(self._file.fileno()) else None
        # Backward may read on several threads, and Windows has no pread.
        self._position = threading.Lock()
        self._end = 0

    def append(self, data: memoryview) -> int:
        """Gives the offset at which it can be read."""
        if self._room is not None:
            self._room.claim(len(data))
        with self._position:
            start = self._file.seek(self._end)
            while data:
                written = self._file.write(data)
                data, self._end = data[written:], self._end + written
        return start

    def read_into(self, data: memoryview, offset: int) -> None:
        with self._position:
            self._file.seek(offset)
            while data:
                count = self._file.readinto(data)
                if not count:
                    raise OSError("the temporary file has been cut short")
                data = data[count:]

    def map_zeros(self, nbytes: int) -> mmap.mmap:
        """Takes the disk's blocks now: a write to a page that has none would end in SIGBUS."""
        if hasattr(os, "posix_fallocate"):
            if self._room is not None:
                self._room.claim(nbytes)
            os.posix_fallocate(self._file.fileno(), 0, nbytes)
        else:
            zeros = memoryview(bytes(1 << 20))
            while self._end < nbytes:
                self.append(zeros)
        return mmap.mmap(self._file.fileno(), nbytes)


def map_host_zeros(nbytes: int, room: HostRoom) -> mmap.mmap:
    room.claim(nbytes)
    if sys.platform == "win32":
        return mmap.mmap(-1, nbytes)
    mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    # Filling small pages takes a fault for each.
    with suppress(AttributeError, OSError):
        mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


def padded_bytes(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES


class Arena:
    """Makes CPU tensors outside PyTorch's allocator, to stand in for those of one device.

    They are cut from a few large mappings, since each mapping of a file costs a descriptor. No
    space is used twice, and a mapping goes with its last tensor."""

    def __init__(self, device: torch.device) -> None:
        self._uses_file = device.type == "cpu"
        self._mapping: mmap.mmap | None = None
        self._used_bytes = 0

    def reserve(self, nbytes: int) -> None:
        """Raises OSError unless tensors of that many padded bytes can be made."""
        left = 0 if self._mapping is None else len(self._mapping) - self._used_bytes
        if nbytes > left:
            self._mapping, self._used_bytes = None, 0
            if self._uses_file:
                self._mapping = TemporaryFile().map_zeros(nbytes)
            else:
                self._mapping = map_host_zeros(nbytes, HostRoom())

    def zeros_like(self, like: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """With the strides that torch.zeros_like would give. `like` is not empty."""
        nbytes = padded_bytes(like.numel() * dtype.itemsize)
        self.reserve(nbytes)
        flat = torch.frombuffer(
            self._mapping, dtype=dtype, count=like.numel(), offset=self._used_bytes
        )
        self._used_bytes += nbytes
        strides = torch.empty_like(like, device="meta").stride()
        return flat.as_strided(like.shape, strides).detach()
