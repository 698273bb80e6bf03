"""Joins the ranks' embeddings and batches, for a loss that compares samples."""

import sys
from collections.abc import Sequence
from typing import Any

import torch

from .._data.nest import entries_of, is_array, is_plain_sequence, is_scalar, rebuild
from .._errors import BatchError
from .._markers import PerSample, Whole

_WAY_OUT = "pass for_loss=lambda batch: ... to pick what the loss needs, such as the labels"


def pack(value: Any) -> Any:
    """A copy on the host, without what every rank has for itself."""
    if isinstance(value, torch.Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, Whole):
        return None
    if isinstance(value, PerSample):
        return [pack(value.items[i]) for i in range(len(value.items))]
    entries = entries_of(value)
    return value if entries is None else rebuild(value, [pack(child) for _, child in entries])


def _place(value: Any, like: Any) -> Any:
    is_pair = isinstance(value, torch.Tensor) and isinstance(like, torch.Tensor)
    return value.to(like.device) if is_pair else value


def _join_rows(own: Any, parts: list[Any]) -> Any:
    """Inputs that each rank has padded to its own length stay a list."""
    if len({tuple(part.shape[1:]) for part in parts}) > 1:
        return parts
    return sys.modules["numpy"].concatenate(parts) if is_array(own) else torch.cat(parts)


def join(own: Any, packed: Sequence[Any], rank: int) -> Any:
    """As one process would see it. `own` takes the place of packed[rank], with its graph."""
    if isinstance(own, Whole):
        return own.value
    if isinstance(own, PerSample):
        items = [own.items[i] for i in range(len(own.items))]
        parts = [*packed[:rank], items, *packed[rank + 1 :]]
        return [_place(item, items[0]) for part in parts for item in part]
    parts = [own if i == rank else _place(part, own) for i, part in enumerate(packed)]
    if isinstance(own, torch.Tensor) or is_array(own):
        return _join_rows(own, parts) if own.ndim > 0 else own
    if is_scalar(own):
        return own
    if is_plain_sequence(own) and own and all(map(is_scalar, own)):
        return type(own)(item for part in parts for item in part)
    entries, tables = entries_of(own), [dict(entries_of(part) or ()) for part in parts]
    if entries is None or any(table.keys() != tables[rank].keys() for table in tables):
        raise BatchError(f"cannot join the ranks' {type(own).__name__}; {_WAY_OUT}")
    joined = [join(child, [table[key] for table in tables], rank) for key, child in entries]
    return rebuild(own, joined)
