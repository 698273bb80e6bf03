"""Validation, test and predict steps."""

from typing import Any

import torch

from .._errors import GaveUp
from ._steps import Steps, loss_in


def evaluate(steps: Steps, step: str, batch: Any, *arguments: Any) -> Any:
    """Stands in for the strategy's method named `step`."""
    wants_gradients = torch.is_grad_enabled()

    def run_slice(data: Any) -> Any:
        with steps.slice(step, data) as current, torch.set_grad_enabled(wants_gradients):
            returned = steps.run(step, data, *arguments)
            if step != "predict_step" and (loss := loss_in(returned)) is not None:
                current.set_loss(loss)
        # The tuner's own None means a skip.
        return {step: returned}

    with steps.call(keeps_slices=True):
        cutting = steps.settings.cutting(batch)
        joined = steps.tuner.map(run_slice, batch, output_device=None, name=step, **cutting)
        if joined is None:
            steps.undo()
    if joined is None and steps.trainer.world_size > 1:
        raise GaveUp(
            f"{step} fits in no slice, and one rank cannot skip it: the others would wait for "
            "what it logs"
        )
    returned = None if joined is None else joined[step]
    if steps.loss is None or len(steps.slices) == 1:
        return returned
    if isinstance(returned, dict):
        returned["loss"] = steps.loss
    return steps.loss if isinstance(returned, torch.Tensor) else returned
