"""Validation, test and predict steps."""

from typing import Any

import torch

from .. import GaveUp, Part
from ._steps import Steps, loss_in


def evaluate(steps: Steps, step: str, batch: Any, *arguments: Any) -> Any:
    """Stands in for the strategy's method named `step`."""
    wants_gradients = torch.is_grad_enabled()

    def run_slice(part: Part) -> None:
        with steps.slice(step, part) as current, torch.set_grad_enabled(wants_gradients):
            returned = steps.run(step, part.batch, *arguments)
            if step != "predict_step" and (loss := loss_in(returned)) is not None:
                current.loss = loss.detach()
        logged = {entry.name: entry.value for entry in current.entries if entry.is_formula}
        part.report((logged or None) if current.loss is None else current.loss, {step: returned})

    with steps.call(keeps_slices=True):
        cutting = steps.settings.cutting(batch) | steps.settings.trimming()
        if step != "predict_step":
            cutting.update(weight=steps.settings.weight, reduction=steps.settings.reduction)
        attempts = steps.tuner.attempts(batch, mode="map", output_device=None, name=step, **cutting)
        for part in attempts:
            with part:
                run_slice(part)
        result = attempts.result
        if result.skipped:
            steps.undo()
        steps.take_loss(result.loss)
        steps.take_values(result.losses if result.exact else {})
    if result.skipped and steps.trainer.world_size > 1:
        raise GaveUp(
            f"the policy skipped a batch of {step}, and one rank cannot skip it: the others would "
            "wait for what it logs"
        )
    returned = None if result.skipped else result.outputs[step]
    if steps.loss is None or len(steps.slices) == 1:
        return returned
    if isinstance(returned, dict):
        returned["loss"] = steps.loss
    return steps.loss if isinstance(returned, torch.Tensor) else returned
