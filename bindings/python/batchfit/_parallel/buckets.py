"""Sums and broadcasts tensors through buckets that are set aside beforehand."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

MIN_BUCKET_BYTES, MAX_BUCKET_BYTES = 64 << 10, 16 << 20
# For the losses, which travel with the gradients.
_SLACK_BYTES = 1024
_MAX_PLANS = 8
_ALIGNMENT = 16

Layout = tuple[tuple[torch.Size, torch.dtype, torch.device], ...]


@dataclass
class _Bucket:
    """Without `flat`, it is one tensor that is too large for a bucket, and travels as it lies."""

    flat: torch.Tensor | None
    members: list[int] = field(default_factory=list)
    views: list[torch.Tensor] = field(default_factory=list)


def _flatten(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,))


class Buckets:
    """Two take turns, so that one is filled while the other travels."""

    def __init__(self, group: dist.ProcessGroup, model_bytes: int) -> None:
        self._group = group
        self._first_rank = dist.get_global_rank(group, 0)
        wanted_bytes = max(model_bytes // _ALIGNMENT * _ALIGNMENT, MIN_BUCKET_BYTES) + _SLACK_BYTES
        self.bucket_bytes = min(wanted_bytes, MAX_BUCKET_BYTES)
        self._turns = 1 if model_bytes < MAX_BUCKET_BYTES else 2
        self._storage: dict[torch.device, torch.Tensor] = {}
        self._plans: dict[Layout, list[_Bucket]] = {}

    def set_aside(self, device: torch.device) -> None:
        if device not in self._storage:
            shape = (self._turns, self.bucket_bytes)
            self._storage[device] = torch.zeros(shape, dtype=torch.uint8, device=device)

    def warm_up(self, dtypes: Sequence[torch.dtype]) -> None:
        """NCCL picks an algorithm by size and type, and takes memory the first time that it uses
        each. No later collective is larger than a bucket."""
        sizes = [_ALIGNMENT << shift for shift in range(self.bucket_bytes.bit_length() - 3)]
        for storage, size in itertools.product(self._storage.values(), sizes):
            part = storage[0, :size]
            for dtype in dtypes:
                dist.all_reduce(part.view(dtype), group=self._group)
            dist.broadcast(part, self._first_rank, self._group)

    def _make_plan(self, layout: Layout) -> list[_Bucket]:
        kinds: dict[tuple[torch.dtype, torch.device], list[int]] = {}
        for index, (_, dtype, device) in enumerate(layout):
            kinds.setdefault((dtype, device), []).append(index)
        alone: list[_Bucket] = []
        shared: list[_Bucket] = []
        for (dtype, device), indices in kinds.items():
            capacity = self.bucket_bytes // dtype.itemsize
            used = capacity + 1
            for index in indices:
                shape = layout[index][0]
                if shape.numel() > capacity:
                    alone.append(_Bucket(None, [index]))
                    continue
                if used + shape.numel() > capacity:
                    room, used = self._storage[device][len(shared) % self._turns].view(dtype), 0
                    shared.append(_Bucket(room))
                shared[-1].members.append(index)
                shared[-1].views.append(room[used : used + shape.numel()].view(shape))
                used += shape.numel()
                shared[-1].flat = room[:used]
        return alone + shared

    def _plan(self, tensors: Sequence[torch.Tensor]) -> list[_Bucket]:
        layout = tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors])
        plan = self._plans.get(layout)
        if plan is None:
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[layout] = self._make_plan(layout)
        return plan

    @torch.no_grad()
    def _pass_on(
        self, tensors: Sequence[torch.Tensor], start: Callable[[torch.Tensor], Any]
    ) -> None:
        def land(works: list[Any], bucket: _Bucket, members: list[torch.Tensor]) -> None:
            for work in works:
                work.wait()
            if bucket.views:
                torch._foreach_copy_(members, bucket.views)

        under_way: list[tuple[Any, _Bucket, list[torch.Tensor]]] = []
        for bucket in self._plan(tensors):
            if len(under_way) == self._turns:
                land(*under_way.pop(0))
            members = [tensors[index] for index in bucket.members]
            if bucket.views:
                torch._foreach_copy_(bucket.views, members)
            flat = _flatten(members[0]) if bucket.flat is None else bucket.flat
            pieces = flat.split(self.bucket_bytes // flat.itemsize)
            under_way.append((list(map(start, pieces)), bucket, members))
        for each in under_way:
            land(*each)

    def sum(self, tensors: Sequence[torch.Tensor]) -> None:
        """Those that are larger than a bucket must be dense, with the same strides on all ranks."""
        self._pass_on(tensors, lambda flat: dist.all_reduce(flat, group=self._group, async_op=True))

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        self._pass_on(
            tensors,
            lambda flat: dist.broadcast(
                flat.view(torch.uint8), self._first_rank, self._group, async_op=True
            ),
        )
