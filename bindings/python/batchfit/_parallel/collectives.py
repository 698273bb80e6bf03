"""One call of a c10d operator, and two ways to carry it out other than by its back end."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_GATHERS = ("_allgather_base_", "allgather_", "allgather_into_tensor_coalesced_")
_SCATTERS = ("_reduce_scatter_base_", "reduce_scatter_", "reduce_scatter_tensor_coalesced_")
_SUMS = ("allreduce_", "allreduce_coalesced_")
_SWAPS = ("alltoall_", "alltoall_base_")
_ROOTED = ("reduce_", "gather_", "scatter_", "allgather_coalesced_")
_IDLE = ("broadcast_", "barrier", "monitored_barrier_")
ONE_TO_ONE = ("send", "recv_", "recv_any_source_")
_MOST_COUNTS = 16
OPERATORS = (*_GATHERS, *_SCATTERS, *_SUMS, *_SWAPS, *_ROOTED, *_IDLE, *ONE_TO_ONE)

_SPELLINGS = {
    **dict.fromkeys(_GATHERS, "all_gather"),
    **dict.fromkeys(_SCATTERS, "reduce_scatter"),
    **dict.fromkeys(_SUMS, "all_reduce"),
}

Steps = tuple[Callable[[], list[Any]], Callable[[], object]]
"""One starts the messages, and the other comes when they have arrived."""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Collective:
    def __init__(self, operator: Any, arguments: Sequence[Any]) -> None:
        self.name: str = operator._opname
        self._returns = len(operator._schema.returns)
        self._arguments = arguments
        self._place = 1 if isinstance(arguments[1], torch.ScriptObject) else 2
        self.group: Any = dist.ProcessGroup.unbox(arguments[self._place])

    def describe(self, with_size: bool) -> str:
        name = _SPELLINGS.get(self.name, self.name.strip("_"))
        if not with_size or (self.name not in _SPELLINGS and self.name != "broadcast_"):
            return name
        whole = _listed(self._arguments[self.name in _SCATTERS])
        tensors = [tensor for each in whole for tensor in _listed(each)]
        return f"{name} of {sum(tensor.nbytes for tensor in tensors)} bytes"

    @property
    def may_add_counts(self) -> bool:
        return self.name in _SUMS and self._arguments[0][0].numel() <= _MOST_COUNTS

    def _pair(self, wholes: Any, parts: Any) -> list[tuple[list[Tensor], Tensor]]:
        """Each part of this rank's, with the pieces of the whole that it belongs to."""
        pairs = []
        for whole, part in zip(_listed(wholes), _listed(parts), strict=True):
            if isinstance(whole, Tensor):
                whole = whole.data.view(self.group.size(), *part.shape).unbind()
            pairs.append(([piece.data for piece in whole], part.data))
        return pairs

    def answer(self) -> Any:
        """What the operator returns once it is done."""
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(_listed(self._arguments[0]))
        c10d: Any = torch._C._distributed_c10d
        work = c10d._create_work_from_future(future).boxed()
        return (None, work, (self._arguments[0], work))[self._returns]

    def _awaits_integers(self) -> bool:
        """They may be sizes or indices, for which the memory's old contents will not do."""
        is_receiver = self.name == "broadcast_" and self._arguments[2] != self.group.rank()
        return is_receiver and not self._arguments[0][0].is_floating_point()

    def stand_in(self) -> None:
        """As if the other ranks held about what this one does. Their shards are scaled, since a
        layer whose rows were all equal would pass no gradient on."""
        rank, count, (first, second, *_) = self.group.rank(), self.group.size(), self._arguments
        if self.name in _GATHERS:
            for pieces, own in self._pair(first, second):
                for other, piece in enumerate(pieces):
                    piece.copy_(own)
                    if piece.is_floating_point() and other != rank:
                        piece.mul_(1 + (other - rank) % count / count / 2)
        elif self.name in _SCATTERS:
            for pieces, own in self._pair(second, first):
                own.copy_(pieces[rank])
        elif self.name == "scatter_" and first[0].is_floating_point():
            first[0].data.copy_(second[0][rank]) if second else first[0].data.zero_()
        elif self.name in _SWAPS:
            for received, sent in zip(_listed(first), _listed(second), strict=True):
                received.data.copy_(sent.data.reshape(received.shape))
        elif self.name not in (*_SUMS, *_IDLE, "reduce_") or self._awaits_integers():
            raise RuntimeError(f"{self.describe(False)} cannot be tried without the other ranks")

    def set_aside(self) -> Steps | None:
        """gloo takes memory inside these collectives, where a fault would leave the others waiting.
        It takes none for a broadcast or a sum in place, so they are built from those."""
        first, second, *_ = self._arguments
        if self.name not in _SPELLINGS:
            return None
        tensors = [t for each in _listed(first) for t in _listed(each)]
        if not all(t.is_cpu and t.layout == torch.strided and t.is_contiguous() for t in tensors):
            return None
        if self.group._get_backend(torch.device("cpu")).name() != "gloo":
            return None
        if self.name in _GATHERS:
            return self._gather(self._pair(first, second))
        if self.name in _SUMS:
            return self._reduce([(tensor.data, tensor.data, 0) for tensor in first])
        return self._reduce(
            [
                (
                    torch.cat([piece.flatten() for piece in pieces]),
                    own,
                    sum(piece.numel() for piece in pieces[: self.group.rank()]),
                )
                for pieces, own in self._pair(second, first)
            ]
        )

    def _gather(self, pairs: list[tuple[list[Tensor], Tensor]]) -> Steps:
        starts = []
        for pieces, own in pairs:
            pieces[self.group.rank()].copy_(own)
            for rank, piece in enumerate(pieces):
                starts.append(partial(self.group.broadcast, piece.view(-1).view(torch.uint8), rank))
        return lambda: [start() for start in starts], lambda: None

    def _reduce(self, sums: list[tuple[Tensor, Tensor, int]]) -> Steps:
        """Each is reduced in place, and comes with a result and where in it that begins."""
        kinds: Any = dist.ReduceOp.RedOpType
        kind = kinds(self._arguments[self._place + 1].op())
        operation = dist.ReduceOp(kinds.SUM if kind == kinds.AVG else kind)

        def finish() -> None:
            for total, own, start in sums:
                own.view(-1).copy_(total.view(-1)[start : start + own.numel()])
                if kind == kinds.AVG:
                    own.div_(self.group.size())

        return lambda: [self.group.allreduce(total, operation) for total, _, _ in sums], finish
