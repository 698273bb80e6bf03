"""What a trainer's own code counts and logs in a step, so that it does so once.

That code runs for every trial and every slice. So each run starts from the state before its
micro-batch, and what it leaves is set aside. After the last slice, the tuner runs one slice once
more, with the whole micro-batch's totals in place of its own. What that recap leaves is what the
whole would have, for a count of tokens as for an accuracy or a maximum. The exception is whatever
goes with the number of samples, such as a list with an item for each: it is put together from all
slices."""

import operator
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves

from .. import Part
from ._additivity import Additivity

Path = tuple[Any, ...]

_MAX_DEPTH, _MAX_ITEMS = 5, 512
_LEFT_OUT = ("train_dataset", "eval_dataset", "_tr_loss")
_VALUES = object()


class Saved(NamedTuple):
    value: Any
    contents: Any = None
    """A dict of what is saved of a dict's entries, a list's items, or a small tensor's copy."""


_NOTHING = Saved(None)


def save(value: Any, depth: int = 0) -> Saved:
    if isinstance(value, dict) and len(value) <= _MAX_ITEMS and depth < _MAX_DEPTH:
        entries = {k: Saved(v) if k in _LEFT_OUT else save(v, depth + 1) for k, v in value.items()}
        return Saved(value, entries)
    if isinstance(value, (list, deque)):
        return Saved(value, list(value))
    is_small = type(value) is torch.Tensor and value.numel() <= _MAX_ITEMS
    if is_small and not (value.requires_grad or value.is_inference()):
        return Saved(value, value.clone())
    return Saved(value)


def restore(saved: Saved) -> Any:
    value, contents = saved
    if isinstance(contents, dict):
        for key in value.keys() - contents.keys():
            del value[key]
        value.update({key: restore(each) for key, each in contents.items()})
    elif isinstance(contents, list):
        value.clear()
        value.extend(contents)
    elif contents is not None:
        value.data.copy_(contents)
    return value


def _entry(saved: Saved, key: Any) -> Saved:
    found: Saved = (
        saved.contents.get(key, _NOTHING) if isinstance(saved.contents, dict) else _NOTHING
    )
    return found


def _is_number(value: Any) -> bool:
    return isinstance(value, (int, float)) and not isinstance(value, bool)


def _is_whole_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _kept(start: Saved, end: Saved) -> list[Any]:
    """The list's earlier items, unless it has been replaced by one that starts afresh."""
    before, after = (
        each.contents if isinstance(each.contents, list) else [] for each in (start, end)
    )
    is_longer = len(after) >= len(before) and all(map(operator.is_, before, after))
    return before if end.value is start.value or is_longer else []


def _added(start: Saved, end: Saved) -> list[Any]:
    items: list[Any] = end.contents if isinstance(end.contents, list) else []
    return items[len(_kept(start, end)) :]


def _changes(start: Saved, end: Saved, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A number's rise, or a list's new items."""
    if isinstance(end.contents, dict):
        for key, each in end.contents.items():
            yield from _changes(_entry(start, key), each, (*path, key))
    elif isinstance(end.contents, list):
        yield from [(path, added)] if (added := _added(start, end)) else []
    elif _is_number(end.value) and (start is _NOTHING or _is_number(start.value)):
        yield from [(path, rise)] if (rise := end.value - (start.value or 0)) else []


def _sum_up(items: Any) -> float:
    numbers = [x for x in tree_leaves(items) if isinstance(x, (int, float)) or torch.is_tensor(x)]
    return sum(
        float(x.detach().double().abs().sum() if torch.is_tensor(x) else abs(x)) for x in numbers
    )


class Ledger:
    """For one trainer. It lasts, since it learns which entries go with the samples."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.logs: list[Any] = []
        self._root = {"attributes": attributes, "logs": self.logs}
        self._additivity = Additivity()
        self.lists_samples = False

    def save(self) -> Saved:
        return save(self._root)

    def see(self, start: Saved, end: Saved, part: Part, gathers: bool) -> list[tuple[Path, Any]]:
        """Gives what a run has changed."""
        changes = list(_changes(start, end))
        if part.is_trial and not part.has_own_totals:
            amounts = {path: len(c) if isinstance(c, list) else c for path, c in changes}
            if gathers:
                with torch._C.DisableTorchFunction():
                    amounts |= {(_VALUES, p): _sum_up(c) for p, c in changes if isinstance(c, list)}
            self._additivity.see_trial(part, amounts)
        lists = [path for path, change in changes if isinstance(change, list)]
        self.lists_samples |= any(map(self._additivity.holds, lists))
        return changes

    def merge(self, start: Saved, ends: Sequence[Saved], recap: Saved) -> Saved:
        """Slices that are not exact have no recap. The last one then stands for it."""
        sums: dict[int, int] = {}
        # The first round finds the counts, of which a list may hold a copy.
        self._merge(start, ends, recap, (), sums)
        return self._merge(start, ends, recap, (), sums)

    def _merge(
        self, start: Saved, ends: Sequence[Saved], last: Saved, path: Path, sums: dict[int, int]
    ) -> Saved:
        if isinstance(last.contents, dict):
            entries = {
                key: self._merge(
                    _entry(start, key), [_entry(end, key) for end in ends], each, (*path, key), sums
                )
                for key, each in last.contents.items()
            }
            return Saved(last.value, entries)
        if isinstance(last.contents, list):
            added = [sums.get(x, x) if type(x) is int else x for x in _added(start, last)]
            in_slices = [_added(start, end) for end in ends]
            lengths = list(map(len, in_slices))
            # Where slices have listed made-up answers of other ranks, the recap has the real ones.
            is_own = len(added) in lengths and not self._additivity.fails((_VALUES, path))
            if is_own and self._additivity.holds(path, lengths):
                added, self.lists_samples = list(chain(*in_slices)), True
            return Saved(last.value, _kept(start, last) + added)
        values = [end.value for end in ends]
        # A count that the whole's totals have left as it was goes by shapes.
        is_count = all(map(_is_whole_number, [last.value, *values])) and last.value in values
        # A float may be whole by chance, so only a trial can speak for it.
        if is_count and self._additivity.holds(path, values * (type(last.value) is int)):
            before = start.value or 0
            sums[last.value] = before + sum(value - before for value in values)
            return Saved(sums[last.value])
        return last
