"""Slicing a loss that is any formula over totals, in two passes.

The first pass collects each total over all slices, and keeps no activations. In the second, each
slice gets the whole batch's totals in place of its own, and so computes the whole batch's loss. Its
gradient flows through its own part of each total. That loss is weighted by the slice's share of the
samples, so that a penalty on the weights counts once, and its part of each total is weighted up to
make good for that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._data.blank import blank
from .._remedies.block_call import NAME as RECOMPUTE
from .._remedies.failure import RemedyFailed
from .._remedies.saved_tensors import CAN_STACK_HOOKS, hooks_in_force
from .figures import MEANS, Figures, differ
from .finding import Doubt
from .passes import Work
from .places import spell_path
from .stage import Outcome, Stage
from .totals import Kind
from .watch import Key, Reading, Role, Sites

_EXTREMES = {Kind.MAX: torch.maximum, Kind.MIN: torch.minimum}


def _reject(key: Key, problem: str) -> Doubt:
    return Doubt(f"{spell_path(key[0])} {problem}", rejects_method=True)


def _refuse_second_forward(key: Key) -> None:
    """Backward would run this line again, and get the slice's own total."""
    hooks = hooks_in_force() if CAN_STACK_HOOKS else None
    home = getattr(hooks and hooks[0], "__module__", "")
    if home.endswith("block_call"):
        raise RemedyFailed(RECOMPUTE, f"a block adds samples up, in {spell_path(key[0])}")
    # Forward-mode gradients are off within an autograd.Function, such as a reentrant checkpoint.
    is_in_function = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    if home == "torch.utils.checkpoint" or is_in_function:
        raise _reject(key, "adds samples up within a checkpoint or an autograd.Function")


class Totals:
    """Those of a whole batch. `earlier` are from a pass in which nothing was put in their place.

    With `keeps_graph`, a slice that has no part in a total still runs backward through it."""

    def __init__(
        self,
        sites: Sites,
        slices: Sequence[Outcome],
        earlier: "Totals | None",
        is_differentiated: bool = True,
        keeps_graph: bool = False,
    ) -> None:
        self._keeps_graph = keeps_graph
        self._is_differentiated = is_differentiated
        self._sites = sites
        self._own = [outcome.watch.readings for outcome in slices]
        self._values: dict[Key, Tensor] = {}
        self._counts: dict[Key, float] = {}
        for readings in self._own:
            for key, reading in readings.items():
                self._add(key, reading)
        if earlier is not None:
            self._own = earlier._own
            self._counts.update({k: n for k, n in earlier._counts.items() if k[1] is not Kind.MEAN})
        self.keys = self._values.keys()

    def _add(self, key: Key, reading: Reading) -> None:
        kind, count, value = key[1], float(reading.reduction.divisor), reading.value
        if reading.role is Role.INVERSE_COUNT:
            count = 1 / count if count else 0.0
        self._counts[key] = self._counts.get(key, 0) + count
        if value is None:
            return
        if value.is_floating_point() and value.element_size() < 4:
            value = value.float()
        if kind in MEANS:
            value = value * count if count else torch.zeros_like(value)
        if key in self._values and self._values[key].shape != value.shape:
            raise _reject(key, "has another shape in each slice")
        combine = _EXTREMES.get(kind, torch.add)
        self._values[key] = combine(self._values[key], value) if key in self._values else value

    def _check_place(self, key: Key) -> None:
        if self._is_differentiated:
            _refuse_second_forward(key)

    def _is_derived(self, index: int, key: Key, reading: Reading) -> bool:
        """Whether a divisor has changed, now that the totals before it are the whole batch's."""
        own = self._own[index].get(key)
        if own is not None and own.reduction.divisor != reading.reduction.divisor:
            self._sites.derived.add(key)
        return key in self._sites.derived

    def substitute(self, index: int, share: float, key: Key, reading: Reading, out: Any) -> Any:
        kind, count = key[1], float(reading.reduction.divisor)
        if kind is Kind.OPERAND:
            is_right = reading.role is Role.CONSTANT or self._is_derived(index, key, reading)
            if is_right or not self._counts.get(key):
                return out
            self._check_place(key)
            return self._counts[key] ** (1 if reading.role is Role.COUNT else -1)
        if key not in self._values:
            return out
        self._check_place(key)
        value, part = self._values[key], 1.0
        if value.shape != out.shape:
            raise _reject(key, "has another shape in each pass")
        if kind in MEANS:
            is_right = kind is Kind.QUOTIENT and self._is_derived(index, key, reading)
            total = count if is_right else self._counts[key]
            if total == 0:
                return out
            value, part = value / total, count / total
        value = value.to(out.dtype, copy=True)
        if out.requires_grad and part == 0 and self._keeps_graph:
            return value + blank(out)
        if not out.requires_grad or part == 0:
            return value
        own = (out - out.detach()) * (part / share)
        return value + (own * (out == value) if kind in _EXTREMES else own)


def gather(stage: Stage, rounds: int) -> Work[tuple[Totals, list[Outcome]]]:
    """A second round serves totals over values that depend on other totals."""
    totals: Totals | None = None
    for _ in range(rounds):
        slices = []
        with stage.program.rollback.aside(stage.program.inventory) as undo:
            for index, share in enumerate(stage.shares):
                substitute = None if totals is None else partial(totals.substitute, index, share)
                slices.append((yield from stage.gather(index, substitute)))
                undo()
        totals = Totals(stage.finding.sites, slices, totals, keeps_graph=stage.program.in_lockstep)
    assert totals is not None
    return totals, slices


@dataclass(frozen=True)
class TwoPasses:
    """A method."""

    rounds: int = 1
    runs_in_one_pass = False
    effort = 1

    def run(self, stage: Stage) -> Work[None]:
        totals, gathered = yield from gather(stage, self.rounds)
        shares, outcomes = stage.whole_shares(), []
        # A total that has not been found may hide in a term that weighs too little to show.
        has_slopes = stage.is_trial and not (
            stage.finding.formula.nested or stage.program.evaluates
        )
        decide = partial(_note_slopes, stage) if has_slopes else None
        for index, share in enumerate(stage.shares):
            substitute = partial(totals.substitute, index, share)
            outcome = yield from stage.run(index, shares, decide, share, substitute)
            _compare(totals, gathered[index], outcome, stage.finding.tolerance)
            outcomes.append(outcome)
        # A slice that has passed over a term lacks it in its loss.
        terms = {key for each in gathered for key, f in each.figures.items() if f.has_graph}
        complete = [each for each in outcomes if each.figures.keys() >= terms]
        if not complete:
            raise _reject(next(iter(terms)), "is in other slices than another term")
        if len(complete) < len(outcomes):
            stage.loss.terms = complete[0].terms


def _note_slopes(stage: Stage, index: int, figures: Figures) -> float:
    share = stage.shares[index]
    for key, figure in figures.items():
        if figure.slope is not None and figure.role is Role.TOTAL and key[1] not in _EXTREMES:
            stage.slopes.setdefault(key, []).append((figure.slope * share, figure.tilt))
    return share


def _compare(totals: Totals, gathered: Outcome, final: Outcome, tolerance: float) -> None:
    for key, figure in final.figures.items():
        # A test such as `mask.sum() == mask.numel()` fails now, and leads to other tests.
        if key not in totals.keys and not figure.has_graph:
            continue
        before = gathered.figures.get(key)
        total = 0.0 if before is None else before.total
        if key[1] is not Kind.OPERAND and differ(total, figure.total, tolerance, figure.magnitude):
            raise _reject(key, "depends on a total over the other samples")
