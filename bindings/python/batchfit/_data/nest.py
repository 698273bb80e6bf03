"""Walking nests of tuples, lists, mappings, named tuples and dataclasses."""

import copy
import dataclasses
import enum
import numbers
import os
import sys
from collections import UserDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch

MAX_DEPTH = 32

Path = tuple[Any, ...]

_SCALARS = (
    str,
    int,
    float,
    type(None),
    bytes,
    numbers.Number,
    enum.Enum,
    os.PathLike,
    torch.dtype,
    torch.device,
)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_scalar(value: Any) -> bool:
    if isinstance(value, _SCALARS):
        return True
    numpy = sys.modules.get("numpy")
    return numpy is not None and isinstance(value, numpy.generic)


def is_plain_sequence(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and not hasattr(value, "_fields")


def as_list(one_or_many: Any) -> list[Any]:
    return list(one_or_many) if isinstance(one_or_many, (list, tuple)) else [one_or_many]


def entries_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and children of a container; None for anything else."""
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if type(value) is dict or isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(field.name, getattr(value, field.name)) for field in dataclasses.fields(value)]
    return None


def rebuild(like: Any, children: list[Any]) -> Any:
    """A new container of the same kind and keys, with other children."""
    kind = type(like)
    if kind is tuple or kind is list:
        return kind(children)
    if kind is dict:
        return dict(zip(like, children, strict=True))
    if isinstance(like, (list, tuple)):
        return kind(*children) if hasattr(like, "_fields") else kind(children)
    if isinstance(like, (dict, UserDict)):
        rebuilt = copy.copy(like)
        for key, child in zip(like, children, strict=True):
            rebuilt[key] = child
        return rebuilt
    if isinstance(like, Mapping):
        # A shallow copy of another mapping could share its contents with the original.
        items = dict(zip(like, children, strict=True))
        try:
            return kind(items)
        except TypeError:
            return items
    rebuilt = copy.copy(like)
    for field, child in zip(dataclasses.fields(like), children, strict=True):
        object.__setattr__(rebuilt, field.name, child)
    return rebuilt


def spell(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)
