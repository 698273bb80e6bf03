"""Which of the amounts in a trainer's step add up over slices, as a count of samples does.

The check runs a few samples whole and then in parts, and that shows it."""

import math
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from .. import Part


class Additivity:
    def __init__(self) -> None:
        self._verdicts: dict[Hashable, bool] = {}
        self._whole: Mapping[Any, float] = {}
        self._parts: list[Mapping[Any, float]] = []

    def see_trial(self, part: Part, amounts: Mapping[Any, float]) -> None:
        """One match settles it, since other trials change the samples or their totals."""
        if part.slices == 1 or part.index != len(self._parts):
            self._whole, self._parts = amounts if part.slices == 1 else {}, []
            return
        self._parts.append(amounts)
        for key, total in self._whole.items() if len(self._parts) == part.slices else ():
            each = [parts.get(key, 0) for parts in self._parts]
            if all(each) and not self._verdicts.get(key):
                self._verdicts[key] = math.isclose(
                    sum(each), total, rel_tol=1e-3 * (type(total) is float)
                )

    def holds(self, key: Hashable, in_slices: Iterable[float] = ()) -> bool:
        """Where no trial has told, an amount adds up if it differs between slices."""
        return self._verdicts.get(key, len(set(in_slices)) > 1)

    def fails(self, key: Hashable) -> bool:
        return self._verdicts.get(key) is False
