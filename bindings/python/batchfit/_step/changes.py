"""Noticing that the model or its optimizers are no longer those of the last call."""

from collections.abc import Callable, Sequence

from .. import _core
from .._devices.memory import Devices
from .._inventory import Inventory, Signature
from .._parallel.choice import Choice
from .._update.updater import Updater
from .offers import Levels


class Changes:
    """Tells those who have learned something about the old model."""

    def __init__(
        self,
        machine: _core.Machine,
        devices: Devices,
        updater: Updater,
        parallelism: Choice,
        levels: Levels,
        forgetters: Sequence[Callable[[], None]],
    ) -> None:
        self._machine = machine
        self._devices = devices
        self._updater = updater
        self._parallelism = parallelism
        self._levels = levels
        self._forgetters = forgetters
        self._has_new_optimizers = False
        self._signature: Signature | None = None

    def notice(self, inventory: Inventory) -> None:
        is_same = self._signature is not None and inventory.matches(self._signature)
        if self._has_new_optimizers or not is_same:
            self._levels.count(inventory)
            self._has_new_optimizers = False
        if is_same:
            return
        self._parallelism.current.adopt(inventory)
        if self._signature is not None:
            self._machine.forget()
        for forget in self._forgetters:
            forget()
        self._updater.forget()
        self._devices.use(inventory.accelerators())
        self._machine.identify(inventory.fingerprint(), self._devices.capacity_bytes())
        self._signature = inventory.sign()

    def expect_new_optimizers(self) -> None:
        """They may have the same parameters, and yet other state."""
        self._updater.forget()
        self._has_new_optimizers = True

    def trust_next_model(self) -> None:
        """The next call takes the model for a new one, but keeps what the machine knows."""
        self._signature = None
