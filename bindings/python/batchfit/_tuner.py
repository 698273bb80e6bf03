import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ._data.batch import Batch, Split
from ._data.loss import BatchLoss, Weight
from ._data.outputs import Device
from ._errors import EmptyBatch, Error, OptionError
from ._exactness.drill import DrillJob
from ._exactness.verify import VerifyJob
from ._inventory import Inventory, check_models, check_optimizers, parameters_of
from ._parallel.jobs import IdleStep, SharedCoupledStep, SharedStep, SharedUpdate
from ._parallel.peers import Peers, find_group
from ._parallel.sharing import Sharing
from ._parallel.wrappers import find_wrappers
from ._results import DrillReport, Result, Verdict
from ._rollback.state import check_tracked
from ._step.context import Context
from ._step.coupled import CoupledJob
from ._step.driver import Driver
from ._step.jobs import GradientJob, Job, MapJob, UpdateJob
from ._step.machine import create_machine
from ._update.updater import Updater

Models = nn.Module | Sequence[nn.Module]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None

STATE_VERSION = 1

_ALONE = nullcontext()


def _refuse_partial_gradients(owner: "weakref.ref[Tuner]", optimizer: Any, *_: Any) -> None:
    tuner = owner()
    if tuner is None or not tuner._is_pending or tuner._context.is_running:
        return
    if (
        any(p.grad is not None for p in parameters_of([optimizer]))
        and optimizer in tuner._optimizers
    ):
        raise Error(
            "tuner.backward has left only this rank's gradients; call tuner.update(), or give the "
            "tuner no optimizer, and backward sums them"
        )


class Tuner:
    """Runs training steps that survive running out of memory. One thread at a time may use it.

    Args:
        model: A module, or a list of all that the step runs. It can be reassigned.
        optimizer: An optimizer, a list of them, or None. It can be reassigned.
        max_grad_norm: Clips the whole batch's gradient to this norm.
        scaler: A GradScaler. The tuner scales, unscales and updates it.
        before_update: Runs on the whole batch's unscaled gradients, before clipping.
        track: Tensors, generators and objects with `state_dict` to restore on a rollback.
        on_roll_back: Runs after each failed attempt, to undo what is not tracked.
        on_give_up: Runs before GaveUp is raised, to save a checkpoint. It may take that error.
        process_group: The ranks that share the model, if it is not a DistributedDataParallel.
        options: Any of batchfit's options, such as `min_slice=4` or `policy="overnight"`.
    """

    _meets_at_once = True

    def __init__(
        self,
        model: Models,
        optimizer: Optimizers = None,
        *,
        max_grad_norm: float | None = None,
        scaler: Any = None,
        before_update: Callable[[], object] | None = None,
        track: Any = (),
        on_roll_back: Callable[[], object] | None = None,
        on_give_up: Callable[..., object] | None = None,
        process_group: Any = None,
        **options: Any,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise OptionError(f"max_grad_norm must be above 0 or None, not {max_grad_norm}")
        for callback in (before_update, on_roll_back, on_give_up):
            if callback is not None and not callable(callback):
                raise OptionError(f"a callback must be callable, not a {type(callback).__name__}")
        messages: list[tuple[int, str]] = []
        group = find_group(find_wrappers(check_models(model)), process_group)
        machine = create_machine(options, messages, group)
        # Also at exit, when Python may leave objects alive.
        weakref.finalize(self, machine.close)
        updater = Updater(machine.settings()["update_guard"], scaler, max_grad_norm, before_update)
        tracked = check_tracked(() if track is None else track)
        self._context = Context(machine, messages, updater, tracked, on_roll_back, on_give_up)
        self._is_pending = False
        self._group = group
        self.model = model
        self.optimizer = optimizer
        if group is not None:
            self._join(group, process_group is not None)

    def _join(self, group: Any, is_given: bool) -> None:
        context = self._context
        inventory = Inventory(self._models, self._optimizers)
        max_wait_seconds = context.machine.settings()["max_wait_seconds"]
        context.peers = Peers(group, is_given, max_wait_seconds, inventory)
        if self._meets_at_once:
            with self._attending():
                context.notice_changes(inventory)
                context.peers.make_equal(context.fingerprint)

    @property
    def model(self) -> Any:
        return self._model

    @model.setter
    def model(self, model: Models) -> None:
        models = check_models(model)
        wrappers = find_wrappers(models)
        if find_group(wrappers, self._group) is not self._group:
            raise OptionError("a model that ranks share needs a new tuner, made on every rank")
        self._model, self._models, self._context.wrappers = model, models, wrappers

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizers) -> None:
        self._optimizers = check_optimizers(optimizer)
        self._optimizer = optimizer
        self._context.updater.forget()
        for each in self._optimizers if self._group is not None else ():
            each.register_step_pre_hook(partial(_refuse_partial_gradients, weakref.ref(self)))

    def _check_idle(self) -> None:
        if self._context.is_running:
            raise Error("the tuner is in the middle of a step; use a second tuner inside it")

    def _take_inventory(self) -> Inventory:
        self._check_idle()
        inventory = Inventory(self._models, self._optimizers)
        self._context.notice_changes(inventory)
        return inventory

    def _check_batch(
        self, batch: Any, split: Split | None, samples: int | None, size: int | None
    ) -> Batch:
        return Batch(batch, split, samples, size, self._context.copies_slices)

    def _check_nothing(self) -> Batch:
        return self._check_batch(None, lambda *_: None, 1, 0)

    def _attending(self) -> AbstractContextManager[None]:
        """Goes around each call that every rank makes."""
        peers = self._context.peers
        if peers is None:
            return _ALONE
        self._check_idle()
        return peers.sync_points.attending()

    def _train(self, job: Job, call: str, name: str) -> Result:
        context = self._context
        if context.peers is not None:
            context.peers.make_equal(context.fingerprint)
            context.peers.sync_points.program = zlib.crc32(call.encode(), context.fingerprint)
            job.sharing = Sharing(context.peers, job.inventory, context.updater, call != "backward")
        return Driver(job).run(name)

    def _check_step(
        self, batch: Any, split: Split | None, samples: int | None, size: int | None
    ) -> tuple[type[GradientJob], Batch]:
        if self._context.peers is None:
            return GradientJob, self._check_batch(batch, split, samples, size)
        try:
            return SharedStep, self._check_batch(batch, split, samples, size)
        except EmptyBatch:
            return IdleStep, self._check_nothing()

    def _refuse_pending(self, inventory: Inventory) -> None:
        if self._is_pending and any(
            p.grad is not None and p.grad.any() for p in inventory.parameters
        ):
            raise Error(
                "gradients from tuner.backward are pending, and a step would discard them; apply "
                "them with tuner.update(), or drop them with model.zero_grad()"
            )
        self._is_pending = False

    def step(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        *,
        weight: Weight = None,
        reduction: str = "mean",
        split: Split | None = None,
        samples: int | None = None,
        size: int | None = None,
        name: str = "train",
    ) -> Result:
        """Runs forward, backward and the update on one batch, in as many slices as it takes.

        Args:
            loss_fn: Takes a slice, and returns its loss or a dict of terms, alone or as
                `(loss, outputs)`. It may run more than once on the same samples.
            batch: A nest of tensors and arrays, which are cut along their first dimension.
            weight: What the loss is a mean over, if not samples: a function that counts it in a
                slice, or a dict of them by term.
            reduction: "sum" if the loss is a sum over samples.
            split: `split(batch, first, count)` cuts a batch that the usual rule cannot.
            samples: The number of samples, if the batch does not show it.
            size: Grows with the memory that a sample needs. By default, its bytes.
            name: Steps of each name are tuned on their own.
        """
        with self._attending():
            inventory = self._take_inventory()
            self._refuse_pending(inventory)
            kind, checked = self._check_step(batch, split, samples, size)
            loss = BatchLoss(weight, reduction)
            job = kind(self._context, inventory, checked, loss_fn, loss, True)
            return self._train(job, "step", name)

    def backward(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        *,
        weight: Weight = None,
        reduction: str = "mean",
        split: Split | None = None,
        samples: int | None = None,
        size: int | None = None,
        name: str = "backward",
    ) -> Result:
        """As `step`, but adds to the gradients that are there, and does not update."""
        with self._attending():
            inventory = self._take_inventory()
            kind, checked = self._check_step(batch, split, samples, size)
            loss = BatchLoss(weight, reduction)
            job = kind(self._context, inventory, checked, loss_fn, loss, False)
            result = self._train(job, "backward", name)
        self._is_pending = True
        return result

    def update(self) -> Result:
        """Applies the pending gradients, and clears them. After GaveUp they are still pending."""
        with self._attending():
            inventory = self._take_inventory()
            kind = UpdateJob if self._context.peers is None else SharedUpdate
            job = kind(self._context, inventory, self._check_nothing())
            result = self._train(job, "update", "update")
        if result.skipped:
            inventory.clear_gradients()
        self._is_pending = False
        return result

    def step_coupled(
        self,
        embed_fn: Callable[[Any], Any],
        loss_fn: Callable[[Any, Any], Any],
        batch: Any,
        *,
        split: Split | None = None,
        samples: int | None = None,
        size: int | None = None,
        name: str = "train",
        for_loss: Callable[[Any], Any] | None = None,
    ) -> Result:
        """A step for a loss that compares samples. `embed_fn` takes a slice, and
        `loss_fn(embeddings, batch)` sees the whole batch, or the part of it that
        `for_loss(batch)` picks. With several ranks, both are joined over all of them."""
        with self._attending():
            inventory = self._take_inventory()
            self._refuse_pending(inventory)
            checked = self._check_batch(batch, split, samples, size)
            kind = CoupledJob if self._context.peers is None else SharedCoupledStep
            job = kind(self._context, inventory, checked, embed_fn, loss_fn, for_loss)
            return self._train(job, "step_coupled", name)

    def map(
        self,
        fn: Callable[[Any], Any],
        batch: Any,
        *,
        output_device: Device = "cpu",
        split: Split | None = None,
        samples: int | None = None,
        size: int | None = None,
        name: str = "eval",
    ) -> Any:
        """Runs `fn` over a batch without gradients, and returns its outputs, joined.

        It returns None if the policy skips the batch. With `output_device=None`, outputs stay
        where they are.
        """
        inventory = self._take_inventory()
        checked = self._check_batch(batch, split, samples, size)
        return (
            Driver(MapJob(self._context, inventory, checked, fn, output_device)).run(name).outputs
        )

    def verify(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        *,
        weight: Weight = None,
        reduction: str = "mean",
        split: Split | None = None,
        samples: int | None = None,
        size: int | None = None,
        name: str = "verify",
    ) -> Verdict:
        """Tells whether slicing changes the gradient of `step` with these arguments. It changes
        nothing itself."""
        inventory = self._take_inventory()
        checked = Batch(batch, split, samples, size, copies=True)
        job = VerifyJob(self._context, inventory, checked, loss_fn, weight, reduction)
        if Driver(job).run(name).skipped:
            raise Error("no memory to verify even the smallest slices")
        return max(job.verdicts, key=lambda verdict: verdict.error)

    def drill(
        self,
        loss_fn: Callable[[Any], Any],
        batch: Any,
        *,
        weight: Weight = None,
        reduction: str = "mean",
        split: Split | None = None,
        samples: int | None = None,
        size: int | None = None,
        name: str = "drill",
    ) -> DrillReport:
        """Runs forward and backward without a fault, and again after a rollback, and names the
        state that was not rolled back. Only that state is changed."""
        inventory = self._take_inventory()
        checked = Batch(batch, split, samples, size, copies=True)
        job = DrillJob(self._context, inventory, checked, loss_fn, weight, reduction, self._model)
        Driver(job).run(name)
        if job.report is None:
            raise Error("no memory to drill even the smallest slices")
        return job.report

    def interrupt(self) -> None:
        """Makes the running call roll back before its next slice, or end its wait, and raise
        Interrupted; or else the next call. Safe in a signal handler and from any thread."""
        self._context.is_interrupted = True

    def state_dict(self) -> dict[str, Any]:
        """What the tuner has counted and learned, as plain numbers, lists and dicts."""
        return {
            "version": STATE_VERSION,
            "jobs": self._context.machine.export_jobs(),
            "overflows": self._context.updater.overflows,
            "copies_slices": self._context.copies_slices,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sizes are hints, and are learned again if memory differs. Bad state changes nothing."""
        self._check_idle()
        version = state.get("version") if isinstance(state, Mapping) else None
        if version != STATE_VERSION:
            raise OptionError(
                f"this is no tuner's state_dict of version {STATE_VERSION}: its version is "
                f"{version!r}; a later one needs a later batchfit"
            )
        try:
            overflows, copies_slices = int(state["overflows"]), bool(state["copies_slices"])
            self._context.machine.import_jobs(state["jobs"])
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise OptionError(f"the tuner's state_dict is damaged: {error}") from None
        self._context.updater.overflows = overflows
        self._context.copies_slices = copies_slices
        self._context.signature = None
