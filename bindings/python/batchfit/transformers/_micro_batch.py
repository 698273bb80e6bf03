"""One batch of the Trainer's data loader, and how it is cut."""

import copy
from bisect import bisect_right
from collections import UserDict
from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch

from .. import BatchError, PerSample
from ..integration import Cutter

# The patches of all images lie in one tensor, and a grid counts each image's.
_GRIDS = {"pixel_values": "image_grid_thw", "pixel_values_videos": "video_grid_thw"}
# What flash attention is told about sequences that share a row.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k")

Ragged = dict[str, tuple[int, list[int]]]
"""For each entry whose samples differ in size: their dimension, and their sizes."""


def _find_flattened(inputs: Mapping[str, Any]) -> Ragged:
    """Samples without padding, one after the other in a single row."""
    positions = inputs.get("position_ids")
    if not isinstance(positions, torch.Tensor) or positions.shape[:-1] != (1,):
        return {}
    width = positions.size(1)
    starts = sorted({0, *(positions[0] == 0).nonzero().flatten().tolist()})
    sizes = [end - start for start, end in pairwise([*starts, width])]
    names = [name for name, v in inputs.items() if getattr(v, "shape", ())[:2] == (1, width)]
    return dict.fromkeys(names, (1, sizes)) if len(sizes) > 1 else {}


def _find_patches(inputs: Mapping[str, Any], rows: int | None) -> Ragged:
    """With one image for each sample."""
    ragged = {}
    for name, grid in ((name, inputs.get(grid)) for name, grid in _GRIDS.items()):
        if name in inputs and isinstance(grid, torch.Tensor) and len(grid) == rows:
            ragged[name] = 0, grid.prod(1).tolist()
    return {name: each for name, each in ragged.items() if sum(each[1]) == len(inputs[name])}


def _group_sequences(bounds: torch.Tensor, sizes: list[int]) -> list[list[int]]:
    """The lengths of the sequences in each sample."""
    ends = list(accumulate(sizes))
    groups: list[list[int]] = [[] for _ in sizes]
    for start, end in pairwise(bounds.tolist()):
        groups[min(bisect_right(ends, start), len(sizes) - 1)].append(end - start)
    return groups


def _with_entries(inputs: Mapping[str, Any], entries: Mapping[str, Any]) -> Any:
    if not entries:
        return inputs
    changed = copy.copy(inputs) if isinstance(inputs, (dict, UserDict)) else dict(inputs)
    for name, value in entries.items():
        changed[name] = value
    return changed


class MicroBatch:
    """One that the tuner cannot read counts as one sample, and `obstacle` says why.

    Attributes:
        marked: What to give the tuner.
    """

    def __init__(self, inputs: Any) -> None:
        self._inputs = self.marked = inputs
        self._ragged: Ragged = {}
        self._bounds: list[str] = []
        if isinstance(inputs, Mapping):
            self.marked = _with_entries(inputs, self._mark(inputs))
        self.obstacle: str | None = None
        try:
            Cutter(self.marked)
        except BatchError as error:
            self.obstacle = str(error).partition(";")[0]
            self.marked = PerSample([inputs])

    def _mark(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A collator gives what it cannot stack, such as a detector's labels, as a list."""
        rows = next((len(v) for v in inputs.values() if torch.is_tensor(v) and v.ndim), None)
        flattened, positions = _find_flattened(inputs), inputs.get("position_ids")
        self._ragged = flattened or _find_patches(inputs, rows)
        marks = {}
        for name, value in inputs.items():
            if name in self._ragged:
                dim, sizes = self._ragged[name]
                marks[name] = PerSample(value.split(sizes, dim))
            elif name in _BOUNDS and positions is not None and positions.ndim == 2:
                widths = [positions.size(1)] * len(positions)
                sizes = flattened["position_ids"][1] if flattened else widths
                marks[name] = PerSample(_group_sequences(value, sizes))
                self._bounds.append(name)
            elif isinstance(value, list) and len(value) == rows and not flattened:
                marks[name] = PerSample(value)
        return marks

    def unmark(self, data: Any) -> Any:
        """Gives the inputs in a slice of it."""
        if self.obstacle is not None:
            return data[0]
        entries: dict[str, Any] = {}
        for name, (dim, sizes) in self._ragged.items():
            is_whole = len(data[name]) == len(sizes)
            entries[name] = self._inputs[name] if is_whole else torch.cat(data[name], dim)
        for name in self._bounds:
            lengths = [length for group in data[name] for length in group]
            entries[name] = self._inputs[name].new_tensor([0, *accumulate(lengths)])
        return _with_entries(data, entries)
