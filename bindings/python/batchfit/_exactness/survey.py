"""Finding a program's totals, by comparing a pass over some samples with passes over two parts.

A total is an operation whose input grows with the samples while its result keeps its shape.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from .figures import Figures, differ, measure
from .graph import Formula, Graph
from .places import Path, find_module
from .totals import CONVERSIONS, EQUALITIES, LAYING_OUT, PRODUCTS, READERS, Kind
from .watch import Key, Role, Sites, Watch

_MAX_KEPT_VALUES = 64
NO_FORMULA = Formula(set(), True, False, set())


class Survey(Watch):
    """Reads every operation that could be a total."""

    def __init__(self, samples: int) -> None:
        super().__init__(Sites(), set(), None, is_trial=True)
        self.samples = samples
        self.sights: dict[Path, tuple[torch.Size, float, nn.Module | None]] = {}
        """Of each path's first result: its shape, its sum of squares, and the running module."""
        self.figures: Figures = {}
        self.graph: Graph | None = None
        self.local: set[Key] = set()
        """Counts that must stay the slice's own."""
        self.compared: dict[Key, int] = {}
        """Counts that are tested against a number, as in `mask.sum() == mask.numel()`."""
        self._latest_count: tuple[Tensor, Key] | None = None
        self._counts: list[tuple[Tensor, Key]] = []

    def _is_read(self, path: Path) -> bool:
        return any(path[1] in each for each in (READERS, LAYING_OUT, CONVERSIONS, EQUALITIES))

    def _call_and_read(
        self, path: Path, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if func in READERS:
            out = super()._call_and_read(path, func, args, kwargs)
            key = path, Kind.SUM, self._turns[path, Kind.SUM] - 1
            is_count = key in self.readings and out.ndim == 1 and not out.requires_grad
            self._counts += [(out, key)] if is_count else []
            if key in self.readings and not (out.ndim or out.is_floating_point()):
                self._latest_count = out, key
            elif func in PRODUCTS and (count := self._find_count_in(args)) is not None:
                self._latest_count = out, count
            return out
        if func in EQUALITIES:
            if (count := self._find_count_in(args)) is not None:
                self.compared[count] = args[1]
            return func(*args, **kwargs)
        out, given = func(*args, **kwargs), (*args, *kwargs.values())
        for key in [key for count, key in self._counts if any(count is each for each in given)]:
            if func in LAYING_OUT:
                self.local.add(key)
            else:
                self._counts.append((out, key))
        return out

    def _find_count_in(self, args: Sequence[Any]) -> Key | None:
        """If they are the latest scalar count and a whole number."""
        if self._latest_count is None or len(args) != 2 or not isinstance(args[1], int):
            return None
        return self._latest_count[1] if args[0] is self._latest_count[0] else None

    def _role_of(self, key: Key) -> Role | None:
        return Role.TOTAL

    def _keeps_value(self, out: Tensor) -> bool:
        return out.numel() <= _MAX_KEPT_VALUES

    def _see_first(self, path: Path, frame: FrameType, out: Tensor) -> None:
        super()._see_first(path, frame, out)
        is_plain = type(out) is Tensor and out.layout == torch.strided and not out.is_nested
        if is_plain and not torch._C._are_functorch_transforms_active():
            is_real = out.is_floating_point() and out.element_size() > 1 and not out.is_meta
            squares = float(torch.linalg.vector_norm(out.detach())) ** 2 if is_real else math.nan
            self.sights[path] = out.shape, squares, find_module(frame)

    def finish(self, objective: Tensor | None, first_node_number: int) -> None:
        """It then holds nothing of the pass's graph."""
        self._counts, self._latest_count = [], None
        self.figures = measure(self.readings, self.samples, None)
        if objective is not None:
            edges = {key: each.edge for key, each in self.readings.items() if each.edge is not None}
            self.graph = Graph(objective, edges, first_node_number)
        for key, reading in self.readings.items():
            self.readings[key] = reading._replace(value=None, edge=None, magnitude=None)

    def count_turns(self) -> Counter[tuple[Path, Kind]]:
        return self._turns


def _find_operands_role(key: Key, whole: Survey, parts: Sequence[Survey]) -> Role | None:
    expected, values = whole.figures[key].total, [part.figures[key].total for part in parts]
    if any(value != expected for value in values):
        if not differ(sum(values), expected, 1e-6):
            return Role.COUNT
        if all([expected, *values]) and not differ(sum(1 / v for v in values), 1 / expected, 1e-6):
            return Role.INVERSE_COUNT
    return Role.CONSTANT if not whole.readings[key].shape else None


def _is_mean_of_samples(key: Key, whole: Survey, parts: Sequence[Survey], tolerance: float) -> bool:
    if key[1] is not Kind.SUM or any(key not in each.figures for each in (whole, *parts)):
        return False
    expected = whole.figures[key]
    total = sum(part.figures[key].total for part in parts)
    mean = sum(part.figures[key].total * part.samples / whole.samples for part in parts)
    misses = [differ(each, expected.total, tolerance, expected.magnitude) for each in (total, mean)]
    return misses == [True, False]


def _find_role(key: Key, whole: Survey, parts: Sequence[Survey], tolerance: float) -> Role | None:
    """`parts` are those that came to this operation."""
    expected, found = whole.readings[key], [part.readings[key] for part in parts]
    if key[1] is Kind.OPERAND:
        return _find_operands_role(key, whole, parts)
    if key[1] is Kind.QUOTIENT:
        differs = any(each.reduction.divisor != expected.reduction.divisor for each in found)
        return Role.TOTAL if differs else None
    grows = any(each.reduction.source != expected.reduction.source for each in found)
    if key[1] is Kind.MEETING:
        return Role.TOTAL if grows else None
    if any(each.shape != expected.shape for each in found) or 0 in expected.shape:
        return None
    # What a mask has picked may lie in one part alone, or in none.
    is_picked = (len(parts) == 1 and not expected.shape) or any(
        0 in shape for shape in expected.reduction.source
    )
    if not (grows or is_picked):
        return None
    return Role.MEAN_OF_SAMPLES if _is_mean_of_samples(key, whole, parts, tolerance) else Role.TOTAL


def _find_roles(whole: Survey, parts: Sequence[Survey], tolerance: float) -> dict[Key, Role | None]:
    roles = {}
    for (path, kind), turns in whole.count_turns().items():
        present = [part for part in parts if part.count_turns()[path, kind]]
        # Or else it runs once for each sample.
        is_steady = bool(present) and all(p.count_turns()[path, kind] == turns for p in present)
        for turn in range(turns):
            key = path, kind, turn
            meets_own_size = len({each.compared.get(key) for each in (whole, *present)}) > 1
            is_shared = is_steady and key not in whole.local and not meets_own_size
            roles[key] = _find_role(key, whole, present, tolerance) if is_shared else None
    if whole.graph is not None:
        totals = {key for key, role in roles.items() if role is not None}
        # Of `total / count`, the total is the better site.
        for key in whole.graph.read_formula(totals).nested:
            roles[key] = None if key[1] is Kind.QUOTIENT else roles[key]
    for (path, kind, turn), role in roles.items():
        if kind is Kind.QUOTIENT and role is not None and (path, Kind.OPERAND, turn) in roles:
            roles[path, Kind.OPERAND, turn] = None
    return roles


def find_sites(sites: Sites, whole: Survey, parts: Sequence[Survey], tolerance: float) -> set[Key]:
    """They replace what `sites` knew of the same lines. Gives their keys."""
    roles = _find_roles(whole, parts, tolerance)
    by_place: dict[tuple[Path, Kind], dict[int, Role | None]] = {}
    for (path, kind, turn), role in roles.items():
        by_place.setdefault((path, kind), {})[turn] = role
    for (path, kind), turns in by_place.items():
        table = {at: role for at, role in sites.roles.pop(path, {}).items() if at[0] is not kind}
        if len(set(turns.values())) == 1:
            turns = {-1: turns[0]}
        table.update({(kind, turn): role for turn, role in turns.items() if role is not None})
        if table:
            sites.roles[path] = table
    return {key for key, role in roles.items() if role is not None}


def find_pairs(whole: Survey, parts: Sequence[Survey]) -> Path | None:
    """An operation with a result for every two samples. Others may meet there, if these did not."""
    for path, (shape, _, _) in whole.sights.items():
        shapes = [part.sights[path][0] if path in part.sights else () for part in parts]
        sides = [whole.samples, *(part.samples for part in parts)]
        if sum(list(each) == sides for each in zip(shape, *shapes, strict=False)) > 1:
            return path
    return None


def find_first_difference(whole: Survey, parts: Sequence[Survey], tolerance: float) -> Path | None:
    """The first operation whose values for a sample depend on its company."""
    for path, (shape, squares, _) in whole.sights.items():
        if all(path in part.sights for part in parts):
            sights = [part.sights[path] for part in parts]
            has_rows = 0 < sum(each[0].numel() for each in sights) == shape.numel()
            if has_rows and differ(sum(each[1] for each in sights), squares, tolerance):
                return path
    return None
