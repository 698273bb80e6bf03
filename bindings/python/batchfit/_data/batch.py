"""Checking a batch, and cutting it into slices."""

import operator
from collections.abc import Callable
from itertools import islice
from typing import Any

import torch

from .._errors import BatchError, EmptyBatch, logger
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


def _is_flat(value: Any) -> bool:
    """A tuple of tensors is what a DataLoader usually gives, and worth a short way."""
    return type(value) in (tuple, list) and set(map(type, value)) == _ONLY_TENSORS


def _is_list_of_samples(value: Any) -> bool:
    return is_plain_sequence(value) and len(value) > 0 and all(map(is_scalar, value))


class Batch:
    """One call's batch. It is checked at once, so that a mistake does not wait for a fault."""

    def __init__(
        self, data: Any, split: Split | None, samples: int | None, size: int | None, copies: bool
    ) -> None:
        self.data = data
        self._split = split
        self._copies = copies
        self._nodes = 0
        self._bytes = 0
        self._lengths: dict[int, Path] = {}
        # Each with its version, its path, and whether every slice sees all of it.
        self.tensors: list[tuple[torch.Tensor, int, Path, bool]] = []
        self._is_flat = _is_flat(data)
        if self._is_flat:
            for key, tensor in enumerate(data):
                self._survey_tensor(tensor, (key,), False)
        else:
            self._survey(data, ())
        self.samples = self._count_samples(samples)
        self.size = self._bytes // self.samples if size is None else operator.index(size)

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
            if value.ndim > 0:
                self._lengths.setdefault(len(value), path)
                self._bytes += value.nbytes
        elif _is_list_of_samples(value):
            self._lengths.setdefault(len(value), path)
        elif (entries := entries_of(value)) is not None:
            for key, child in entries:
                self._survey(child, (*path, key))
        elif not is_scalar(value) and self._split is None:
            kind = type(value).__name__
            raise BatchError(f"cannot cut {spell('batch', path)}, a {kind}; {_WAYS_OUT}")

    def _survey_items(self, marked: PerSample, path: Path) -> None:
        """The items may hold anything, of any length. Only their tensors matter."""
        lengths, split = self._lengths, self._split
        self._lengths, self._split = {}, lambda *_: None
        self._survey(list(marked.items), path)
        self._lengths, self._split = lengths, split
        lengths.setdefault(len(marked.items), path)

    def _survey_tensor(self, tensor: torch.Tensor, path: Path, shared: bool) -> None:
        samples = None
        if shared:
            pass
        elif tensor.layout is torch.strided and not tensor.is_nested:
            if shape := tensor.shape:
                samples = shape[0]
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

    def _count_samples(self, given: int | None) -> int:
        if given is None and len(self._lengths) == 1 and 0 not in self._lengths:
            return next(iter(self._lengths))
        claims = self._lengths if given is None or self._split is None else {}
        if given is not None:
            given = operator.index(given)
        if len(claims) > 1 or (given is not None and claims and given not in claims):
            named = [f"{spell('batch', path)} has {length}" for length, path in claims.items()]
            named = named[:2] if len(named) > 1 else [*named, f"samples= is {given}"]
            raise BatchError(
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
        return self._cut(self.data, first, count)

    def whole(self) -> Any:
        return self.cut(0, self.samples)

    def _cut_tensor(self, tensor: torch.Tensor, first: int, count: int) -> torch.Tensor:
        if count < self.samples and tensor.dim() > 0:
            narrow = tensor.narrow_copy if tensor.is_sparse else tensor.narrow
            tensor = narrow(0, first, count)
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
            return [self._own(value.items[i], 0) for i in range(first, first + count)]
        if is_array(value):
            return self._own(value[first : first + count] if value.ndim > 0 else value, 0)
        if _is_list_of_samples(value):
            return value[first : first + count]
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
        for tensor, version, path, shared in self.tensors:
            if (
                version != _NO_VERSION
                and tensor._version != version
                and (shared or not shared_only)
            ):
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


class Batches:
    """Slices are views, until a function has been seen to edit one."""

    def __init__(self) -> None:
        self.copies_slices = False

    def check(self, data: Any, split: Split | None, samples: int | None, size: int | None) -> Batch:
        return Batch(data, split, samples, size, self.copies_slices)

    def notice_edits(self, batch: Batch) -> None:
        if not self.copies_slices and batch.find_edit() is not None:
            self.copies_slices = True
            logger.info("the function edits its slice in place, so it gets copies from now on")
