"""Everything that a failed slice may have changed, apart from the weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._devices.memory import Devices, flush_autograd
from .._inventory import Inventory
from .gradients import SavedGradients
from .randomness import Restore
from .state import StepState


class Rollback:
    """Lives as long as its tuner, so that the snapshots' storage is reused."""

    def __init__(
        self, devices: Devices, tracked: Sequence[Any], on_roll_back: Callable[[], object] | None
    ) -> None:
        self._devices = devices
        self._state = StepState(tracked)
        self.tracked_leaves = self._state.leaves
        self.gradients = SavedGradients()
        self.on_roll_back = on_roll_back

    def save(self, inventory: Inventory) -> None:
        """Gradients are saved on their own, by the jobs that cannot compute them again."""
        self._state.save(inventory, self._devices.accelerators)

    def save_random(self) -> list[Restore]:
        return self._state.save_random(self._devices.accelerators)

    def settle(self) -> None:
        """Ends what the failed attempt has left under way. It comes before any restoring."""
        flush_autograd()
        self._devices.synchronise()
        torch.clear_autocast_cache()

    def restore(self) -> None:
        self.gradients.restore()
        self._state.restore()

    def restore_all_but_random(self) -> None:
        self._devices.synchronise()
        self._state.restore_all_but_random()

    def announce(self) -> None:
        if self.on_roll_back is not None:
            self.on_roll_back()

    def release(self) -> None:
        self._state.release()
        self.gradients.release()
