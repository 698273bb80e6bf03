"""The micro-batches of one update, as one batch of the tuner's.

A slice is the same rows of every micro-batch, one micro-batch after the other. So a slice size is
the number of samples in a forward pass, and the only slice is the stock Trainer's own loop.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import Result, Tuner
from ..integration import replacing
from ._weights import Weights

# The micro-batch's index, the first row, the number of rows, and their inputs.
Piece = tuple[int, int, int, Any]


class Window:
    """`train` runs forward and backward on inputs, and gives the loss.

    Attributes:
        losses: By micro-batch, after a step that was not skipped.
    """

    def __init__(
        self, weights: Sequence[Weights], train: Callable[[Any], torch.Tensor], accelerator: Any
    ) -> None:
        self._weights = weights
        self._train = train
        self._accelerator = accelerator
        self._batches = [each.batch for each in weights]
        self._rows = max(batch.samples for batch in self._batches)
        self.losses: dict[int, torch.Tensor] = {}

    def step(self, tuner: Tuner) -> Result:
        attempts = tuner.attempts(
            [batch.inputs for batch in self._batches],
            reduction="sum",
            split=self._split,
            samples=self._rows,
            size=max(batch.size for batch in self._batches),
        )
        for part in attempts:
            with part:
                self._run_slice(part.batch)
                part.report()
        return attempts.result

    def _split(self, _inputs: object, first: int, count: int) -> list[Piece]:
        pieces = []
        for index, batch in enumerate(self._batches):
            start, end = (row * batch.samples // self._rows for row in (first, first + count))
            if end > start:
                pieces.append((index, start, end - start, batch.cut(start, end - start)))
        return pieces

    def _run_slice(self, pieces: list[Piece]) -> None:
        for index, first, count, inputs in pieces:
            if count == self._batches[index].samples:
                loss = self._train(inputs)
            else:
                with self._weights[index].weighing(first, count) as share:
                    loss = self._train_at(share, inputs)
            self.losses[index] = loss if first == 0 else self.losses[index] + loss

    def _train_at(self, share: float, inputs: Any) -> torch.Tensor:
        backward = self._accelerator.backward

        def weighted_backward(loss: torch.Tensor, **keywords: Any) -> None:
            # Without a share, its mean is 0 / 0, which a factor of 0 would not cancel.
            if share > 0:
                backward(weigh(loss, share), **keywords)

        with replacing(self._accelerator, backward=weighted_backward):
            return weigh(self._train(inputs), share)


def weigh(loss: torch.Tensor, share: float) -> torch.Tensor:
    wide = loss.float() if loss.element_size() < 4 else loss
    return wide * share if share > 0 else torch.zeros_like(wide)
