"""Comparing what two slices have left with what their samples leave together."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._rollback.attributes import Cell
from .bench import Run
from .distance import Sketch, distance, norm
from .figures import Figures, differ
from .places import spell_path
from .state import FLOWS, CellId, Value, id_of
from .totals import Kind


class Miss(NamedTuple):
    reason: str
    cell: Cell | None = None


class Reference(NamedTuple):
    """Of the samples together."""

    loss: float
    figures: Figures
    gradient: list[Sketch]
    outputs: list[Sketch]
    ends: dict[CellId, Value]
    tolerance: float

    def learn_rules(self, run: Run) -> bool:
        """Tells whether some state now flows, so that the slices must run again."""
        rules = run.merger.narrow(run.finding.rules, self.ends, self.tolerance)
        run.finding.rules.update(rules)
        return FLOWS in rules.values()

    def compare_state(
        self,
        run: Run,
        starts: Sequence[Value],
        matters: Callable[[Cell], bool],
        drifting: list[Cell],
    ) -> Miss | None:
        """`matters` tells whether a cell that flows must end as the whole leaves it. Others that
        do not are added to `drifting`."""
        finding = run.finding
        if not run.is_in_one_pass and (cell := run.merger.merge(finding.rules, self.tolerance)):
            return Miss("its slices disagree on", cell)
        for cell, start in zip(finding.cells.values(), starts, strict=True):
            flows = finding.rules.get(id_of(cell)) == FLOWS and not run.is_in_one_pass
            wanted, found = self.ends[id_of(cell)], Value(cell, start)
            is_right = wanted.is_same(found) or wanted.is_near(found.values, start, self.tolerance)
            if not is_right and wanted.values is not None:
                if matters(cell) or not flows:
                    return Miss("slices leave another value in", cell)
                drifting.append(cell)
        return None

    def compare_totals(self, run: Run) -> Miss | None:
        """However little a term weighs now, it must add up and have the right slope."""
        for key, expected in self.figures.items():
            if expected.slope is None or key[1] is Kind.OPERAND or key not in run.slopes:
                continue
            total = sum(each.figures[key].total for each in run.outcomes if key in each.figures)
            if differ(total, expected.total, self.tolerance, expected.magnitude):
                return Miss(f"samples meet before {spell_path(key[0])}")
            rounding = 4 * expected.tolerance if run.finding.formula.is_linear else self.tolerance
            if any(
                differ(slope, expected.slope, rounding) or differ(tilt, expected.tilt, rounding, 1)
                for slope, tilt in run.slopes[key]
            ):
                return Miss(f"the slices' weights are wrong for {spell_path(key[0])}")
        return None

    def compare_results(self, run: Run) -> tuple[Miss | None, float]:
        """With the relative error: of the gradient if there is one, and else of the loss."""
        scales = [abs(float(term)) for each in run.outcomes for term in each.terms.values()]
        scales += [f.magnitude * (f.slope or 0) for f in self.figures.values()]
        scale = max([abs(self.loss), *filter(math.isfinite, scales)]) or 1
        error = loss_error = abs(run.total_loss() - self.loss) / scale
        # A loss scale may have overflowed.
        if run.has_gradient and math.isfinite(norm(self.gradient)):
            error = distance(self.gradient, run.gradient, run.gradient_scale)
            if error > self.tolerance:
                return Miss("slices give another gradient"), error
        outputs_differ = distance(self.outputs, run.sketch_outputs()) > self.tolerance
        if outputs_differ and math.isfinite(norm(self.outputs)):
            return Miss("slices give other outputs"), error
        return None if loss_error <= self.tolerance else Miss("slices give another loss"), error
