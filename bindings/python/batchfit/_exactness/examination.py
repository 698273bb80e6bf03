"""Finding the cheapest exact way to slice a program, for one way of cutting its batch."""

import math
from collections.abc import Collection, Iterator
from typing import Any, cast

import torch
from torch import nn

from .._remedies.saved_tensors import CAN_STACK_HOOKS
from .._rollback.attributes import Cell, name_cell, read
from .._rollback.gradients import gradients_set_aside
from .comparison import Miss
from .errors import is_fault
from .figures import differ
from .finding import Finding, Program
from .graph import Formula
from .passes import Work
from .pieces import Pieces, find_candidates
from .places import Path, spell_path
from .sandbox import address_of
from .state import FLOWS, CellId, id_of
from .survey import NO_FORMULA, find_first_difference, find_pairs, find_sites
from .totals import Kind
from .trial import Trial
from .two_passes import TwoPasses
from .vigil import find_signs_of_life, find_traits, note_spreads
from .watch import Key
from .weights import FOUND, GIVEN, SUMMED, UNCHECKED

# Slices of modules run them twice, which is worth it only if they hold a good part of the memory.
_MAX_SHARE_OUTSIDE = 0.75
_MAX_DESCENTS = 4
_SHIFTS = ("add", "sub", "radd", "rsub", "iadd", "isub")


def _join(left: Formula, right: Formula) -> Formula:
    return Formula(
        left.used | right.used,
        left.is_linear and right.is_linear,
        left.has_bypass or right.has_bypass,
        left.nested | right.nested,
        left.has_nested_sums or right.has_nested_sums,
    )


class Examination:
    """It fills in `finding`, which is a draft until a method has passed.

    Attributes:
        unsaved: What forward changes and reads, and no rollback had saved.
    """

    def __init__(self, program: Program, finding: Finding) -> None:
        self.program = program
        self.finding = finding
        self.trials: list[Trial] = []
        self.whole_trial: Trial | None = None
        """One of them, which may do without room."""
        self.meeting: str | None = None
        """Where samples meet by the program's very form."""
        self.has_batch_norm = False
        self.misses: list[Miss] = []
        self.unsaved: list[Cell] = []
        self._flowing: set[CellId] = set()
        self._is_shifted = False

    @property
    def has_met_nan(self) -> bool:
        """In a part of samples whose loss is finite."""
        traces = [trace for trial in self.trials if not trial.is_blank for trace in trial.traces]
        return not all(math.isfinite(term) for trace in traces for term in trace.terms.values())

    def _name_place(self, trial: Trial, path: Path) -> str:
        module = trial.traces[0].survey.sights.get(path, (None,) * 3)[2]
        for model in self.program.inventory.models:
            for name, each in model.named_modules(prefix="model"):
                if each is module:
                    is_stock = type(each).__module__.startswith("torch.")
                    within = f"{name} ({type(each).__name__})"
                    return within if is_stock else f"{spell_path(path)}, in {within}"
        return spell_path(path)

    def _note_meeting(self, trial: Trial, keys: Collection[Key]) -> None:
        whole, *parts = (trace.survey for trace in trial.traces)
        for path, kind, _ in whole.readings:
            if kind is Kind.MEETING and (path, kind, _) in keys and self.meeting is None:
                is_norm = path[1] is nn.functional.batch_norm
                deed = "BatchNorm normalises over the samples" if is_norm else "samples meet"
                self.has_batch_norm = is_norm
                self.meeting = f"{deed} in {self._name_place(trial, path)}"
        if self.meeting is None and (pairs := find_pairs(whole, parts)) is not None:
            self.meeting = (
                f"samples are compared with each other in {self._name_place(trial, pairs)}"
            )

    def _find_cell(self, address: int, tensor: torch.Tensor) -> Cell:
        for module in self.program.inventory.modules:
            for table in (module._parameters, module._buffers, vars(module)):
                for key, value in cast("dict[str, Any]", table).items():
                    is_plain = type(value) in (torch.Tensor, nn.Parameter) and not value.is_sparse
                    if value is tensor or (is_plain and address_of(value) == address):
                        return table, key
        self.program.rollback.outside.setdefault(address, tensor)
        return self.program.rollback.outside, address

    def _note_state(self, trial: Trial) -> None:
        finding, (whole, *parts) = self.finding, trial.traces
        cells = [cell for trace in trial.traces for cell in trace.changed]
        saved = set(map(id, self.program.rollback.state.attributes.tensors))
        # What only one pass writes to was made for that pass.
        for address, tensor in whole.written.items():
            if any(address in part.written for part in parts):
                cells.append(cell := self._find_cell(address, tensor))
                if id(read(cell)) not in saved and address in whole.read:
                    self.unsaved.append(cell)
        metrics = self.program.rollback.state.attributes.metric_tables
        for cell in cells:
            finding.cells[id_of(cell)] = cell
            if id(cell[0]) in metrics or self.program.evaluates:
                finding.rules[id_of(cell)] = FLOWS
        self._flowing = {name for name, _ in finding.rules.items() if name[0] in metrics}

    def _note_graph(self, trial: Trial, keys: Collection[Key]) -> None:
        finding, graphs = self.finding, [trace.survey.graph for trace in trial.traces]
        if graphs[0] is None:
            return
        formula = graphs[0].read_formula([key for key in keys if key[1] is not Kind.MEETING])
        sums = [key for key in formula.used if key[1] not in (Kind.MAX, Kind.MIN)]
        formula = formula._replace(has_nested_sums=bool(graphs[0].read_formula(sums).nested))
        finding.formula = _join(finding.formula, formula)
        finding.retains_graph |= graphs[0].has_older_nodes
        known = {id(leaf) for leaf in (*self.program.leaves, *finding.strangers)}
        lasting = {id(leaf) for graph in graphs[1:] if graph is not None for leaf in graph.leaves}
        finding.strangers += [leaf for leaf in graphs[0].leaves if id(leaf) in lasting - known]

    def survey(self, trial: Trial) -> Work[None]:
        if not self.trials:
            self.finding.formula = NO_FORMULA._replace(used=set(), nested=set())
        yield from trial.survey()
        whole, *parts = (trace.survey for trace in trial.traces)
        keys = find_sites(self.finding.sites, whole, parts, trial.tolerance)
        self._note_meeting(trial, keys)
        self._note_graph(trial, keys)
        self._note_state(trial)
        # A shift that depends on the slice can cancel in a linear loss, but not once noise is on.
        if trial.is_random and (path := find_first_difference(whole, parts, trial.tolerance)):
            self._is_shifted |= getattr(path[1], "__name__", "").strip("_") in _SHIFTS
        self.finding.is_plain_mean = not self._find_odd_term(trial)
        loss, *losses = (sum(trace.terms.values()) for trace in trial.traces)
        mean = sum(
            part * count / trial.samples
            for part, (_, count) in zip(losses, trial.spans, strict=True)
        )
        self.finding.is_nearer_a_sum = abs(sum(losses) - loss) < abs(mean - loss) / 4
        self.trials.append(trial)

    def _matters(self, cell: Cell) -> bool:
        """Weights and persistent buffers are the result. Other state counts where it is read."""
        table, key = cell
        return any(
            table is module._parameters
            or (table is module._buffers and key not in module._non_persistent_buffers_set)
            for module in self.program.inventory.modules
        )

    def list_methods(self) -> Iterator[Any]:
        """Cheapest first."""
        formula, (weight, reduction, share) = self.finding.formula, self.program.hints
        if self.program.is_compared_as_given:
            yield UNCHECKED
        if self.meeting is not None or self.program.is_compared_as_given:
            return
        # A sum would count a penalty on the weights once for each slice.
        can_sum = not (formula.used and formula.has_bypass)
        can_weigh = formula.is_linear and not self._is_shifted
        if can_weigh and (weight is not None or share is not None):
            yield GIVEN
        if self.program.evaluates and self.trials[0].traces[0].terms:
            yield TwoPasses()
        if can_weigh:
            yield from [SUMMED] * (can_sum and reduction == "sum")
            yield FOUND
            yield from [SUMMED] * (can_sum and reduction != "sum")
        # The gradient through a total that feeds another comes from all slices at once.
        if not self.program.evaluates and not formula.has_nested_sums:
            yield from (TwoPasses(), TwoPasses(rounds=2))

    def test(self, method: Any, learns: bool = True) -> Work[bool]:
        finding = self.finding
        # A divisor such as max(count, 1) may be the same for all samples that trials have held.
        if learns and method is SUMMED and (yield from self.trials[0].depends_on_counts()):
            self.misses.append(Miss("the loss depends on a count over all samples"))
            return False
        if learns and not self.program.evaluates:
            finding.rules = dict.fromkeys(self._flowing, FLOWS)
        # Samples that count 1 at most cannot show that max(count, 1) follows from a total, and
        # other trials may. So the first that fails is tried again after those.
        queue, may_requeue = list(self.trials), learns and isinstance(method, TwoPasses)
        with gradients_set_aside(finding.strangers):
            for trial in queue:
                try:
                    if not (yield from trial.is_telling()):
                        continue
                    miss = yield from trial.test(method, self._matters, learns)
                except Exception as error:
                    if trial is not self.whole_trial or not is_fault(error):
                        raise
                    self.program.rollback.settle()
                    continue
                finding.error = trial.error
                if miss is not None and may_requeue and trial is not queue[-1]:
                    queue.append(trial)
                    may_requeue = False
                elif miss is not None:
                    self.misses.append(miss)
                    return False
        return self.meeting is None or method.runs_in_one_pass

    def find_pieces(self) -> Work[Pieces | None]:
        """Goes down from the models, to the outermost modules in which samples do not meet."""
        if self.program.evaluates or self.program.is_compared_as_given or not CAN_STACK_HOOKS:
            return None
        modules, trial = find_candidates(self.program.inventory.models), self.trials[0]
        for _ in range(_MAX_DESCENTS):
            pieces = Pieces(modules)
            if not modules:
                break
            is_exact = yield from self.test(pieces)
            if is_exact and not self.finding.needs_activations:
                left = yield from trial.measure_activation_bytes(pieces.applied)
                if left <= _MAX_SHARE_OUTSIDE * trial.traces[0].activation_bytes:
                    return pieces
            failed = [pieces.refused] if pieces.refused is not None else modules
            if is_exact:
                failed = [module for module in modules if module not in pieces.called]
            if not failed:
                break
            inner = find_candidates(child for module in failed for child in module.children())
            modules = [module for module in modules if module not in failed] + inner
        return None

    def adopt(self, method: Any) -> None:
        """Notes what the trials have covered."""
        finding = self.finding
        if method != finding.method:
            finding.paths, finding.constant_paths = set(), None
            finding.spreads, finding.signs_of_life = {}, set()
            finding.traits, finding.ragged_paths = set(), set()
        finding.method = method
        for trial in self.trials:
            if not trial.figures:
                continue
            for paths in trial.paths:
                finding.paths.update(paths)
                finding.compiled_paths.update(path for path, is_in in paths.items() if is_in)
                # A trial's sandbox calls operators of its own.
                constant = {p for p in paths if not isinstance(p[1], torch._ops.OpOverload)}
                constant -= finding.compiled_paths
                before = finding.constant_paths
                finding.constant_paths = constant if before is None else before & constant
            note_spreads(finding, trial.figures, trial.spans)
            finding.traits |= find_traits(trial.batch, trial.spans[0][0], trial.samples)
            finding.ragged_paths |= trial.ragged_paths
            finding.signs_of_life.update(*map(find_signs_of_life, trial.figures))
        drifting = (cell for trial in self.trials for cell in trial.drifting)
        finding.drifting = [cell for cell in drifting if id_of(cell) not in self._flowing]
        # Given weights need no sight of the totals, and so compiled code may keep them hidden.
        is_blind = method in (GIVEN, SUMMED)
        hides_totals = not finding.compiled_paths.isdisjoint(finding.sites.roles)
        finding.runs_eagerly = method.runs_in_one_pass or (hides_totals and not is_blind)

    def _find_odd_term(self, trial: Trial) -> list[str]:
        whole, *parts = trial.traces
        shares = [count / trial.samples for _, count in trial.spans]
        return [
            name
            for name, value in whole.terms.items()
            if differ(
                sum(
                    part.terms.get(name, 0) * share
                    for part, share in zip(parts, shares, strict=True)
                ),
                value,
                trial.tolerance,
            )
        ]

    def explain(self) -> Work[str]:
        """Why no method has passed."""
        if self.meeting is not None:
            return self.meeting
        models, trial = self.program.inventory.models, self.trials[0]
        if names := (yield from trial.find_unrestored()):
            return f"the function changes {', '.join(names[:3])}, which batchfit cannot restore"
        whole, *parts = (trace.survey for trace in trial.traces)
        reason = self.misses[0].reason if self.misses else "the loss is no sum over samples"
        flowing = [cell for name, cell in self.finding.cells.items() if name not in self._flowing]
        if (path := find_first_difference(whole, parts, trial.tolerance)) is not None:
            reason = f"samples meet at or before {self._name_place(trial, path)}"
        elif self.misses and (cell := self.misses[0].cell) is not None:
            reason = f"{reason} {name_cell(cell, models)}"
        elif self.finding.is_plain_mean and flowing:
            reason = f"each slice sees what the last has left in {name_cell(flowing[0], models)}"
        if terms := [name for name in self._find_odd_term(trial) if name]:
            reason += f" (the term {terms[0]!r})"
        if trial.foreign.are_used:
            reason += ", or Python's or NumPy's random numbers hide that they do not"
        return reason
