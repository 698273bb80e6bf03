"""Running a few samples whole and in two slices, with randomness held still, and comparing."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple, NoReturn

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves

from .._data.batch import Batch
from .._data.loss import WHOLLY, BatchLoss, Terms, objective_of, weigh
from .._data.outputs import Outputs
from .._remedies.eager import running_eagerly
from .._rollback.attributes import Cell
from .._rollback.graphs import next_node_number
from .distance import Sketch, add, distance, norm, sketch, tolerance_for
from .draws import Draws, ForeignGenerators
from .figures import Figures, differ
from .finding import Doubt, Finding, Program
from .passes import Pass, Work
from .places import Path, spell_path
from .sandbox import Sandbox
from .stage import Forgetting, Outcome, Span, Stage, entering
from .state import CellId, Merger, Rule, Value, id_of
from .survey import Survey
from .totals import Kind
from .traces import find_changes, take_fingerprints


class StepsOptimizer(RuntimeError):
    """The function updates weights by itself."""


def _refuse_step(*_: object) -> NoReturn:
    raise StepsOptimizer("an optimizer steps within the function or in a hook, once for each slice")


class Miss(NamedTuple):
    reason: str
    cell: Cell | None = None


class Trace(NamedTuple):
    """What one pass of a survey has left."""

    survey: Survey
    terms: dict[str, float]
    changed: list[Cell]
    written: dict[int, torch.Tensor]
    read: set[int]
    activation_bytes: int


class _Run(Stage):
    """The samples of a trial, whole or in its two slices."""

    is_trial = True

    def __init__(self, trial: "Trial", spans: Sequence[Span], has_gradient: bool) -> None:
        program = trial.program
        super().__init__(program, trial.finding, trial.batch, spans, BatchLoss(program.hints))
        self.loss.excuse()
        self._trial = trial
        self._has_gradient = has_gradient
        self.sandbox = Sandbox(trial.draws, program.inventory.parameters)
        self.merger = Merger(trial.finding.merged_cells(), self.shares)
        self.outputs = Outputs(None, program.pad_value, counts_rows=False)
        self.outcomes: list[Outcome] = []
        self.gradient: list[Sketch] = [[] for _ in trial.leaves]
        self.gradient_scale = 0.0
        self.is_in_one_pass = False

    def rescale(self, factor: float) -> None:
        self.gradient = add(self.gradient, [[] for _ in self.gradient], factor)
        self.gradient_scale *= factor
        self.loss.rescale(factor)

    def begin_piece(self, index: int) -> None:
        self._trial.draws.part = None if index < 0 else (index, self.shares[index])

    def _differentiates(self) -> bool:
        return self._has_gradient

    def _make_pass(
        self,
        index: int | None,
        take: Callable[[Terms, Any], torch.Tensor | None],
        contexts: list[AbstractContextManager[object]],
        counts: bool,
    ) -> Work[None]:
        self.is_in_one_pass = index is None or len(self.spans) == 1
        yield from self._trial.make_pass(
            None if self.is_in_one_pass else index, take, contexts, self.sandbox
        )

    def _keep_outputs(self, index: int | None, outputs: Any, counts: bool) -> None:
        # An evaluation's outputs come from slices in which no total is replaced.
        if counts and self.program.evaluates and len(self.outputs.counts) == len(self.spans):
            return
        count = self.samples if index is None else self.spans[index][1]
        self.outputs.put(index or 0, count, outputs, False)

    def _see(self, index: int | None, outcome: Outcome) -> None:
        self.outcomes.append(outcome)

    def _end_slice(self, index: int | None) -> Work[None]:
        if self._has_gradient:
            own = sketch(leaf.grad for leaf in self._trial.leaves)
            self.gradient = add(self.gradient, own)
            self.gradient_scale += norm(own) / 2
            self._trial.clear_gradients()
        if not self.is_in_one_pass:
            self.merger.end_slice()
        yield from ()

    def total_loss(self) -> float:
        return sum(map(float, self.loss.terms.values()))

    def sketch_outputs(self) -> list[Sketch]:
        """It raises Unjoinable for training too."""
        joined = self.outputs.join()
        self.outputs.drop_from(0)
        tensors = [each for each in tree_leaves(joined) if isinstance(each, torch.Tensor)]
        # One number for a whole batch is mostly a loss, which is compared on its own.
        tensors = [each for each in tensors if each.is_floating_point() and each.ndim]
        return sketch(tensors) if self.program.evaluates else []


class _Reference(NamedTuple):
    loss: float
    figures: Figures
    gradient: list[Sketch]
    outputs: list[Sketch]
    ends: dict[CellId, Value]


class Trial:
    """Whatever it runs is undone. Every pass starts from the random state that it was made in.

    Attributes:
        traces: Of the survey: all samples first, then each part.
        paths: Those of every pass, each with whether it lies in compiled code.
    """

    def __init__(
        self,
        program: Program,
        finding: Finding,
        batch: Batch,
        spans: Sequence[Span],
        has_gradient: bool,
        clear_gradients: Callable[[], None],
    ) -> None:
        self.program = program
        self.finding = finding
        self.batch = batch
        self.spans = spans
        self.has_gradient = has_gradient and not program.evaluates
        self._clear_known_gradients = clear_gradients
        self.samples = sum(count for _, count in spans)
        self.draws = Draws()
        self._random_state = self.random_state_after = program.rollback.save_random()
        generators = [*program.rollback.state.generators, *(finding.generators or ())]
        self._foreign = ForeignGenerators(generators)
        self._reference: _Reference | None = None
        self.traces: list[Trace] = []
        self.paths: list[dict[Path, bool]] = []
        self.figures: list[Figures] = []
        self.tolerance = 0.0
        self.error = 0.0

    @property
    def leaves(self) -> list[torch.Tensor]:
        return [*self.program.leaves, *self.finding.strangers]

    @property
    def is_blank(self) -> bool:
        """Whether the survey found no loss to compare."""
        terms = self.traces[0].terms.values()
        return not all(map(math.isfinite, terms)) or not (terms or self.program.evaluates)

    @property
    def is_random(self) -> bool:
        return self.draws.are_used or self._foreign.are_used

    @property
    def has_foreign_randomness(self) -> bool:
        return self._foreign.are_used

    def clear_gradients(self) -> None:
        self._clear_known_gradients()
        for leaf in self.finding.strangers:
            leaf.grad = None

    def make_pass(
        self,
        index: int | None,
        take: Callable[[Terms, Any], torch.Tensor | None],
        contexts: list[AbstractContextManager[object]],
        sandbox: Sandbox,
    ) -> Work[None]:
        first, count = (self.spans[0][0], self.samples) if index is None else self.spans[index]
        self.draws.begin_pass()
        contexts = [torch.no_grad()] * self.program.evaluates + contexts
        self.draws.part = None if index is None else (index, count / self.samples)
        if index == 1:
            self._foreign.end_first_part()
        sandbox.leave_alone(leaf.grad for leaf in self.leaves)
        guard: Any = register_optimizer_step_pre_hook(_refuse_step)
        # What PyTorch says of so few samples would only confuse.
        with guard, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield Pass(
                self.batch.cut(first, count),
                first,
                count,
                index or 0,
                1 if index is None else len(self.spans),
                take,
                entering([*contexts[:-1], sandbox, contexts[-1]]),
                is_trial=True,
                retains_graph=self.finding.retains_graph,
                is_weighed=True,
            )

    @contextmanager
    def _undoing(self, sandbox: Sandbox, restarts_random: bool = True) -> Iterator[None]:
        rollback = self.program.rollback
        if restarts_random:
            for restore in (*self._random_state, self._foreign.restore):
                restore()
        try:
            yield
        finally:
            sandbox.undo()
            self.clear_gradients()
            for restore in self.draws.generators.values():
                restore()
            torch.clear_autocast_cache()
            rollback.restore_all_but_random()
        rollback.announce()

    def _survey_one(self, index: int | None) -> Work[Trace]:
        survey = Survey(self.samples if index is None else self.spans[index][1])
        sandbox, forgetting = Sandbox(self.draws, self.program.inventory.parameters), Forgetting()
        first_number, values = next_node_number(), {}

        def take(terms: Terms, _outputs: Any) -> None:
            survey.stop()
            weighed = weigh(terms, WHOLLY, False)
            values.update({name: float(term.detach()) for name, term in weighed.items()})
            survey.finish(objective_of(weighed), first_number)

        keeps = self.finding.needs_activations or self.program.evaluates
        contexts: list[Any] = [running_eagerly(), *([] if keeps else [forgetting]), survey]
        with self._undoing(sandbox, restarts_random=index != 1):
            yield from self.make_pass(index, take, contexts, sandbox)
            if index is None:
                self._foreign.end_whole()
                self.random_state_after = self.program.rollback.save_random()
            self.program.rollback.settle()
            changed = self.program.rollback.state.find_changes()
            rebound = {id(weight): weight for weight in sandbox.find_rebound()}
        self.paths.append(survey.paths)
        written, read = sandbox.written | rebound, sandbox.read | rebound.keys()
        return Trace(survey, values, changed, written, read, forgetting.dropped_bytes)

    def survey(self) -> Work[None]:
        self.traces = []
        for index in (None, 0, 1):
            self.traces.append((yield from self._survey_one(index)))
        self._note_precision(self.traces[0].survey.narrowest_bytes)

    def _note_precision(self, narrowest_bytes: int) -> None:
        if any(leaf.dtype is torch.float32 for leaf in self.leaves):
            narrowest_bytes = min(narrowest_bytes, 4)
        self.tolerance = tolerance_for(narrowest_bytes, bool(self.program.inventory.accelerators()))
        self.finding.tolerance = max(self.finding.tolerance, self.tolerance)

    def measure_activation_bytes(self, applied: Callable[[Stage], Any]) -> Work[int]:
        """That a method which runs in one pass leaves for backward."""
        run, forgetting = _Run(self, self.spans, False), Forgetting()
        with self._undoing(run.sandbox):
            contexts: list[Any] = [running_eagerly(), forgetting, applied(run)]
            yield from self.make_pass(None, lambda *_: None, contexts, run.sandbox)
        return forgetting.dropped_bytes

    def _refer(self) -> Work[_Reference]:
        run = _Run(self, [(self.spans[0][0], self.samples)], self.has_gradient)
        cells = list(self.finding.cells.values())
        wants_slopes = not (self.finding.formula.nested or self.program.evaluates)
        with self._undoing(run.sandbox):
            starts = list(map(Value, cells))
            outcome = yield from run.run(0, WHOLLY, (lambda *_: 1.0) if wants_slopes else None)
            self._foreign.end_whole()
            ends = dict(zip(map(id_of, cells), map(Value, cells, starts), strict=True))
        self.paths.append(outcome.watch.paths)
        self._note_precision(outcome.watch.narrowest_bytes)
        return _Reference(
            run.total_loss(), outcome.figures, run.gradient, run.sketch_outputs(), ends
        )

    def is_telling(self) -> Work[bool]:
        """Not if the loss of these samples is NaN, as when none of them has a label."""
        self._reference = self._reference or (yield from self._refer())
        return math.isfinite(self._reference.loss)

    def find_unrestored(self) -> Work[list[str]]:
        """If two passes over the same samples have given different losses, what one changes."""
        reference, surveyed = self._reference, sum(self.traces[0].terms.values())
        if reference is None or not differ(reference.loss, surveyed, self.tolerance):
            return []
        roots = [("model", each) for each in self.program.inventory.models]
        roots.append(("loss_fn", self.program.function))
        before = take_fingerprints(roots)
        yield from self._survey_one(None)
        return find_changes(before, take_fingerprints(roots), False) or ["something unknown"]

    def _settle_state(self, run: _Run, learns: bool) -> Miss | bool:
        """True if the slices must run again, since some state now flows."""
        assert self._reference is not None
        finding, expected = self.finding, self._reference.ends
        if run.is_in_one_pass or self.program.evaluates:
            return False
        if learns:
            rules = run.merger.find_rules(expected, self.tolerance)
            # These samples may have left all slices alike, where others did not.
            rules = {
                name: r
                for name, r in rules.items()
                if finding.rules.get(name, Rule.SAME) is Rule.SAME
            }
            finding.rules.update(rules)
            if Rule.FLOW in rules.values():
                return True
        unmerged = run.merger.merge(finding.rules, self.tolerance)
        return False if unmerged is None else Miss("its slices disagree on", unmerged)

    def _compare_state(
        self, run: _Run, starts: list[Value], matters: Callable[[Cell], bool]
    ) -> Miss | None:
        assert self._reference is not None
        for cell, start in zip(self.finding.cells.values(), starts, strict=True):
            flows = self.finding.rules.get(id_of(cell)) is Rule.FLOW and not run.is_in_one_pass
            wanted, found = self._reference.ends[id_of(cell)], Value(cell, start)
            is_right = wanted.is_same(found) or wanted.is_near(found.values, start, self.tolerance)
            is_comparable = wanted.values is not None and (matters(cell) or not flows)
            if is_comparable and not is_right and not self.program.evaluates:
                return Miss("slices leave another value in", cell)
        return None

    def _compare_totals(self, run: _Run) -> Miss | None:
        """However little a term weighs now, it must add up and have the right slope."""
        assert self._reference is not None
        for key, expected in self._reference.figures.items():
            if expected.slope is None or key[1] is Kind.OPERAND or key not in run.slopes:
                continue
            total = sum(each.figures[key].total for each in run.outcomes if key in each.figures)
            if differ(total, expected.total, self.tolerance, expected.magnitude):
                return Miss(f"samples meet before {spell_path(key[0])}")
            rounding = 4 * expected.tolerance if self.finding.formula.is_linear else self.tolerance
            for slope, tilt in run.slopes[key]:
                if differ(slope, expected.slope, rounding) or differ(
                    tilt, expected.tilt, rounding, 1
                ):
                    return Miss(f"the slices' weights are wrong for {spell_path(key[0])}")
        return None

    def _compare_results(self, run: _Run) -> Miss | None:
        reference = self._reference
        assert reference is not None
        scales = [abs(float(term)) for each in run.outcomes for term in each.terms.values()]
        scales += [f.magnitude * (f.slope or 0) for f in reference.figures.values()]
        scale = max([abs(reference.loss), *filter(math.isfinite, scales)]) or 1
        self.error = abs(run.total_loss() - reference.loss) / scale
        is_loss_right = self.error <= self.tolerance
        # A loss scale may have overflowed.
        if self.has_gradient and math.isfinite(norm(reference.gradient)):
            self.error = distance(reference.gradient, run.gradient, run.gradient_scale)
            if self.error > self.tolerance:
                return Miss("slices give another gradient")
        if distance(reference.outputs, run.sketch_outputs()) > self.tolerance:
            if math.isfinite(norm(reference.outputs)):
                return Miss("slices give other outputs")
        return None if is_loss_right else Miss("slices give another loss")

    def test(self, method: Any, matters: Callable[[Cell], bool], learns: bool) -> Work[Miss | None]:
        """`matters` tells whether a cell that flows must end as the whole leaves it. With `learns`,
        the rules for state are found anew. It comes after `is_telling`."""
        while True:
            run = _Run(self, self.spans, self.has_gradient)
            try:
                with self._undoing(run.sandbox):
                    starts = list(map(Value, self.finding.cells.values()))
                    yield from method.run(run)
                    settled = self._settle_state(run, learns)
                    state_miss = settled or self._compare_state(run, starts, matters)
            except Doubt as doubt:
                self.error = math.inf
                return Miss(doubt.reason)
            if state_miss is not True:
                break
        run.loss.check()
        self.paths += [outcome.watch.paths for outcome in run.outcomes]
        self.figures = [outcome.figures for outcome in run.outcomes]
        results_miss = self._compare_results(run)
        return state_miss or self._compare_totals(run) or results_miss
