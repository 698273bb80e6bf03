"""Running a few samples whole and in two slices, and comparing."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .._data.loss import WHOLLY, Terms, objective_of, weigh
from .._remedies.eager import running_eagerly
from .._rollback.attributes import Cell
from .._rollback.graphs import next_node_number
from .bench import Bench, Run
from .comparison import Miss, Reference
from .distance import tolerance_for
from .errors import is_of_cutting
from .figures import Figures, differ
from .finding import Doubt
from .passes import Work
from .places import Path
from .sandbox import Sandbox
from .stage import Forgetting, Stage
from .state import Value, id_of
from .survey import Survey
from .totals import Kind
from .traces import find_changes, take_fingerprints
from .vigil import find_ragged

_MANY = 1000


class Trace(NamedTuple):
    """What one pass of a survey has left."""

    survey: Survey
    terms: dict[str, float]
    changed: list[Cell]
    written: dict[int, torch.Tensor]
    read: set[int]
    activation_bytes: int


class Trial(Bench):
    """It keeps what its passes have shown.

    Attributes:
        traces: Of the survey: all samples first, then each part.
        paths: Those of every pass, each with whether it lies in compiled code.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._reference: Reference | None = None
        self.traces: list[Trace] = []
        self.paths: list[dict[Path, bool]] = []
        self.figures: list[Figures] = []
        self.drifting: list[Cell] = []
        self.tolerance = 0.0
        self.error = 0.0

    @property
    def is_blank(self) -> bool:
        """Whether the survey found no loss to compare."""
        terms = self.traces[0].terms.values()
        return not all(map(math.isfinite, terms)) or not (terms or self.program.evaluates)

    @property
    def ragged_paths(self) -> set[Path]:
        surveys = [trace.survey for trace in self.traces]
        return find_ragged(surveys, [survey.samples for survey in surveys])

    def survey_one(self, index: int | None) -> Work[Trace]:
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
        with self.leaving_no_trace(sandbox, restarts_random=index != 1):
            yield from self.make_pass(index, take, contexts, sandbox)
            if index is None:
                self.foreign.end_whole()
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
            self.traces.append((yield from self.survey_one(index)))
        self._note_precision(self.traces[0].survey.narrowest_bytes)

    def _note_precision(self, narrowest_bytes: int) -> None:
        if any(leaf.dtype is torch.float32 for leaf in self.leaves):
            narrowest_bytes = min(narrowest_bytes, 4)
        self.tolerance = tolerance_for(narrowest_bytes, bool(self.program.inventory.accelerators()))
        self.finding.tolerance = max(self.finding.tolerance, self.tolerance)

    def measure_activation_bytes(self, applied: Callable[[Stage], Any]) -> Work[int]:
        """That a method which runs in one pass leaves for backward."""
        run, forgetting = Run(self, self.spans, False), Forgetting()
        with self.leaving_no_trace(run.sandbox):
            contexts: list[Any] = [running_eagerly(), forgetting, applied(run)]
            yield from self.make_pass(None, lambda *_: None, contexts, run.sandbox)
        return forgetting.dropped_bytes

    def depends_on_counts(self) -> Work[bool]:
        """Whether the loss changes if each scalar sum without a gradient is made much larger."""
        whole, run = self.traces[0], Run(self, [(self.spans[0][0], self.samples)], False)
        counts = {
            key
            for key, figure in whole.survey.figures.items()
            if key[1] is Kind.SUM and not (figure.has_graph or whole.survey.readings[key].shape)
            if self.finding.sites.role_of(key)
        }
        if self.program.evaluates or not counts:
            return False
        try:
            with self.leaving_no_trace(run.sandbox):
                outcome = yield from run.gather(
                    0, lambda key, _, out: out * 3 + _MANY if key in counts else out
                )
        except Exception as error:
            # It is a size or an index.
            if not is_of_cutting(error):
                raise
            return False
        found = sum(map(float, outcome.terms.values()))
        return differ(found, sum(whole.terms.values()), self.tolerance)

    def _refer(self) -> Work[Reference]:
        run = Run(self, [(self.spans[0][0], self.samples)], self.has_gradient)
        cells = list(self.finding.cells.values())
        wants_slopes = not (self.finding.formula.nested or self.program.evaluates)
        with self.leaving_no_trace(run.sandbox):
            starts = list(map(Value, cells))
            outcome = yield from run.run(0, WHOLLY, (lambda *_: 1.0) if wants_slopes else None)
            self.foreign.end_whole()
            ends = dict(zip(map(id_of, cells), map(Value, cells, starts), strict=True))
        self.paths.append(outcome.watch.paths)
        self._note_precision(outcome.watch.narrowest_bytes)
        return Reference(
            run.total_loss(),
            outcome.figures,
            run.gradient,
            run.sketch_outputs(),
            ends,
            self.tolerance,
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
        roots: list[tuple[str, Any]] = [("model", each) for each in self.program.inventory.models]
        roots.append(("loss_fn", self.program.function))
        before = take_fingerprints(roots)
        yield from self.survey_one(None)
        return find_changes(before, take_fingerprints(roots), False) or ["something unknown"]

    def test(self, method: Any, matters: Callable[[Cell], bool], learns: bool) -> Work[Miss | None]:
        """With `learns`, the rules for state are found anew. It comes after `is_telling`."""
        reference, state_miss, self.drifting = self._reference, None, []
        assert reference is not None
        while True:
            run = Run(self, self.spans, self.has_gradient)
            try:
                with self.leaving_no_trace(run.sandbox):
                    starts = list(map(Value, self.finding.cells.values()))
                    yield from method.run(run)
                    if self.program.evaluates:
                        break
                    if not (learns and not run.is_in_one_pass and reference.learn_rules(run)):
                        state_miss = reference.compare_state(run, starts, matters, self.drifting)
                        break
            except Doubt as doubt:
                self.error = math.inf
                return Miss(doubt.reason)
        run.loss.check()
        self.paths += [outcome.watch.paths for outcome in run.outcomes]
        self.figures = [outcome.figures for outcome in run.outcomes]
        results_miss, self.error = reference.compare_results(run)
        return state_miss or reference.compare_totals(run) or results_miss
