"""The real slices of one batch, for a step or a backward."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import accumulate
from typing import Any, Protocol

import torch

from .._data.batch import Batch
from .._data.loss import BatchLoss, Terms
from .._exactness.errors import is_of_cutting, without_variables
from .._exactness.finding import Doubt, Finding, Program
from .._exactness.passes import Pass, Work
from .._exactness.stage import ActivationsNeeded, Outcome, Span, Stage, entering
from .._exactness.state import Merger, id_of
from .._exactness.two_passes import Totals
from .._exactness.vigil import Vigil
from .._exactness.watch import GradientsUsed, Substitute, Watch
from .._rollback.attributes import name_cell
from .._rollback.randomness import Restore


def spans_of(counts: Sequence[int]) -> list[Span]:
    return [(end - count, count) for end, count in zip(accumulate(counts), counts, strict=True)]


class Owner(Protocol):
    """The job, which holds what the slices add to."""

    def keep_outputs(self, outputs: Any, count: int, index: int, slices: int) -> None: ...
    def is_wanted_anywhere(self, is_wanted: bool) -> bool: ...
    def rescale_gradients(self, factor: float) -> None: ...
    def end_slice(self, is_last: bool) -> Work[None]: ...


class ExactSlices(Stage):
    """They run by the finding's method, and are watched for what it does not cover."""

    def __init__(
        self,
        owner: Owner,
        program: Program,
        finding: Finding,
        batch: Batch,
        counts: Sequence[int],
        loss: BatchLoss,
        samples_in_all: float,
        micro_batch: int,
    ) -> None:
        super().__init__(program, finding, batch, spans_of(counts), loss, samples_in_all)
        self._owner = owner
        self._micro_batch = micro_batch
        self._is_in_one_pass = finding.method.runs_in_one_pass
        self._vigil = Vigil(finding, [(0, self.samples)] if self._is_in_one_pass else self.spans)
        self._merger = Merger([] if self._is_in_one_pass else finding.merged_cells(), self.shares)
        self._wants_recap = self._is_recapping = self._has_own_totals = False
        self._outcomes: list[Outcome] = []
        self._random_states: dict[int, list[Restore]] = {}
        self.span = self.spans[0]
        self._gradients: list[tuple[torch.Tensor, torch.Tensor, int]] = []

    def rescale(self, factor: float) -> None:
        self._owner.rescale_gradients(factor)
        self.loss.rescale(factor)

    def _make_watch(self, substitute: Substitute | None) -> Watch:
        self._has_own_totals = substitute is None and not self._is_recapping
        return super()._make_watch(substitute)

    def _make_pass(
        self,
        index: int | None,
        take: Callable[[Terms, Any], torch.Tensor | None],
        contexts: list[AbstractContextManager[object]],
        counts: bool,
    ) -> Work[None]:
        self.span = self.spans[index or 0]
        first, count = (0, self.samples) if index is None else self.span
        self._random_states[first] = self.program.rollback.save_random()
        self.batch.refuse_edited(shared_only=True)
        if counts and index:
            self._guard_gradients()
        # The second pass must find the batch as the first did.
        batch = self.batch if counts else self.batch.copying()
        current = Pass(
            batch.cut(first, count),
            first,
            count,
            index or 0,
            1 if index is None else len(self.spans),
            take,
            entering(contexts),
            self._micro_batch,
            is_trial=not counts,
            retains_graph=self.finding.retains_graph,
            is_weighed=True,
            is_recap=self._is_recapping,
            offers_recap=not self._is_in_one_pass,
            has_own_totals=self._has_own_totals,
        )
        yield current
        self._wants_recap |= current.wants_recap
        if not counts and self._micro_batch == 0 and not self._is_recapping:
            self.program.rollback.announce()

    def _keep_outputs(self, index: int | None, outputs: Any, counts: bool) -> None:
        if counts and index is None:
            self._owner.keep_outputs(outputs, self.samples, 0, 1)
        elif counts and index is not None:
            self._owner.keep_outputs(outputs, self.spans[index][1], index, len(self.spans))

    def _see(self, index: int | None, outcome: Outcome) -> None:
        self._check_gradients()
        self._outcomes.append(outcome)
        self._vigil.see(index or 0, outcome)

    def _guard_gradients(self) -> None:
        """Those of the earlier slices, until this one's forward has run."""
        held = ((leaf, leaf.grad) for leaf in self.program.leaves)
        self._gradients = [(leaf, grad, grad._version) for leaf, grad in held if grad is not None]
        for leaf, _, _ in self._gradients if self.finding.clears_gradients else ():
            leaf.grad = None

    def _check_gradients(self) -> None:
        finding, (earlier, self._gradients) = self.finding, (self._gradients, [])
        for leaf, grad, version in earlier:
            if finding.clears_gradients:
                leaf.grad = grad if leaf.grad is None else grad.add_(leaf.grad)
            elif leaf.grad is not grad or grad._version != version:
                accept = partial(setattr, finding, "clears_gradients", True)
                raise Doubt("the function changes gradients", accept=accept)

    def _end_slice(self, index: int | None) -> Work[None]:
        self._merger.end_slice()
        yield from self._owner.end_slice(index in (None, len(self.spans) - 1))

    def _settle_state(self) -> None:
        finding, models = self.finding, self.program.inventory.models
        self._vigil.close()
        if self._is_in_one_pass:
            return
        if (cell := self._merger.merge(finding.rules, finding.tolerance)) is not None:
            changers = [self.spans[index] for index in self._merger.find_changers(cell)]
            reason = f"its slices disagree on {name_cell(cell, models)}"
            raise Doubt(reason, [*changers[:2], *[(first, 0) for first, _ in changers[1:2]]])
        for cell in self.program.rollback.state.attributes.find_changes():
            if id_of(cell) not in finding.cells:
                raise Doubt(f"no trial has changed {name_cell(cell, models)}", self.spans[:1])

    def _recap(self) -> Work[None]:
        """On the slice that has come to the most totals. It keeps its own if the whole's fail."""
        self._is_recapping, outcomes = True, self._outcomes
        index = max(range(len(outcomes)), key=lambda at: (len(outcomes[at].figures), at))
        aside = partial(self.program.rollback.aside, self.program.inventory)
        try:
            with aside():
                totals = Totals(self.finding.sites, outcomes, None, is_differentiated=False)
                yield from self.gather(index, partial(totals.substitute, index, 1.0))
        except Exception as error:
            if not (isinstance(error, Doubt) or is_of_cutting(error)):
                raise
            with aside():
                yield from self.gather(index, None)

    def run_all(self) -> Work[None]:
        try:
            self._vigil.open(self.batch)
            yield from self.finding.method.run(self)
            self._settle_state()
            if not self._is_in_one_pass and self._owner.is_wanted_anywhere(self._wants_recap):
                yield from self._recap()
        except Doubt as raised:
            doubt = raised
        except GradientsUsed as used:
            doubt = Doubt(str(used), [self.span])
        except ActivationsNeeded:
            doubt = Doubt("the function differentiates within itself", [self.span])
        except Exception as error:
            if not is_of_cutting(error):
                raise
            doubt = Doubt(
                f"a slice has raised {error!r}", [self.span], error=without_variables(error)
            )
        else:
            return
        doubt.spans = doubt.spans or [self.span]
        if self._is_in_one_pass:
            doubt.spans = self.spans[:1]
        doubt.micro_batch = self._micro_batch
        doubt.random_state = self._random_states.get(doubt.spans[0][0], ())
        try:
            raise doubt
        finally:
            del doubt
