"""Finding out whether padding counts.

A few samples run as one slice twice: as they are, and with their padding cut off. The loss, each
total and its count, the gradient, the state and the outputs must all come out the same. Together
with exact slices, that makes trimmed slices exact. A number for the whole batch that is not the
loss must also be a mean over samples, since that is how slices' numbers are joined."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from .._classify import classify
from .._data.loss import WHOLLY
from .._data.nest import Path, is_array
from .._data.outputs import Form, form_of, leaves_of
from .._data.padding import Padding, Trimmed
from .._markers import PerSample
from .._replace import undoing
from .bench import Bench, Run
from .distance import distance, norm, sketch, tolerance_for
from .errors import is_fault
from .figures import Figures, differ
from .finding import Finding, Program
from .passes import Work
from .state import Value
from .totals import Kind

_SMALL_WEIGHT = 0.02


class _Left(NamedTuple):
    """By one pass."""

    run: Run
    figures: Figures
    starts: list[Value]
    ends: list[Value]
    outputs: dict[Path, Any]
    narrowest_bytes: int
    means: dict[Path, float]


def _run(bench: Bench, batch: Trimmed) -> Work[_Left]:
    bench.batch, bench.notes = batch, []
    run, cells = Run(bench, bench.spans, bench.has_gradient), list(bench.finding.cells.values())
    with bench.leaving_no_trace(run.sandbox):
        starts = list(map(Value, cells))
        outcome = yield from run.run(0, WHOLLY)
        ends = list(map(Value, cells, starts))
    outputs = dict(leaves_of((run.outputs.first, bench.notes), opens_all=True))
    means = {
        path: float(leaf)
        for path, leaf in leaves_of((run.outputs.first, tuple(bench.notes)), opens_all=False)
        if isinstance(leaf, float)
        or (torch.is_tensor(leaf) and not leaf.ndim and leaf.is_floating_point())
    }
    return _Left(run, outcome.figures, starts, ends, outputs, outcome.watch.narrowest_bytes, means)


def _is_same_output(left: Any, right: Any, tolerance: float) -> bool:
    if is_array(left) and is_array(right) and left.dtype.kind not in "fiub":
        return bool(left.tolist() == right.tolist())
    if not (torch.is_tensor(left) or is_array(left) or isinstance(left, float)):
        is_plain = isinstance(left, (str, bytes, int))
        return type(left) is type(right) and (not is_plain or left == right)
    if type(left) is not type(right):
        return False
    left, right = torch.as_tensor(left), torch.as_tensor(right)
    if left.shape != right.shape or not (left.is_floating_point() or left.is_complex()):
        return torch.equal(left, right)
    return distance(sketch([left.nan_to_num(0, 0, 0)]), sketch([right.nan_to_num(0, 0, 0)])) <= max(
        tolerance, tolerance_for(left.element_size(), False)
    )


def _agree(plain: _Left, trimmed: _Left, tolerance: float) -> Iterator[bool]:
    loss = trimmed.run.total_loss()
    yield math.isfinite(loss) and not differ(plain.run.total_loss(), loss, tolerance)
    if math.isfinite(norm(plain.run.gradient)):
        yield distance(plain.run.gradient, trimmed.run.gradient) <= tolerance
    # However little a term weighs now, it must not read the padding.
    for key, figure in plain.figures.items():
        if figure.has_graph and key[1] is not Kind.OPERAND:
            other = trimmed.figures.get(key)
            yield other is not None and not (
                differ(figure.total, other.total, tolerance, figure.magnitude)
                or differ(figure.divisor, other.divisor, tolerance)
            )
    for start, wanted, found in zip(plain.starts, plain.ends, trimmed.ends, strict=True):
        yield wanted.is_same(found) or wanted.is_near(found.values, start, tolerance)
    yield plain.outputs.keys() == trimmed.outputs.keys()
    for path, output in plain.outputs.items():
        yield _is_same_output(output, trimmed.outputs[path], tolerance)


def _choose_rows(
    padding: Padding, least: int, multiple: int, is_brief: bool
) -> Iterator[list[int]]:
    """The shortest samples, and any whose padding is not blank. Unless it is brief, also some of
    the middle whose lengths suit no stride."""
    order, lengths = padding.sort(multiple), padding.lengths
    last = (len(order) - least) // multiple * multiple
    rows = [min(order, key=lengths.__getitem__), *padding.odd_rows]
    middle = sorted(order, key=lambda row: abs(lengths[row] - lengths[order[len(order) // 2]]))
    for rest in () if is_brief else (1, 3, 2):
        rows += [row for row in middle if lengths[row] % 4 == rest][:1]
    places = [*map(order.index, rows), len(order) // 2]
    for first in dict.fromkeys(min(place // multiple * multiple, last) for place in places):
        rows = order[first : first + least]
        if padding.columns(rows, is_aligned=False)[1] < padding.width:
            yield rows


@contextmanager
def _without_zeros(program: Program) -> Iterator[None]:
    """A bias or a gate that starts at 0 would hide what the padding does after the first update."""
    trained = [p.data for p in program.leaves if isinstance(p, torch.nn.Parameter)]
    zeros = [weight for weight in trained if weight.is_floating_point() and not weight.any()]
    with undoing(lambda: [weight.zero_() for weight in zeros]):
        for weight in zeros:
            weight.fill_(_SMALL_WEIGHT)
        yield


class PaddingCounts(Exception):
    """Trimming changes the result, or the program cannot run without its padding."""


class PaddingTrial:
    def __init__(
        self,
        program: Program,
        finding: Finding,
        padding: Padding,
        clear_gradients: Callable[[], None],
    ) -> None:
        self._program, self._finding, self._padding = program, finding, padding
        self._clear_gradients = clear_gradients
        self._tolerance = finding.tolerance

    def _make_bench(self, rows: list[int], has_gradient: bool) -> Bench:
        spans, batch = [(0, len(rows))], self._padding.batch
        return Bench(
            self._program, self._finding, batch, spans, has_gradient, self._clear_gradients
        )

    def _run_trimmed(self, bench: Bench, rows: list[int]) -> Work[_Left]:
        try:
            return (yield from _run(bench, Trimmed(self._padding, rows, is_aligned=False)))
        except Exception as error:
            if is_fault(error) or classify(error) == "device_lost":
                raise
            self._program.rollback.settle()
            raise PaddingCounts from None

    def _compare(self, rows: list[int]) -> Work[_Left | None]:
        """None if these samples tell nothing."""
        bench = self._make_bench(rows, has_gradient=True)
        plain = yield from _run(bench, Trimmed(self._padding, rows, is_aligned=None))
        if not math.isfinite(plain.run.total_loss()):
            return None
        trimmed = yield from self._run_trimmed(bench, rows)
        has_accelerator = bool(self._program.inventory.accelerators())
        self._tolerance = max(
            self._tolerance, tolerance_for(plain.narrowest_bytes, has_accelerator)
        )
        # Nothing tells which of such an output's rows are whose, so they could not be put in order.
        is_ragged = any(kind is PerSample for _, kind in form_of(plain.run.outputs.first))
        if is_ragged or not all(_agree(plain, trimmed, self._tolerance)):
            raise PaddingCounts
        return plain if not bench.has_gradient or norm(plain.run.gradient) > 0 else None

    def _compare_means(self, parts: list[tuple[list[int], _Left]]) -> Work[None]:
        rows = [row for some, _ in parts for row in some]
        whole = yield from self._run_trimmed(self._make_bench(rows, has_gradient=False), rows)
        for path, value in whole.means.items():
            total = sum(len(some) * left.means.get(path, math.inf) for some, left in parts)
            if not math.isfinite(total) or differ(total / len(rows), value, self._tolerance):
                raise PaddingCounts

    def run(self, least: int, multiple: int, is_brief: bool) -> Work[Form | None]:
        """Gives the form of the outputs, or None if no samples have told anything."""
        parts: list[tuple[list[int], _Left]] = []
        with _without_zeros(self._program):
            for rows in _choose_rows(self._padding, least, multiple, is_brief):
                if (plain := (yield from self._compare(rows))) is not None:
                    parts.append((rows, plain))
            if parts and parts[0][1].means:
                yield from self._compare_means(parts)
        return form_of(parts[0][1].run.outputs.first) if parts else None
