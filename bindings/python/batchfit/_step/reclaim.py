"""Making room after a fault."""

from collections.abc import Sequence

import torch

from .. import _core
from .._devices.garbage import Collector
from .._devices.memory import Devices, read_refusal
from .._update.updater import Updater
from .float32_accumulation import Float32Accumulation


class Reclaimer:
    def __init__(
        self,
        machine: _core.Machine,
        devices: Devices,
        updater: Updater,
        accumulation: Float32Accumulation,
    ) -> None:
        self._machine = machine
        self._devices = devices
        self._updater = updater
        self._accumulation = accumulation
        self.begin()

    def begin(self) -> None:
        """At the start of each call."""
        self._update_faults = 0
        self._collector = Collector()

    def reclaim(
        self, optimizers: Sequence[torch.optim.Optimizer], fault: BaseException | None
    ) -> int:
        """Carries out RECLAIM, and gives the next action."""
        in_update, was_probe, had_fit, is_smallest = self._machine.fault()
        self._update_faults += in_update
        if in_update:
            # The first fault may have been a passing one, and another update gives other bits.
            freed_own = self._update_faults > 1 and self._updater.use_single_tensor(optimizers)
        else:
            freed_own = is_smallest and self._accumulation.give_up()
        collected = self._collector.collect(was_probe, had_fit or in_update or is_smallest)
        emptied = self._devices.empty_caches()
        self._devices.have_flushed()
        reading = (*self._devices.read(), *read_refusal(fault))
        return self._machine.report_reading(*reading, freed_own, collected or emptied)
