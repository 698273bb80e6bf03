"""Which samples a trial takes, within the memory of one slice."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from .finding import Doubt
from .stage import Span

_MAX_GROUP = 16


class Window(NamedTuple):
    spans: list[Span]
    has_gradient: bool


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@dataclass(frozen=True)
class Room:
    """For a plan whose slices have from `smallest` to `largest` samples."""

    samples: int
    smallest: int
    largest: int
    min_slice: int
    multiple: int

    @property
    def _least(self) -> int:
        return _round_up(self.min_slice, self.multiple)

    @property
    def _parts(self) -> tuple[int, int]:
        """Few samples meet the most. Parts of different sizes show more than equal ones."""
        least, most = self._least, min(self.largest, self.samples)
        for first in (max(least, _round_up(min(2, self.smallest), self.multiple)), least):
            if 2 * first + self.multiple <= most:
                return first, first + self.multiple
        return least, least

    @property
    def has_gradient(self) -> bool:
        """More samples than a slice has are run forward only, which keeps no activations."""
        return sum(self._parts) <= self.largest

    @property
    def shapes(self) -> set[str]:
        """What its trials show, and those of another plan may not have."""
        first, second = self._parts
        shown = {
            "one": self.smallest == 1,
            "uneven": first != second,
            "gradient": self.has_gradient,
        }
        return {name for name, is_shown in shown.items() if is_shown}

    def coarser(self) -> Iterator["Room"]:
        """For samples that belong together in groups."""
        for factor in range(2, _MAX_GROUP + 1):
            room = replace(self, multiple=factor * self.multiple)
            if 2 * room._least <= self.samples and (
                factor == 2 or not self.samples % room.multiple
            ):
                yield room

    def tighter(self) -> "Room | None":
        """For trials that take less memory."""
        largest = min(self.largest - 1, sum(self._parts))
        return (
            replace(self, largest=largest, smallest=min(self.smallest, largest))
            if self.has_gradient
            else None
        )

    def for_samples(self, samples: int) -> "Room | None":
        """For the same batch, counted another way."""
        largest = max(self.largest * samples // self.samples, 1)
        room = replace(self, samples=samples, smallest=min(self.smallest, largest), largest=largest)
        return room if 2 * room._least <= samples else None

    def _place(self, first: int, parts: tuple[int, int]) -> Window:
        first = max(min(first, self.samples - sum(parts)), 0) // self.multiple * self.multiple
        spans = [(first, parts[0]), (first + parts[0], parts[1])]
        return Window(spans, sum(parts) <= self.largest)

    def _small(self, turn: int) -> Window:
        size = sum(self._parts)
        return self._place(turn * size % (self.samples - size + 1), self._parts)

    def _cover(self, first: int, count: int) -> Window:
        """A whole slice. A span without samples stands for the edge between two."""
        if count == 0:
            return self._place(first - self._parts[0], self._parts)
        if count <= sum(self._parts):
            return self._place(first, self._parts)
        head = max(count // 2 // self.multiple * self.multiple, self._least)
        return self._place(first, (head, count - head))

    def choose_windows(self, doubt: Doubt | None, step: int, is_first: bool) -> list[Window]:
        if doubt is not None and doubt.error is not None:
            first, count = doubt.spans[0]
            away = 0 if first >= max(count, sum(self._parts)) else self.samples
            return [self._place(away, self._parts), self._cover(away, count)]
        if doubt is not None and doubt.spans:
            # They may be those of a plan that has not fit since.
            most = max(self.largest // self.multiple * self.multiple, sum(self._parts))
            spans = [
                (start, min(most, first + count - start))
                for first, count in doubt.spans
                for start in range(first, first + count, most) or [first]
            ]
            return [*(self._cover(*span) for span in spans), self._small(step)]
        windows = [self._small(step - 1)]
        most = min(self.largest, self.samples) // self.multiple * self.multiple
        if is_first and most > sum(self._parts):
            windows.append(self._cover(0, most))
        return windows

    def whole_window(self) -> Window | None:
        """Forward alone may fit on all samples, and shows what takes many of them to happen."""
        window = self._cover(0, self.samples)
        return None if window.has_gradient else window

    def spare_windows(self, step: int) -> Iterator[Window]:
        return map(self._small, itertools.count(step))

    def far_window(self, doubt: Doubt | None, step: int) -> Window:
        tried = self.choose_windows(doubt, step, False)[0].spans[0][0]
        return self._place(0 if tried >= sum(self._parts) else self.samples, self._parts)
