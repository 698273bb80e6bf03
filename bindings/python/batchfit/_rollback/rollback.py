"""Everything that a failed slice may have changed, apart from the weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from .._classify import classify
from .._devices.memory import Devices, flush_autograd
from .._errors import logger
from .._inventory import Inventory
from .attributes import Cell
from .gradients import SavedGradients
from .randomness import Restore, is_generator
from .state import StepState, leaves_in


class Rollback:
    """Lives as long as its tuner, so that the snapshots' storage is reused.

    Attributes:
        lost: What a failed attempt of the running call has changed for good.
        outside: A table for tensors that forward changes and that no module holds.
    """

    def __init__(
        self, devices: Devices, tracked: Sequence[Any], on_roll_back: Callable[[], object] | None
    ) -> None:
        self._devices = devices
        self._adopted: list[Cell] = []
        self.state = StepState(tracked, self._adopted)
        self._spare = StepState(tracked, self._adopted)
        self.tracked_leaves = leaves_in(tracked)
        self.tracks_containers = not all(torch.is_tensor(t) or is_generator(t) for t in tracked)
        self.gradients = SavedGradients()
        self.on_roll_back = on_roll_back
        self.lost: list[Cell] = []
        self.outside: dict[int, torch.Tensor] = {}

    def adopt(self, cells: Iterable[Cell]) -> None:
        """From the next `save` on they are saved, whatever their size."""
        every = {(id(table), key): (table, key) for table, key in (*self._adopted, *cells)}
        self._adopted[:] = every.values()

    def forget(self) -> None:
        """For a model that has changed."""
        self._adopted.clear()
        self.outside.clear()
        self.state.attributes.forget()
        self._spare.attributes.forget()

    def save(self, inventory: Inventory) -> None:
        """Gradients are saved on their own, by the jobs that cannot compute them again."""
        self.state.save(inventory, self._devices.accelerators)

    def save_random(self) -> list[Restore]:
        return self.state.save_random(self._devices.accelerators)

    @contextmanager
    def aside(self, inventory: Inventory) -> Iterator[Callable[[], None]]:
        """Undoes what happens within, in the middle of an attempt. It gives a call that does the
        same on the way, but lets random numbers go on."""

        def undo() -> None:
            self._devices.synchronise()
            self._spare.restore_all_but_random()

        self._spare.save(inventory, self._devices.accelerators)
        try:
            yield undo
            undo()
            self._spare.restore_random()
        finally:
            self._spare.release()

    def settle(self) -> None:
        """Ends what the failed attempt has left under way. It comes before any restoring."""
        flush_autograd()
        self._devices.synchronise()
        torch.clear_autocast_cache()

    def restore(self) -> None:
        self.gradients.restore()
        self.lost += self.state.restore_all_but_random()
        try:
            self.state.restore_random()
        except RuntimeError as error:
            if classify(error) != "out_of_memory":
                raise
            logger.warning("no memory to restore PyTorch's random state, so a retry draws anew")

    def restore_all_but_random(self) -> None:
        self._devices.synchronise()
        self.state.restore_all_but_random()

    def announce(self) -> None:
        if self.on_roll_back is not None:
            self.on_roll_back()

    def release(self) -> None:
        self.state.release()
        self.gradients.release()
        self.lost = []
