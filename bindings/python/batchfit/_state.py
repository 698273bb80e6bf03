"""What slices change besides gradients: buffers, random state and whatever the caller tracks."""

from collections.abc import Sequence
from typing import Any

import torch

from ._errors import OptionError, logger
from ._inventory import Inventory
from ._nest import is_array
from ._randomness import Randomness, Restore, is_generator
from ._snapshot import NoRoom, Snapshot, TensorSnapshot


def check_tracked(given: Any) -> list[Any]:
    tracked = list(given) if isinstance(given, (list, tuple)) else [given]
    for value in tracked:
        in_place = isinstance(value, (torch.Tensor, dict, list)) or is_array(value)
        if not (in_place or is_generator(value) or hasattr(value, "load_state_dict")):
            raise OptionError(
                f"cannot track a {type(value).__name__}: give tensors, arrays, dicts, lists, "
                "generators or objects with state_dict, and undo the rest in on_roll_back"
            )
    return tracked


class StepState:
    """Lives as long as its tuner, so that the snapshots' storage is reused."""

    def __init__(self, tracked: Sequence[Any]) -> None:
        self._generators = [value for value in tracked if is_generator(value)]
        self._others = [value for value in tracked if not is_generator(value)]
        self._randomness = Randomness()
        self._random_state: list[Restore] = []
        self._buffers = TensorSnapshot()
        self._bindings: list[tuple[Any, list[tuple[str, torch.Tensor | None]]]] = []
        self._tracked = Snapshot()
        self._state_dicts: list[tuple[Any, Any]] = []
        self._warned = False

    def save_random(self, accelerators: Sequence[torch.device]) -> list[Restore]:
        return self._randomness.save(accelerators, self._generators)

    def save(self, inventory: Inventory, accelerators: Sequence[torch.device]) -> None:
        self._random_state = self.save_random(accelerators)
        self._bindings = [(table, list(table.items())) for table in inventory.buffer_tables]
        try:
            if self._bindings:
                self._buffers.save(
                    [
                        value
                        for _, items in self._bindings
                        for _, value in items
                        if value is not None
                    ]
                )
            if self._others:
                self._save_tracked()
        except NoRoom as error:
            if not self._warned:
                logger.warning(
                    "no host memory to save buffers (%s); a retry leaves traces in them", error
                )
            self._warned = True

    def _save_tracked(self) -> None:
        self._state_dicts = []
        state_dicts = [(v, v.state_dict()) for v in self._others if hasattr(v, "load_state_dict")]
        in_place = [value for value in self._others if not hasattr(value, "load_state_dict")]
        self._tracked.save([*in_place, *(state for _, state in state_dicts)])
        self._state_dicts = state_dicts

    def restore_all_but_random(self) -> None:
        for table, items in self._bindings:
            if len(table) > len(items):
                for added in table.keys() - dict(items).keys():
                    del table[added]
            for name, value in items:
                table[name] = value
        self._buffers.restore()
        self._tracked.restore()
        for value, state in self._state_dicts:
            value.load_state_dict(state)

    def restore(self) -> None:
        self.restore_all_but_random()
        for restore in self._random_state:
            restore()

    def release(self) -> None:
        self._bindings, self._state_dicts, self._random_state = [], [], []
        self._buffers.release()
        if self._others:
            self._tracked.release()
