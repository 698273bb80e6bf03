"""The ways in which a batch may hold its samples, likeliest first.

A guess is enough here. No layout is cut along until the check has run the program on it.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from .._errors import BatchError, UnclearBatch, logger
from .batch import USUAL, Batch, Indivisible, Layout, Split
from .nest import Path

# The batch, and the arguments split, samples and size.
Cutting = tuple[Any, Split | None, int | None, int | None]

# A shorter list is more often the fields or the views of a batch than its samples.
MAX_FIELDS = 4
_MAX_KEPT = 6
# Pairs and triplets.
_STACKS = 2, 3
_ONE = Layout(is_one=True)
_BY_LISTS = (Layout(lists_from=0), Layout(lists_from=1))


def _fit(cutting: Cutting, copies: bool, layout: Layout) -> Batch | None:
    with suppress(BatchError):
        return Batch(*cutting, copies, layout)
    return None


def _by_lists(cutting: Cutting, copies: bool) -> list[Batch]:
    found = [batch for layout in _BY_LISTS if (batch := _fit(cutting, copies, layout))]
    return sorted(found, key=lambda batch: -batch.samples)


def _lengths_in(cutting: Cutting) -> list[tuple[int, Path, bool]]:
    """Of each tensor, with its path and whether it holds integers."""
    one = _fit((cutting[0], None, None, None), False, _ONE)
    tensors = [] if one is None else [each for each in one.tensors if not each[3]]
    return [(t.size(0), path[1:], not t.is_floating_point()) for t, _, path, _ in tensors]


def _by_anchors(cutting: Cutting, copies: bool) -> list[Batch]:
    """Integers of another length may be indices or offsets, and a kernel that got them beside a
    slice could read out of bounds. A single row is only broadcast."""
    lengths = [each for each in _lengths_in(cutting) if each[0] != 1]
    indexed = {length for length, _, is_integer in lengths if is_integer}
    layouts = [
        Layout(anchor=next(path for own, path, _ in lengths if own == length))
        for length, _ in Counter(length for length, _, _ in lengths).most_common(2)
        if indexed <= {length}
    ]
    return [batch for layout in layouts if (batch := _fit(cutting, copies, layout))]


def _guess(cutting: Cutting, copies: bool, problem: UnclearBatch) -> Batch:
    if cutting[1] is not None:
        raise problem
    if isinstance(problem, Indivisible):
        return Batch(cutting[0], None, None, cutting[3], copies, _ONE)
    lengths = {length for length, _, _ in _lengths_in(cutting)}
    anchored = _by_anchors(cutting, copies) if len(lengths) > 1 else []
    broadcast = anchored if len(lengths - {1}) == 1 else []
    by_columns = _fit(cutting, copies, Layout(dim=1))
    for batch in (*_by_lists(cutting, copies), *broadcast, by_columns, *anchored):
        if batch is not None:
            return batch
    if len(lengths) < 2 or cutting[2] is not None:
        raise problem
    return Batch(*cutting, copies, _ONE)


def find_others(batch: Batch) -> Iterator[Batch]:
    """The same data in the other layouts that fit it. Slices of them are copies."""
    cutting = batch.arguments
    if cutting[1] is not None or batch.layout.is_one:
        return
    seen = {batch.cuts}
    usual = _fit(cutting, True, USUAL)
    others = [usual, *_by_lists(cutting, True), _fit(cutting, True, Layout(dim=1))]
    if usual is None:
        others += _by_anchors(cutting, True)
    else:
        # Weights and masks are smaller than inputs.
        tensors = sorted((t for t in usual.tensors if not t[3]), key=lambda each: each[0].numel())
        others += [_fit(cutting, True, Layout(kept=each[2])) for each in tensors[:-1][:_MAX_KEPT]]
        others += [_fit(cutting, True, Layout(stacks=n)) for n in _STACKS if cutting[2] is None]
    for other in filter(None, others):
        if other.cuts not in seen:
            seen.add(other.cuts)
            other.problem = batch.problem
            yield other


def count_as_at_first(batch: Batch) -> int:
    """Ranks are weighed by this, since only one that has had a fault finds another layout."""
    return (
        batch.samples if batch.is_plain else Batches(are_checked=True).open(batch.arguments).samples
    )


class Batches:
    """Slices are views, until a function has been seen to edit one.

    Args:
        are_checked: Whether a layout is checked before it is cut along.
    """

    def __init__(self, are_checked: bool) -> None:
        self.copies_slices = False
        self._are_checked = are_checked

    def set_checked(self, are_checked: bool) -> None:
        self._are_checked = are_checked

    def open(self, cutting: Cutting, layout: Layout | None = None) -> Batch:
        """`layout` is one that has been found for an earlier batch."""
        copies = self.copies_slices
        if layout is not None and (batch := _fit(cutting, copies, layout)):
            return batch
        try:
            batch = Batch(*cutting, copies)
        except UnclearBatch as problem:
            if not self._are_checked:
                raise
            batch = _guess(cutting, copies, problem)
            batch.problem = problem.with_traceback(None)
            return batch
        if batch.longest_list > MAX_FIELDS and self._are_checked and cutting[1] is None:
            lists = [each for each in _by_lists(cutting, copies) if each.samples > batch.samples]
            return lists[0] if lists and lists[0].samples > MAX_FIELDS else batch
        return batch

    def open_several(self, cutting: Cutting, layout: Layout | None) -> list[Batch]:
        several, split, samples, size = cutting
        if samples is not None or not several.batches:
            raise BatchError("MicroBatches needs one batch or more, and takes no samples=")
        return [self.open((each, split, None, size), layout) for each in several.batches]

    def notice_edits(self, batch: Batch) -> None:
        if not self.copies_slices and batch.find_edit() is not None:
            self.copies_slices = True
            logger.info("the function edits its slice in place, so it gets copies from now on")
