"""Creating the C state machine, and summing up what it has counted."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from .. import _core
from .._log import show
from .offers import describe_offers
from .settings import translate

_TOTALS = ("steps", "faults", "faults_recovered", "skips")


class Summary:
    def __init__(self, machine: _core.Machine) -> None:
        self._machine = machine
        self._process = os.getpid()
        self._told = dict.fromkeys(_TOTALS, 0)

    def log(self) -> None:
        jobs = self._machine.export_jobs().values()
        totals = {name: sum(job[name] for job in jobs) for name in _TOTALS}
        steps, faults, recovered, skips = (totals[name] - self._told[name] for name in _TOTALS)
        self._told = totals
        if faults > 0 and self._machine.settings()["log"] > 0:
            text = (
                f"in {steps} steps and evaluations, {recovered} of {faults} faults were recovered"
            )
            show(logging.INFO, text + (f"; batches skipped: {skips}" if skips else ""))

    def close(self) -> None:
        if os.getpid() == self._process:
            self.log()
        self._machine.close()


def create_machine(
    options: Mapping[str, Any], messages: list[tuple[int, str]], group: Any
) -> _core.Machine:
    texts = []
    for name, value in options.items():
        if name.lower() == "remedies" and isinstance(value, bool):
            value = "all" if value else "none"
        if name.lower() == "remedies" and isinstance(value, (list, tuple, set, frozenset)):
            value = ",".join(map(str, value)) or "none"
        if value is not None:
            text = value if isinstance(value, (bytes, os.PathLike)) else str(value)
            texts.append(name.encode() + b"=" + os.fsencode(text).replace(b"\0", b"\\0"))
    try:
        return _core.Machine(
            texts,
            describe_offers(),
            messages,
            *((0, 1) if group is None else (group.rank(), group.size())),
        )
    except ValueError as refusal:
        raise translate(refusal) from None
