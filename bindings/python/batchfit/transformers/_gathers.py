"""What a trainer's step gathers from other ranks, as TRL's do for the figures that they log.

Each rank runs its own number of slices, so only a micro-batch's last run talks to the others. It
sends what the whole micro-batch would have. The answers are kept, so that a retry does not ask
again. All earlier runs get made-up answers, and what they log is thrown away.

In the check's slices the made-up answer is all ones, and elsewhere this rank's own value for every
rank. So a loss that depends on an answer is found not to be exact in slices."""

import itertools
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import recursively_apply
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .. import Part
from ..integration import Settled, replacing
from . import _refusals
from ._additivity import Additivity

Exchange = Callable[[bytes], list[bytes]]

_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.sum,
    "mean": torch.sum,
    "max": torch.amax,
}


def _find_site() -> Hashable:
    frame: Any = sys._getframe()
    while frame.f_globals.get("__name__", "").startswith(("batchfit.", "accelerate.")):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _pack(value: Tensor) -> bytes:
    """A pickled tensor takes 400 bytes more."""
    return pickle.dumps((value.shape[1:], value.flatten().view(torch.uint8).numpy().tobytes()))


def _unpack(packed: bytes, dtype: torch.dtype) -> Tensor:
    shape, data = pickle.loads(packed)
    if not data:
        return torch.empty(0, *shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).view(-1, *shape)


def _amounts_of(key: Hashable, value: Tensor) -> dict[Hashable, float]:
    amounts: dict[Hashable, float] = {(key, "rows"): len(value)}
    if value.numel() == 1 and not value.is_floating_point():
        amounts[key, "count"] = int(value)
    return amounts


class Gathers:
    """For one trainer.

    Attributes:
        are_used: Whether its steps have gathered anything.
    """

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self._additivity = Additivity()
        self.are_used = False

    def begin_call(self, exchange: Exchange) -> None:
        self._exchange = exchange
        self._answers: dict[tuple[int, int], list[bytes]] = {}
        self._slices: list[dict[Hashable, Tensor]] = []

    @contextmanager
    def answering(self, part: Part) -> Iterator[None]:
        sent: dict[Hashable, Tensor] = {}
        turns: Counter[Hashable] = Counter()
        numbers = itertools.count()

        def answer(tensor: Tensor) -> Tensor:
            site = _find_site()
            turns[site] += 1
            self.are_used = True
            with torch._C.DisableTorchFunction():
                own = sent[site, turns[site]] = torch.atleast_1d(tensor.detach()).to(
                    "cpu", copy=True
                )
                found = self._answer(part, (site, turns[site]), next(numbers), own)
                found = found.to(tensor.device)
                return (
                    found if part.is_last_run and not part.is_trial else found.as_subclass(Settled)
                )

        def reduce(tensor: Tensor, reduction: str) -> Tensor:
            if reduction not in _REDUCTIONS:
                return tensor.clone()
            total = _REDUCTIONS[reduction](answer(tensor[None]), 0).to(tensor.dtype)
            return total / self._accelerator.num_processes if reduction == "mean" else total

        def gather_for_metrics(input_data: Any, use_gather_object: bool = False) -> Any:
            if use_gather_object or not all(map(torch.is_tensor, tree_leaves(input_data))):
                _refusals.refuse_collective()
            return type(self._accelerator).gather_for_metrics(self._accelerator, input_data)

        with replacing(
            self._accelerator,
            gather=lambda tensor: recursively_apply(answer, tensor, error_on_other_type=True),
            reduce=lambda tensor, reduction="sum", scale=1.0: recursively_apply(
                reduce, tensor, reduction, error_on_other_type=True
            ),
            gather_for_metrics=gather_for_metrics,
            pad_across_processes=_refusals.refuse_collective,
        ):
            yield
        self._keep(part, sent)

    def _keep(self, part: Part, sent: dict[Hashable, Tensor]) -> None:
        if sent:
            part.ask_for_recap()
        if part.has_own_totals:
            self._slices[part.index :] = [sent]
        elif part.is_trial and not part.is_recap:
            with torch._C.DisableTorchFunction():
                amounts = [_amounts_of(key, value).items() for key, value in sent.items()]
            self._additivity.see_trial(part, dict(itertools.chain(*amounts)))

    def _answer(self, part: Part, key: Hashable, number: int, own: Tensor) -> Tensor:
        if not part.is_last_run:
            is_probe = part.is_trial and part.slices > 1
            return torch.cat(
                [torch.ones_like(own) if is_probe else own] * self._accelerator.num_processes
            )
        if (part.micro_batch, number) not in self._answers:
            packed = _pack(self._find_whole(part, key, own))
            self._answers[part.micro_batch, number] = self._exchange(packed)
        answers = self._answers[part.micro_batch, number]
        return torch.cat([_unpack(each, own.dtype) for each in answers])

    def _find_whole(self, part: Part, key: Hashable, own: Tensor) -> Tensor:
        """A recap has the whole's totals, but only its own rows and what it counts by shapes."""
        before = self._slices if part.is_recap else [*self._slices[: part.index], {key: own}]
        values = [each[key] for each in before if key in each]
        if len(values) < 2:
            return own
        if self._additivity.holds((key, "rows"), map(len, values)):
            return torch.cat(values)
        if self._additivity.holds((key, "count")):
            return torch.stack(values).sum(0, dtype=own.dtype)
        return own
