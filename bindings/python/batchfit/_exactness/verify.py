"""Finding out whether slicing changes a gradient, and why."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.dropout import _DropoutNd

from .._data.batch import Batch
from .._data.loss import BatchLoss, Weight, unpack
from .._errors import BatchError
from .._inventory import Inventory
from .._results import Verdict
from .._rollback.gradients import gradients_set_aside
from .._rollback.rollback import Rollback
from .._step.jobs import Job
from .distance import Gradient, best_factors, distance, widen

_TOLERANCES = {2: 3e-2, 4: 1e-4, 8: 1e-9}
# A GPU may round float32 products to 10 bits.
_GPU_TOLERANCE = 3e-3

# The layers whose output shows that autocast has lowered the precision.
_CAST = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)

_RANDOM = (
    "randomness: two runs on the same batch differ, so slicing cannot be judged; turn off dropout "
    "and augmentation inside the function while you verify"
)
_BATCH_NORM = "BatchNorm normalises over the slice; freeze it, or accept this and raise min_slice"
_SUM = "the loss is a sum over samples; pass reduction='sum'"
_WEIGHT = (
    "the slices have the wrong weights; if the loss is a mean over tokens, boxes or class weights, "
    "pass their count as weight="
)
_COUPLED = (
    "the loss couples samples; use step_coupled. If it has terms with different counts instead, "
    "return them in a dict and give each a weight="
)


class VerifyJob(Job):
    """Each slice that fits is taken as a batch, and compared with two uneven parts of itself."""

    evaluates = True

    def __init__(
        self,
        inventory: Inventory,
        batch: Batch,
        rollback: Rollback,
        loss_fn: Callable[[Any], Any],
        weight: Weight,
        reduction: str,
    ) -> None:
        super().__init__(inventory, batch, rollback)
        self._loss_fn = loss_fn
        self._new_loss: Callable[[], BatchLoss] = lambda: BatchLoss(weight, reduction)
        self._least = self.min_slice
        self.min_slice *= 2
        if batch.samples < self.min_slice:
            raise BatchError(f"verify needs a batch of at least {self.min_slice} samples")
        self._leaves = [p for p in inventory.parameters if p.requires_grad]
        self._leaves += [t for t, *_ in batch.tensors if t.requires_grad and t.is_leaf]
        self._width = min((leaf.real.element_size() for leaf in self._leaves), default=4)
        self.verdicts: list[Verdict] = []

    def run_slice(self) -> None:
        # Dropout draws other masks for other slices, which is harmless but would hide all else.
        dropouts = [m for m in self.inventory.modules if isinstance(m, _DropoutNd) and m.training]
        hooks = [
            m.register_forward_hook(self._note_width)
            for m in self.inventory.modules
            if type(m) in _CAST
        ]
        try:
            for dropout in dropouts:
                dropout.training = False
            with gradients_set_aside(self._leaves):
                self.verdicts.append(self._judge(self.first, self.count))
        finally:
            for hook in hooks:
                hook.remove()
            for dropout in dropouts:
                dropout.training = True
        self.rollback.settle()
        self.rollback.restore()

    def _note_width(self, _module: object, _inputs: object, output: torch.Tensor) -> None:
        self._width = min(self._width, output.real.element_size())

    def _differentiate(self, cuts: list[tuple[int, int]]) -> list[Gradient]:
        """Each part's contribution, on the host and in double precision."""
        first, samples = cuts[0][0], sum(count for _, count in cuts)
        loss, parts = self._new_loss(), []
        for start, count in cuts:
            self.rollback.restore_all_but_random()
            for leaf in self._leaves:
                leaf.grad = None
            data = self.batch.cut(start, count)
            shares = loss.shares_of(data, lambda: self.batch.cut(first, samples))
            objective = loss.add(unpack(self._loss_fn(data))[0], shares, count / samples)
            if objective is not None:
                objective.backward()
            parts.append([widen(leaf) for leaf in self._leaves])
        loss.check()
        return parts

    def _judge(self, first: int, count: int) -> Verdict:
        head = max(count // 3, self._least)
        (whole,) = self._differentiate([(first, count)])
        parts = self._differentiate([(first, head), (first + head, count - head)])
        tolerance = _TOLERANCES.get(self._width, _TOLERANCES[2])
        if self._width == 4 and self.inventory.accelerators():
            tolerance = _GPU_TOLERANCE
        error = distance(whole, parts, [1, 1])
        if error <= tolerance:
            return Verdict(True, error, None)
        if not math.isfinite(error):
            return Verdict(False, math.inf, f"a gradient is not finite; it may be that {_WEIGHT}")
        if distance(whole, self._differentiate([(first, count)]), [1]) > tolerance:
            cause = _RANDOM
        elif self.inventory.batch_norms:
            cause = _BATCH_NORM
        elif distance(whole, parts, [count / head, count / (count - head)]) <= tolerance:
            cause = _SUM
        elif distance(whole, parts, best_factors(whole, parts)) <= tolerance:
            cause = _WEIGHT
        else:
            cause = _COUPLED
        return Verdict(False, error, cause)
