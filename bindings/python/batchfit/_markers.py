from collections.abc import Sequence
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


@dataclass(frozen=True, eq=False)
class MicroBatches:
    """In place of a batch: several, which run one after the other and make one update.

    Their losses are added up as they are, also over ranks. Each is cut on its own.
    """

    batches: Sequence[Any]
