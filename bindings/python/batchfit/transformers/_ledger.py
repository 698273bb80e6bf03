"""What a trainer's own code counts and logs in a step, so that it does so once.

That code runs for every trial and every slice. So each run starts from the state before its
micro-batch, and what it leaves is set aside. After the last slice, the tuner runs one slice once
more, with the whole micro-batch's totals in place of its own. What that recap leaves is what the
whole would have, for a count of tokens as for an accuracy or a maximum. The exception is whatever
goes with the number of samples, such as a list with an item for each: it is put together from all
slices. Runs of different sizes, which the trials bring, show which entries those are."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

Path = tuple[Any, ...]

_MAX_DEPTH, _MAX_ITEMS = 5, 512
_LEFT_OUT = ("train_dataset", "eval_dataset", "_tr_loss")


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


def _added(start: Saved, end: Saved) -> list[Any]:
    items: list[Any] = end.contents if isinstance(end.contents, list) else []
    return items[len(start.contents) :] if end.value is start.value else items


def _changes(start: Saved, end: Saved, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """A number's rise, or a list's new items."""
    if isinstance(end.contents, dict):
        for key, each in end.contents.items():
            yield from _changes(_entry(start, key), each, (*path, key))
    elif isinstance(end.contents, list):
        yield from [(path, added)] if (added := _added(start, end)) else []
    elif _is_number(end.value) and (start is _NOTHING or _is_number(start.value)):
        yield from [(path, rise)] if (rise := end.value - (start.value or 0)) else []


class Ledger:
    """For one trainer. It lasts, since it learns which entries go with the samples."""

    def __init__(self, attributes: dict[str, Any]) -> None:
        self.logs: list[Any] = []
        self._root = {"attributes": attributes, "logs": self.logs}
        self._rates: dict[Path, dict[int, float]] = {}
        self.lists_samples = False

    def save(self) -> Saved:
        return save(self._root)

    def see(self, start: Saved, end: Saved, samples: int) -> list[tuple[Path, Any]]:
        """Gives what a run on so many samples has changed."""
        changes = list(_changes(start, end))
        for path, change in changes:
            is_list = isinstance(change, list)
            self._rates.setdefault(path, {})[samples] = len(change) if is_list else change
            self.lists_samples |= is_list and self._varies(path)
        return changes

    def _varies(self, path: Path) -> bool:
        return len(set(self._rates.get(path, {}).values())) > 1

    def merge(self, start: Saved, ends: Sequence[Saved], recap: Saved | None) -> Saved:
        """Slices that are not exact have no recap. The last one then stands for it."""
        sums: dict[int, int] = {}
        # The first round finds the counts, of which a list may hold a copy.
        self._merge(start, ends, recap or ends[-1], (), sums)
        return self._merge(start, ends, recap or ends[-1], (), sums)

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
            if self._varies(path):
                added = [item for end in ends for item in _added(start, end)]
            return Saved(last.value, (start.contents if last.value is start.value else []) + added)
        values = [end.value for end in ends]
        # A count that the whole's totals have left as it was goes by shapes.
        is_count = (
            type(last.value) is int and last.value in values and set(map(type, values)) == {int}
        )
        if is_count and path in self._rates and (self._varies(path) or len(set(values)) > 1):
            before = start.value or 0
            sums[last.value] = before + sum(value - before for value in values)
            return Saved(sums[last.value])
        return last
