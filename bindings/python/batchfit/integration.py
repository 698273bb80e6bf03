"""What a framework's integration needs besides `Tuner.attempts`. See docs/driving.md."""

from collections.abc import Iterable
from typing import Any

import torch

from ._data.batch import Batch
from ._errors import OneWarning
from ._replace import replacing
from ._rollback.randomness import Randomness, Restore
from ._rollback.snapshot import NoRoom, TensorSnapshot

__all__ = ["Cutter", "SavedRandomness", "SavedTensors", "replacing"]


class Cutter:
    """Cuts a batch by the tuner's rule, for a `split` of your own. Raises BatchError if it cannot.

    Attributes:
        samples: How many the batch has.
        size: The bytes of one.
    """

    def __init__(self, batch: Any) -> None:
        self._batch = Batch(batch, None, None, None, copies=False)
        self.samples, self.size = self._batch.samples, self._batch.size

    def cut(self, first: int, count: int, *, copy: bool = False) -> Any:
        """Its containers are new. Its tensors are views of the batch's, unless `copy` is set."""
        if not 0 <= first < first + count <= self.samples:
            raise IndexError(f"cannot cut {count} samples from {first} on out of {self.samples}")
        batch = Batch(self._batch.data, None, None, None, copies=True) if copy else self._batch
        return batch.cut(first, count)


class SavedTensors:
    """Copies of tensors, kept outside the memory that runs short. Saving again reuses the room."""

    def __init__(self) -> None:
        self._snapshot = TensorSnapshot()
        self._warn_of_no_room = OneWarning(
            "no host memory to save state such as metrics (%s); a retry leaves traces in it"
        )

    def save(self, tensors: Iterable[torch.Tensor]) -> None:
        """If the host has no room, it saves nothing, and warns once."""
        try:
            self._snapshot.save(tensors)
        except NoRoom as error:
            self._warn_of_no_room(error)

    def restore(self) -> None:
        """In place."""
        self._snapshot.restore()

    def release(self) -> None:
        """Lets go of the tensors. There is then nothing to restore."""
        self._snapshot.release()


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
