"""One prediction step, in slices."""

from collections.abc import Callable
from typing import Any

from .. import GaveUp, Part, Tuner
from ._micro_batch import MicroBatch
from ._parts import Parts

# The loss, the logits and the labels.
Predicted = tuple[Any, Any, Any]


def predict_in_slices(
    tuner: Tuner,
    parts: Parts,
    batch: MicroBatch,
    predict: Callable[[Any], Predicted],
    **arguments: Any,
) -> Predicted:
    """A batch that fits is not joined, so its outputs may be anything."""
    whole: list[Predicted] = []

    def run(part: Part) -> None:
        whole.clear()
        predicted = predict(batch.unmark(part.batch))
        if part.is_trial or part.slices > 1:
            part.report(predicted[0], predicted[1:])
        else:
            whole.append(predicted)

    attempts = tuner.attempts(batch.marked, mode="map", output_device=None, **arguments)
    result = parts.run(attempts, run)
    if result.skipped:
        raise GaveUp("the policy skipped a batch, but an evaluation needs every sample")
    return whole[0] if whole else (result.loss, result.outputs[0], result.outputs[1])


class Agreement:
    """Ranks that went on would wait in their next gather for one that has given up."""

    def __init__(self, tuner: Tuner) -> None:
        self._tuner = tuner
        self._is_known = False

    def exchange(self, message: bytes) -> list[bytes]:
        """An empty message says that its rank has given up."""
        messages = self._tuner.exchange(message)
        if message and b"" in messages:
            self._is_known = True
            raise GaveUp(f"rank {messages.index(b'')} gave up on a batch of the evaluation")
        return messages

    def run(self, predict: Callable[[], Predicted]) -> Predicted:
        try:
            predicted = predict()
        except GaveUp:
            if not self._is_known:
                self.exchange(b"")
            raise
        self.exchange(b"done")
        return predicted
