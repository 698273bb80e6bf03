"""The nests of tensors that a loss which compares samples is computed from."""

from collections.abc import Callable
from typing import Any

import torch

from .._errors import BatchError
from .nest import MAX_DEPTH, entries_of, rebuild

_WAY_OUT = (
    "return only tensors with one row for each sample, one for each view, and compute the rest in "
    "the loss function"
)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], depth: int = 0) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    entries = entries_of(value)
    if entries is not None and depth < MAX_DEPTH:
        return rebuild(value, [map_tensors(child, change, depth + 1) for _, child in entries])
    if value is None:
        return None
    raise BatchError(f"the embeddings hold a {type(value).__name__}; {_WAY_OUT}")


def tensors_of(embeddings: Any, count: int) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def check(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (count,):
            shape = tuple(tensor.shape)
            raise BatchError(f"an embedding of {count} samples has shape {shape}; {_WAY_OUT}")
        found.append(tensor)
        return tensor

    map_tensors(embeddings, check)
    return found
