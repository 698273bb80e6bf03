"""Running some samples in slices. Real slices and trials share this, so that what a trial shows
about a way of slicing holds for the real ones."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from .._data.batch import Batch
from .._data.loss import WHOLLY, BatchLoss, Shares, Terms, objective_of, weigh
from .._errors import Error
from .._remedies.eager import running_eagerly
from .figures import Figures, measure
from .finding import Doubt, Finding, Program
from .passes import Work
from .watch import Key, Substitute, Watch

Span = tuple[int, int]
Decide = Callable[[int, Figures], float]
"""Takes a slice's index and totals, and gives the factor on its loss. It may raise Doubt."""

# The formula over the totals saves no more than this at once.
_MAX_KEPT_VALUES = 64


class ActivationsNeeded(Error):
    """Something has been differentiated in a pass that keeps no activations."""


def _unpack_kept(kept: torch.Tensor | None) -> torch.Tensor:
    if kept is None:
        raise ActivationsNeeded
    return kept


class Forgetting(saved_tensors_hooks):
    """Forward runs as in training and builds its graph, in the memory of an evaluation.

    Attributes:
        dropped_bytes: Of activations.
    """

    def __init__(self) -> None:
        dropped = self._dropped = [0]

        def pack(tensor: torch.Tensor) -> torch.Tensor | None:
            if not isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter):
                dropped[0] += tensor.numel() * tensor.element_size()
            return tensor.detach() if tensor.numel() <= _MAX_KEPT_VALUES else None

        super().__init__(pack, _unpack_kept)

    @property
    def dropped_bytes(self) -> int:
        return self._dropped[0]


class Outcome(NamedTuple):
    """Of one pass."""

    watch: Watch
    figures: Figures
    terms: dict[str, torch.Tensor]
    """Weighed, and without their graph."""


class Stage:
    """The spans of one batch, and the loss that they add up to.

    Attributes:
        slopes: What each total weighs in the gradient in the end, with its tilt, for a trial.
    """

    is_trial = False

    def __init__(
        self,
        program: Program,
        finding: Finding,
        batch: Batch,
        spans: Sequence[Span],
        loss: BatchLoss,
        samples_in_all: float = 0,
    ) -> None:
        self.program = program
        self.finding = finding
        self.batch = batch
        self.spans = spans
        self.loss = loss
        self.samples = sum(count for _, count in spans)
        self.shares = [count / self.samples for _, count in spans]
        self.can_rescale = program.can_rescale and not finding.strangers
        self.slopes: dict[Key, list[tuple[float, float]]] = {}
        self._samples_in_all = samples_in_all or self.samples

    def whole(self) -> Any:
        return self.batch.cut(self.spans[0][0], self.samples)

    def whole_shares(self) -> Shares:
        """Those that the samples would have as one slice."""
        if self.is_trial:
            # As its reference, even where a wrong hint gives these samples no weight.
            return WHOLLY
        data = self.whole() if self.loss.hints.weight is not None else None
        return self.loss.shares_of(data, None, self.samples / self._samples_in_all)

    def given_shares(self, index: int) -> Shares:
        first, count = self.spans[index]
        data = self.batch.cut(first, count)
        return self.loss.shares_of(data, self.whole, count / self._samples_in_all)

    def rescale(self, factor: float) -> None:
        """The gradient and the loss of the slices so far."""
        raise NotImplementedError

    def begin_piece(self, index: int) -> None:
        """For a method that runs the slices of a module within one pass."""

    def _make_pass(
        self,
        index: int | None,
        take: Callable[[Terms, Any], torch.Tensor | None],
        contexts: list[AbstractContextManager[object]],
        counts: bool,
    ) -> Work[None]:
        """Without an index, it is over all the samples. Unless it `counts`, it has no backward."""
        raise NotImplementedError

    def _keep_outputs(self, index: int | None, outputs: Any, counts: bool) -> None:
        raise NotImplementedError

    def _see(self, index: int | None, outcome: Outcome) -> None:
        """Between forward and backward. It may raise Doubt."""

    def _end_slice(self, index: int | None) -> Work[None]:
        raise NotImplementedError

    def _differentiates(self) -> bool:
        return True

    def _contexts(self, watch: Watch, forgets: bool) -> list[AbstractContextManager[object]]:
        contexts: list[AbstractContextManager[object]] = []
        if self.is_trial or self.finding.runs_eagerly:
            contexts.append(running_eagerly())
        if forgets and not (self.finding.needs_activations or self.program.evaluates):
            contexts.append(Forgetting())
        return [*contexts, watch]

    def _make_watch(self, substitute: Substitute | None) -> Watch:
        return Watch(self.finding.sites, self.finding.paths, substitute, self.is_trial)

    def gather(self, index: int, substitute: Substitute | None) -> Work[Outcome]:
        """Runs a slice's forward for its totals. The caller undoes what that changes."""
        watch, found = self._make_watch(substitute), []

        def take(terms: Terms, outputs: Any) -> None:
            watch.stop()
            self._keep_outputs(index, outputs, counts=False)
            figures = measure(watch.readings, self.spans[index][1], None)
            values = {name: t.detach() for name, t in weigh(terms, Shares({}, 1), False).items()}
            found.append(Outcome(watch, figures, values))
            watch.drop_graph()

        yield from self._make_pass(index, take, self._contexts(watch, True), counts=False)
        return found[0]

    def run(
        self,
        index: int | None,
        shares: Shares,
        decide: Decide | None = None,
        factor: float = 1.0,
        substitute: Substitute | None = None,
        around: AbstractContextManager[object] | None = None,
    ) -> Work[Outcome]:
        """Runs a slice, or with None all of them at once. `decide` takes the place of `factor`."""
        watch, found, doubts = self._make_watch(substitute), [], []
        samples = self.samples if index is None else self.spans[index][1]

        def take(terms: Terms, outputs: Any) -> torch.Tensor | None:
            watch.stop()
            self._keep_outputs(index, outputs, counts=True)
            objective = objective_of(weigh(terms, shares, True)) if decide else None
            with self.program.inventory.muting():
                figures = measure(watch.readings, samples, objective)
            watch.drop_graph()
            unweighed = {name: t.detach() for name, t in weigh(terms, shares, True).items()}
            found.append(Outcome(watch, figures, unweighed))
            try:
                self._see(index, found[0])
                chosen = factor if decide is None else decide(index or 0, figures)
            except Doubt as doubt:
                # The user's code lies between here and the yield.
                doubts.append(doubt.with_traceback(None))
                return None
            objective = self.loss.add(terms, shares.times(chosen), is_part=True)
            return objective if self._differentiates() else None

        contexts = self._contexts(watch, not self._differentiates())
        contexts[:0] = [] if around is None else [around]
        yield from self._make_pass(index, take, contexts, counts=True)
        if doubts:
            raise doubts.pop()
        yield from self._end_slice(index)
        return found[0]


@contextmanager
def entering(contexts: Sequence[AbstractContextManager[object]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield
