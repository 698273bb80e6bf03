"""A block's arguments, taken apart so that they can be put together for a second forward."""

import copy
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._data.nest import MAX_DEPTH
from .saved_tensors import version_of

# Keys and values have at least as many. A length or a window's size has fewer.
_MIN_KEY_DIMENSIONS = 3

_CACHE_CLASSES: dict[type, bool] = {}


class _Slot(NamedTuple):
    """Stands for one of the tensors."""

    position: int


def _is_cache(kind: type) -> bool:
    """Hugging Face's key-value caches, and their layers."""
    if kind not in _CACHE_CLASSES:
        modules = [base.__module__ for base in kind.__mro__]
        _CACHE_CLASSES[kind] = "transformers.cache_utils" in modules
    return _CACHE_CLASSES[kind]


def _map_nest(value: Any, change: Any, depth: int = 0) -> Any:
    """A copy of plain containers and caches, with everything else changed."""
    kind = type(value)
    if depth < MAX_DEPTH and kind is not _Slot:
        if kind is list or kind is tuple:
            return kind([_map_nest(item, change, depth + 1) for item in value])
        if kind is dict:
            return {key: _map_nest(item, change, depth + 1) for key, item in value.items()}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            return kind(*[_map_nest(item, change, depth + 1) for item in value])
    return change(value)


def leaves_of(value: Any) -> list[Any]:
    leaves: list[Any] = []
    _map_nest(value, leaves.append)
    return leaves


def _map_cache(value: Any, change: Any) -> Any:
    def copy_part(part: Any) -> Any:
        if not _is_cache(type(part)):
            return change(part)
        twin = copy.copy(part)
        vars(twin).update(_map_nest(vars(part), copy_part))
        return twin

    return copy_part(value)


def _is_content(value: Any) -> bool:
    """Whether it is a tensor, and more than a count."""
    return isinstance(value, torch.Tensor) and (value.numel() != 1 or value.requires_grad)


class _CachedTensor:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.reference = weakref.ref(tensor)
        self.held: torch.Tensor | None = tensor
        self.version = version_of(tensor)
        self.shape, self._dtype = tensor.shape, tensor.dtype

    def get(self) -> torch.Tensor:
        """One that is gone still has its shape, and any use of its values fails."""
        tensor = self.reference()
        if tensor is None:
            return torch.empty(self.shape, dtype=self._dtype, device="meta")
        return tensor


class _CachedCount:
    """Layers add to their lengths in place, so the second forward needs the value from before."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._value = tensor.clone()

    def get(self) -> torch.Tensor:
        return self._value.clone()


class _CacheBefore:
    """A key-value cache as the block found it.

    The first forward has the real cache, so whatever reads that later finds what it should. The
    second gets a copy to append to. The copy must not keep every layer's keys alive until backward,
    so it holds only those that the block replaced."""

    def __init__(self, live: Any) -> None:
        self._live = live
        self.tensors: list[_CachedTensor] = []
        self._copy = _map_cache(live, self._note)

    def _note(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        if not _is_content(value):
            return _CachedCount(value)
        self.tensors.append(_CachedTensor(value))
        return self.tensors[-1]

    def loosen(self) -> None:
        now: set[int] = set()
        _map_cache(self._live, lambda v: now.add(id(v)) if _is_content(v) else None)
        self._live = None
        # A block that has written nothing is there to read the keys of others.
        if now != {id(each.held) for each in self.tensors}:
            for each in self.tensors:
                if id(each.held) in now and len(each.shape) >= _MIN_KEY_DIMENSIONS:
                    each.held = None

    def make(self) -> Any:
        noted = (_CachedTensor, _CachedCount)
        return _map_cache(self._copy, lambda v: v.get() if isinstance(v, noted) else v)


class Arguments:
    """`tensors` are the distinct tensors among them, and `others` what is passed on as it is."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.others: list[Any] = []
        self._caches: list[_CacheBefore] = []
        # Attention takes another path if its query is its key, so one object stays one.
        self._stand_ins: dict[int, Any] = {}
        self._outline = _map_nest((args, kwargs), self._take_out)

    def _take_out(self, value: Any) -> Any:
        if id(value) in self._stand_ins:
            return self._stand_ins[id(value)]
        # Autograd refuses to save a tensor that was made in inference mode.
        if isinstance(value, torch.Tensor) and not value.is_inference():
            self._stand_ins[id(value)] = _Slot(len(self.tensors))
            self.tensors.append(value)
        elif _is_cache(type(value)):
            self._caches.append(_CacheBefore(value))
            self._stand_ins[id(value)] = self._caches[-1]
        else:
            self.others.append(value)
            return value
        return self._stand_ins[id(value)]

    def let_go(self) -> None:
        """After the first forward."""
        self.tensors = []
        for each in self._caches:
            each.loosen()

    def is_cache_intact(self) -> bool:
        return all(
            (tensor := each.reference()) is None or version_of(tensor) == each.version
            for before in self._caches
            for each in before.tensors
        )

    def rebuild(self, tensors: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        caches = {id(before): before.make() for before in self._caches}
        args, kwargs = _map_nest(
            self._outline,
            lambda v: tensors[v.position] if type(v) is _Slot else caches.get(id(v), v),
        )
        return args, kwargs
