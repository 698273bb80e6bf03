"""One prediction step, in slices."""

from collections.abc import Callable
from typing import Any

import torch

from .._data.outputs import Outputs
from .._errors import GaveUp
from .._tuner import Tuner
from ._weights import Weights
from ._window import weigh

# The loss, the logits and the labels.
Predicted = tuple[Any, Any, Any]
Pad = Callable[[torch.Tensor, int], torch.Tensor]


class Prediction:
    """It joins the slices itself, so that a batch that fits may have outputs of any shape."""

    def __init__(
        self, weights: Weights, has_loss: bool, predict: Callable[[Any], Predicted], pad: Pad | None
    ) -> None:
        self._weights = weights
        self._batch = weights.batch
        self._has_loss = has_loss
        self._predict = predict
        self._pad = pad
        self._parts: list[tuple[int, int, Predicted]] = []
        self._joined: Predicted | None = None

    def run(self, tuner: Tuner) -> Predicted:
        batch = self._batch
        try:
            tuner.map(
                self._run_slice,
                batch.inputs,
                split=lambda _, first, count: (first, count, batch.cut(first, count)),
                samples=batch.samples,
                size=batch.size,
                name="eval" if self._pad is None else "generate",
            )
        finally:
            self._parts.clear()
        if self._joined is None:
            raise GaveUp("the policy skipped a batch, but an evaluation needs every sample")
        return self._joined

    def _run_slice(self, piece: tuple[int, int, Any]) -> None:
        first, count, inputs = piece
        self._parts = [part for part in self._parts if part[0] < first]
        if count == self._batch.samples:
            self._joined = self._predict(inputs)
            return
        self._parts.append((first, count, self._predict_part(first, count, inputs)))
        if first + count == self._batch.samples:
            self._joined = self._join()

    def _predict_part(self, first: int, count: int, inputs: Any) -> Predicted:
        if not self._has_loss:
            return self._predict(inputs)
        with self._weights.weighing(first, count) as share:
            loss, logits, labels = self._predict(inputs)
        return None if loss is None else weigh(loss, share), logits, labels

    def _join(self) -> Predicted:
        losses, logits, labels = zip(*(predicted for _, _, predicted in self._parts), strict=True)
        if self._pad is not None and logits[0] is not None:
            # Each slice stops generating when its own samples have ended.
            longest = max(tokens.shape[-1] for tokens in logits)
            logits = tuple(t if t.shape[-1] == longest else self._pad(t, longest) for t in logits)
        outputs = Outputs()
        for index, (_, count, _) in enumerate(self._parts):
            outputs.put(index, count, (logits[index], labels[index]), is_only=True)
        all_logits, all_labels = outputs.join()
        return None if losses[0] is None else sum(losses), all_logits, all_labels
