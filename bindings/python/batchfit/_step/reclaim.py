"""Making room after a fault, and telling the machine what holds the rest."""

from collections.abc import Iterable
from typing import Any

import torch

from .. import _core
from .._devices.garbage import Collector
from .._devices.memory import Devices, read_refusal
from .._local import local_of
from .._update.need import can_reserve, holding
from .jobs import Job


def _count_bytes(values: Iterable[Any]) -> int:
    return sum(
        local_of(value).numel() * value.element_size()
        for value in values
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)
    )


def _count_holdings(job: Job) -> tuple[int, int, int, bool]:
    parameters = job.inventory.parameters
    trained = [p for p in parameters if p.requires_grad and job.runs_backward]
    states = [state for optimizer in job.inventory.optimizers for state in optimizer.state.values()]
    still_to_come = {
        device: _count_bytes(p for p in trained if p.device == device and p.grad is None)
        for device in {p.device for p in trained}
    }
    return (
        _count_bytes(parameters),
        _count_bytes(trained),
        sum(_count_bytes(state.values()) for state in states if isinstance(state, dict)),
        can_reserve(holding(still_to_come.items())),
    )


class Reclaimer:
    def __init__(self, machine: _core.Machine, devices: Devices) -> None:
        self._machine = machine
        self._devices = devices
        self.begin()

    def begin(self) -> None:
        """At the start of each call."""
        self._collector = Collector()

    def reclaim(self, job: Job, fault: BaseException | None) -> int:
        """Carries out RECLAIM, and gives the next action."""
        depth = self._machine.reclaim_depth()
        collected = self._collector.collect(depth)
        emptied = self._devices.empty_caches()
        if depth == _core.RECLAIM_THOROUGH:
            self._machine.state_holdings(*_count_holdings(job))
            # Trying the gradients for size has left a block in the cache.
            self._devices.empty_caches()
        self._devices.have_flushed()
        reading = (*self._devices.read(), *read_refusal(fault))
        return self._machine.report_reading(*reading, False, collected or emptied)
