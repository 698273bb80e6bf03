"""Training with a whole copy of the model on every rank."""

import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .._errors import EmptyBatch, Error
from .._inventory import Inventory, parameters_of
from .._update.updater import Updater
from .one_process import OneProcess
from .replicas import Replicas
from .sharing import Sharing
from .sync_points import SyncPoint


def _refuse_partial_gradients(owner: "weakref.ref[Updater]", optimizer: Any, *_: Any) -> None:
    updater = owner()
    if updater is None or not updater.has_pending or updater.is_stepping:
        return
    if any(p.grad is not None for p in parameters_of([optimizer])):
        raise Error(
            "tuner.backward has left only this rank's gradients; call tuner.update(), or give the "
            "tuner no optimizer, and backward sums them"
        )


class Replicated(OneProcess):
    def __init__(self, group: Any, replicas: Replicas, updater: Updater) -> None:
        super().__init__()
        self.group = group
        self._replicas = replicas
        self._updater = updater
        self._fingerprint = 0
        self._guards: list[RemovableHandle] = []

    def use_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        for guard in self._guards:
            guard.remove()
        refuse = partial(_refuse_partial_gradients, weakref.ref(self._updater))
        self._guards = [optimizer.register_step_pre_hook(refuse) for optimizer in optimizers]

    def start(self, take_inventory: Callable[[], Inventory]) -> None:
        with self.attending():
            take_inventory()
            self._replicas.make_equal(self._fingerprint)

    def adopt(self, inventory: Inventory) -> None:
        self._replicas.adopt(inventory, self.wrappers)
        self._fingerprint = inventory.fingerprint()

    def attending(self) -> AbstractContextManager[None]:
        return self._replicas.sync_points.attending()

    def accept_empty(self, error: EmptyBatch) -> None:
        """Another rank may have samples."""

    def share(self, call: str, inventory: Inventory) -> Sharing:
        self._replicas.make_equal(self._fingerprint)
        self._replicas.sync_points.program = zlib.crc32(call.encode(), self._fingerprint)
        return Sharing(self._replicas, inventory, self._updater, call != "backward")

    def exchange(self, message: bytes) -> list[bytes]:
        return self._replicas.sync_points.meet(SyncPoint.EXCHANGE, message)
