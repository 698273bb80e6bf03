"""One call's part in the exactness check: what it tells the machine, and the user."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from .. import _core
from .._classify import classify
from .._data.batch import USUAL, Batch, Layout
from .._data.loss import Hints
from .._data.padding import Trimmed
from .._errors import BatchError, logger
from .._exactness.check import Check
from .._exactness.errors import is_fault, is_of_cutting
from .._exactness.finding import Doubt, Finding, Program
from .._exactness.passes import Work
from .._exactness.windows import Room
from .._inventory import Inventory
from .._parallel.one_process import ALONE, Alone
from .._rollback.attributes import name_cell
from .._rollback.rollback import Rollback
from .findings_of_ranks import agree
from .settings import Settings
from .trimming import Trimming, allows_trimming

_MAX_FINDINGS = 64
# In one call. The machine would end it a few later.
_MAX_DOUBTS_FOR_SPEED = 5
_training_of = attrgetter("training")

_BATCH_NORM = "BatchNorm normalises over the slice"
_INEXACT = (
    "the batch now runs in slices that are not exact, so the result differs from that of a run "
    "with enough memory: %s. result.exact is False for such steps, and exact='require' forbids them"
)
_UNCHECKED = (
    "the batch now runs in slices that could not be checked, since two of them do not fit "
    "together%s. result.exact is None for such steps, and exact='require' forbids them"
)
_WRONG_HINT = "the weights that were given are wrong, and batchfit uses its own: %s"
_DRIFTS = "slices leave another value in %s than the whole batch would; the update is not affected"
_UNCUT = "only remedies can help this batch after a fault, since %s"
_LOST = (
    "a failed attempt has changed %s, and that was not rolled back. Make it a buffer, pass it in "
    "track=, or change it outside the function"
)


def _place_of(function: Any) -> object:
    """A lambda is a new object in each step."""
    function = getattr(function, "func", function)
    code = getattr(function, "__code__", None)
    return type(function) if code is None else (code.co_filename, code.co_firstlineno)


class Findings:
    """One for each tuner. Programs are told apart by name, function, hints and modules' modes."""

    def __init__(
        self, machine: _core.Machine, settings: Settings, synchronise: Callable[[], None]
    ) -> None:
        self.machine, self.settings, self.synchronise = machine, settings, synchronise
        self.by_program: dict[Hashable, Finding] = {}
        self._warnings: set[tuple[str, str]] = set()

    def add(self, key: Hashable) -> Finding:
        if len(self.by_program) == _MAX_FINDINGS:
            del self.by_program[next(iter(self.by_program))]
        return self.by_program.setdefault(key, Finding())

    def warn(self, message: str, cause: str) -> None:
        if (message, cause) not in self._warnings:
            self._warnings.add((message, cause))
            logger.warning(message, cause)


class Slicing:
    """It costs next to nothing until some program has been checked.

    Attributes:
        wants_check: An evaluation is checked only where there is a reason to.
        lengths: Of the samples in each micro-batch, if the caller has given them.
        reorders: Whether the caller can do without the samples' order.
    """

    lengths: list[list[int]] | None = None
    trims = True
    reorders: bool | Callable[[], bool] = True
    trimming: Trimming | None = None
    ranks: Alone = ALONE
    _doubts = 0

    def __init__(
        self, findings: Findings, inventory: Inventory, name: str, function: Any, hints: Hints
    ) -> None:
        self._findings = findings
        self._inventory = inventory
        self._program = name, function, hints
        self.machine = findings.machine
        self.wants_check, self.wants_speed = findings.settings.checks, findings.settings.wants_speed
        self.check: Check | None = None
        self._doubt: Doubt | None = None
        self.may_try_whole = False
        self.finding = findings.by_program.get(self._key()) if findings.by_program else None
        if self.finding is not None:
            self.finding.steps += 1

    def _key(self) -> Hashable:
        name, function, (weight, reduction, share) = self._program
        modes = bytes(map(bool, map(_training_of, self._inventory.modules)))
        return name, _place_of(function), weight is None, reduction, share is None, modes

    @property
    def layout(self) -> Layout | None:
        return None if self.finding is None else self.finding.layout

    @property
    def knows_other_layouts(self) -> bool:
        """Whether any of the tuner's programs does not have its samples in the usual place."""
        return any(each.layout not in (None, USUAL) for each in self._findings.by_program.values())

    def verdict(self) -> tuple[int, int]:
        finding = self.finding
        if finding is None:
            if self.wants_check:
                return _core.SLICING_UNKNOWN, 0
            has_norms = bool(self._inventory.batch_norms)
            return _core.SLICING_INEXACT if has_norms else _core.SLICING_UNCHECKED, 0
        if self.check is not None and self.check.obstacle is not None:
            return _core.SLICING_INEXACT, finding.multiple
        is_outdated = finding.is_due and not finding.is_exact
        return _core.SLICING_UNKNOWN if is_outdated else finding.slicing, finding.multiple

    @property
    def cause(self) -> str | None:
        obstacle = self.check and self.check.obstacle
        if cause := obstacle or (self.finding and self.finding.cause):
            return cause
        return _BATCH_NORM if self._inventory.batch_norms else None

    @property
    def may_speed_up(self) -> bool:
        """Ranks in lockstep would each want another number of slices."""
        return self.wants_speed and not self.ranks.in_lockstep

    def cut(self, samples: int) -> tuple[int, ...]:
        """The counts of one micro-batch's slices, which are as many on all ranks in lockstep."""
        counts = self.machine.counts(samples)
        if not self.ranks.in_lockstep:
            return counts
        own = len(counts), len(self.machine.counts(samples, samples))
        wanted, most = zip(*self.ranks.pool(own), strict=True)
        return self.machine.counts(samples, min(max(wanted), *most))

    def warn_of_uncut(self, batches: Sequence[Batch]) -> None:
        for batch in batches:
            if batch.layout.is_one:
                self._findings.warn(_UNCUT, "it is not clear where its samples are; pass split=")

    def doubt(self, doubt: Doubt) -> None:
        self._doubt = doubt
        self._doubts += 1

    def _open_trimming(self, batches: Sequence[Batch]) -> Trimming:
        self.trimming = self.trimming or Trimming(
            self.machine,
            batches,
            self.lengths,
            self.trims and not self.ranks.in_lockstep,
            self.reorders,
            self._findings.synchronise,
        )
        return self.trimming

    def check_for_speed(
        self, batches: Sequence[Batch], min_slice: int, describe: Callable[[], Program]
    ) -> Work[None]:
        """For batches that the machine would run whole. It leaves their layout as it is."""
        trimming = self._open_trimming(batches)
        if self._doubts > _MAX_DOUBTS_FOR_SPEED or not trimming.would_cut(self.finding):
            trimming.recall(None)
            return
        self.may_try_whole = True
        try:
            yield from self.run_check(list(batches), min_slice, describe)
        except Exception as error:
            if is_fault(error) or classify(error) == "device_lost":
                raise
            # Nothing needs these slices. If the whole batch meets the error too, it is raised then.
            assert self.check is not None
            self.check.give_up()
            trimming.recall(None)

    def _check_trimmed(self, check: Check, batch: Trimmed, min_slice: int) -> Work[bool]:
        """Tells whether trimming may go on. Groups that it finds may have been torn apart."""
        finding = check.finding
        multiple = finding.multiple
        try:
            yield from check.run(batch, self.room_for(batch, min_slice))
        except Exception as error:
            if not (is_of_cutting(error) or isinstance(error, BatchError)):
                raise
            return False
        return check.obstacle is None and allows_trimming(finding) and finding.multiple == multiple

    def run_check(
        self, batches: list[Batch], min_slice: int, describe: Callable[[], Program]
    ) -> Work[None]:
        """It may lay the batches out another way."""
        if self.finding is None:
            self.finding = self._findings.add(self._key())
        if self.check is not None and self.check.program.in_lockstep != self.ranks.in_lockstep:
            self.check = self.trimming = None
        finding, trimming = self.finding, self._open_trimming(batches)
        finding.may_try_whole |= self.may_try_whole
        self.check = check = self.check or Check(describe(), finding)
        if self._doubt is not None:
            check.note(self._doubt)
            self._doubt = None
        if check.doubt is None:
            trimming.recall(check)
        largest = max(range(len(batches)), key=lambda index: batches[index].samples)
        index = largest if check.doubt is None else check.doubt.micro_batch
        batch, trimmed = batches[index], trimming.batches[index]
        if trimmed is not None and not (yield from self._check_trimmed(check, trimmed, min_slice)):
            check.give_up()
            self.check, trimmed = (check := Check(check.program, finding)), None
            trimming.recall(None)
        if trimmed is None:
            yield from check.run(batch, self.room_for(batch, min_slice))
        if self.ranks.in_lockstep:
            yield from agree(
                self.ranks, check, batches, partial(self.room_for, min_slice=min_slice)
            )
        if finding.layout is not None and finding.layout != batch.layout:
            batches[:] = [each.laid_out(finding.layout) for each in batches]
        if trimming.is_padded:
            yield from trimming.try_out(check, min_slice)
        if finding.hints_miss is not None:
            self._findings.warn(_WRONG_HINT, finding.hints_miss)
        for cell in finding.drifting if finding.is_exact else ():
            self._findings.warn(_DRIFTS, name_cell(cell, self._inventory.models))
        if finding.slicing == _core.SLICING_IMPOSSIBLE and finding.cause is not None:
            self._findings.warn(_UNCUT, finding.cause)

    def room_for(self, batch: Batch, min_slice: int) -> Room:
        counts: Sequence[int] = self.machine.counts(batch.samples)
        least, multiple = self.machine.rules()
        multiple = max(multiple, self.finding.multiple if self.finding else 0)
        least, smallest, largest = max(least, min_slice), min(counts), max(counts)
        if self.trimming is not None and self.trimming.is_padded:
            # Trimmed slices may be of any size, also where the plan is the whole batch.
            smallest = 1
            largest = largest if len(counts) > 1 else min(largest, 4 * max(least, multiple))
        return Room(batch.samples, smallest, largest, least, multiple)

    def settle(self, is_exact: bool | None, rollback: Rollback, has_failed: bool) -> bool | None:
        """For the attempt that has run through. Gives its result's `exact`, and warns."""
        if is_exact is None and self.finding and self.finding.slicing == _core.SLICING_INEXACT:
            is_exact = False
        if is_exact is False:
            self._findings.warn(_INEXACT, self.cause or "its checks did not come to an end")
        elif is_exact is None and self.wants_check:
            self._findings.warn(_UNCHECKED, "")
        if not has_failed:
            return is_exact
        lost = rollback.lost + (self.check.unsaved if self.check else [])
        for cell in lost:
            self._findings.warn(_LOST, name_cell(cell, self._inventory.models))
        rollback.adopt(lost)
        return False if any(not isinstance(table[key], list) for table, key in lost) else is_exact
