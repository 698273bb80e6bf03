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
    """Without `views`, it is one tensor that is too large for a bucket, and travels as it lies.

    Attributes:
        pieces: The memory that is set aside for it, or for such a tensor's blanks.
    """

    members: list[int]
    pieces: list[torch.Tensor] = field(default_factory=list)
    views: list[torch.Tensor] = field(default_factory=list)


def _flatten(dense: torch.Tensor) -> torch.Tensor:
    return dense.as_strided((dense.numel(),), (1,))


class Round:
    """One collective for each bucket of a plan, in its order."""

    def __init__(
        self, plan: list[_Bucket], turns: int, start: Callable[[torch.Tensor], Any]
    ) -> None:
        self._waiting, self._turns, self._start = plan[::-1], turns, start
        self._under_way: list[tuple[list[Any], _Bucket, list[torch.Tensor] | None]] = []

    @property
    def is_done(self) -> bool:
        return not self._waiting

    @property
    def next_members(self) -> list[int]:
        return self._waiting[-1].members

    def _land(self) -> None:
        works, bucket, members = self._under_way.pop(0)
        for work in works:
            work.wait()
        if members and bucket.views:
            torch._foreach_copy_(members, bucket.views)

    @torch.no_grad()
    def send(self, members: list[torch.Tensor] | None) -> None:
        """None sends blanks. After the last bucket, it waits for all."""
        if len(self._under_way) == self._turns:
            self._land()
        bucket = self._waiting.pop()
        pieces: Sequence[torch.Tensor] = bucket.pieces
        if members and bucket.views:
            torch._foreach_copy_(bucket.views, members)
        elif members:
            pieces = _flatten(members[0]).split(len(pieces[0]))
        self._under_way.append((list(map(self._start, pieces)), bucket, members))
        while self.is_done and self._under_way:
            self._land()


class Buckets:
    """Two take turns, so that one is filled while the other travels."""

    def __init__(self, group: dist.ProcessGroup, model_bytes: int) -> None:
        self._group = group
        self._first_rank = dist.get_global_rank(group, 0)
        wanted_bytes = max(model_bytes // _ALIGNMENT * _ALIGNMENT, MIN_BUCKET_BYTES) + _SLACK_BYTES
        self.bucket_bytes = min(wanted_bytes, MAX_BUCKET_BYTES)
        self.take_turns = model_bytes >= MAX_BUCKET_BYTES
        self._turns = 2 if self.take_turns else 1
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

    def _fill(self, layout: Layout) -> list[_Bucket]:
        """They come in the order of their last members."""
        buckets: list[_Bucket] = []
        filling: dict[tuple[torch.dtype, torch.device], tuple[_Bucket, int]] = {}
        for index, (shape, dtype, device) in enumerate(layout):
            size = shape.numel() * dtype.itemsize
            bucket, used = filling.get((dtype, device), (None, 0))
            if bucket is None or used + size > self.bucket_bytes:
                buckets.append(bucket := _Bucket([]))
                used = 0
            bucket.members.append(index)
            if size <= self.bucket_bytes:
                filling[dtype, device] = bucket, used + size
        return sorted(buckets, key=lambda bucket: bucket.members[-1])

    def _make_plan(self, layout: Layout) -> list[_Bucket]:
        plan = self._fill(layout)
        for turn, bucket in enumerate(plan):
            _, dtype, device = layout[bucket.members[0]]
            room = self._storage[device][turn % self._turns].view(dtype)
            shapes = [layout[index][0] for index in bucket.members]
            counts = [shape.numel() for shape in shapes]
            total = sum(counts)
            bucket.pieces = [room[: total - first] for first in range(0, total or 1, len(room))]
            if total <= len(room):
                parts = bucket.pieces[0].split(counts)
                bucket.views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        return plan

    def _plan(self, tensors: Sequence[torch.Tensor]) -> list[_Bucket]:
        layout = tuple([(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors])
        plan = self._plans.get(layout)
        if plan is None:
            if len(self._plans) == _MAX_PLANS:
                self._plans.clear()
            plan = self._plans[layout] = self._make_plan(layout)
        return plan

    def _pass_on(
        self, tensors: Sequence[torch.Tensor], start: Callable[[torch.Tensor], Any]
    ) -> None:
        under_way = Round(self._plan(tensors), self._turns, start)
        while not under_way.is_done:
            under_way.send([tensors[index] for index in under_way.next_members])

    def _start_sum(self, flat: torch.Tensor) -> Any:
        return dist.all_reduce(flat, group=self._group, async_op=True)

    def needs_laying_out(self, tensor: torch.Tensor, like: torch.Tensor) -> bool:
        """Whether it would travel as it lies, in another order than `like` has on all ranks."""
        return tensor.nbytes > self.bucket_bytes and tensor.stride() != like.stride()

    def begin_sum(self, likes: Sequence[torch.Tensor]) -> Round:
        """The same collectives as `sum` makes for such tensors, as the caller sends each bucket."""
        return Round(self._plan(likes), self._turns, self._start_sum)

    def sum(self, tensors: Sequence[torch.Tensor]) -> None:
        """Those that are larger than a bucket must be dense, with the same strides on all ranks."""
        self._pass_on(tensors, self._start_sum)

    def broadcast(self, tensors: Sequence[torch.Tensor]) -> None:
        self._pass_on(
            tensors,
            lambda flat: dist.broadcast(
                flat.view(torch.uint8), self._first_rank, self._group, async_op=True
            ),
        )
