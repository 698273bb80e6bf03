"""Changing something for a while, in a way that can be undone even if the `with` is cut short."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any


class _Pending(threading.local):
    def __init__(self) -> None:
        self.undos: list[Callable[[], object]] = []


_PENDING = _Pending()


def count_replacements() -> int:
    return len(_PENDING.undos)


def undo_replacements(count: int) -> None:
    """All of this thread's but the first `count`."""
    undos = _PENDING.undos
    while len(undos) > count:
        undos[-1]()
        undos.pop()


@contextmanager
def undoing(undo: Callable[[], object]) -> Iterator[None]:
    """Make the change inside. `undo` may be called before that, and twice."""
    undos = _PENDING.undos
    undos.append(undo)
    try:
        yield
    finally:
        if undo in undos:
            undo()
            undos.remove(undo)


@contextmanager
def unwinding() -> Iterator[None]:
    """After an error, undoes what is left from within, before anything from outside is undone."""
    count = count_replacements()
    try:
        yield
    except BaseException:
        undo_replacements(count)
        raise


@contextmanager
def replacing(owner: object, **replacements: Any) -> Iterator[None]:
    attributes = vars(owner)
    before = {name: attributes[name] for name in replacements if name in attributes}

    def undo() -> None:
        for name in replacements:
            attributes.pop(name, None)
        attributes.update(before)

    with undoing(undo):
        attributes.update(replacements)
        yield


@contextmanager
def replacing_in_class(kind: type, name: str, replacement: Any) -> Iterator[None]:
    with undoing(partial(setattr, kind, name, vars(kind)[name])):
        setattr(kind, name, replacement)
        yield
