"""Finding out whether padding counts.

A few samples run as one slice twice: as they are, and with their padding cut off. The loss, each
total and its count, the gradient, the state and the outputs must all come out the same. Together
with exact slices, that makes trimmed slices exact."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from .._classify import classify
from .._data.loss import WHOLLY
from .._data.nest import Path, is_array
from .._data.outputs import Form, form_of, leaves_of
from .._data.padding import Padding, Trimmed
from .._markers import PerSample
from .bench import Bench, Run
from .distance import distance, norm, sketch, tolerance_for
from .errors import is_fault
from .figures import Figures, differ
from .finding import Finding, Program
from .passes import Work
from .state import Value
from .totals import Kind


class _Left(NamedTuple):
    """By one pass."""

    run: Run
    figures: Figures
    starts: list[Value]
    ends: list[Value]
    outputs: dict[Path, Any]
    narrowest_bytes: int


def _run(bench: Bench, batch: Trimmed) -> Work[_Left]:
    bench.batch, bench.notes = batch, []
    run, cells = Run(bench, bench.spans, bench.has_gradient), list(bench.finding.cells.values())
    with bench.leaving_no_trace(run.sandbox):
        starts = list(map(Value, cells))
        outcome = yield from run.run(0, WHOLLY)
        ends = list(map(Value, cells, starts))
    outputs = dict(leaves_of((run.outputs.first, bench.notes), opens_all=True))
    return _Left(run, outcome.figures, starts, ends, outputs, outcome.watch.narrowest_bytes)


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


def _choose_rows(padding: Padding, least: int, multiple: int) -> Iterator[list[int]]:
    """The shortest samples, some of the middle, and any whose padding is not blank."""
    order = padding.sort(multiple)
    last = (len(order) - least) // multiple * multiple
    places = [last, len(order) // 2, *map(order.index, padding.odd_rows)]
    for first in dict.fromkeys(min(place // multiple * multiple, last) for place in places):
        rows = order[first : first + least]
        if padding.columns(rows, is_aligned=False)[1] < padding.width:
            yield rows


class PaddingCounts(Exception):
    """Trimming changes the result, or the program cannot run without its padding."""


def try_trimming(
    program: Program,
    finding: Finding,
    padding: Padding,
    rules: tuple[int, int],
    clear_gradients: Callable[[], None],
) -> Work[Form | None]:
    """Gives the form of the outputs, or None if these samples tell nothing.

    `rules` are the fewest samples in a slice, and their multiple."""
    form, has_accelerator = None, bool(program.inventory.accelerators())
    for rows in _choose_rows(padding, *rules):
        bench = Bench(program, finding, padding.batch, [(0, len(rows))], True, clear_gradients)
        plain = yield from _run(bench, Trimmed(padding, rows, is_aligned=None))
        if not math.isfinite(plain.run.total_loss()):
            continue
        try:
            trimmed = yield from _run(bench, Trimmed(padding, rows, is_aligned=False))
        except Exception as error:
            if is_fault(error) or classify(error) == "device_lost":
                raise
            program.rollback.settle()
            raise PaddingCounts from None
        tolerance = max(finding.tolerance, tolerance_for(plain.narrowest_bytes, has_accelerator))
        found = form_of(plain.run.outputs.first)
        # Nothing tells which of such an output's rows are whose, so they could not be put in order.
        is_ragged = any(kind is PerSample for _, kind in found)
        if is_ragged or not all(_agree(plain, trimmed, tolerance)):
            raise PaddingCounts
        if not bench.has_gradient or norm(plain.run.gradient) > 0:
            form = found
    return form
