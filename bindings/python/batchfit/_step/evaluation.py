"""Calls without gradients. A slice that has run is kept, and a fault repeats only its own."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _core
from .._data.batch import Batch
from .._data.layouts import MAX_FIELDS
from .._data.loss import WHOLLY, BatchLoss, Hints, Shares, Terms, weigh
from .._data.outputs import Device, Outputs
from .._data.padding import Trimmed
from .._exactness.errors import is_of_cutting, without_variables
from .._exactness.figures import measure
from .._exactness.finding import Doubt, Finding, Program
from .._exactness.passes import Pass, Work
from .._exactness.stage import Outcome, Span, entering
from .._exactness.two_passes import Totals, TwoPasses
from .._exactness.vigil import are_alike
from .._exactness.watch import Substitute, Watch
from .._exactness.weights import FOUND, SUMMED
from .._inventory import Inventory
from .._remedies.eager import running_eagerly
from .._rollback.rollback import Rollback
from .batch_norm import aging_by_slice
from .jobs import Job
from .slices import spans_of
from .slicing import Slicing


class _Kept(NamedTuple):
    span: Span
    terms: Terms
    shares: Shares
    outcome: Outcome | None


def _is_time_major(module: nn.Module) -> bool:
    return isinstance(module, (nn.RNNBase, nn.MultiheadAttention)) and not module.batch_first


class MapJob(Job):
    """It is checked if it may report a loss, or if its batch may be laid out another way."""

    evaluates = True
    runs_backward = False
    slicing: Slicing

    def __init__(
        self,
        inventory: Inventory,
        batch: Batch,
        rollback: Rollback,
        slicing: Slicing,
        hints: Hints | None,
        device: Device,
        pad_value: float | None,
    ) -> None:
        super().__init__(inventory, batch, rollback)
        self.slicing = slicing
        self._loss = BatchLoss(hints or Hints())
        self._pad_value = pad_value
        self._outputs = Outputs(device, pad_value, batch.is_plain)
        self._kept: list[_Kept] = []
        self._may_check = slicing.wants_check
        is_in_doubt = not batch.is_plain or batch.longest_list > MAX_FIELDS
        wants_trimming = slicing.lengths is not None or slicing.wants_speed
        is_known = slicing.finding is not None
        self._has_reason = hints is not None or is_in_doubt or is_known or wants_trimming
        self._trimmed: Trimmed | None = None
        self._wants_recap = False
        slicing.wants_check &= self._has_reason

    def unpack(self, returned: Any) -> tuple[Terms, Any]:
        return {}, returned

    def _describe(self) -> Program:
        function = getattr(self, "function", None)
        hints = self._loss.hints
        return Program(
            self.inventory,
            self.rollback,
            hints,
            (),
            True,
            False,
            self._pad_value,
            function,
            in_lockstep=self.sharing.in_lockstep,
        )

    def check(self) -> Work[None]:
        is_square = any(t.shape[1:2] == (self.batch.samples,) for t, *_ in self.batch.tensors)
        has_reason = self._has_reason or is_square or self.slicing.knows_other_layouts
        has_reason = has_reason or any(map(_is_time_major, self.inventory.modules))
        if any(self.sharing.pool(has_reason or self.sharing.obstacle is not None)):
            self.slicing.wants_check = True
            yield from self.slicing.run_check(self.batches, self.min_slice, self._describe)

    def _make_pass(self, span: Span, take: Any, watch: Watch | None, is_trial: bool) -> Pass:
        contexts: list[Any] = [torch.no_grad()]
        if self.slices > 1 and not is_trial:
            contexts.append(aging_by_slice(self.inventory.batch_norms, self.index, self.slices))
        if watch is not None:
            assert self.slicing.finding is not None
            contexts += [running_eagerly()] * self.slicing.finding.runs_eagerly + [watch]
        # A slice of a tensor that has a graph, or what `split` makes of it, must get none.
        with torch.no_grad():
            data = (self._trimmed or (self.batch.copying() if watch else self.batch)).cut(*span)
        around = contexts[0] if len(contexts) == 1 else entering(contexts)
        current = Pass(data, *span, self.index, self.slices, take, around, 0, is_trial)
        current.is_recap, current.has_own_totals = is_trial, not is_trial
        current.offers_recap = watch is not None and all(kept.outcome for kept in self._kept)
        return current

    def _find_shares(self, finding: Finding | None) -> Shares:
        batch, share = self._trimmed or self.batch, self.count / self.batch.samples
        if (
            finding is not None
            and finding.is_exact
            and finding.method in (FOUND, SUMMED, TwoPasses())
        ):
            return WHOLLY if finding.method == SUMMED else Shares({}, share)
        if finding is not None and finding.is_nearer_a_sum and not self._loss.has_hints:
            return WHOLLY
        data = batch.cut(self.first, self.count) if self._loss.has_hints else None
        return self._loss.shares_of(data, None if self.slices == 1 else batch.whole, share)

    def _watch(self, finding: Finding, substitute: Substitute | None) -> Watch:
        return Watch(finding.sites, finding.paths, substitute, is_trial=False)

    def work(self) -> Work[None]:
        slicing = self.slicing
        self._has_own_slices = self.slices == 1 and slicing.may_speed_up
        if self._has_own_slices:
            return self._run_for_speed()
        if self.first == 0:
            trimming = slicing.trimming if self.slices > 1 and self.is_exact else None
            self._trimmed = None if trimming is None else trimming.batches[0]
        return self._run_slice()

    def _run_for_speed(self) -> Work[None]:
        slicing = self.slicing
        yield from slicing.check_for_speed(self.batches, self.min_slice, self._describe)
        trimming = slicing.trimming
        assert trimming is not None
        counts = trimming.pack(0, slicing.finding)
        self._trimmed = trimming.batches[0] if counts else None
        if counts:
            yield from trimming.time_slices(0, counts, self._run_slices(counts))
        else:
            yield from trimming.time_whole(0, slicing.finding, self._run_slice())

    def _run_slices(self, counts: list[int]) -> Work[None]:
        """In place of the machine's one."""
        self.slices = len(counts)
        for index, span in enumerate(spans_of(counts)):
            self.index, (self.first, self.count) = index, span
            yield from self._run_slice()

    def _run_slice(self) -> Work[None]:
        self._outputs.drop_from(self.index)
        del self._kept[self.index :]
        self.batch.refuse_edited(shared_only=True)
        finding = self.slicing.finding if self.slices > 1 else None
        has_totals = finding is not None and finding.is_exact and finding.method == TwoPasses()
        watch = self._watch(finding, None) if finding and has_totals else None
        span, shares = (self.first, self.count), self._find_shares(finding)

        def take(terms: Terms, outputs: Any) -> None:
            outcome = None
            if watch is not None:
                watch.stop()
                outcome = Outcome(watch, measure(watch.readings, self.count, None), {})
            self._kept.append(_Kept(span, terms, shares, outcome))
            self._outputs.put(self.index, self.count, outputs, self.slices == 1)

        try:
            yield (current := self._make_pass(span, take, watch, is_trial=False))
            self._wants_recap |= current.wants_recap
        except Exception as error:
            is_unchecked = self._may_check and self.slicing.check is None
            if not (is_unchecked and self.first == 0 and self.slices > 1 and is_of_cutting(error)):
                raise
            self._has_reason = True
            raise Doubt("a slice has failed", [span], error=without_variables(error)) from None
        # Slices that the machine has kept cannot be run again.
        is_last_of_own = self._has_own_slices and self.index == self.slices - 1
        if self._trimmed is not None and (self.first == 0 or is_last_of_own):
            assert self.slicing.trimming is not None and finding is not None
            self.slicing.trimming.watch_outputs(0, finding, self._outputs)
        if self.index == self.slices - 1:
            yield from self._finish(finding if has_totals else None)

    def _finish(self, finding: Finding | None) -> Work[None]:
        self.result.outputs = self._outputs.join(self._trimmed.order if self._trimmed else None)
        self.result.slices = tuple(self._outputs.counts)
        if not self.is_exact:
            self.result.exact = self.slicing.settle(self.is_exact, self.rollback, False)
        self._loss.restart()
        outcomes = [kept.outcome for kept in self._kept if kept.outcome is not None]
        is_watched = len(outcomes) == len(self._kept)
        is_wanted = bool(finding and is_watched and self._needs_whole_loss(finding, outcomes))
        if self.slices > 1 and any(self.sharing.pool(is_wanted)):
            has_whole = False
            if finding and is_wanted:
                has_whole = yield from self._take_whole_loss(finding, outcomes)
            else:
                yield from self._run_once_more(self._kept[0].span)
            if any(self.sharing.pool(is_wanted and not has_whole and self._wants_recap)):
                yield from self._run_once_more(self._kept[-1].span)
            self._kept = [] if has_whole else self._kept
        for kept in self._kept:
            if kept.terms:
                self._loss.add(kept.terms, kept.shares, self.slices > 1)
        self.result.loss, self.result.losses = self._loss.total()

    def _run_once_more(self, span: Span) -> Work[None]:
        with self.rollback.aside(self.inventory):
            yield self._make_pass(span, lambda *_: None, None, is_trial=True)

    def _needs_whole_loss(self, finding: Finding, outcomes: list[Outcome]) -> bool:
        """Not if a plain mean will do."""
        paths = {path for each in outcomes for path, is_in in each.watch.paths.items() if not is_in}
        if not paths <= finding.paths:
            finding.paths |= paths
            finding.slicing, finding.due_step = _core.SLICING_UNKNOWN, 0
        spans = [kept.span for kept in self._kept]
        is_plain = finding.is_plain_mean and not self._wants_recap
        return not (is_plain and are_alike([each.figures for each in outcomes], spans))

    def _take_whole_loss(self, finding: Finding, outcomes: list[Outcome]) -> Work[bool]:
        """One slice runs again with the whole batch's totals."""
        index = max(range(len(outcomes)), key=lambda at: (len(outcomes[at].figures), at))

        def take(terms: Terms, _outputs: Any) -> None:
            watch.stop()
            self._loss.add(weigh(terms, WHOLLY, True), WHOLLY, True)

        try:
            totals = Totals(finding.sites, outcomes, None, is_differentiated=False)
            watch = self._watch(finding, partial(totals.substitute, index, 1.0))
            with self.rollback.aside(self.inventory):
                yield self._make_pass(self._kept[index].span, take, watch, is_trial=True)
        except Doubt:
            self.result.exact = False
            return False
        return True
