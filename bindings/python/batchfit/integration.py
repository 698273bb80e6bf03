"""What a framework's integration needs besides `Tuner.attempts`. See docs/driving.md."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ._data.layouts import Batches
from ._exactness.watch import Settled
from ._inventory import Inventory
from ._replace import replacing
from ._results import Result
from ._rollback.randomness import Randomness, Restore
from ._rollback.state import StepState

__all__ = ["Cutter", "SavedModules", "SavedRandomness", "Settled", "Tally", "replacing"]


class Cutter:
    """Cuts a batch by the tuner's rule, for a `split` of your own. Raises BatchError if it cannot.

    Attributes:
        samples: How many the batch has.
        size: The bytes of one.
    """

    def __init__(self, batch: Any) -> None:
        self._batch = Batches(are_checked=True).open((batch, None, None, None))
        self.samples, self.size = self._batch.samples, self._batch.size

    def cut(self, first: int, count: int, *, copy: bool = False) -> Any:
        """Its containers are new. Its tensors are views of the batch's, unless `copy` is set."""
        if not 0 <= first < first + count <= self.samples:
            raise IndexError(f"cannot cut {count} samples from {first} on out of {self.samples}")
        batch = self._batch.copying() if copy else self._batch
        return batch.cut(first, count)


class SavedModules:
    """What a rollback restores of modules: buffers, modes, attributes and metrics, but no weights.

    The copies are kept outside the memory that runs short, and saving again reuses the room.
    """

    def __init__(self) -> None:
        self._state = StepState((), ())

    def save(self, modules: Iterable[nn.Module]) -> None:
        self._state.save(Inventory(list(modules), ()), ())

    def restore(self) -> None:
        self._state.restore_all_but_random()

    def release(self) -> None:
        """Lets go of the modules. There is then nothing to restore."""
        self._state.release()


class SavedRandomness:
    """The global generators of PyTorch, Python and NumPy. Saving takes a few microseconds."""

    def __init__(self) -> None:
        self._randomness = Randomness()
        self._restores: list[Restore] = []

    def save(self, devices: Iterable[torch.device] = ()) -> None:
        """The CPU's and CUDA's are always saved. Name any other devices."""
        accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self._restores = self._randomness.save(accelerators, [])

    def restore(self) -> None:
        for restore in self._restores:
            restore()


class Tally:
    """What steps have needed, as figures for a trainer's own log."""

    def __init__(self) -> None:
        self._is_telling = False
        self._retries = self._inexact_steps = self._slices = self._remedies = 0
        self._lost_seconds = 0.0

    def add(self, result: Result) -> None:
        self._retries += result.attempts - 1
        self._inexact_steps += result.exact is not True
        self._lost_seconds += result.lost_seconds
        self._slices = max(self._slices, len(result.slices))
        self._remedies = max(self._remedies, len(result.remedies))
        self._is_telling |= result.attempts > 1 or self._slices > 1 or self._remedies > 0

    def take_figures(self) -> dict[str, float]:
        """None until a step has been retried or cut. Slices and remedies are the most that one
        step has had since the last call, and the others are totals."""
        figures = {
            "batchfit/slices": self._slices,
            "batchfit/remedies": self._remedies,
            "batchfit/retries": self._retries,
            "batchfit/inexact_steps": self._inexact_steps,
            "batchfit/lost_seconds": self._lost_seconds,
        }
        self._slices = self._remedies = 0
        return figures if self._is_telling else {}
