"""Watching an update for the memory that it takes and gives back."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .._local import is_distributed, local_of


class Temporary(NamedTuple):
    """`taken` and `freed` are places in one sequence of events."""

    device: torch.device
    nbytes: int
    taken: int
    freed: int


def _storages_in(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _storages_in(value)
        elif isinstance(value, torch.Tensor) and is_distributed(value):
            yield from _storages_in([local_of(value)])
        elif type(value) in (torch.Tensor, torch.nn.Parameter):
            parts = (value._indices(), value._values()) if value.is_sparse else (value,)
            yield from (part.untyped_storage() for part in parts if torch._C._has_storage(part))


class Temporaries(TorchFunctionMode):
    """It sees what calls of PyTorch return, and changes none of them.

    Attributes:
        has_missed_some: Whether compiled code has run, whose temporaries are out of sight.
    """

    def __init__(self, lasting: Iterable[Any]) -> None:
        """`lasting` are tensors from before the update, which it may well replace."""
        super().__init__()
        self._events = 0
        self._known: dict[int, object] = dict.fromkeys(map(id, _storages_in(lasting)))
        self.found: list[Temporary] = []
        self.has_missed_some = False

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        returned = function(*args, **(kwargs or {}))
        if torch.compiler.is_compiling():
            self.has_missed_some = True
        else:
            self._watch([*args, *(kwargs or {}).values()], is_seen=False)
            self._watch([returned], is_seen=True)
        return returned

    def _watch(self, values: list[Any], is_seen: bool) -> None:
        for storage in _storages_in(values):
            if id(storage) not in self._known:
                self._events += 1
                begun = Temporary(storage.device, storage.nbytes(), self._events, 0)
                note_end = partial(self._note_end, id(storage), begun, is_seen)
                self._known[id(storage)] = weakref.ref(storage, note_end)

    def _note_end(self, key: int, begun: Temporary, is_seen: bool, _reference: object) -> None:
        self._known.pop(key, None)
        self._events += 1
        self.found.append(begun._replace(freed=self._events))
        self.has_missed_some |= not is_seen and begun.nbytes > 8

    def stop(self) -> None:
        self._known.clear()
