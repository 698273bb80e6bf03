"""Calls that compute gradients. A fault in any slice starts the whole batch again."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch

from .._aliases import separate_gradients
from .._classify import classify
from .._data.batch import Batch
from .._data.layouts import count_as_at_first
from .._data.loss import BatchLoss, Hints, Shares, Terms
from .._data.nest import spell
from .._data.outputs import Outputs
from .._errors import BatchError, Error
from .._exactness.errors import is_fault
from .._exactness.finding import Program
from .._exactness.passes import Pass, Work
from .._inventory import Inventory
from .._parallel.one_process import Alone
from .._results import Result
from .._rollback.rollback import Rollback
from .._update.updater import Updater
from .batch_norm import aging_by_slice
from .float32_accumulation import Float32Accumulation
from .jobs import UNCHANGED, Job
from .slices import ExactSlices
from .slicing import Slicing


class Tools(NamedTuple):
    """What a tuner lends to each call that computes gradients."""

    rollback: Rollback
    accumulation: Float32Accumulation
    updater: Updater


class GradientJob(Job):
    """With `updates` it starts from cleared gradients; without, it adds to those that are there.

    Attributes:
        has_micro_batches: Whether `batches` are several losses to add up, even if there is one.
    """

    slicing: Slicing
    has_micro_batches = False
    pad_value: float | None = None

    def __init__(
        self,
        inventory: Inventory,
        batches: list[Batch],
        hints: Hints,
        tools: Tools,
        slicing: Slicing,
        sharing: Alone,
        updates: bool,
    ) -> None:
        super().__init__(inventory, batches[0], tools.rollback)
        self.batches = batches
        self.loss = self._own_loss = BatchLoss(hints)
        self.slicing = slicing
        self.sharing = sharing
        _, self._accumulation, self._updater = tools
        self.updates = updates
        self._has_failed = False
        self._samples_in_all = self._samples_weighed = 0.0
        self._outputs: Outputs | None = None
        self._attempt: Work[None] | None = None
        # Where trimming has cut the batch that the machine plans for in another way.
        self._own_counts: tuple[int, ...] = ()
        self._order: list[int] | None = None
        self._inputs = []
        for batch in batches:
            for tensor, _, path, _ in batch.tensors:
                if not tensor.requires_grad:
                    continue
                if not tensor.is_leaf:
                    raise BatchError(
                        f"{spell('batch', path)} carries a graph, which cannot be run through once "
                        "for each slice; compute it inside the function, or .detach() it"
                    )
                self._inputs.append(tensor)

    def prepare(self) -> None:
        kept = self._inputs + self.rollback.tracked_leaves
        if self.updates:
            self.inventory.clear_gradients()
        else:
            kept += self.inventory.parameters
        if kept:
            self.rollback.gradients.save(kept)
        self.rollback.save(self.inventory)

    @property
    def _leaves(self) -> tuple[torch.Tensor, ...]:
        return (*self.inventory.parameters, *self._inputs, *self.rollback.tracked_leaves)

    def describe(self) -> Program:
        leaves = list({id(leaf): leaf for leaf in self._leaves if leaf.requires_grad}.values())
        can_rescale = len(self.batches) == 1 and all(leaf.grad is None for leaf in leaves)
        # In lockstep, the gradients hold the other ranks' slices too.
        can_rescale &= not self.sharing.in_lockstep
        function = getattr(self, "function", None)
        return Program(
            self.inventory,
            self.rollback,
            self.loss.hints,
            leaves,
            False,
            can_rescale,
            self.pad_value,
            function,
            in_lockstep=self.sharing.in_lockstep,
        )

    def check(self) -> Work[None]:
        if not self.rollback.gradients.is_whole:
            raise MemoryError("no host memory to set the pending gradients aside for a check")
        return self.slicing.run_check(self.batches, self.min_slice, self.describe)

    def work(self) -> Work[None]:
        if self.index == 0 or self._attempt is None:
            self._attempt = self._run_attempt()
        return self._attempt

    def begin_gradients(self) -> None:
        if not self._samples_weighed and self.has_micro_batches:
            self._samples_weighed = 1
        elif not self._samples_weighed:
            batch = self.batches[0]
            own = count_as_at_first(batch) if self.sharing.across_ranks else batch.samples
            self._samples_in_all = self.sharing.weigh(own, self.loss, batch.whole)
            self._samples_weighed = own
        self.sharing.begin_attempt()
        self._slices_to_end = self.slices - 1
        if self.slices > 1:
            finding = self.slicing.finding
            in_one_pass = self.is_exact and finding and finding.method.runs_in_one_pass
            self._accumulation.begin(self.inventory.parameters, 1 if in_one_pass else self.slices)

    def _run_attempt(self) -> Work[None]:
        if self.slices == 1 and self.slicing.may_speed_up and self.rollback.gradients.is_whole:
            yield from self.slicing.check_for_speed(self.batches, self.min_slice, self.describe)
        self.begin_gradients()
        self._is_last_batch = True
        if self.has_micro_batches:
            yield from self._run_micro_batches()
        else:
            batch = self.batches[0]
            # The other ranks keep the number that they were told, even if the layout has changed.
            samples_in_all = self._samples_in_all * batch.samples / self._samples_weighed
            samples_in_all = self.sharing.count_in_all(batch.samples, samples_in_all)
            yield from self._run_batch(0, self.loss, samples_in_all)
            self.result.outputs = self.join_outputs()
            if self.slices > 1 or self._own_counts:
                self.result.own_losses = (self.loss.own(batch.samples / samples_in_all),)
        for _ in range(self._slices_to_end):
            yield None
        self.end_gradients()

    def _run_micro_batches(self) -> Work[None]:
        losses, outputs = [], []
        for index, batch in enumerate(self.batches):
            self._is_last_batch = index == len(self.batches) - 1
            self._own_loss = loss = BatchLoss(self.loss.hints)
            yield from self._run_batch(index, loss, batch.samples)
            loss.check()
            self.loss.take_in(loss)
            losses.append(loss.total()[0])
            outputs.append(self.join_outputs())
        self.result.own_losses = tuple(losses)
        self.result.outputs = outputs if any(each is not None for each in outputs) else None

    def _run_batch(self, micro_batch: int, loss: BatchLoss, samples_in_all: float) -> Work[None]:
        batch = self.batches[micro_batch]
        counts = (batch.samples,) if self.slices == 1 else self.slicing.cut(batch.samples)
        loss.always_differentiates = self.sharing.in_lockstep
        slicing, self._order = self.slicing, None
        check, trimming = slicing.check, slicing.trimming if self.is_exact else None
        trimming = None if self.sharing.in_lockstep else trimming
        if trimming is not None and (packed := trimming.pack(micro_batch, slicing.finding)):
            work = self._run_trimmed(micro_batch, packed, max(counts), loss, samples_in_all)
            return trimming.time_slices(micro_batch, packed, work) if slicing.wants_speed else work
        if len(counts) > 1 and self.is_exact and check is not None:
            return ExactSlices(
                self, check.program, check.finding, batch, counts, loss, samples_in_all, micro_batch
            ).run_all()
        work = self._run_as_given(micro_batch, counts, loss, samples_in_all)
        if trimming is not None and slicing.wants_speed and len(counts) == 1:
            return trimming.time_whole(micro_batch, slicing.finding, work)
        return work

    def _run_trimmed(
        self,
        micro_batch: int,
        counts: list[int],
        planned_slice: int,
        loss: BatchLoss,
        samples_in_all: float,
    ) -> Work[None]:
        check, trimming = self.slicing.check, self.slicing.trimming
        assert check is not None and trimming is not None
        batch, finding = trimming.batches[micro_batch], check.finding
        assert batch is not None
        self._order = batch.order
        if self.batches[micro_batch] is self.batch:
            self._own_counts = tuple(counts)
        slices = ExactSlices(
            self, check.program, finding, batch, counts, loss, samples_in_all, micro_batch
        )
        try:
            yield from slices.run_all()
        except Exception as error:
            finding.may_overfill &= not (is_fault(error) and slices.span[1] > planned_slice)
            raise
        if self._outputs is not None:
            trimming.watch_outputs(micro_batch, finding, self._outputs)

    def _run_as_given(
        self, micro_batch: int, counts: Sequence[int], loss: BatchLoss, samples_in_all: float
    ) -> Work[None]:
        """The whole batch, or slices that need not be exact."""
        batch, slices, finding = self.batches[micro_batch], len(counts), self.slicing.finding
        whole = None if slices == 1 else batch.whole
        first, retains_graph = 0, finding is not None and finding.retains_graph
        for index, count in enumerate(counts):
            around: AbstractContextManager[object] = UNCHANGED
            data = batch.cut(first, count)
            shares = loss.shares_of(data, whole, count / samples_in_all)
            if slices > 1:
                batch.refuse_edited(shared_only=True)
                around = aging_by_slice(self.inventory.batch_norms, index, slices)
                if finding is not None and finding.is_nearer_a_sum and not loss.has_hints:
                    shares = Shares({}, batch.samples / samples_in_all)
            take = partial(self._take, loss, shares, count < samples_in_all, count, index, slices)
            current = Pass(data, first, count, index, slices, take, around, micro_batch)
            current.retains_graph, current.has_own_totals = retains_graph, True
            current.is_weighed = slices > 1 or shares.others != 1
            del data
            try:
                yield current
            except Exception as error:
                if batch.problem is None or isinstance(error, Error) or classify(error) != "other":
                    raise
                raise BatchError(f"{batch.problem}. The function raised: {error}") from error
            first += count
            if self.slices > 1:
                yield from self.end_slice(index == slices - 1)

    def _take(
        self,
        loss: BatchLoss,
        shares: Shares,
        is_part: bool,
        count: int,
        index: int,
        slices: int,
        terms: Terms,
        outputs: Any,
    ) -> torch.Tensor | None:
        if outputs is not None or self._outputs is not None:
            self.keep_outputs(outputs, count, index, slices)
        return loss.add(terms, shares, is_part)

    def excuse_loss(self, has_loss: bool) -> None:
        self._own_loss.excuse(has_loss)
        separate_gradients(self._leaves)

    def keep_outputs(self, outputs: Any, count: int, index: int, slices: int) -> None:
        if index == 0 and outputs is not None:
            self._outputs = Outputs(None, self.pad_value, self.batches[0].is_plain)
        if self._outputs is not None:
            self._outputs.put(index, count, outputs, slices == 1)

    def join_outputs(self) -> Any:
        outputs, self._outputs = self._outputs, None
        return None if outputs is None else outputs.join(self._order)

    def weigh(self, returned: Any, current: Pass) -> torch.Tensor | None:
        objective = super().weigh(returned, current)
        is_last = (current.micro_batch + 1, current.index + 1) == (
            len(self.batches),
            current.slices,
        )
        if objective is not None and is_last and not current.is_trial:
            self.sharing.expect_last_backward(self.slices)
        return objective

    def backward(self, objective: torch.Tensor | None, current: Pass) -> None:
        super().backward(objective, current)
        is_only_one = self.slices == current.slices == len(self.batches) == 1 and self.updates
        if not is_only_one or self.sharing.across_ranks:
            separate_gradients(self._leaves)
            self.sharing.end_backward()

    def scale(self, objective: torch.Tensor) -> torch.Tensor:
        return self._updater.scaling.scale(objective)

    def is_wanted_anywhere(self, is_wanted: bool) -> bool:
        return any(self.sharing.pool(is_wanted))

    def rescale_gradients(self, factor: float) -> None:
        assert self.slicing.check is not None
        gradients = [leaf.grad for leaf in self.slicing.check.program.leaves]
        with torch.no_grad():
            for gradient in (*gradients, *self._accumulation.sums):
                if gradient is not None:
                    gradient.mul_(factor)

    def end_slice(self, is_last: bool) -> Work[None]:
        is_final = is_last and self._is_last_batch
        self._accumulation.add_slice(is_final)
        if self._slices_to_end and not is_final:
            self._slices_to_end -= 1
            yield None

    def end_gradients(self) -> None:
        self.loss.check()
        self.result.loss, self.result.losses = self.loss.total()
        if self._has_failed or not self.is_exact:
            self.result.exact = self.slicing.settle(self.is_exact, self.rollback, self._has_failed)
        self.sharing.prepare(self.loss.terms, self.result.exact)

    def update(self) -> None:
        self.sharing.sum(self.result)
        if self.updates:
            self._updater.guard_update(self.inventory, self.sharing.needs_snapshot)
            with self.sharing.around_update():
                self._updater.apply(self.inventory, self.result, self.sharing.meet_before_step)

    def drop_attempt(self) -> None:
        self.result = Result()
        self._has_failed = True
        self.slicing.may_try_whole |= self.slices == 1
        self._outputs = self._attempt = None
        self._own_counts = ()
        self.loss.restart()
        self._accumulation.release()
        if self.updates:
            self.inventory.clear_gradients()

    def commit(self, counts: tuple[int, ...]) -> None:
        self.result.slices = (self._own_counts or counts) if self.has_samples else ()
        self.sharing.commit()
        self._updater.note_pending(None if self.updates else self.result)
        if self.updates:
            self._updater.commit(self.inventory)
            self.inventory.clear_gradients()

    def skip(self) -> None:
        self._updater.note_pending(None if self.updates else Result())


class IdleJob(GradientJob):
    """For a rank whose batch is empty, as the last one of an epoch may be."""

    has_samples = False

    def work(self) -> Work[None]:
        if self.sharing.in_lockstep:
            raise BatchError("the model or loss talks to other ranks, so each needs a sample")
        if not self._samples_weighed:
            self._samples_weighed = self.sharing.weigh(0, self.loss, None)
        self.sharing.begin_attempt()
        self.sharing.prepare({}, True)
        yield from ()
