"""Saving tensors and containers in host memory, and restoring them in place."""

import copy
from collections.abc import Iterable
from operator import attrgetter, eq
from typing import Any

import torch

from .._classify import classify
from .._core import UNKNOWN, host_room_bytes
from .._data.nest import is_array, is_scalar
from .._local import local_of

_CHECKED_FROM_BYTES = 16 << 20
# PyTorch rounds each pinned block up to a power of two, and never gives it back.
_MAX_PINNED_BYTES = 128 << 20
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_layout_of = attrgetter("shape", "dtype", "is_cuda")


class NoRoom(Exception):
    """The host cannot hold the snapshot."""


def _distinct_part(tensor: torch.Tensor) -> torch.Tensor:
    """An expanded tensor cannot be written to, but the elements that it repeats can."""
    if 0 not in tensor.stride() or tensor.numel() == 0:
        return tensor
    sides = [
        side if stride else 1 for side, stride in zip(tensor.shape, tensor.stride(), strict=True)
    ]
    return tensor.as_strided(sides, tensor.stride())


def is_bound_to(tensor: torch.Tensor, alias: torch.Tensor) -> bool:
    """FSDP gives new data to a weight of which this rank has no part."""
    return tensor.is_set_to(alias) or tensor.shape == alias.shape == (0,)


def allocate_like(tensor: torch.Tensor, is_pinned: bool = False) -> torch.Tensor:
    """Outside PyTorch's allocator of device or CPU memory, which is the one that runs short."""
    if tensor.is_cuda:
        # With other strides, each copy would need a temporary on the device.
        return torch.empty_like(tensor, device="cpu", pin_memory=is_pinned)
    return torch.frombuffer(bytearray(tensor.nbytes), dtype=tensor.dtype).view(tensor.shape)


class TensorSnapshot:
    """Its storage is reused while the tensors keep their shapes.

    It makes few containers for each tensor, since thousands would set off the cycle collector."""

    def __init__(self) -> None:
        self._layout: list[tuple[torch.Size, torch.dtype, bool]] = []
        self._copies: list[torch.Tensor] = []
        self._is_async = False
        self._sources: list[torch.Tensor] = []
        self._tensors: list[torch.Tensor] = []
        self._aliases: list[torch.Tensor] = []
        self._unusual: list[tuple[torch.Tensor, torch.Tensor]] = []

    def save(self, tensors: Iterable[torch.Tensor]) -> None:
        """After NoRoom it holds nothing."""
        self.release()
        try:
            self._save(tensors)
        except BaseException as error:
            self.release()
            if classify(error) != "out_of_memory":
                raise
            raise NoRoom(str(error)) from None

    def _save(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in map(local_of, tensors):
            if (
                (type(tensor) in _PLAIN_TENSORS or hasattr(tensor, "_is_flat_param"))
                and tensor.layout == torch.strided
                and not tensor.is_quantized
            ):
                # The alias survives a later `tensor.data = ...` or a resize.
                alias = tensor.data
                self._tensors.append(tensor)
                self._aliases.append(alias)
                if alias.numel() > 0 and not alias.is_meta:
                    self._sources.append(_distinct_part(alias))
            elif not torch.nn.parameter.is_lazy(tensor):
                self._unusual.append((tensor, tensor.detach().to("cpu", copy=True)))
        if not self._sources:
            return
        has_storage = len(self._sources) == len(self._layout) and all(
            map(eq, map(_layout_of, self._sources), self._layout)
        )
        with torch.inference_mode():
            if not has_storage:
                self._replace_storage()
            torch._foreach_copy_(self._copies, self._sources, self._is_async)

    def _replace_storage(self) -> None:
        self._layout, self._copies = [], []
        needed_bytes = sum(source.nbytes for source in self._sources)
        self._check_room(needed_bytes)
        is_pinned = needed_bytes <= _MAX_PINNED_BYTES
        self._copies = [allocate_like(source, is_pinned) for source in self._sources]
        self._layout = list(map(_layout_of, self._sources))
        # Only CUDA's copies go to pinned memory, and are sure to keep their order.
        self._is_async = is_pinned and all(source.is_cuda for source in self._sources)

    @staticmethod
    def _check_room(needed_bytes: int) -> None:
        # A quarter more, since the program needs some too.
        room = host_room_bytes() if needed_bytes >= _CHECKED_FROM_BYTES else UNKNOWN
        if room != UNKNOWN and needed_bytes * 1.25 > room:
            raise MemoryError(f"it needs {needed_bytes >> 20} MiB, and {room >> 20} MiB are left")

    def restore(self) -> None:
        """The devices have been synchronised since `save`."""
        for tensor, alias in zip(self._tensors, self._aliases, strict=True):
            if not tensor.is_set_to(alias) or tensor.dtype != alias.dtype:
                tensor.data = alias
        with torch.no_grad():
            for tensor, saved in self._unusual:
                tensor.copy_(saved.to(tensor.device))
        if self._sources:
            with torch.inference_mode():
                torch._foreach_copy_(self._sources, self._copies)

    def find_changes(self) -> list[torch.Tensor]:
        """The devices have been synchronised since `save`."""
        pairs = zip(self._sources, self._copies, strict=False)
        edited = {
            source.data_ptr()
            for source, saved in pairs
            if not torch.equal(source.cpu(), saved) and not saved.isnan().any()
        }
        return [
            tensor
            for tensor, alias in zip(self._tensors, self._aliases, strict=True)
            if alias.data_ptr() in edited or not is_bound_to(tensor, alias)
        ]

    def release(self) -> None:
        """Lets go of the live tensors, and keeps the storage."""
        self._tensors, self._aliases, self._sources, self._unusual = [], [], [], []


class _Copy:
    """Stands for an object that can only be replaced, not restored in place."""

    def __init__(self, value: Any) -> None:
        self.value = copy.deepcopy(value)


def _live(value: Any) -> Any:
    return copy.deepcopy(value.value) if isinstance(value, _Copy) else value


class Snapshot:
    """Any nest of dicts, lists and tensors. Restoring also removes entries added since."""

    def __init__(self) -> None:
        self._tensors = TensorSnapshot()
        self._contents: dict[int, tuple[Any, Any]] = {}

    def save(self, values: Iterable[Any], shallow: Iterable[Any] = ()) -> None:
        """Of the lists and dicts in `shallow`, only the identity of each item is saved."""
        self._contents = {id(c): (c, dict(c) if isinstance(c, dict) else list(c)) for c in shallow}
        tensors: dict[int, torch.Tensor] = {}
        try:
            for value in values:
                self._record(value, tensors)
            self._tensors.save(tensors.values())
        except BaseException:
            self.release()
            raise

    def _record(self, value: Any, tensors: dict[int, torch.Tensor]) -> Any:
        if isinstance(value, torch.Tensor):
            tensors[id(value)] = value
        elif id(value) in self._contents or is_scalar(value):
            pass
        elif isinstance(value, dict):
            entries: dict[Any, Any] = {}
            self._contents[id(value)] = (value, entries)
            entries.update((key, self._record(child, tensors)) for key, child in value.items())
        elif isinstance(value, list):
            items: list[Any] = []
            self._contents[id(value)] = (value, items)
            items.extend(self._record(child, tensors) for child in value)
        elif isinstance(value, tuple):
            for child in value:
                self._record(child, tensors)
        elif is_array(value):
            self._contents[id(value)] = (value, value.copy())
        elif not callable(value):
            return _Copy(value)
        return value

    def restore(self) -> None:
        for container, saved in self._contents.values():
            if isinstance(container, dict):
                container.clear()
                for key, child in saved.items():
                    container[key] = _live(child)
            elif isinstance(container, list):
                container[:] = map(_live, saved)
            else:
                container[...] = saved
        self._tensors.restore()

    def release(self) -> None:
        self._contents = {}
        self._tensors.release()
