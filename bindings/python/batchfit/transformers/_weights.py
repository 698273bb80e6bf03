"""Weighing the slices of one micro-batch."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ._micro_batch import MicroBatch
from ._probe import LossFn, Reading
from ._shares import Rules, refuse_to_slice, share_of
from ._watch import Watch, fit_divisors

GivenShare = Callable[[Any, Any], float | None]


class Losses:
    """The rules of each loss that a trainer has met. Other inputs may mean another loss."""

    def __init__(self) -> None:
        self._rules: dict[tuple[object, ...], Rules] = {}

    def rules_for(self, job: str, inputs: Any, items: Any) -> Rules:
        names = frozenset(inputs) if isinstance(inputs, Mapping) else None
        key = (job, names, items is None)
        if key not in self._rules:
            self._rules[key] = Rules(is_memory_short=job != "train")
        return self._rules[key]


def _find_heads(model: nn.Module) -> list[nn.Module]:
    """The module that computes the loss, and the wrappers around it."""
    heads = [model]
    while not isinstance(heads[-1], PreTrainedModel):
        children = dict(heads[-1].named_children())
        inner = ["module", "_orig_mod"]
        if hasattr(heads[-1], "peft_config"):
            inner += ["base_model", "model"]
        name = next((name for name in inner if name in children), None)
        if name is None:
            break
        heads.append(children[name])
    return heads


class Weights:
    """It costs nothing unless the micro-batch is cut. `loss_fn` is None if it cannot be had."""

    def __init__(
        self,
        batch: MicroBatch,
        model: nn.Module,
        loss_fn: LossFn | None,
        items: Any,
        rules: Rules,
        given_share: GivenShare,
    ) -> None:
        self.batch = batch
        self._model = model
        self._loss_fn = loss_fn
        self._items = items
        self._rules = rules
        self._given_share = given_share
        self._is_settled = False
        self._counts: torch.Tensor | None = None
        self._seen: dict[int, tuple[float, list[float]]] = {}

    @cached_property
    def _is_compiled(self) -> bool:
        return any(
            "_orig_mod" in module._modules or module._compiled_call_impl is not None
            for module in self._model.modules()
        )

    def _read(self, first: int, count: int) -> Reading:
        assert self._loss_fn is not None
        inputs = self.batch.copy(first, count)
        return Reading(self._model, _find_heads(self._model), self._loss_fn, inputs, self._items)

    def _measure_share(self, first: int, count: int) -> float:
        if self._loss_fn is None:
            refuse_to_slice("the loss of an overridden training_step cannot be measured")
        if not self._is_settled:
            self._counts = self._rules.settle(self.batch, count, self._read)
            self._is_settled = True
        return share_of(self._counts, first, count)

    @contextmanager
    def weighing(self, first: int, count: int) -> Iterator[float]:
        """Goes around a slice's pass, and gives its share.

        A measurement saw a few samples. So after the last slice, the shares are checked against
        the divisors that the cross-entropies really had.
        """
        whole = self.batch.cut(0, self.batch.samples)
        if (given := self._given_share(self.batch.cut(first, count), whole)) is not None:
            yield float(given)
            return
        share = self._measure_share(first, count)
        watch = Watch()
        # Watching would make a compiled model compile anew, in pieces.
        with nullcontext() if self._is_compiled else watch:
            yield share
        self._seen = {start: seen for start, seen in self._seen.items() if start < first}
        self._seen[first] = share, watch.divisors
        if first + count == self.batch.samples and self._rules.has_steady_terms:
            shares, divisors = zip(*self._seen.values(), strict=True)
            if not fit_divisors(shares, divisors):
                refuse_to_slice("a cross-entropy in its loss has other divisors than were measured")
