"""One prediction step, in slices."""

from collections.abc import Callable
from typing import Any

import torch

from .. import GaveUp, Part, Tuner
from ._weights import Weights
from ._window import weigh

# The loss, the logits and the labels.
Predicted = tuple[Any, Any, Any]
Pad = Callable[[torch.Tensor, int], torch.Tensor]


def _join_tokens(slices: list[torch.Tensor], pad: Pad) -> torch.Tensor:
    """Each slice stops generating when its own samples have ended."""
    longest = max(tokens.shape[-1] for tokens in slices)
    return torch.cat([t if t.shape[-1] == longest else pad(t, longest) for t in slices])


class Prediction:
    """With `pad` it generates. A batch that fits is not joined, so its outputs may be anything."""

    def __init__(
        self, weights: Weights, has_loss: bool, predict: Callable[[Any], Predicted], pad: Pad | None
    ) -> None:
        self._weights = weights
        self._batch = weights.batch
        self._has_loss = has_loss
        self._predict = predict
        self._pad = pad
        self._tokens: list[torch.Tensor] = []
        self._all_tokens: torch.Tensor | None = None

    def run(self, tuner: Tuner) -> Predicted:
        batch = self._batch
        attempts = tuner.attempts(
            batch.inputs,
            mode="map",
            reduction="sum",
            output_device=None,
            split=lambda _, first, count: batch.cut(first, count),
            samples=batch.samples,
            size=batch.size,
            name="eval" if self._pad is None else "generate",
        )
        for part in attempts:
            with part:
                whole = None
                if part.slices == 1:
                    whole = self._predict(part.batch)
                else:
                    self._report(part)
        result = attempts.result
        if result.skipped:
            raise GaveUp("the policy skipped a batch, but an evaluation needs every sample")
        if whole is not None:
            return whole
        logits, labels = result.outputs
        return result.loss, logits if self._all_tokens is None else self._all_tokens, labels

    def _report(self, part: Part) -> None:
        if self._has_loss:
            with self._weights.weighing(part.first, part.count) as share:
                loss, logits, labels = self._predict(part.batch)
            loss = None if loss is None else weigh(loss, share)
        else:
            loss, logits, labels = self._predict(part.batch)
        if self._pad is not None and logits is not None:
            self._tokens[part.index :], logits = [logits], None
            if part.index == part.slices - 1:
                self._all_tokens = _join_tokens(self._tokens, self._pad)
        part.report(loss, (logits, labels))
