"""Running a few samples so that nothing lasts, with randomness held still."""

import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils._pytree import tree_leaves

from .._data.batch import Batch
from .._data.loss import BatchLoss, Terms
from .._data.outputs import Outputs
from .._replace import undoing
from .distance import Sketch, add, norm, sketch
from .draws import Draws, ForeignGenerators
from .finding import Finding, Program
from .passes import Pass, Work
from .sandbox import Sandbox
from .stage import Outcome, Span, Stage, entering
from .state import Merger


class StepsOptimizer(RuntimeError):
    """The function updates weights by itself."""


_IGNORE_ALL = ("ignore", None, Warning, None, 0)


def _stop_ignoring(filters: Any) -> None:
    """Putting the old list back would keep what a trial on another thread has added meanwhile."""
    filters[:] = [each for each in filters if each is not _IGNORE_ALL]


def _refuse_step(thread: int, *_: object) -> None:
    if threading.get_ident() == thread:
        raise StepsOptimizer(
            "an optimizer steps within the function or in a hook, once for each slice"
        )


class Bench:
    """Two spans of a batch. Every pass starts from the random state that this was made in."""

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
        self.notes: list[Any] | None = None
        self._random_state = self.random_state_after = program.rollback.save_random()
        generators = [*program.rollback.state.generators, *(finding.generators or ())]
        self.foreign = ForeignGenerators(generators)

    @property
    def leaves(self) -> list[torch.Tensor]:
        return [*self.program.leaves, *self.finding.strangers]

    @property
    def is_random(self) -> bool:
        return self.draws.are_used or self.foreign.are_used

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
            self.foreign.end_first_part()
        sandbox.leave_alone(leaf.grad for leaf in self.leaves)
        # What PyTorch warns of with so few samples would only confuse.
        with (
            undoing(partial(_global_optimizer_pre_hooks.pop, id(self), None)),
            undoing(partial(_stop_ignoring, warnings.filters)),
        ):
            _global_optimizer_pre_hooks[id(self)] = partial(_refuse_step, threading.get_ident())
            warnings.filters.insert(0, _IGNORE_ALL)  # type: ignore[attr-defined]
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
                notes=self.notes,
            )

    @contextmanager
    def leaving_no_trace(self, sandbox: Sandbox, restarts_random: bool = True) -> Iterator[None]:
        rollback = self.program.rollback
        if restarts_random:
            for restore in (*self._random_state, self.foreign.restore):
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


class Run(Stage):
    """The samples of a trial, whole or in its two slices."""

    is_trial = True

    def __init__(self, bench: Bench, spans: Sequence[Span], has_gradient: bool) -> None:
        program = bench.program
        super().__init__(program, bench.finding, bench.batch, spans, BatchLoss(program.hints))
        self.loss.excuse()
        self._bench = bench
        self.has_gradient = has_gradient
        self.sandbox = Sandbox(bench.draws, program.inventory.parameters)
        self.merger = Merger(bench.finding.merged_cells(), self.shares)
        self.outputs = Outputs(None, program.pad_value, counts_rows=False)
        self.outcomes: list[Outcome] = []
        self.gradient: list[Sketch] = [[] for _ in bench.leaves]
        self.gradient_scale = 0.0
        self.is_in_one_pass = False

    def rescale(self, factor: float) -> None:
        self.gradient = add(self.gradient, [[] for _ in self.gradient], factor)
        self.gradient_scale *= factor
        self.loss.rescale(factor)

    def begin_piece(self, index: int) -> None:
        self._bench.draws.part = None if index < 0 else (index, self.shares[index])

    def _differentiates(self) -> bool:
        return self.has_gradient

    def _make_pass(
        self,
        index: int | None,
        take: Callable[[Terms, Any], torch.Tensor | None],
        contexts: list[AbstractContextManager[object]],
        counts: bool,
    ) -> Work[None]:
        self.is_in_one_pass = index is None or len(self.spans) == 1
        yield from self._bench.make_pass(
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
        if self.has_gradient:
            own = sketch(leaf.grad for leaf in self._bench.leaves)
            self.gradient = add(self.gradient, own)
            self.gradient_scale += norm(own) / 2
            self._bench.clear_gradients()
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
