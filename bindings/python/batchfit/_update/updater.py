"""The optimizer's update, whole or not at all."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from .. import _core
from .._devices.memory import Devices
from .._errors import Error, OneWarning
from .._inventory import Inventory
from .._local import local_of
from .._remedies.remedies import Remedies
from .._results import Result, worst_of
from .._rollback.gradients import clip_gradients
from .._rollback.optimizers import OptimizerParts
from .._rollback.snapshot import NoRoom, Snapshot
from .interruptions import HeldInterruptions
from .need import Need, Needs, can_rely_on, measure
from .scaling import Scaling
from .temporaries import Temporaries

_NOTHING = nullcontext()


def _count_states(optimizers: Sequence[torch.optim.Optimizer]) -> int:
    count = 0
    for optimizer in optimizers:
        count += len(optimizer.state)
    return count


def _list_tensors(inventory: Inventory) -> list[Any]:
    states = [state for each in inventory.optimizers for state in each.state.values()]
    return [
        *[(parameter, parameter.grad) for parameter in inventory.optimized],
        *[list(state.values()) for state in states if isinstance(state, dict)],
    ]


class Updater:
    """`undoable` tells, after a failure, whether `roll_back` leaves the weights as they were."""

    def __init__(
        self,
        guard: int,
        devices: Devices,
        remedies: Remedies,
        scaler: Any,
        max_grad_norm: float | None,
        before_update: Callable[[], object] | None,
    ) -> None:
        self.scaling = Scaling(scaler)
        self.max_grad_norm = max_grad_norm
        self.clip = clip_gradients
        self.before_update = before_update
        self._guard = guard
        self._devices = devices
        self._remedies = remedies
        self._levels: Mapping[str, int] = {}
        self.undoable = True
        self.has_pending = False
        """Whether `tuner.backward` has left gradients for a later update."""
        self.is_pending_exact: bool | None = True
        self.is_stepping = False
        self.held_interruptions = HeldInterruptions()
        self._snapshot: Snapshot | None = None
        # Where every update is saved, the storage is worth keeping.
        self._spare = Snapshot() if guard == _core.GUARD_SNAPSHOT else None
        self._newcomers: list[int] = []
        self._warn_of_no_room = OneWarning(
            "no host memory to guard the update (%s); a fault will tear it"
        )
        self.forget()

    def forget(self) -> None:
        """For other parameters or optimizers, whose update has not been seen yet."""
        self._updated: set[int] = set()
        self._state_count = 0
        self._needs = Needs()
        self._need: Need | None = None
        self._measured: Need | None = None
        self._kind: Hashable = None

    def begin_attempt(self, levels: Mapping[str, int], guard: int) -> None:
        """Takes the machine's choices. The guard `auto` saves an update that may fail."""
        self._guard, self._levels = guard, levels

    def refuse_accumulating(self, inventory: Inventory) -> None:
        """accelerate's optimizer passes over updates there, so the gradient would be lost."""
        for optimizer in inventory.optimizers:
            state = vars(optimizer).get("gradient_state")
            if state is not None and not state.sync_gradients:
                raise Error(
                    "this step is inside accelerator.accumulate, which holds its update back; "
                    "remove that and gradient_accumulation_steps, and pass the whole batch"
                )

    def refuse_pending(self, inventory: Inventory) -> None:
        if self.has_pending and any(
            p.grad is not None and local_of(p.grad).any() for p in inventory.parameters
        ):
            raise Error(
                "gradients from tuner.backward are pending, and a step would discard them; apply "
                "them with tuner.update(), or drop them with model.zero_grad()"
            )
        self.note_pending(None)

    def note_pending(self, result: Result | None) -> None:
        """With the result of a backward, or None once its gradients are gone."""
        self.has_pending = result is not None
        self.is_pending_exact = result is None or worst_of([self.is_pending_exact, result.exact])

    def _find_newcomers(self, inventory: Inventory) -> list[int]:
        """The parameters that get their first update, whose need is unknown."""
        if _count_states(inventory.optimizers) < self._state_count:
            self.forget()
        updated = self._updated
        if updated.issuperset(map(id, inventory.optimized)):
            return []
        return [id(p) for p in inventory.optimized if id(p) not in updated and p.grad is not None]

    def _look_ahead(self, inventory: Inventory) -> None:
        self._newcomers = self._find_newcomers(inventory)
        self._kind = Needs.kind_of(inventory, self._remedies.update_levels if self._levels else ())
        known = self._needs.find(self._kind, inventory, len(self._updated))
        self._need = None if self._newcomers else known

    def wants_snapshot(self, inventory: Inventory) -> bool:
        self._look_ahead(inventory)
        if self._guard == _core.GUARD_NONE or not inventory.optimizers:
            return False
        if self._guard == _core.GUARD_SNAPSHOT or self._need is None:
            return True
        return not can_rely_on(self._need.scaled(inventory), self._devices.read_caches)

    def guard_update(self, inventory: Inventory, is_wanted: bool | None) -> None:
        """Takes a snapshot if one is wanted, which ranks settle together."""
        self.undoable, self._snapshot = True, None
        if is_wanted is None:
            is_wanted = self.wants_snapshot(inventory)
        else:
            self._look_ahead(inventory)
        if is_wanted:
            self._take_snapshot(inventory)

    def _take_snapshot(self, inventory: Inventory) -> None:
        parts = OptimizerParts(inventory.optimizers)
        if self.before_update is None:
            changed = [p for p in inventory.optimized if p.grad is not None]
        else:  # The callback can give any parameter a gradient.
            changed = [p for p in inventory.optimized if p.requires_grad]
        snapshot = self._spare or Snapshot()
        try:
            snapshot.save(
                [*changed, *parts.contents, *self.scaling.state], shallow=parts.containers
            )
            self._snapshot = snapshot
        except NoRoom as error:
            self._warn_of_no_room(error)

    @property
    def has_snapshot(self) -> bool:
        return self._snapshot is not None

    @property
    def prepares_gradients(self) -> bool:
        steps = (self.scaling.scaler, self.before_update, self.max_grad_norm)
        return any(step is not None for step in steps)

    @property
    def edits_gradients(self) -> bool:
        """Whether a fault that can be undone may find the gradients changed."""
        return self._snapshot is not None or self.prepares_gradients

    def apply(self, inventory: Inventory, result: Result, before_step: Callable[[], None]) -> None:
        optimizers, scaling = inventory.optimizers, self.scaling
        is_new = self._need is None
        scaling.unscale(optimizers)
        if self.before_update is not None:
            self.before_update()
        if self.max_grad_norm is not None:
            result.grad_norm = self.clip(inventory.clipped_parameters(), self.max_grad_norm)
        updated = scaling.judge(optimizers, may_defer=not (is_new or self._levels))
        is_watched = is_new and updated is True
        temporaries = Temporaries(_list_tensors(inventory)) if is_watched else None
        before_step()
        self.undoable = self._snapshot is not None or not optimizers
        with _NOTHING if self.undoable else self.held_interruptions:
            # An overflow in one optimizer holds all back, so that no update is partial.
            with temporaries or _NOTHING:
                self._step(() if updated is False else optimizers)
            scaling.update()
        result.updated = updated
        self._measured = measure(temporaries, inventory) if temporaries else None

    def _step(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        try:
            self.is_stepping = True
            for optimizer in optimizers:
                if self._levels:
                    self._remedies.step_optimizer(optimizer)
                else:
                    self.scaling.step(optimizer)
        finally:
            self.is_stepping = False

    def commit(self, inventory: Inventory) -> None:
        """Once it is sure that the update stands, which another rank may still prevent."""
        if not self.scaling.commit():
            return
        self._updated.update(self._newcomers)
        self._state_count = _count_states(inventory.optimizers)
        if self._measured is not None:
            self._needs.add(self._kind, self._measured)

    def roll_back(self) -> None:
        if self._snapshot is not None:
            self._snapshot.restore()
        self.release()
        self.scaling.roll_back()

    def release(self) -> None:
        if self._snapshot is not None:
            self._snapshot.release()
            self._snapshot = None
