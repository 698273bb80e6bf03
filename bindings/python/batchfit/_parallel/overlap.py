"""Summing gradients while the last slice's backward is still running.

The ranks vote when the first bucket is ready. If all are there, they begin a round of collectives
that each of them completes whatever happens, with blanks after a fault. The sums go straight into
the gradients, so they take no memory, and all ranks run their slices again if a round is spoiled.

To keep that from happening without a fault, a step overlaps only after one that was steady on all
ranks: once backward had delivered a gradient, nothing else used its memory or changed it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.utils.weak import TensorWeakRef

from .._aliases import has_storage_to_itself
from .._errors import summarise
from .._replace import replacing
from .._update.updater import Updater
from .buckets import Buckets, Round
from .gate import keeping
from .sync_points import SyncPoints


def _seal(grad: torch.Tensor) -> None:
    """A write through `data` leaves the version as it is, but it ends copy-on-write. The lazy copy
    is dropped at once, so nothing is ever copied. Some allocators' memory cannot be sealed."""
    with suppress(RuntimeError):
        torch._lazy_clone(grad)


def _break_seal(grad: torch.Tensor) -> bool:
    """Gives whether it was intact."""
    is_intact: bool = torch._C._is_cow_tensor(grad)  # type: ignore[attr-defined]
    grad.data_ptr()
    return is_intact


class Habits:
    """What a tuner has learned about its steps.

    Attributes:
        steady_slices: The last step's slices, if all ranks had as many and were steady. Else 0.
        unsteady: Has True once a step in slices has not been steady, and False for a whole one.
    """

    def __init__(self) -> None:
        self.steady_slices = 0
        self.unsteady: set[bool] = set()


class Overlap:
    """For one step.

    Attributes:
        has_round: Whether some gradients hold other ranks' parts.
    """

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        habits: Habits,
        buckets: Buckets,
        sync_points: SyncPoints,
        updater: Updater,
    ) -> None:
        self._parameters, self._habits, self._buckets = parameters, habits, buckets
        self._sync_points, self._updater = sync_points, updater
        # A plan becomes the round once the ranks have agreed to it.
        self._planned: Round | None = None
        self._round: Round | None = None
        self._hooks: list[Any] = []
        self._nodes: list[Any] = []
        self._has_voted = self.has_round = False
        self.begin_attempt()

    def begin_attempt(self) -> None:
        self._slices = 0
        self._versions: dict[int, tuple[Any, int]] = {}
        self._newest: int | None = None
        self._is_round_current = self._is_unsteady = False

    def watch(self, slices: int) -> None:
        """The next backward is the attempt's last."""
        if self._slices or (slices > 1) in self._habits.unsteady:
            return
        self._slices = slices
        with torch._C.DisableTorchFunction(), torch.enable_grad():
            self._nodes = [torch.autograd.graph.get_gradient_edge(p).node for p in self._parameters]
        for index, node in enumerate(self._nodes):
            self._hooks.append(node.register_hook(partial(self._take_gradient, index)))

    def _is_unchanged(self, index: int) -> bool:
        grad, (seen, version) = self._parameters[index].grad, self._versions[index]
        return grad is not None and grad is seen() and grad._version == version

    def _take_gradient(self, index: int, *_: object) -> None:
        if (grad := self._parameters[index].grad) is None:
            return
        self._is_unsteady |= index in self._versions
        self._send_delivered()
        self._versions[index], self._newest = (TensorWeakRef(grad), grad._version), index
        if not self._has_voted and self._slices == self._habits.steady_slices:
            self._planned = self._planned or self._buckets.begin_sum(self._parameters)
            if self._is_ready(self._planned):
                with self._sending():
                    self._vote()

    def _send_delivered(self) -> None:
        """Only when a gradient's node has finished does it show who else holds that memory."""
        newest, self._newest = self._newest, None
        grad = None if newest is None else self._parameters[newest].grad
        if grad is not None and grad.layout == torch.strided:
            self._is_unsteady |= not has_storage_to_itself(grad)
        if self._round is not None and self._is_ready(self._round):
            with self._sending():
                while self._round is not None and self._is_ready(self._round):
                    self._send(self._round, is_blank=self._is_unsteady)

    def _is_ready(self, under_way: Round) -> bool:
        return all(map(self._versions.__contains__, reversed(under_way.next_members)))

    def end_backward(self) -> None:
        if self._nodes:
            with torch._C.DisableTorchFunction():
                self._send_delivered()
                for grad in self._dense_gradients():
                    _seal(grad)

    def _dense_gradients(self) -> list[torch.Tensor]:
        return [grad for grad in map(self._gradient_to_send, self._versions) if grad is not None]

    def _vote(self) -> None:
        self._has_voted = True
        will_all_come = all(map(torch._C._will_engine_execute_node, self._nodes))
        if self._sync_points.agree_to_overlap(will_all_come):
            self._round, self.has_round, self._is_round_current = self._planned, True, True

    def _gradient_to_send(self, index: int) -> torch.Tensor | None:
        """Writing to `data` leaves the version as it is, so that only others' changes show."""
        parameter = self._parameters[index]
        grad = parameter.grad
        if grad is None or grad.layout != torch.strided or grad.dtype != parameter.dtype:
            return None
        return None if self._buckets.needs_laying_out(grad, parameter) else grad.data

    def _send(self, under_way: Round, is_blank: bool = False) -> None:
        found = [] if is_blank else map(self._gradient_to_send, under_way.next_members)
        members = [grad for grad in found if grad is not None]
        is_whole = len(members) == len(under_way.next_members)
        self._is_round_current &= is_whole
        try:
            under_way.send(members if is_whole else None)
        except Exception as error:
            self._round = None
            reason = f"the gradients' sum has failed: {summarise(error).decode(errors='replace')}"
            raise self._sync_points.fail(reason, undoable=True) from None
        if under_way.is_done:
            self._round = None

    @contextmanager
    def _sending(self) -> Iterator[None]:
        with self._updater.held_interruptions, keeping(lambda _, run: run()):
            yield

    @contextmanager
    def around_pass(self) -> Iterator[None]:
        try:
            with replacing(self._sync_points, before_ballot=self._yield_to_ballot):
                yield
        finally:
            if self._nodes:
                with self._sending():
                    self._stop_watching()

    def _yield_to_ballot(self) -> None:
        """Code in backward talks to the ranks, and one that had a fault is waiting in the round."""
        if self._round is not None:
            self._is_unsteady = True
            with self._sending():
                self._send_blanks()

    def _send_blanks(self) -> None:
        while self._round is not None:
            self._send(self._round, is_blank=True)

    def _stop_watching(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._hooks, self._nodes = [], []
        self._send_blanks()

    def judge(self) -> tuple[int, bool]:
        """After the last slice. Gives their number if the attempt was steady and else 0, and
        whether this rank has spoiled a round."""
        intact = sum(map(_break_seal, self._dense_gradients()))
        if len(self._versions) < len(self._parameters):
            return 0, self.has_round
        has_edit = not all(map(self._is_unchanged, self._versions))
        if self._is_unsteady or has_edit or intact < len(self._versions):
            self._habits.unsteady.add(self._slices > 1)
            return 0, self.has_round
        return self._slices, self.has_round and not self._is_round_current
