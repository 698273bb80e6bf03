"""Training with a whole copy of the model on every rank."""

import weakref
import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from .._errors import EmptyBatch, Error, OptionError
from .._inventory import Inventory, parameters_of
from .._update.updater import Updater
from .lockstep import Lockstep
from .one_process import Alone, Apart, OneProcess
from .replicas import Replicas
from .shards import Shards
from .summing import Summing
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
        self._lockstep = Lockstep(lambda: replicas.sync_points, updater, Shards(), is_on=False)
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
        super().adopt(inventory)
        self._replicas.adopt(inventory, self.wrappers)
        self._fingerprint = inventory.fingerprint()
        self._lockstep.is_on |= inventory.has_sync_batch_norm

    def attending(self) -> AbstractContextManager[None]:
        return self._replicas.sync_points.attending()

    def accept_empty(self, error: EmptyBatch) -> None:
        """Another rank may have samples."""

    def share(self, call: str, inventory: Inventory) -> Summing:
        if call == "step_coupled" and self._lockstep.is_on:
            raise OptionError(
                "step_coupled is not supported once a model or loss talks to other ranks; use "
                "step, with a loss that gathers the embeddings"
            )
        self._replicas.make_equal(self._fingerprint)
        self._replicas.sync_points.program = zlib.crc32(call.encode(), self._fingerprint)
        return Summing(self._replicas, self._lockstep, inventory, self._updater, call)

    def keep_apart(self) -> Alone:
        return Apart(self._lockstep.stand_ins.around_pass)

    def exchange(self, message: bytes) -> list[bytes]:
        return self._replicas.sync_points.meet(SyncPoint.EXCHANGE, message)
