"""Where one slice's offloaded activations wait for backward."""

import ctypes
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import torch

from .._devices.transfer import Transfer, note_use
from .host_memory import HostRoom, TemporaryFile, map_host_zeros

IN_FLIGHT_BYTES = 128 << 20

Arrival = Callable[[], torch.UntypedStorage]
"""Waits for a storage that is on its way back."""

Ticket = Callable[[], Arrival]
"""Starts to bring a storage back, each time that it is called."""


def _memory_of(storage: torch.UntypedStorage) -> memoryview:
    return memoryview((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr())).cast("B")


class FileStore:
    """For the CPU. Reading is a copy from the page cache, so doing it early gains nothing."""

    prefetch_bytes = 0

    def __init__(self) -> None:
        self._file = TemporaryFile()

    def put(self, storage: torch.UntypedStorage, stream: Any) -> Ticket:
        return partial(self._read, self._file.append(_memory_of(storage)), storage.nbytes())

    def _read(self, offset: int, nbytes: int) -> Arrival:
        storage = torch.empty(nbytes, dtype=torch.uint8, device="cpu").untyped_storage()
        self._file.read_into(_memory_of(storage), offset)
        return lambda: storage


class HostStore:
    """For an accelerator. A storage holds its memory until its copy has ended, so forward waits
    where it has run too far ahead of the copies."""

    def __init__(self, device: torch.device, transfer: Transfer) -> None:
        self.prefetch_bytes = IN_FLIGHT_BYTES
        self._device = device
        self._transfer = transfer
        self._room = HostRoom()
        self._leaving: deque[tuple[Future[None], int]] = deque()
        self._leaving_bytes = 0

    def put(self, storage: torch.UntypedStorage, stream: Any) -> Ticket:
        nbytes = storage.nbytes()
        host = torch.frombuffer(map_host_zeros(nbytes, self._room), dtype=torch.uint8)
        source = torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)
        sent = self._transfer.to_host(host, source, stream)
        self._leaving.append((sent, nbytes))
        self._leaving_bytes += nbytes
        while len(self._leaving) > 1 and self._leaving_bytes > IN_FLIGHT_BYTES:
            oldest, its_bytes = self._leaving.popleft()
            self._leaving_bytes -= its_bytes
            oldest.result()
        return partial(self._fetch, host, sent)

    def _fetch(self, host: torch.Tensor, sent: Future[None]) -> Arrival:
        target = torch.empty(len(host), dtype=torch.uint8, device=self._device)
        fetched = self._transfer.to_device(target, host)

        def arrive() -> torch.UntypedStorage:
            sent.result()
            fetched.result()
            note_use(target)
            return target.untyped_storage()

        return arrive


def needs_staging(device: torch.device) -> bool:
    return device.type != "cpu"
