"""State that forward changes, such as a counter, a moving mean or spectral norm's vectors.

Every slice starts from the state that the whole batch would have seen. After the last, each cell
gets the value that the whole batch would have left, by a rule that trials have found. Several rules
may have fit those, and they must then agree on the real slices. A cell that no rule fits flows from
slice to slice, as a metric must.
"""

import enum
import math
import numbers
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from .._data.nest import is_array
from .._rollback.attributes import MISSING, Cell, read, write
from .._rollback.snapshot import allocate_like

CellId = tuple[int, Any]
_ROUNDINGS = 4
_MAX_NOISE = torch.finfo(torch.float32).eps


class Rule(enum.Enum):
    SAME = enum.auto()
    MEAN = enum.auto()
    SUM = enum.auto()
    MAX = enum.auto()
    MIN = enum.auto()


Rules = tuple[Rule, ...]
FLOWS: Rules = ()


def id_of(cell: Cell) -> CellId:
    return id(cell[0]), cell[1]


def _has_values(value: Any) -> bool:
    if not isinstance(value, Tensor) or torch.nn.parameter.is_lazy(value):
        return False
    is_plain = type(value.data) is Tensor and value.layout == torch.strided
    return is_plain and value.grad_fn is None and not value.is_complex() and 0 not in value.stride()


def _copy_values(value: Any) -> Tensor | None:
    if is_array(value) and value.dtype.kind in "fi":
        return torch.tensor(value, device="cpu")
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return torch.tensor(float(value), dtype=torch.float64, device="cpu")
    if not _has_values(value):
        return None
    return allocate_like(value).copy_(value.detach()) if value.numel() else value.detach().cpu()


def _with_values(like: Any, values: Tensor) -> Any:
    if isinstance(like, Tensor):
        like.data.copy_(values if like.is_floating_point() else values.round())
    elif is_array(like):
        like[...] = (values if like.dtype.kind == "f" else values.round()).numpy()
    else:
        return type(like)(
            round(float(values)) if isinstance(like, numbers.Integral) else float(values)
        )
    return like


class Value:
    """What a cell holds at one time. Of a list that has grown by one, it is about the new item."""

    def __init__(self, cell: Cell, start: "Value | None" = None) -> None:
        self._cell = cell
        self._held = self._subject = held = read(cell)
        self._items = list(held) if isinstance(held, list) else None
        self._is_appended = False
        if start is not None and held is start._held and start._items is not None:
            self._is_appended = len(held) == len(start._items) + 1
            self._subject = held[-1] if self._is_appended else tuple(held[len(start._items) :])
        self.values = _copy_values(self._subject)

    def put_back(self) -> None:
        write(self._cell, self._held)
        if self._items is not None:
            self._held[:] = self._items
        elif isinstance(self._held, Tensor) and self.values is not None:
            if self._held.shape == self.values.shape:
                self._held.data.copy_(self.values)
        elif self.values is not None and is_array(self._held):
            self._held[...] = self.values.numpy()

    def put(self, values: Tensor) -> None:
        """The cell holds this value."""
        if self._is_appended:
            self._held[-1] = _with_values(self._subject, values)
        else:
            write(self._cell, _with_values(self._subject, values))

    def is_same(self, other: "Value") -> bool:
        if self.values is not None and other.values is not None:
            return torch.equal(self.values, other.values)
        mine, its = self._subject, other._subject
        is_atom = mine is None or mine is MISSING or isinstance(mine, (bool, str, enum.Enum))
        return (is_atom and type(mine) is type(its) and mine == its) or (
            type(mine) is type(its) is tuple and not mine and not its
        )

    def is_near(
        self, values: Tensor | None, start: "Value", tolerance: float, roundings: int = 1
    ) -> bool:
        """Judged by how far the cell has moved from its start."""
        if self.values is None or values is None or self.values.shape != values.shape:
            return False
        own, before, values = self.values.double(), start.values, values.double()
        moved = own - before.double() if before is not None and before.shape == own.shape else own
        is_float = self.values.is_floating_point()
        epsilon = torch.finfo(self.values.dtype).eps if is_float else 0
        # The mean of something that has been normalised is nothing but rounding.
        noise = min(epsilon, _MAX_NOISE) * math.sqrt(own.numel())
        rounding = roundings * _ROUNDINGS * (epsilon * own.norm() if own.norm() > noise else noise)
        is_same = (own == values) | (own.isnan() & values.isnan())
        miss = (own - values).masked_fill(is_same, 0).norm()
        return bool(
            miss <= (tolerance * moved.nan_to_num(0, 0, 0).norm() + rounding) * is_float + 1e-300
        )


def _merge(
    rule: Rule, start: Value, ends: Sequence[Value], shares: Sequence[float]
) -> Tensor | None:
    values = [end.values for end in ends if end.values is not None]
    if len(values) < len(ends) or len({each.shape for each in values}) > 1:
        return None
    last = values[-1].double()
    if rule is Rule.MEAN:
        changes = (
            (each.double() - last) * share for each, share in zip(values, shares, strict=True)
        )
        return sum(changes, last)
    if rule is Rule.SAME:
        return last
    if rule in (Rule.MAX, Rule.MIN):
        return reduce(torch.maximum if rule is Rule.MAX else torch.minimum, values).double()
    before = start.values
    if before is None or before.shape != last.shape:
        return None
    return sum((each.double() - before.double() for each in values[:-1]), last)


class Merger:
    """For the slices of one batch. It is made before the first, with the cells that do not flow."""

    def __init__(self, cells: Iterable[Cell], shares: Sequence[float]) -> None:
        self._shares = shares
        self._cells = list(cells)
        self._starts = [Value(cell) for cell in self._cells]
        self._ends: list[list[Value]] = []

    def end_slice(self) -> None:
        self._ends.append(list(map(Value, self._cells, self._starts)))
        if len(self._ends) < len(self._shares):
            for start in self._starts:
                start.put_back()

    def _ends_of(self, place: int) -> list[Value]:
        return [each[place] for each in self._ends]

    def _are_alike(self, place: int, tolerance: float) -> bool:
        start, (*others, last) = self._starts[place], self._ends_of(place)
        return all(last.is_same(e) or last.is_near(e.values, start, tolerance) for e in others)

    def _gives(self, rule: Rule, place: int, wanted: Value, tolerance: float) -> bool:
        start, ends = self._starts[place], self._ends_of(place)
        if rule is Rule.SAME and not self._are_alike(place, tolerance):
            return False
        return (rule is Rule.SAME and wanted.is_same(ends[-1])) or wanted.is_near(
            _merge(rule, start, ends, self._shares), start, tolerance
        )

    def narrow(
        self, known: dict[CellId, Rules], expected: dict[CellId, Value], tolerance: float
    ) -> dict[CellId, Rules]:
        """Of the rules that have fit so far, those that give what is expected."""
        return {
            name: tuple(
                rule
                for rule in known.get(name, tuple(Rule))
                if self._gives(rule, place, expected[name], tolerance)
            )
            for place, name in enumerate(map(id_of, self._cells))
        }

    def merge(self, rules: dict[CellId, Rules], tolerance: float) -> Cell | None:
        """After the last slice. Gives any cell on which its rules disagree, or that they miss."""
        for place, (cell, start) in enumerate(zip(self._cells, self._starts, strict=True)):
            own, ends = rules.get(id_of(cell), tuple(Rule)), self._ends_of(place)
            if own[0] is not Rule.SAME:
                if (merged := _merge(own[0], start, ends, self._shares)) is None:
                    return cell
                ends[-1].put(merged)
            elif not self._are_alike(place, tolerance):
                return cell
            if not all(self._agrees(rule, place, tolerance) for rule in own[1:]):
                return cell
        return None

    def _agrees(self, rule: Rule, place: int, tolerance: float) -> bool:
        start = self._starts[place]
        merged = _merge(rule, start, self._ends_of(place), self._shares)
        return Value(self._cells[place], start).is_near(merged, start, tolerance, len(self._ends))

    def find_changers(self, cell: Cell) -> list[int]:
        """The slices that have changed it."""
        place = list(map(id_of, self._cells)).index(id_of(cell))
        start = self._starts[place]
        return [index for index, end in enumerate(self._ends_of(place)) if not end.is_same(start)]
