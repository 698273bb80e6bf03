"""Freeing tensors that only reference cycles keep alive."""

import gc
import sys

import torch

from .._core import RECLAIM_QUICK, RECLAIM_THOROUGH

_HAS_GENERATIONS = sys.version_info < (3, 14)
_YOUNG, _ALL = 1, 2


def _is_tensor(value: object) -> bool:
    # isinstance would ask proxies for their class, which can fail or warn.
    return issubclass(type(value), torch.Tensor)


def _collect(generation: int) -> bool:
    flags, kept = gc.get_debug(), len(gc.garbage)
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        gc.collect(generation)
    finally:
        gc.set_debug(flags)
    found = any(map(_is_tensor, gc.garbage[kept:]))
    del gc.garbage[kept:]
    if found:
        gc.collect()
    return found


class Collector:
    """For one call. It goes through as few objects as it can to free what the machine asks for."""

    def __init__(self) -> None:
        # While this stays the same, no new object has left the young generations.
        self._promotions = gc.get_count()[_ALL]

    def collect(self, depth: int) -> bool:
        """Tells whether any of the garbage was a tensor."""
        has_promoted = not _HAS_GENERATIONS or self._promotions != gc.get_count()[_ALL]
        sees_all = depth == RECLAIM_THOROUGH or (depth != RECLAIM_QUICK and has_promoted)
        found = _collect(_ALL if sees_all else _YOUNG)
        self._promotions = gc.get_count()[_ALL]
        return found
