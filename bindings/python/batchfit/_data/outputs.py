"""Joining what the slices returned into what the whole batch would have."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .._errors import BatchError, Unjoinable
from .._markers import PerSample, Whole
from .nest import MAX_DEPTH, Path, entries_of, is_array, rebuild, spell

Device = torch.device | str | None
Form = frozenset[tuple[Path, object]]


def _has_rows(value: Any) -> bool:
    return (isinstance(value, torch.Tensor) or is_array(value)) and value.ndim > 0


def _lists_samples(value: Any) -> bool:
    """Judged by contents alone: a length can match the slice's by chance."""
    if not isinstance(value, list) or not value:
        return False
    return not any(
        item is None or isinstance(item, tuple) or hasattr(item, "shape") for item in value
    )


def leaves_of(value: Any, opens_all: bool, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Unless it `opens_all`, a marked value or a list of samples counts as one."""
    is_one = not opens_all and (isinstance(value, (Whole, PerSample)) or _lists_samples(value))
    if is_one or (entries := entries_of(value)) is None:
        yield path, value
        return
    for key, child in entries:
        yield from leaves_of(child, opens_all, (*path, key))


def form_of(outputs: Any) -> Form:
    """What is where, whatever the number of samples."""
    leaves = leaves_of(outputs, opens_all=False)
    return frozenset((path, getattr(x, "ndim", type(x))) for path, x in leaves if x is not None)


def _join_padded(parts: list[Any], pad_value: float) -> Any:
    """Each part is filled up at the end of every dimension."""
    shape = (sum(map(len, parts)), *map(max, zip(*(part.shape[1:] for part in parts), strict=True)))
    if is_array(parts[0]):
        joined = sys.modules["numpy"].full(shape, pad_value, parts[0].dtype)
    else:
        joined = parts[0].new_full(shape, pad_value)
    first = 0
    for part in parts:
        joined[(slice(first, first + len(part)), *map(slice, part.shape[1:]))] = part
        first += len(part)
    return joined


class Outputs:
    """The rules are the same for one slice as for many, so a mistake does not wait for a fault.

    Args:
        counts_rows: False where the number of samples is a guess. One slice then joins as it is.
    """

    def __init__(
        self, device: Device = None, pad_value: float | None = None, counts_rows: bool = True
    ) -> None:
        self._device = device
        self._pad_value = pad_value
        self._counts_rows = counts_rows
        self._parts: list[Any] = []
        self.counts: list[int] = []
        self._places: list[int] | None = None

    def put(self, index: int, count: int, value: Any, is_only: bool) -> None:
        """Drops what an earlier attempt left from this index on."""
        self.drop_from(index)
        self._parts.append(self._detach(value, is_only, 0))
        self.counts.append(count)

    @property
    def first(self) -> Any:
        return self._parts[0]

    @property
    def have_one_shape(self) -> bool:
        """Beyond the first dimension, or else a value to fill them with."""
        shapes = {
            tuple([leaf.shape[1:] for _, leaf in leaves_of(part, False) if _has_rows(leaf)])
            for part in self._parts
        }
        return len(shapes) < 2 or self._pad_value is not None

    def drop_from(self, index: int) -> None:
        del self._parts[index:], self.counts[index:]

    def _detach(self, value: Any, is_only: bool, depth: int) -> Any:
        if isinstance(value, torch.Tensor):
            value = value.detach() if self._device is None else value.detach().to(self._device)
            # A small view would keep a whole activation alive through the later slices.
            is_view = value.layout == torch.strided and not is_only
            pins_more = is_view and value.untyped_storage().nbytes() > 2 * value.nbytes
            return value.clone() if pins_more else value
        if depth > MAX_DEPTH:
            raise BatchError(f"the outputs are nested deeper than {MAX_DEPTH} levels; flatten them")
        if isinstance(value, PerSample):
            items = value.items if _has_rows(value.items) else list(value.items)
            return PerSample(self._detach(items, is_only, depth + 1))
        if (entries := entries_of(value)) is not None:
            return rebuild(value, [self._detach(child, is_only, depth + 1) for _, child in entries])
        # Hugging Face models return their attention cache unasked. It is large, and not joinable.
        return None if type(value).__name__.endswith("Cache") else value

    def join(self, order: Sequence[int] | None = None) -> Any:
        """`order` has the place in the batch of each sample that has run."""
        self._places = None if order is None else sorted(range(len(order)), key=order.__getitem__)
        return self._join(self._parts, ())

    def _join(self, parts: list[Any], path: Path) -> Any:
        first = parts[0]
        if any(type(part) is not type(first) for part in parts):
            raise self._refuse(path, "differs in type between slices")
        if isinstance(first, Whole):
            return first.value
        if isinstance(first, PerSample):
            return self._concatenate([part.items for part in parts], path)
        if _has_rows(first) or _lists_samples(first):
            for part, count in zip(parts, self.counts, strict=True):
                if len(part) != count and (self._counts_rows or len(parts) > 1):
                    raise self._refuse(path, f"has {len(part)} rows for {count} samples")
            return self._put_in_order(self._concatenate(parts, path))
        if entries_of(first) is None:
            return self._join_scalars(parts, path)
        tables = [dict(entries_of(part) or ()) for part in parts]
        if any(table.keys() != tables[0].keys() for table in tables):
            raise self._refuse(path, "differs in keys or length between slices")
        joined = [self._join([table[key] for table in tables], (*path, key)) for key in tables[0]]
        return rebuild(first, joined)

    def _put_in_order(self, rows: Any) -> Any:
        if self._places is None:
            return rows
        return [rows[at] for at in self._places] if isinstance(rows, list) else rows[self._places]

    def _concatenate(self, parts: list[Any], path: Path) -> Any:
        if isinstance(parts[0], list):
            return [item for part in parts for item in part]
        if len(parts) == 1:
            return parts[0]
        if any(part.shape[1:] != parts[0].shape[1:] for part in parts):
            if self._pad_value is None or len({part.ndim for part in parts}) > 1:
                raise Unjoinable(
                    f"cannot join {spell('outputs', path)}: it differs in shape between slices, "
                    "beyond the first dimension; pass pad_value= to fill the shorter ones"
                )
            return _join_padded(parts, self._pad_value)
        return sys.modules["numpy"].concatenate(parts) if is_array(parts[0]) else torch.cat(parts)

    def _join_scalars(self, parts: list[Any], path: Path) -> Any:
        first = parts[0]
        if isinstance(first, torch.Tensor):
            is_mean = first.is_floating_point()
        else:
            is_mean = (
                isinstance(first, float) or getattr(getattr(first, "dtype", 0), "kind", 0) == "f"
            )
        if is_mean:
            total = sum(self.counts)
            terms = zip(parts, self.counts, strict=True)
            # Dividing first keeps a 16-bit tensor from overflowing; dividing last is more exact.
            if isinstance(first, float):
                return math.fsum(part * n for part, n in terms) / total
            return first if len(parts) == 1 else sum(part * (n / total) for part, n in terms)
        if (first is None or isinstance(first, str)) and all(part == first for part in parts):
            return first
        raise self._refuse(path, f"is a {type(first).__name__} with no row for each sample")

    @staticmethod
    def _refuse(path: Path, reason: str) -> Unjoinable:
        return Unjoinable(
            f"cannot join {spell('outputs', path)}: it {reason}; return one row for each sample "
            "and reduce them afterwards, or wrap it in batchfit.PerSample to concatenate it, "
            "or in batchfit.Whole if every slice gives the same"
        )
