"""Slicing in one pass, by giving each slice's loss a weight.

It is exact if every term of every total has the same gradient as in the whole batch. So after each
slice's forward, the loss is differentiated by its totals alone, which takes a handful of scalar
operations. In a mean, that slope is one over the slice's count, however the program came by it. Its
inverse is then the slice's weight, and the weights' sum is divided out before the last backward.
Whichever way the weights come, the slopes must be equal in all slices, and each step checks that.
"""

import math
from dataclasses import dataclass

from .figures import MEANS, Figure, Figures, differ
from .finding import Doubt
from .passes import Work
from .places import spell_path
from .stage import Stage
from .totals import Kind
from .watch import Key

# Gradients in 16 bits could overflow, so the weights so far never add up to more than this.
_MAX_WEIGHT = 2.0


def _reject(key: Key) -> Doubt:
    return Doubt(f"no one weight for a slice serves {spell_path(key[0])}", rejects_method=True)


class _Balance:
    """Checks weights that are given."""

    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.slopes: dict[Key, tuple[float, float]] = {}

    def _compare(self, used: Figures, weight: float) -> None:
        slopes = self.slopes
        for key, figure in used.items():
            assert figure.slope is not None
            slope, tilt = slopes.setdefault(key, (weight * figure.slope, figure.tilt))
            if (
                figure.is_empty
                or differ(weight * figure.slope, slope, figure.tolerance)
                or differ(figure.tilt, tilt, figure.tolerance, 1)
            ):
                raise _reject(key)

    def decide(self, index: int, figures: Figures) -> float:
        # A weight of 0 must not drop a term that holds something.
        for key in self._stage.finding.formula.used & figures.keys():
            if figures[key].slope is None and abs(figures[key].total) > 0:
                raise _reject(key)
        self._compare({key: f for key, f in figures.items() if f.slope is not None}, 1.0)
        return 1.0


def _count_in(figure: Figure | None) -> float:
    if figure is None:
        return 0.0
    return figure.divisor if figure.kind in MEANS else figure.total


class _Scales(_Balance):
    """Finds the weights, in units in which the first is its slice's share of the samples."""

    def __init__(self, stage: Stage) -> None:
        super().__init__(stage)
        self._weights: list[float] = []
        self._figures: list[Figures] = []
        self._scale = 1.0

    def _find_weight(self, used: Figures, share: float) -> float:
        stage, slopes = self._stage, self.slopes
        expected = stage.finding.formula.used
        if expected and all(figure.is_empty for figure in used.values()):
            if not used and stage.finding.formula.has_bypass:
                raise _reject(next(iter(expected)))
            return 0.0
        if slopes and slopes.keys() != used.keys():
            raise _reject(next(iter(slopes.keys() ^ used.keys())))
        weight = share
        for key, figure in used.items():
            # Its count may be 0 as well, and have been clamped to 1.
            if figure.total == 0 and figure.kind is not Kind.MEAN and not stage.is_trial:
                raise _reject(key)
            if key in slopes and figure.slope and 0 < slopes[key][0] / figure.slope < math.inf:
                weight = slopes[key][0] / figure.slope
                rounding = min(figure.tolerance, 3e-6 if figure.kind is Kind.MEAN else 1)
                weight = weight if differ(weight, share, rounding) else share
                break
        self._compare(used, weight)
        return weight

    def _is_a_count(self, key: Key) -> bool:
        """A divisor that has been clamped or smoothed does not add up over slices."""
        counts = [_count_in(figures.get(key)) for figures in self._figures]
        tolerance = max(f.tolerance for figures in self._figures for f in figures.values())
        return sum(counts) != 0 and not any(
            differ(count / sum(counts), weight / sum(self._weights), tolerance)
            for count, weight in zip(counts, self._weights, strict=True)
        )

    def _rescale(self, scale: float) -> None:
        self._stage.rescale(scale / self._scale)
        self._scale = scale

    def decide(self, index: int, figures: Figures) -> float:
        stage, shares = self._stage, self._stage.shares
        used = {key: figure for key, figure in figures.items() if figure.slope is not None}
        weight = self._find_weight(used, shares[index])
        self._weights.append(weight)
        self._figures.append(figures)
        total, is_last = sum(self._weights), index == len(shares) - 1
        if self._weights == shares[: index + 1]:
            return weight
        if total == 0:
            # A batch that is empty throughout fares as it would have whole.
            return float(is_last)
        lead = next(iter(self.slopes or stage.finding.formula.used))
        if not stage.can_rescale:
            raise _reject(lead)
        if is_last:
            if not any(map(self._is_a_count, {key for each in self._figures for key in each})):
                raise _reject(lead)
            self._rescale(1 / total)
            self.slopes = {key: (s / total, tilt) for key, (s, tilt) in self.slopes.items()}
        elif total * self._scale > _MAX_WEIGHT:
            self._rescale(sum(shares[: index + 1]) / total)
        return weight * self._scale


@dataclass(frozen=True)
class Weighing:
    """A method. With neither flag, every slice's loss counts in full, as a sum's does."""

    is_given: bool = False
    is_found: bool = False
    is_checked: bool = True
    runs_in_one_pass = False
    effort = 0

    def run(self, stage: Stage) -> Work[None]:
        balance = _Scales(stage) if self.is_found else _Balance(stage)
        whole = None if self.is_given else stage.whole_shares()
        for index in range(len(stage.spans)):
            shares = whole or stage.given_shares(index)
            yield from stage.run(index, shares, balance.decide if self.is_checked else None)
        stage.slopes = {key: [slope] for key, slope in balance.slopes.items()}


GIVEN, FOUND, SUMMED = Weighing(is_given=True), Weighing(is_found=True), Weighing()
UNCHECKED = Weighing(is_given=True, is_checked=False)
