"""What slices change besides gradients: the modules, random state and what the caller tracks."""

from collections.abc import Sequence
from typing import Any

import torch

from .._data.nest import as_list, is_array
from .._errors import OneWarning, OptionError
from .._inventory import Inventory
from .attributes import Cell, SavedAttributes
from .randomness import Randomness, Restore, is_generator
from .snapshot import NoRoom, Snapshot, TensorSnapshot


def check_tracked(given: Any) -> list[Any]:
    tracked = as_list(given)
    for value in tracked:
        in_place = isinstance(value, (torch.Tensor, dict, list)) or is_array(value)
        if not (in_place or is_generator(value) or hasattr(value, "load_state_dict")):
            raise OptionError(
                f"cannot track a {type(value).__name__}: give tensors, arrays, dicts, lists, "
                "generators or objects with state_dict, and undo the rest in on_roll_back"
            )
    return tracked


def leaves_in(tracked: Sequence[Any]) -> list[torch.Tensor]:
    """Whose gradients are restored."""
    inner = [p for v in tracked if isinstance(v, torch.nn.Module) for p in v.parameters()]
    tensors = [value for value in (*tracked, *inner) if isinstance(value, torch.Tensor)]
    return [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]


class StepState:
    """Lives as long as its tuner, so that the snapshots' storage is reused.

    Args:
        adopted: Cells that forward is known to change. The list may grow.
    """

    def __init__(self, tracked: Sequence[Any], adopted: Sequence[Cell]) -> None:
        self._adopted = adopted
        self._is_saved = False
        self._generators = [value for value in tracked if is_generator(value)]
        self._others = [value for value in tracked if not is_generator(value)]
        self._modules = [v for v in tracked if isinstance(v, torch.nn.Module)]
        self._dicts = [value for value in tracked if isinstance(value, dict)]
        self._randomness = Randomness()
        self._random_state: list[Restore] = []
        self.attributes = SavedAttributes()
        self._tensors = TensorSnapshot()
        self._tracked = Snapshot()
        self._state_dicts: list[tuple[Any, Any]] = []
        self._warn_of_no_room = OneWarning(
            "no host memory to save buffers (%s); a retry leaves traces in them"
        )

    @property
    def generators(self) -> list[Any]:
        return self._generators + self.attributes.generators

    def save_random(self, accelerators: Sequence[torch.device]) -> list[Restore]:
        return self._randomness.save(accelerators, self.generators)

    def save(self, inventory: Inventory, accelerators: Sequence[torch.device]) -> None:
        modules, self._is_saved = inventory.modules, False
        if self._modules:
            modules = [*modules, *(inner for each in self._modules for inner in each.modules())]
        self.attributes.save(modules, self._dicts, self._adopted)
        self._random_state = self.save_random(accelerators)
        try:
            if self.attributes.tensors:
                self._tensors.save(self.attributes.tensors)
            if self._others:
                self._save_tracked()
        except NoRoom as error:
            self._warn_of_no_room(error)
        self._is_saved = True

    def _save_tracked(self) -> None:
        self._state_dicts = []
        state_dicts = [(v, v.state_dict()) for v in self._others if hasattr(v, "load_state_dict")]
        in_place = [value for value in self._others if not hasattr(value, "load_state_dict")]
        self._tracked.save([*in_place, *(state for _, state in state_dicts)])
        self._state_dicts = state_dicts

    def find_changes(self) -> list[Cell]:
        """The devices have been synchronised since `save`."""
        edited = self.attributes.find_cells(self._tensors.find_changes())
        return self.attributes.find_changes() + edited

    def restore_all_but_random(self) -> list[Cell]:
        """Gives the cells that have changed and stay so."""
        if not self._is_saved:
            return []
        lost = self.attributes.restore()
        self._tensors.restore()
        self._tracked.restore()
        for value, state in self._state_dicts:
            value.load_state_dict(state)
        return lost

    def restore_random(self) -> None:
        for restore in self._random_state:
            restore()

    def release(self) -> None:
        self._is_saved = False
        self._random_state = []
        if self.attributes.tensors:
            self._tensors.release()
        self.attributes.release()
        if self._others:
            self._state_dicts = []
            self._tracked.release()
