"""Noticing in real slices what no trial has covered.

A trial has seen a few samples, once. What keeps its answer true is that every slice is watched for
a line that has not run before, a line that no longer runs, a term that has come to life, a count
that differs between slices more than it has in a trial, and a result that has stopped being in
proportion to the samples. For code that cannot be watched, the batch itself is: a mask that was
constant, or labels that were never negative.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch

from .._data.batch import Batch
from .._data.nest import spell
from .._data.padding import Trimmed
from .figures import MEANS, Figures
from .finding import Doubt, Finding
from .places import Path, spell_path
from .stage import Outcome, Span
from .totals import Kind
from .watch import Key, Role, Watch

# A trial on counts that differ this much would have shown a wrong weight.
_AMPLE_SPREAD = 0.1
_SPREAD_GROWTH = 4
_NO_SPREAD = 1e-6
_MAX_WATCHED_TENSORS = 16

Levels = dict[tuple[Key, str], float]


def _find_levels(figures: Figures, samples: int) -> Iterator[tuple[tuple[Key, str], float]]:
    """The numbers that would be equal in all slices, if all samples were alike."""
    for key, figure in figures.items():
        if figure.kind in MEANS:
            yield (key, "count"), figure.divisor / samples
        if figure.has_graph:
            continue
        if figure.role is Role.INVERSE_COUNT:
            yield (key, "value"), figure.total * samples
        elif figure.kind in (Kind.SUM, Kind.MEAN) or figure.role is Role.COUNT:
            yield (key, "value"), figure.total / samples
        else:
            yield (key, "value"), figure.total


def find_signs_of_life(figures: Figures) -> set[tuple[Key, str]]:
    """All turns of a loop count as one. A count of 1 beside an empty total may have been 0."""
    has_empty = any(figure.has_graph and figure.total == 0 for figure in figures.values())
    return {
        ((key[0], key[1], 0), name)
        for key, figure in figures.items()
        for name, value in (
            ("total", figure.has_graph and figure.total),
            ("slope", figure.has_graph and figure.slope),
            ("clamp", has_empty and figure.role is Role.COUNT and figure.total == 1),
        )
        if value
    }


def _find_series(
    figures: Sequence[Figures], spans: Sequence[Span]
) -> dict[tuple[Key, str], list[float]]:
    levels = [
        dict(_find_levels(each, count)) for each, (_, count) in zip(figures, spans, strict=False)
    ]
    return {name: [each.get(name, 0.0) for each in levels] for some in levels for name in some}


def _spread_of(values: Sequence[float]) -> float:
    spread = (max(values) - min(values)) / (max(map(abs, values)) or 1)
    return spread if math.isfinite(spread) else 0.0


def note_spreads(finding: Finding, figures: Sequence[Figures], spans: Sequence[Span]) -> None:
    for ((path, kind, _), what), values in _find_series(figures, spans).items():
        name = (path, kind, 0), what
        finding.spreads[name] = max(finding.spreads.get(name, 0.0), _spread_of(values))


def are_alike(figures: Sequence[Figures], spans: Sequence[Span]) -> bool:
    """Whether all totals are means, over as many values for every sample."""
    series = _find_series(figures, spans)
    are_means = all(
        f.kind is Kind.MEAN or f.role is Role.CONSTANT for s in figures for f in s.values()
    )
    return are_means and all(
        _spread_of(v) <= _NO_SPREAD for (_, w), v in series.items() if w == "count"
    )


def find_ragged(watches: Sequence[Watch], samples: Sequence[int]) -> set[Path]:
    """Where the size of the results depends on the samples' contents, as after a mask."""
    first = watches[0].sizes
    return {
        path
        for watch, count in zip(watches[1:], samples[1:], strict=True)
        for path, size in watch.sizes.items()
        if size != (other := first.get(path, size)) and size * samples[0] != other * count
    }


def find_traits(batch: Batch, first: int, count: int) -> set[str]:
    """Of the masks and labels among some samples."""
    traits: set[str] = set()
    for tensor, _, path, is_shared in batch.tensors[:_MAX_WATCHED_TENSORS]:
        dim = min(batch.layout.dim, tensor.ndim - 1)
        if is_shared or tensor.is_sparse or tensor.is_nested or tensor.is_complex():
            continue
        rows = batch.samples * batch.layout.stacks
        if tensor.numel() and tensor.size(dim) == rows and not batch.lists_samples:
            lowest, highest = torch.stack(
                batch.rows_of(tensor.detach(), dim, first, count).aminmax()
            ).tolist()
            has_negative = lowest < 0 and not tensor.is_floating_point()
            name = spell("batch", path)
            traits.update([f"different values in {name}"] * (lowest < highest))
            traits.update([f"negative values in {name}"] * has_negative)
    return traits


class Vigil:
    """Over the slices of one batch. Its methods raise Doubt."""

    def __init__(self, finding: Finding, spans: Sequence[Span]) -> None:
        self._finding = finding
        self._spans = spans
        self._paths: set[Path] = set()
        self._watches: list[Watch] = []
        self._is_telling = self._is_trimmed = False
        self.figures: list[Figures] = []

    def open(self, batch: Batch) -> None:
        known, self._is_trimmed = self._finding.traits, isinstance(batch, Trimmed)
        if new := find_traits(batch, 0, batch.samples) - known:
            spans = [span for span in self._spans if new & find_traits(batch, *span)]
            raise Doubt(
                f"no trial has seen {min(new)}",
                spans[:2] or [(self._spans[-1][0], 0)],
                accept=lambda: self._finding.traits.update(new),
            )

    def see(self, index: int, outcome: Outcome) -> None:
        finding, span = self._finding, self._spans[index]
        self.figures.append(outcome.figures)
        self._paths.update(outcome.watch.paths)
        self._watches.append(outcome.watch)
        new = [path for path in outcome.watch.paths if path not in finding.paths]
        signs = find_signs_of_life(outcome.figures) - finding.signs_of_life
        # No trial could tell anything from these samples.
        if (new or signs) and not all(term.isfinite() for term in outcome.terms.values()):
            return
        self._is_telling = True
        for path in new:
            if not outcome.watch.paths[path]:
                raise Doubt(f"no trial has come to {spell_path(path)}", [span])
            finding.paths.add(path)
        for (path, _, _), sign in signs:
            reason = f"no trial has seen {spell_path(path)} with such a {sign}"
            raise Doubt(reason, [span], accept=partial(finding.signs_of_life.update, signs))

    def _doubt_spread(self, path: Path, values: list[float]) -> Doubt:
        spans, middle = self._spans, sorted(values)[len(values) // 2]
        odd = max(range(len(values)), key=lambda index: abs(values[index] - middle))
        edge = max(range(1, len(values)), key=lambda index: abs(values[index] - values[index - 1]))
        return Doubt(
            f"{spell_path(path)} differs between slices",
            [spans[odd], (spans[edge][0], 0)],
            accept=partial(note_spreads, self._finding, self.figures, spans),
        )

    def close(self) -> None:
        finding = self._finding
        for ((path, kind, _), what), values in _find_series(self.figures, self._spans).items():
            tried = finding.spreads.get(((path, kind, 0), what), 0.0)
            if tried < _AMPLE_SPREAD and _spread_of(values) > _SPREAD_GROWTH * tried + _NO_SPREAD:
                raise self._doubt_spread(path, values)
        counts = [count for _, count in self._spans]
        # In trimmed slices, no result is in proportion to the samples.
        ragged = set() if self._is_trimmed else find_ragged(self._watches, counts)
        for path in (new := ragged - finding.ragged_paths):
            sizes = [w.sizes.get(path, 0) / n for w, n in zip(self._watches, counts, strict=True)]
            doubt = self._doubt_spread(path, sizes)
            doubt.accept = lambda: finding.ragged_paths.update(new)
            raise doubt
        if self._is_telling and finding.constant_paths:
            for path in finding.constant_paths - self._paths:
                raise Doubt(
                    f"{spell_path(path)} no longer runs",
                    self._spans[:1],
                    accept=lambda: (finding.constant_paths or set()).intersection_update(
                        self._paths
                    ),
                )
