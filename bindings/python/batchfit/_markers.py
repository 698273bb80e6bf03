from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Whole:
    """In a batch: every slice gets `value` as it is."""

    value: Any


@dataclass(frozen=True, eq=False)
class PerSample:
    """In a batch: a list with one item for each sample, whatever the items are.

    In outputs: a list, tensor or array to concatenate, whatever its length.
    """

    items: Any
