"""What slices change besides gradients: buffers, random state and whatever the caller tracks."""

from collections.abc import Sequence
from typing import Any

import torch

from .._data.nest import as_list, is_array
from .._errors import OneWarning, OptionError
from .._inventory import Inventory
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


class _Bindings:
    """Which tensors a module's buffers are."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.buffers = dict(module._buffers.items())
        self._attributes = vars(module).copy()

    def restore(self) -> None:
        table = self._module._buffers
        now = dict(table.items())
        if now.keys() == self.buffers.keys() and all(now[k] is v for k, v in self.buffers.items()):
            return
        # A module that rebuilds a cached table notes its length in a plain attribute.
        vars(self._module).update(self._attributes)
        for added in now.keys() - self.buffers.keys():
            del table[added]
        for name, value in self.buffers.items():
            table[name] = value


class StepState:
    """Lives as long as its tuner, so that the snapshots' storage is reused."""

    def __init__(self, tracked: Sequence[Any]) -> None:
        self._generators = [value for value in tracked if is_generator(value)]
        self._others = [value for value in tracked if not is_generator(value)]
        self.leaves = [
            v for v in tracked if isinstance(v, torch.Tensor) and v.requires_grad and v.is_leaf
        ]
        self._randomness = Randomness()
        self._random_state: list[Restore] = []
        self._buffers = TensorSnapshot()
        self._bindings: list[_Bindings] = []
        self._tracked = Snapshot()
        self._state_dicts: list[tuple[Any, Any]] = []
        self._warn_of_no_room = OneWarning(
            "no host memory to save buffers (%s); a retry leaves traces in them"
        )

    def save_random(self, accelerators: Sequence[torch.device]) -> list[Restore]:
        return self._randomness.save(accelerators, self._generators)

    def save(self, inventory: Inventory, accelerators: Sequence[torch.device]) -> None:
        self._random_state = self._randomness.save(accelerators, self._generators)
        try:
            if inventory.buffered:
                self._bindings = list(map(_Bindings, inventory.buffered))
                buffers = [value for each in self._bindings for value in each.buffers.values()]
                self._buffers.save([value for value in buffers if value is not None])
            if self._others:
                self._save_tracked()
        except NoRoom as error:
            self._warn_of_no_room(error)

    def _save_tracked(self) -> None:
        self._state_dicts = []
        state_dicts = [(v, v.state_dict()) for v in self._others if hasattr(v, "load_state_dict")]
        in_place = [value for value in self._others if not hasattr(value, "load_state_dict")]
        self._tracked.save([*in_place, *(state for _, state in state_dicts)])
        self._state_dicts = state_dicts

    def restore_all_but_random(self) -> None:
        for bindings in self._bindings:
            bindings.restore()
        self._buffers.restore()
        self._tracked.restore()
        for value, state in self._state_dicts:
            value.load_state_dict(state)

    def restore(self) -> None:
        self.restore_all_but_random()
        for restore in self._random_state:
            restore()

    def release(self) -> None:
        self._random_state = []
        if self._bindings:
            self._bindings = []
            self._buffers.release()
        if self._others:
            self._state_dicts = []
            self._tracked.release()
