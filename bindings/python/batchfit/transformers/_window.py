"""The micro-batches of one update, as one step of the tuner's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import MicroBatches, Part, Result, Tuner
from ..integration import replacing
from ._micro_batch import MicroBatch
from ._parts import Parts

Train = Callable[[Any], torch.Tensor]
"""Runs forward and backward on inputs, and gives the loss."""


class Window:
    def __init__(self, batches: Sequence[tuple[MicroBatch, Train]], accelerator: Any) -> None:
        self._batches = batches
        self._accelerator = accelerator

    def step(self, tuner: Tuner, parts: Parts, **arguments: Any) -> Result:
        marked = MicroBatches([each.marked for each, _ in self._batches])
        return parts.run(tuner.attempts(marked, **arguments), self._run)

    def _run(self, part: Part) -> None:
        batch, train = self._batches[part.micro_batch]
        inputs = batch.unmark(part.batch)
        if part.is_weighed:
            self._train_weighed(part, train, inputs)
        else:
            part.report(train(inputs))

    def _train_weighed(self, part: Part, train: Train, inputs: Any) -> None:
        backward = self._accelerator.backward
        calls: list[bool] = []

        def weighed_backward(loss: torch.Tensor, **keywords: Any) -> None:
            if calls:
                raise RuntimeError("training_step runs backward more than once")
            calls.append(True)
            if (objective := part.weigh(loss)) is not None:
                backward(objective, **keywords)

        with replacing(self._accelerator, backward=weighed_backward):
            loss = train(inputs)
        if not calls:
            part.report(loss)
