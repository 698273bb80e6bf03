"""Freeing what a failed slice saved for backward, while the caller's variables still lead to it.

A function's variables go with its frame. Those of a loop that drives a step live on into the next
attempt, and any tensor among them holds every activation that it was computed from. The variables
stay as they are, but the nodes that the failed slice added to the graph are made to let go.
"""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from types import FrameType
from typing import Any, NoReturn

import torch

from .._data.nest import as_list
from .._errors import Error

_MAX_DEPTH = 3
_MAX_ITEMS = 256


def next_node_number() -> int:
    return int(torch.autograd._get_sequence_nr())  # type: ignore[attr-defined]


def _variables_of(frame: FrameType) -> list[Any]:
    variables = frame.f_locals
    values = list(variables.values())
    # Before Python 3.13 a function's frame keeps this copy, which would outlive the variables.
    if frame.f_code.co_flags & inspect.CO_OPTIMIZED and type(variables) is dict:
        variables.clear()
    return values


def _nodes_in(values: Iterable[Any], depth: int) -> Iterator[Any]:
    for value in values:
        # isinstance would ask proxies for their class, which can fail or warn.
        kind = type(value)
        if issubclass(kind, torch.Tensor):
            yield value.grad_fn
        elif depth < _MAX_DEPTH and issubclass(kind, (list, tuple, dict)):
            items = dict.values(value) if issubclass(kind, dict) else value
            yield from _nodes_in(islice(items, _MAX_ITEMS), depth + 1)


def _refuse_backward(_packed: None) -> NoReturn:
    raise Error("this tensor is from a slice that failed, and its graph has been freed")


def _release(node: Any) -> None:
    for name in dir(node):
        if name.startswith("_raw_saved_"):
            # PyTorch refuses what is freed already, was never saved, or has hooks of its own.
            with suppress(RuntimeError):
                for saved in as_list(getattr(node, name)):
                    with suppress(RuntimeError):
                        saved.register_hooks(lambda _: None, _refuse_backward)


def release_graphs(frame: FrameType, first_node_number: int) -> None:
    pending, seen = list(_nodes_in(_variables_of(frame), 0)), set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen and node._sequence_nr() >= first_node_number:
            seen.add(node)
            _release(node)
            pending += [earlier for earlier, _ in node.next_functions]
