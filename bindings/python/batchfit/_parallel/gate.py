"""A kernel in front of every c10d operator, through which a call of the tuner sees collectives."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._replace import replacing
from .collectives import OPERATORS, Collective

Keeper = Callable[[Collective, Callable[[], Any]], Any]
"""Takes a collective and a call that carries it out, and gives the operator's result."""


class _Gate:
    keeper: Keeper | None = None
    thread = 0


_GATE = _Gate()
_BELOW = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _kernel(operator: Any, keys: Any, *arguments: Any) -> Any:
    run = functools.partial(operator.redispatch, keys & _BELOW, *arguments)
    keeper = _GATE.keeper
    # Other threads, such as one that writes a checkpoint, talk to other ranks in their own time.
    if keeper is None or not (_GATE.thread == threading.get_ident() or is_in_backward()):
        return run()
    collective = Collective(operator, arguments)
    if collective.group.size() == 1:
        return run()
    with replacing(_GATE, keeper=None), torch._C.DisableTorchFunction():
        return keeper(collective, run)


@functools.cache
def _install() -> torch.library.Library:
    library = torch.library.Library("c10d", "IMPL")
    for name in OPERATORS:
        kernel = functools.partial(_kernel, getattr(torch.ops.c10d, name).default)
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
    return library


@contextmanager
def keeping(keeper: Keeper) -> Iterator[None]:
    _install()
    with replacing(_GATE, keeper=keeper, thread=threading.get_ident()):
        yield
