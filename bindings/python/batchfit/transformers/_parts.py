"""Running a trainer's own code in the parts of one call of the tuner."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from .. import Attempts, Part, Result, Whole
from ..integration import replacing
from ._gathers import Gathers
from ._ledger import Ledger, Saved, restore


class Parts:
    """It keeps the trainer's state before each micro-batch, and what each slice has left."""

    def __init__(self, trainer: Any, ledger: Ledger, gathers: Gathers | None) -> None:
        self._trainer, self._ledger, self._gathers = trainer, ledger, gathers
        self._starts = [ledger.save()]
        self._ends: list[Saved] = []

    def _hold_log(self, logs: Any, *arguments: Any, **keywords: Any) -> None:
        self._ledger.logs.append((dict(logs), arguments, keywords))

    def run(self, attempts: Attempts, work: Callable[[Part], object]) -> Result:
        """A call that does not commit leaves no trace."""
        try:
            for number, part in enumerate(attempts):
                if number > 0:
                    restore(self._starts[part.micro_batch])
                with part:
                    answering = self._gathers.answering(part) if self._gathers else nullcontext()
                    with answering, replacing(self._trainer, log=self._hold_log):
                        work(part)
                    self._set_aside(part)
        except BaseException:
            restore(self._starts[0])
            raise
        if attempts.result.skipped:
            restore(self._starts[0])
        held, self._ledger.logs[:] = self._ledger.logs[:], []
        for logs, arguments, keywords in held:
            self._trainer.log(logs, *arguments, **keywords)
        return attempts.result

    def _set_aside(self, part: Part) -> None:
        ledger, start = self._ledger, self._starts[part.micro_batch]
        end = ledger.save()
        if part.is_recap:
            end = ledger.merge(start, self._ends, end)
        elif part.is_trial or part.slices > 1:
            changes = ledger.see(start, end, part, bool(self._gathers and self._gathers.are_used))
            part.note(Whole(changes))
            if changes:
                part.ask_for_recap()
            if part.has_own_totals:
                self._ends[part.index :] = [end]
            if part.is_trial or part.index < part.slices - 1:
                return
            end = ledger.merge(start, self._ends, end)
        self._starts[part.micro_batch + 1 :] = [end]
        if part.slices > 1:
            restore(end)
