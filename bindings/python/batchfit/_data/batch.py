"""Checking a batch, and cutting it into slices."""

import copy
import operator
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import PackedSequence

from .._errors import BatchError, EmptyBatch, UnclearBatch
from .._markers import PerSample, Whole
from .nest import (
    MAX_DEPTH,
    Path,
    entries_of,
    is_array,
    is_plain_sequence,
    is_scalar,
    rebuild,
    spell,
)

Split = Callable[[Any, int, int], Any]

MAX_NODES = 1_000_000
_WATCHED_IN_WHOLE = 64
# Tensors made in inference mode have none.
_NO_VERSION = -1
_ONLY_TENSORS = {torch.Tensor}

_WAYS_OUT = (
    "wrap what every slice needs in batchfit.Whole, or a list of samples in batchfit.PerSample, "
    "or pass split= and samples="
)


class Indivisible(UnclearBatch):
    """It holds something that no layout cuts."""


class Layout(NamedTuple):
    """Where a batch's samples are. By default they are the first dimension of everything in it."""

    lists_from: int | None = None
    """From this depth on, a list whose items are alike has one item for each sample."""
    dim: int = 0
    """Of the tensors that have so many."""
    anchor: Path | None = None
    """The part that counts the samples. Tensors of another length go to every slice whole."""
    kept: Path | None = None
    """A tensor that goes to every slice whole, although it has the length."""
    stacks: int = 1
    """The rows are so many stacks, and a sample has a row in each: chosen texts, then rejected."""
    is_one: bool = False
    """The batch cannot be cut, and counts as one sample."""


USUAL = Layout()


def _kind_of(value: Any, depth: int = 2) -> object:
    if isinstance(value, torch.Tensor) or is_array(value):
        return value.dtype, value.ndim
    if depth > 0 and is_plain_sequence(value):
        return type(value), *(_kind_of(first, depth - 1) for first in value[:1])
    return tuple(value) if isinstance(value, dict) else type(value)


def has_like_items(value: Any) -> bool:
    if not is_plain_sequence(value) or not value or isinstance(value[0], (Whole, PerSample)):
        return False
    kind = _kind_of(value[0])
    return all(_kind_of(item) == kind for item in value)


def _length_at(data: Any, path: Path) -> int:
    for key in path:
        data = dict(entries_of(data) or ()).get(key)
    return len(data) if getattr(data, "ndim", 0) else 0


def _is_indivisible(value: Any) -> bool:
    """The graphs of PyTorch Geometric and DGL, and sequences that are interleaved."""
    return isinstance(value, PackedSequence) or hasattr(type(value), "num_nodes")


def _is_flat(value: Any) -> bool:
    """A tuple of tensors is what a DataLoader usually gives, and worth a short way."""
    return type(value) in (tuple, list) and set(map(type, value)) == _ONLY_TENSORS


def _is_list_of_samples(value: Any) -> bool:
    return is_plain_sequence(value) and len(value) > 0 and all(map(is_scalar, value))


class Batch:
    """One call's batch. It is checked at once, so that a mistake does not wait for a fault."""

    def __init__(
        self,
        data: Any,
        split: Split | None,
        samples: int | None,
        size: int | None,
        copies: bool,
        layout: Layout = USUAL,
    ) -> None:
        self.data = data
        self.layout = layout
        self.arguments = data, split, samples, size
        self.longest_list = 0
        self.problem: UnclearBatch | None = None
        """Why the usual layout does not fit."""
        self._split = split
        self._copies = copies
        self._nodes = 0
        self._bytes = 0
        self._lengths: dict[int, Path] = {}
        self._anchored = 0
        self.lists_samples = self.lists_tensors = False
        self._lists: tuple[int, ...] = ()
        self._scalar_lists: dict[int, Any] = {}
        self._kept: torch.Tensor | None = None
        # Each with its version, its path, and whether every slice sees all of it.
        self.tensors: list[tuple[torch.Tensor, int, Path, bool]] = []
        self._shared: list[tuple[torch.Tensor, int, Path, bool]] = []
        self._is_flat = layout is USUAL and _is_flat(data)
        if self._is_flat:
            self.longest_list = len(data)
            for key, tensor in enumerate(data):
                self._survey_tensor(tensor, (key,), False)
        elif layout.is_one:
            self._survey_items(PerSample([data]), ())
        else:
            if layout.anchor is not None:
                self._anchored = _length_at(data, layout.anchor)
            self._survey(data, ())
        self.samples, rest = divmod(self._count_samples(samples), layout.stacks)
        if rest or (layout.stacks > 1 and any(each[0].is_sparse for each in self.tensors)):
            raise BatchError(f"the batch's rows do not form {layout.stacks} stacks")
        self.size = self._bytes // self.samples if size is None else operator.index(size)

    def laid_out(self, layout: Layout) -> "Batch":
        other = Batch(*self.arguments, self._copies, layout)
        other.problem = self.problem
        return other

    def copying(self) -> "Batch":
        """The same, with slices that are safe to edit."""
        other = copy.copy(self)
        other._copies = True
        return other

    @property
    def is_plain(self) -> bool:
        """Whether there is no doubt about the number of its samples."""
        return self.layout is USUAL

    @property
    def cuts(self) -> object:
        """Equal for two layouts that cut this data in the same way."""
        return self.samples, self.layout.dim, self.layout.kept, self._lists

    @staticmethod
    def of_nothing() -> "Batch":
        """For a call without samples. The machine still needs one slice."""
        return Batch(None, lambda *_: None, 1, 0, False)

    def _survey(self, value: Any, path: Path) -> None:
        self._nodes += 1
        if isinstance(value, torch.Tensor):
            self._survey_tensor(value, path, shared=False)
        elif len(path) > MAX_DEPTH or self._nodes > MAX_NODES:
            raise BatchError(
                f"the batch is nested deeper than {MAX_DEPTH} levels, has over {MAX_NODES:,} parts "
                f"or holds itself, at {spell('batch', path[:4])}...; flatten it, or {_WAYS_OUT}"
            )
        elif isinstance(value, Whole):
            # It may be anything, of any size, so only the tensors at its top are watched.
            for _, inner in islice(
                entries_of(value.value) or [(0, value.value)], _WATCHED_IN_WHOLE
            ):
                if isinstance(inner, torch.Tensor):
                    self._survey_tensor(inner, path, shared=True)
        elif isinstance(value, PerSample):
            self._survey_items(value, path)
        elif is_array(value):
            if (dim := self._dim_of(value)) is not None:
                self._lengths.setdefault(value.shape[dim], path)
                self._bytes += value.nbytes
        elif _is_list_of_samples(value):
            self._scalar_lists[id(value)] = value
            self._lengths.setdefault(len(value), path)
        elif self._lists_samples(value, len(path)):
            self._lists += (id(value),)
            self._survey_items(PerSample(value), path)
        elif self._split is None and _is_indivisible(value):
            raise Indivisible(f"{spell('batch', path)} is a {type(value).__name__}")
        elif (entries := entries_of(value)) is not None:
            if is_plain_sequence(value):
                self.longest_list = max(self.longest_list, len(value))
            for key, child in entries:
                self._survey(child, (*path, key))
        elif not is_scalar(value) and self._split is None:
            kind = type(value).__name__
            raise UnclearBatch(f"cannot cut {spell('batch', path)}, a {kind}; {_WAYS_OUT}")

    def _lists_samples(self, value: Any, depth: int) -> bool:
        lists_from = self.layout.lists_from
        return lists_from is not None and depth >= lists_from and has_like_items(value)

    def _dim_of(self, value: Any) -> int | None:
        """Along which a tensor or an array is cut, if at all."""
        if value.ndim == 0 or value is self._kept:
            return None
        dim = min(self.layout.dim, value.ndim - 1)
        return None if self._anchored and value.shape[dim] != self._anchored else dim

    def _survey_items(self, marked: PerSample, path: Path) -> None:
        """The items may hold anything, of any length. Only their tensors matter."""
        self.lists_samples = True
        before = self._lengths, self._split, self.layout, self.longest_list
        self._lengths, self._split, self.layout = {}, lambda *_: None, USUAL
        known = len(self.tensors)
        self._survey(list(marked.items), path)
        self.lists_tensors |= len(self.tensors) > known
        self._lengths, self._split, self.layout, self.longest_list = before
        self._lengths.setdefault(len(marked.items), path)

    def _survey_tensor(self, tensor: torch.Tensor, path: Path, shared: bool) -> None:
        samples = None
        if shared:
            pass
        elif tensor.layout is torch.strided and not tensor.is_nested:
            if path == self.layout.kept:
                self._kept = tensor
            if (dim := self._dim_of(tensor)) is not None:
                samples = tensor.shape[dim]
                self._bytes += tensor.nbytes
        elif tensor.is_sparse or self._split:
            samples = tensor.size(0)
            self._bytes += tensor.numel() * tensor.element_size()
        else:
            raise BatchError(
                f"cannot cut {spell('batch', path)}, a nested or compressed tensor; {_WAYS_OUT}"
            )
        if samples is not None and samples not in self._lengths:
            self._lengths[samples] = path
        try:
            version = tensor._version
        except RuntimeError:
            version, self._copies = _NO_VERSION, True
        self.tensors.append((tensor, version, path, samples is None))
        if samples is None:
            self._shared.append(self.tensors[-1])

    def _count_samples(self, given: int | None) -> int:
        if given is None and len(self._lengths) == 1 and 0 not in self._lengths:
            return next(iter(self._lengths))
        claims = self._lengths if given is None or self._split is None else {}
        if given is not None:
            given = operator.index(given)
        if len(claims) > 1 or (given is not None and claims and given not in claims):
            named = [f"{spell('batch', path)} has {length}" for length, path in claims.items()]
            named = named[:2] if len(named) > 1 else [*named, f"samples= is {given}"]
            raise UnclearBatch(
                f"the number of samples is unclear: {' but '.join(named)}; {_WAYS_OUT}"
            )
        if given is not None and not claims and self._split is None:
            raise BatchError(f"the batch holds nothing that can be cut; {_WAYS_OUT}")
        samples = next(iter(claims), 0) if given is None else given
        if samples < 1:
            raise (EmptyBatch if claims or given == 0 else BatchError)(
                f"the batch is empty, or holds nothing to cut; leave it out, or {_WAYS_OUT}"
            )
        return samples

    def cut(self, first: int, count: int) -> Any:
        """Containers are always new, so a function may pop from them."""
        if self._split is not None:
            return self._own(self._split(self.data, first, count), 0)
        if self._is_flat:
            return type(self.data)([self._cut_tensor(each, first, count) for each in self.data])
        if self.layout.is_one:
            return self._own(self.data, 0)
        return self._cut(self.data, first, count)

    def whole(self) -> Any:
        return self.cut(0, self.samples)

    def _rows(self, first: int, count: int) -> Sequence[int]:
        starts = range(first, self.layout.stacks * self.samples, self.samples)
        return [row for start in starts for row in range(start, start + count)]

    def _cut_items(self, items: Any, first: int, count: int) -> Any:
        return (
            items[first : first + count]
            if self.layout.stacks == 1
            else self._pick(items, first, count)
        )

    def _pick(self, items: Any, first: int, count: int) -> Any:
        rows = self._rows(first, count)
        return items[rows] if is_array(items) else type(items)(items[row] for row in rows)

    def rows_of(self, tensor: torch.Tensor, dim: int, first: int, count: int) -> torch.Tensor:
        if self.layout.stacks == 1:
            return tensor.narrow(dim, first, count)
        return torch.cat([stack.narrow(0, first, count) for stack in tensor.split(self.samples)])

    def _cut_tensor(self, tensor: torch.Tensor, first: int, count: int) -> torch.Tensor:
        if (
            count < self.samples
            and (dim := 0 if tensor.is_sparse else self._dim_of(tensor)) is not None
        ):
            narrow = torch.narrow_copy if tensor.is_sparse else self.rows_of
            tensor = narrow(tensor, dim, first, count)
            # The program may take a view that needs the rows side by side.
            tensor = tensor.contiguous() if dim else tensor
        elif tensor.dtype.is_floating_point and not tensor.requires_grad:
            # A function that asks for its input's gradient must not mark the caller's tensor.
            tensor = tensor.detach()
        return tensor.clone() if self._copies else tensor

    def _cut(self, value: Any, first: int, count: int) -> Any:
        if isinstance(value, torch.Tensor):
            return self._cut_tensor(value, first, count)
        if isinstance(value, Whole):
            return self._own(value.value, MAX_DEPTH - 1) if self._copies else value.value
        if isinstance(value, PerSample):
            return [self._own(value.items[i], 0) for i in self._rows(first, count)]
        if is_array(value):
            if (dim := self._dim_of(value)) is not None:
                value = self._cut_items(value.swapaxes(0, dim), first, count).swapaxes(0, dim)
            return self._own(value, 0)
        if id(value) in self._scalar_lists or _is_list_of_samples(value):
            return self._cut_items(value, first, count)
        if id(value) in self._lists:
            return self._own(self._cut_items(value, first, count), 0)
        if (entries := entries_of(value)) is None:
            return value
        return rebuild(value, [self._cut(child, first, count) for _, child in entries])

    def _own(self, value: Any, depth: int) -> Any:
        """Makes a slice safe to edit. Arrays have no version, so they are always copied."""
        if isinstance(value, torch.Tensor):
            return value.clone() if self._copies else value
        if is_array(value):
            return value.copy()
        if depth >= MAX_DEPTH or (entries := entries_of(value)) is None:
            return value
        return rebuild(value, [self._own(child, depth + 1) for _, child in entries])

    def find_edit(self, shared_only: bool = False) -> Path | None:
        for tensor, version, path, _ in self._shared if shared_only else self.tensors:
            if version != _NO_VERSION and tensor._version != version:
                return path
        return None

    def refuse_edited(self, shared_only: bool = False) -> None:
        """For when data is about to be used a second time."""
        if (path := self.find_edit(shared_only)) is not None:
            raise BatchError(
                f"the function edited {spell('batch', path)} in place, so it cannot be used again "
                "and the step was rolled back. Later steps get copies; to lose no batch, write "
                "x = x / 255 for x /= 255"
            )

    def describe(self) -> str:
        shapes = [f"{spell('batch', p)} {tuple(t.shape)}" for t, _, p, _ in self.tensors[:8]]
        return ", ".join(shapes) or "no tensors"
