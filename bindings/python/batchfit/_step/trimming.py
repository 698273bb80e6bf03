"""One call's padded batches: whether their slices are trimmed, and how they are cut then.

Trimming comes on top of exact slices. Once the check has found those, a trial tells whether padding
counts, for each kind of padding that the program meets. It repeats with the check, and for each
sample that is shorter or batch that is wider than any before. From then on both the check and the
real slices get the batch sorted and trimmed, so that they see the same. If the check fails on that,
trimming pauses, and the check starts afresh."""

from array import array
from collections.abc import Callable, Sequence
from time import perf_counter

from .. import _core
from .._data.batch import USUAL, Batch
from .._data.outputs import Outputs, form_of
from .._data.padding import Padding, Trimmed, find_paddings
from .._exactness.check import Check
from .._exactness.finding import Doubt, Finding, Program
from .._exactness.padding_trial import PaddingCounts, PaddingTrial
from .._exactness.passes import Work
from .._exactness.state import FLOWS, id_of
from .._exactness.watch import GradientsUsed
from .._rollback.attributes import read

_MAX_KINDS = 64


def allows_trimming(finding: Finding) -> bool:
    is_plain = finding.slicing == _core.SLICING_EXACT and finding.layout in (None, USUAL)
    return is_plain and finding.steps >= finding.trims_from_step


def _minds_order(finding: Finding, program: Program) -> bool:
    """A list that grows does, and so may anything but a metric that each slice changes in turn."""
    metrics = program.rollback.state.attributes.metric_tables
    return program.rollback.tracks_containers or any(
        isinstance(read(cell), list)
        or (finding.rules.get(id_of(cell)) == FLOWS and id(cell[0]) not in metrics)
        for cell in finding.cells.values()
    )


def _widen(finding: Finding, padding: Padding) -> tuple[int, int]:
    shortest, widest = finding.tried_extents.get(padding.kind, (padding.width, 0))
    return min(shortest, *padding.lengths), max(widest, padding.width)


def _is_blank(finding: Finding, padding: Padding) -> bool:
    is_known = padding.kind in finding.blank_paddings
    return is_known and _widen(finding, padding) == finding.tried_extents[padding.kind]


def _refuse(finding: Finding, padding: Padding) -> None:
    finding.refused_paddings.add(padding.kind)
    finding.blank_paddings.pop(padding.kind, None)


class Trimming:
    """Each list has an item for each micro-batch.

    Attributes:
        batches: Those that are trimmed when they are cut.
    """

    def __init__(
        self,
        machine: _core.Machine,
        batches: Sequence[Batch],
        lengths: Sequence[list[int]] | None,
        trims: bool,
        reorders: bool | Callable[[], bool],
        synchronise: Callable[[], None],
    ) -> None:
        self._machine = machine
        self._paddings = [
            find_paddings(batch, lengths[index] if lengths else None) if trims else []
            for index, batch in enumerate(batches)
        ]
        self._reorders = reorders
        self._synchronise = synchronise
        self.batches: list[Trimmed | None] = [None] * len(batches)
        self.is_padded = any(self._paddings)

    def _multiple(self, finding: Finding | None) -> int:
        return max(self._machine.rules()[1], finding.multiple if finding else 0)

    def _candidates(self, index: int, finding: Finding | None) -> list[Padding]:
        refused = finding.refused_paddings if finding else ()
        return [each for each in self._paddings[index] if not refused or each.kind not in refused]

    def _pack(self, padding: Padding, order: list[int], finding: Finding | None) -> list[int]:
        sizes = array("q", [padding.sizes[row] for row in order]).tobytes()
        may_overfill = finding is None or finding.may_overfill
        return self._machine.pack(sizes, padding.width, self._multiple(finding), may_overfill)

    def would_cut(self, finding: Finding | None) -> bool:
        """Whether a batch that fits is worth a check."""
        if finding is not None and not allows_trimming(finding):
            is_paused = finding.steps < finding.trims_from_step
            if is_paused or finding.is_exact or not finding.is_due:
                return False
        return any(
            self._pack(padding, padding.sort(self._multiple(finding)), finding)
            for index in range(len(self.batches))
            for padding in self._candidates(index, finding)
        )

    def recall(self, check: Check | None) -> None:
        """Trims the batches whose kind of padding has passed its trial."""
        self.batches = [None] * len(self.batches)
        if check is None or check.obstacle is not None or not allows_trimming(check.finding):
            return
        finding = check.finding
        may_sort = self._reorders() if callable(self._reorders) else self._reorders
        sorts = may_sort and not _minds_order(finding, check.program)
        for index, paddings in enumerate(self._paddings):
            for padding in (each for each in paddings if _is_blank(finding, each)):
                order = padding.sort(self._multiple(finding) if sorts else padding.batch.samples)
                self.batches[index] = Trimmed(padding, order)

    def try_out(self, check: Check, min_slice: int) -> Work[None]:
        finding, multiple = check.finding, self._multiple(check.finding)
        least = -(-max(min_slice, self._machine.rules()[0]) // multiple) * multiple
        for index in range(len(self.batches)) if allows_trimming(finding) else ():
            for padding in self._candidates(index, finding):
                if not _is_blank(finding, padding) and 2 * least <= padding.batch.samples:
                    yield from self._try(check, padding, (least, multiple))
                if padding.kind not in finding.refused_paddings:
                    break
        self.recall(check)

    def _try(self, check: Check, padding: Padding, rules: tuple[int, int]) -> Work[None]:
        finding = check.finding
        kinds = finding.tried_extents.keys() | finding.refused_paddings
        if padding.kind not in kinds and len(kinds) >= _MAX_KINDS:
            return
        is_brief = padding.kind in finding.blank_paddings
        with check.trying() as clear_gradients:
            trial = PaddingTrial(check.program, finding, padding, clear_gradients)
            try:
                form = yield from trial.run(*rules, is_brief)
            except (PaddingCounts, GradientsUsed):
                _refuse(finding, padding)
            else:
                if form is not None:
                    finding.tried_extents[padding.kind] = _widen(finding, padding)
                    finding.blank_paddings[padding.kind] = form

    def pack(self, index: int, finding: Finding | None) -> list[int]:
        """The samples in each slice. Empty if the batch is not trimmed, or is to run whole."""
        batch = self.batches[index]
        return [] if batch is None else self._pack(batch.padding, batch.order, finding)

    def watch_outputs(self, index: int, finding: Finding, outputs: Outputs) -> None:
        """Of trimmed slices. Any that no trial has seen may have lost positions."""
        batch = self.batches[index]
        assert batch is not None
        if not outputs.have_one_shape:
            _refuse(finding, batch.padding)
            raise Doubt("the outputs of trimmed slices differ in shape", micro_batch=index)
        if not form_of(outputs.first) <= finding.blank_paddings[batch.padding.kind]:
            raise Doubt("no trial has returned such outputs", micro_batch=index)

    def time_whole(self, index: int, finding: Finding | None, work: Work[None]) -> Work[None]:
        for padding in self._candidates(index, finding)[:1]:
            area = padding.batch.samples * padding.width
            return self._time(work, 1, area, padding.width, self._machine.times_whole())
        return work

    def time_slices(self, index: int, counts: list[int], work: Work[None]) -> Work[None]:
        batch, area, first = self.batches[index], 0, 0
        assert batch is not None
        for count in counts:
            area += count * batch.padding.columns(batch.order[first : first + count])[1]
            first += count
        return self._time(work, len(counts), area, batch.padding.width, True)

    def _time(
        self, work: Work[None], slices: int, area: int, width: int, is_timed: bool
    ) -> Work[None]:
        def read_clock() -> float:
            self._synchronise()
            return perf_counter()

        start = read_clock() if is_timed else 0
        yield from work
        self._machine.note_speed(slices, area, width, read_clock() - start if is_timed else 0)
