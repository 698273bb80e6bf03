"""Where a batch is padded, and cutting slices that leave the padding out."""

import operator
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import Any

import torch

from .._errors import BatchError
from .batch import Batch
from .nest import Path

Lengths = Sequence[int] | torch.Tensor | Callable[[Any], Any] | None

# A loss may predict the first token from the position before it.
_MARGIN = 1
# Kernels are quickest at such widths, and are tuned or compiled for fewer of them.
_ALIGNMENT, _ALIGNED_FROM = 8, 64


def read_lengths(batch: Batch, lengths: Lengths) -> list[int]:
    given: Any = lengths(batch.data) if callable(lengths) else lengths
    try:
        found = list(map(operator.index, given.tolist() if hasattr(given, "tolist") else given))
    except TypeError:
        raise BatchError("lengths must be a whole number for each sample") from None
    if len(found) != batch.samples or min(found) < 0:
        raise BatchError(
            f"lengths must be {batch.samples} numbers of 0 or more, one for each sample; it has "
            f"{len(found)}, the least of which is {min(found, default=None)}"
        )
    return found


def _tensors_of(batch: Batch) -> list[tuple[Path, torch.Tensor]]:
    return [(path, t) for t, _, path, is_shared in batch.tensors if not is_shared and t.ndim > 1]


class Padding:
    """Each sample fills the positions from its start to its end, of `width`. Every dimension of
    that size, but the first, is taken for one of positions."""

    def __init__(self, batch: Batch, width: int, starts: list[int], ends: list[int]) -> None:
        if len(set(starts)) > 1 and len(set(ends)) > 1:
            starts = [min(starts)] * len(starts)
        self.batch, self.width = batch, width
        self._starts, self._ends = starts, ends

    def columns(self, rows: Sequence[int], is_aligned: bool = True) -> tuple[int, int]:
        """The first position that these samples need, and how many. Unless they are aligned, they
        end with the last sample, so that a trial shows whatever reads past that."""
        start = max(min([self._starts[row] for row in rows]) - _MARGIN, 0)
        end = max([self._ends[row] for row in rows]) + _MARGIN * is_aligned
        count = min(end, self.width) - start
        if is_aligned and self.width >= _ALIGNED_FROM:
            count = min(-(-count // _ALIGNMENT) * _ALIGNMENT, self.width)
        return min(start, self.width - count), count

    @cached_property
    def lengths(self) -> list[int]:
        return list(map(operator.sub, self._ends, self._starts))

    @cached_property
    def sizes(self) -> list[int]:
        return [self.columns([row])[1] for row in range(self.batch.samples)]

    def sort(self, multiple: int) -> list[int]:
        """Longest first. Groups of so many samples stay as they are, and a remainder comes last."""
        samples, sizes = self.batch.samples, self.lengths
        rest = samples - samples % multiple
        firsts = sorted(range(0, rest, multiple), key=lambda at: -max(sizes[at : at + multiple]))
        return [at + i for at in firsts for i in range(multiple)] + list(range(rest, samples))

    def dims_of(self, tensor: torch.Tensor) -> tuple[int, ...]:
        return tuple(dim for dim in range(1, tensor.ndim) if tensor.size(dim) == self.width)

    @cached_property
    def _contents(self) -> list[tuple[Path, tuple[int, ...], float | None, int | None]]:
        """For each tensor with positions: the one value in its padding, or else the sample whose
        padding has the most others."""
        positions = torch.arange(self.width, device="cpu")
        starts, ends = (
            torch.tensor(at, device="cpu")[:, None] for at in (self._starts, self._ends)
        )
        is_padding = (positions < starts - _MARGIN) | (positions >= ends)
        shortest = int(is_padding.sum(1).argmax())
        edge, found = (0 if self._starts[shortest] > _MARGIN else -1), []
        for path, tensor in _tensors_of(self.batch):
            if dims := self.dims_of(tensor):
                values = tensor.detach().movedim(dims[0], 1)
                filler = values[shortest, edge].flatten()[:1]
                differs = (values != filler).reshape(*is_padding.shape, -1).any(2).cpu()
                most, row = (differs & is_padding).sum(1).max(0)
                is_odd = bool(most) or not len(filler)
                found.append(
                    (path, dims, None if is_odd else filler.item(), int(row) if is_odd else None)
                )
        return found

    @cached_property
    def kind(self) -> Hashable:
        """Equal for batches that a trial on one of them speaks for."""
        return max(self._starts) > 0, *(each[:3] for each in self._contents)

    @property
    def odd_rows(self) -> list[int]:
        """The samples whose padding is likeliest to hold something that counts."""
        return [row for *_, row in self._contents if row is not None]


def _by_lengths(batch: Batch, lengths: list[int]) -> list[Padding]:
    """At the end, or at the start."""
    tensors = sorted((tensor for _, tensor in _tensors_of(batch)), key=lambda t: -t.numel())
    width = next((size for t in tensors for size in t.shape[1:] if size >= max(lengths)), 0)
    # Attention that masks every position out may take them all instead.
    lengths = [length or width for length in lengths]
    if min(lengths) + _MARGIN >= width:
        return []
    samples = batch.samples
    return [
        Padding(batch, width, [0] * samples, lengths),
        Padding(batch, width, [width - length for length in lengths], [width] * samples),
    ]


def _by_masks(batch: Batch) -> list[Padding]:
    masks = [
        tensor
        for path, tensor in _tensors_of(batch)
        if path and str(path[-1]).endswith("attention_mask") and tensor.ndim == 2
    ]
    if not masks or not (width := masks[0].size(1)):
        return []
    is_used = torch.stack([mask.cpu() != 0 for mask in masks if mask.size(1) == width]).any(0)
    if is_used[:, 0].all() and is_used[:, -1].all():
        return []
    starts, from_end = (each.byte().argmax(1) for each in (is_used, is_used.flip(1)))
    padding = Padding(batch, width, starts.tolist(), (width - from_end).tolist())
    return [padding] if min(padding.sizes) < width else []


def find_paddings(batch: Batch, lengths: list[int] | None) -> list[Padding]:
    """The ways in which it may be padded. A trial has to tell which is right, if any."""
    if not batch.is_plain or batch.arguments[1] is not None or batch.lists_tensors:
        return []
    if any(tensor.layout != torch.strided for tensor, *_ in batch.tensors):
        return []
    return _by_masks(batch) if lengths is None else _by_lengths(batch, lengths)


class Trimmed(Batch):
    """Some samples of a padded batch, in another order. A slice has the positions that it needs.

    Attributes:
        is_aligned: Whether a few more are kept for speed. With None, all are kept.
    """

    def __init__(self, padding: Padding, order: list[int], is_aligned: bool | None = True) -> None:
        vars(self).update(vars(padding.batch))
        self.padding, self.order, self.is_aligned = padding, order, is_aligned
        self.samples = len(order)

    def _rows(self, first: int, count: int) -> Sequence[int]:
        return self.order[first : first + count]

    def _cut_items(self, items: Any, first: int, count: int) -> Any:
        return self._pick(items, first, count)

    def rows_of(self, tensor: torch.Tensor, dim: int, first: int, count: int) -> torch.Tensor:
        return tensor.index_select(
            dim, torch.tensor(self._rows(first, count), device=tensor.device)
        )

    def _cut_tensor(self, tensor: torch.Tensor, first: int, count: int) -> torch.Tensor:
        if tensor.ndim == 0:
            return super()._cut_tensor(tensor, first, count)
        if self.is_aligned is not None:
            columns = self.padding.columns(self._rows(first, count), self.is_aligned)
            for dim in self.padding.dims_of(tensor):
                tensor = tensor.narrow(dim, *columns)
        return self.rows_of(tensor, 0, first, count)
