"""One prediction step, in slices."""

from collections.abc import Callable
from typing import Any

from .. import GaveUp, Tuner
from ._micro_batch import MicroBatch

# The loss, the logits and the labels.
Predicted = tuple[Any, Any, Any]


def predict_in_slices(
    tuner: Tuner, batch: MicroBatch, predict: Callable[[Any], Predicted], **arguments: Any
) -> Predicted:
    """A batch that fits is not joined, so its outputs may be anything."""
    attempts = tuner.attempts(
        batch.marked, mode="map", output_device=None, reorders=True, **arguments
    )
    for part in attempts:
        with part:
            whole = None
            predicted = predict(batch.unmark(part.batch))
            if part.is_trial or part.slices > 1:
                part.report(predicted[0], predicted[1:])
            else:
                whole = predicted
            del predicted
    result = attempts.result
    if result.skipped:
        raise GaveUp("the policy skipped a batch, but an evaluation needs every sample")
    return whole or (result.loss, result.outputs[0], result.outputs[1])
