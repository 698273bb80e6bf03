from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, eq=False)
class Whole:
    """In a batch: every slice gets `value` as it is."""

    value: Any


@dataclass(frozen=True, eq=False)
class PerSample:
    """In a batch or in outputs: a list with one item for each sample, whatever the items are."""

    items: Sequence[Any]
