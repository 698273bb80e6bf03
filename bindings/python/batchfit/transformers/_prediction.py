"""One prediction step, in slices."""

from collections.abc import Callable
from typing import Any

import torch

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


def agree_on(accelerator: Any, predict: Callable[[], Predicted]) -> Predicted:
    """Ranks that went on would wait in their next gather for one that has given up."""
    # There may be no memory for it later.
    has_given_up = torch.zeros(1, device=accelerator.device)
    try:
        predicted = predict()
    except GaveUp:
        accelerator.gather(has_given_up.fill_(1))
        raise
    if ranks := accelerator.gather(has_given_up).nonzero().flatten().tolist():
        raise GaveUp(f"rank {ranks[0]} gave up on a batch of the evaluation")
    return predicted
