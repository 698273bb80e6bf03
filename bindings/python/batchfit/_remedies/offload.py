"""The remedy `offload`: what autograd saves for backward waits off the device.

The unit is a storage, however many saved tensors view it. A storage leaves only once nothing but
autograd refers to it, since moving it earlier would free nothing. That rule alone keeps weights,
buffers and the batch where they are. It also means that the copy holds every write that the
program made, even one that autograd cannot see. Nothing announces that moment, so each time that
a tensor is saved, the storages that are still in use are looked at again.

Backward needs storages in about the reverse of the order in which they were saved. Where copies
run in the background, each one that is asked for starts the next few on their way.
"""

import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._classify import classify
from .._devices.transfer import Transfer, current_stream
from . import stores
from .failure import RemedyFailed
from .host_memory import failing_as
from .saved_tensors import (
    EditWatch,
    Hooks,
    Kept,
    are_hooks_disabled,
    hooks_in_force,
    is_plain,
    refuse_edited,
)

NAME = "offload"
LEVELS = 8

_MIN_BYTES = 1024
# Most storages are let go within a few operations. The others are looked at a few at a time.
_RECENT_COUNT = 16
_OLDER_PER_LOOK = 4


class _Storage:
    """It is `resident`, or has a `ticket`, and then also an `arrival` while backward needs it."""

    __slots__ = (
        "__weakref__",
        "arrival",
        "device",
        "nbytes",
        "place",
        "readers",
        "resident",
        "stream",
        "ticket",
    )

    def __init__(self, storage: torch.UntypedStorage, place: int) -> None:
        self.resident: torch.UntypedStorage | None = storage
        self.ticket: stores.Ticket | None = None
        self.arrival: stores.Arrival | None = None
        self.device = storage.device
        self.stream = current_stream(self.device)
        self.nbytes = storage.nbytes()
        self.place = place
        self.readers = 0


class _View:
    """A saved tensor, apart from its storage."""

    __slots__ = ("dtype", "geometry", "storage", "watch")

    def __init__(self, tensor: torch.Tensor, storage: _Storage) -> None:
        self.storage = storage
        self.dtype = tensor.dtype
        self.geometry = (tensor.storage_offset(), tensor.shape, tensor.stride())
        self.watch = EditWatch(tensor)


def _can_move(tensor: torch.Tensor) -> bool:
    if not is_plain(tensor) or isinstance(tensor._base, torch.nn.Parameter):
        return False
    storage = tensor.untyped_storage()
    # One that cannot be resized has an owner outside PyTorch, such as a NumPy array.
    return storage.nbytes() >= _MIN_BYTES and storage.resizable()


def _open_transfer(device: torch.device) -> Transfer:
    try:
        return Transfer(device)
    except RuntimeError as error:
        if classify(error) != "out_of_memory":
            raise
        raise RemedyFailed(NAME, "the host has no memory to pin") from None


class _SliceOffload:
    """The hooks of one slice. Only the graph holds a storage, which therefore goes with it."""

    def __init__(self, share: float, transfers: dict[torch.device, Transfer]) -> None:
        self._share = share
        self._transfers = transfers
        self._stores: dict[torch.device, stores.FileStore | stores.HostStore] = {}
        self._resident: weakref.WeakValueDictionary[int, _Storage] = weakref.WeakValueDictionary()
        self._in_order: list[weakref.ref[_Storage]] = []
        self._recent: list[weakref.ref[_Storage]] = []
        self._older: deque[weakref.ref[_Storage]] = deque()
        self._owed_bytes = 0.0
        self._is_in_forward = False

    def pack(self, tensor: torch.Tensor) -> _View | Kept:
        self._is_in_forward = True
        self._move_unused(_OLDER_PER_LOOK)
        if not _can_move(tensor):
            return Kept(tensor)
        raw = tensor.untyped_storage()
        storage = self._resident.get(raw._cdata)
        if storage is None:
            storage = self._resident[raw._cdata] = _Storage(raw, len(self._in_order))
            self._in_order.append(weakref.ref(storage))
            self._recent.append(self._in_order[-1])
        storage.readers += 1
        return _View(tensor, storage)

    def _move_unused(self, older_count: int) -> None:
        for _ in range(min(older_count, len(self._older))):
            if self._is_still_used(reference := self._older.popleft()):
                self._older.append(reference)
        self._recent = list(filter(self._is_still_used, self._recent))
        if len(self._recent) > _RECENT_COUNT:
            self._older.append(self._recent.pop(0))

    def _is_still_used(self, reference: weakref.ref[_Storage]) -> bool:
        """If not, it leaves now or never. The total is not known yet, so the share is kept to
        all along."""
        storage = reference()
        if storage is None or storage.resident is None:
            return False
        raw = storage.resident
        if torch._C._storage_Use_Count(raw._cdata) > 1:
            return True
        self._owed_bytes += self._share * storage.nbytes
        if self._owed_bytes > 0 and raw.nbytes() == storage.nbytes:
            with failing_as(NAME):
                storage.ticket = self._store_for(storage.device).put(raw, storage.stream)
            self._owed_bytes -= storage.nbytes
            storage.resident = None
            del self._resident[raw._cdata]
        return False

    def _store_for(self, device: torch.device) -> stores.FileStore | stores.HostStore:
        if device not in self._stores:
            if stores.needs_staging(device):
                if device not in self._transfers:
                    self._transfers[device] = _open_transfer(device)
                self._stores[device] = stores.HostStore(device, self._transfers[device])
            else:
                self._stores[device] = stores.FileStore()
        return self._stores[device]

    def unpack(self, saved: _View | Kept) -> torch.Tensor:
        if isinstance(saved, Kept):
            return saved.unpack()
        if saved.watch.has_seen_edit():
            raise refuse_edited(list(saved.geometry[1]))
        storage = saved.storage
        raw = storage.resident if storage.resident is not None else self._bring_back(storage)
        tensor = torch.empty(0, dtype=saved.dtype, device=storage.device)
        tensor.set_(raw, *saved.geometry)
        storage.readers -= 1
        if storage.readers <= 0:
            storage.arrival = None
        if self._is_in_forward:
            # What the function held until it returned, such as a key-value cache.
            self._is_in_forward = False
            self._move_unused(len(self._older))
        return tensor

    def _bring_back(self, storage: _Storage) -> torch.UntypedStorage:
        assert storage.ticket is not None
        with failing_as(NAME):
            if storage.arrival is None:
                storage.arrival = storage.ticket()
            self._prefetch(storage.place, self._stores[storage.device].prefetch_bytes)
            return storage.arrival()

    def _prefetch(self, place: int, window_bytes: int) -> None:
        while window_bytes > 0 and place > 0:
            place -= 1
            storage = self._in_order[place]()
            if storage is not None and storage.ticket is not None and storage.readers > 0:
                window_bytes -= storage.nbytes
                if storage.arrival is None:
                    storage.arrival = storage.ticket()


def _behind(users: Hooks, own: _SliceOffload) -> Hooks:
    """The user's hooks come first. What they pack is offloaded, if it is a tensor."""

    def pack(tensor: torch.Tensor) -> tuple[bool, Any]:
        packed = users[0](tensor)
        is_tensor = isinstance(packed, torch.Tensor)
        return is_tensor, own.pack(packed) if is_tensor else packed

    def unpack(saved: tuple[bool, Any]) -> torch.Tensor:
        is_tensor, packed = saved
        return users[1](own.unpack(packed) if is_tensor else packed)

    return pack, unpack


class Offload:
    def __init__(self) -> None:
        self._transfers: dict[torch.device, Transfer] = {}

    @contextmanager
    def applied(self, level: int) -> Iterator[None]:
        if are_hooks_disabled():
            raise RemedyFailed(NAME, "the program has disabled saved-tensor hooks")
        own, users = _SliceOffload(level / LEVELS, self._transfers), hooks_in_force()
        hooks: Hooks = (own.pack, own.unpack) if users is None else _behind(users, own)
        try:
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                yield
        finally:
            for transfer in self._transfers.values():
                transfer.finish()

    def release(self) -> None:
        """Ends the threads, and lets go of the pinned memory."""
        self._transfers.clear()
