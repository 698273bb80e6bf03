import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any, Literal, TypeVar, cast

import torch
from torch import nn

from ._data.batch import Batch, Split
from ._data.layouts import Batches, Cutting
from ._data.loss import NO_HINTS, Hints, ShareFn, Weight
from ._data.outputs import Device
from ._data.padding import Lengths, read_lengths
from ._devices.memory import Devices
from ._errors import EmptyBatch, Error, OptionError
from ._inventory import Inventory, check_models, check_optimizers, warn_of_updates_in_backward
from ._markers import MicroBatches
from ._parallel.choice import Choice
from ._parallel.one_process import OneProcess
from ._remedies.remedies import Remedies
from ._results import DrillReport, Result, Verdict
from ._rollback.rollback import Rollback
from ._rollback.state import check_tracked
from ._step.attempts import Attempts
from ._step.changes import Changes
from ._step.coupled import CoupledJob
from ._step.drill import DrillJob
from ._step.driver import Driver
from ._step.evaluation import MapJob
from ._step.failures import Failures
from ._step.float32_accumulation import Float32Accumulation
from ._step.gradients import GradientJob, IdleJob, Tools
from ._step.jobs import UpdateJob
from ._step.machine import Summary, create_machine
from ._step.offers import Levels
from ._step.reclaim import Reclaimer
from ._step.settings import Settings
from ._step.slicing import Findings, Slicing
from ._step.verify import VerifyJob
from ._update.updater import Updater

Models = nn.Module | Sequence[nn.Module]
Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None
Gradients = TypeVar("Gradients", bound=GradientJob)
Method = TypeVar("Method", bound=Callable[..., Any])

# Version 2 adds remedies. State without any is still written as 1, which earlier releases can read.
STATE_VERSION = 2

_NAMES = {"step": "train", "backward": "backward", "map": "eval"}


def _takes_turn(method: Method) -> Method:
    @wraps(method)
    def call(tuner: "Tuner", /, *arguments: Any, **keywords: Any) -> Any:
        return tuner._driver.take_turn(method, tuner, *arguments, **keywords)

    return cast("Method", call)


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
        on_give_up: Runs before GaveUp or Stopped, to save a checkpoint. It may take that error.
        process_group: The ranks that share the model, if it is not a DistributedDataParallel.
        defer_sync: The ranks first meet in their first step, so one alone may make a tuner.
        options: Any of batchfit's options, such as `min_slice=4` or `policy="overnight"`.
    """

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
        defer_sync: bool = False,
        **options: Any,
    ) -> None:
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise OptionError(f"max_grad_norm must be above 0 or None, not {max_grad_norm}")
        for callback in (before_update, on_roll_back, on_give_up):
            if callback is not None and not callable(callback):
                raise OptionError(f"a callback must be callable, not a {type(callback).__name__}")
        models, optimizers = check_models(model), check_optimizers(optimizer)
        messages: list[tuple[int, str]] = []
        self._choice = choice = Choice(models, process_group)
        self._machine = machine = create_machine(options, messages, choice.group)
        # Also at exit, when Python may leave objects alive.
        self._summary = Summary(machine)
        weakref.finalize(self, self._summary.close)
        self._settings = settings = Settings(machine, messages)
        devices, remedies = Devices([]), Remedies()
        levels = Levels(remedies)
        self._updater = updater = Updater(
            settings.update_guard, devices, remedies, scaler, max_grad_norm, before_update
        )
        self._rollback = Rollback(
            devices, check_tracked(() if track is None else track), on_roll_back
        )
        self._batches = Batches(settings.checks)
        self._findings = Findings(machine, settings, devices.synchronise)
        by_program = self._findings.by_program
        settings.on_new_checks += [self._batches.set_checked, lambda _: by_program.clear()]
        self._tools = Tools(self._rollback, Float32Accumulation(remedies), updater)
        choice.make(lambda: settings.longest_wait_seconds, Inventory(models, optimizers), updater)
        self._changes = Changes(
            machine,
            devices,
            updater,
            choice,
            levels,
            (self._rollback.forget, by_program.clear),
        )
        self._driver = Driver(
            machine,
            messages,
            settings,
            devices,
            updater,
            remedies,
            levels,
            self._batches,
            Failures(machine, on_give_up),
            Reclaimer(machine, devices),
            choice.bypassing,
        )
        self.model = model
        self.optimizer = optimizer
        warn_of_updates_in_backward(models)
        if not defer_sync:
            self._parallelism.start(self._take_inventory)

    @property
    def _parallelism(self) -> OneProcess:
        return self._choice.current

    @property
    def is_sharded(self) -> bool:
        """Whether the model averages the ranks' gradients by itself, as under FSDP."""
        return self._parallelism.is_sharded

    @property
    def has_stopped(self) -> bool:
        """Whether the policy has ended the run, and no training has committed since.

        Evaluations are not stopped then. Set it on a new tuner that makes a stopped run's last."""
        return self._machine.has_stopped()

    @has_stopped.setter
    def has_stopped(self, has_stopped: bool) -> None:
        self._machine.set_stopped(has_stopped)

    @property
    def model(self) -> Any:
        return self._model

    @model.setter
    def model(self, model: Models) -> None:
        models = check_models(model)
        if self._choice.use_models(models):
            self._changes.trust_next_model()
        self._model, self._models = model, models

    @property
    def optimizer(self) -> Any:
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizers) -> None:
        self._optimizers = check_optimizers(optimizer)
        self._optimizer = optimizer
        self._changes.expect_new_optimizers()
        self._parallelism.use_optimizers(self._optimizers)

    def _take_inventory(self) -> Inventory:
        """Every call begins with it."""
        if self._settings.reloads:
            self._settings.reload_if_changed()
        inventory = self._parallelism.take_inventory(self._models, self._optimizers)
        self._changes.notice(inventory)
        return inventory

    def _begin_gradients(
        self,
        kind: type[Gradients],
        call: str,
        name: str,
        function: Any,
        cutting: Cutting,
        hints: Hints,
        lengths: Lengths = None,
    ) -> Gradients:
        with self._parallelism.attending():
            inventory = self._take_inventory()
            slicing = Slicing(self._findings, inventory, name, function, hints)
            has_several = type(cutting[0]) is MicroBatches and call != "step_coupled"
            try:
                if has_several:
                    batches = self._batches.open_several(cutting, slicing.layout)
                else:
                    batches = [self._batches.open(cutting, slicing.layout)]
            except EmptyBatch as error:
                if has_several or call == "step_coupled":
                    raise
                self._parallelism.accept_empty(error)
                kind, batches = cast("type[Gradients]", IdleJob), [Batch.of_nothing()]
            slicing.warn_of_uncut(batches)
            if lengths is not None and kind is not IdleJob:
                slicing.lengths = [read_lengths(batch, lengths) for batch in batches]
            if updates := call != "backward":
                self._updater.refuse_pending(inventory)
                self._updater.refuse_accumulating(inventory)
            sharing = slicing.ranks = self._parallelism.share(call, inventory)
            job = kind(inventory, batches, hints, self._tools, slicing, sharing, updates)
            job.function, job.has_micro_batches = function, has_several
            self._driver.begin(job, name)
        return job

    def _begin_map(
        self,
        name: str,
        function: Any,
        cutting: Cutting,
        hints: Hints | None,
        output_device: Device,
        pad_value: float | None,
        lengths: Lengths,
    ) -> MapJob:
        with self._parallelism.attending_evaluation():
            inventory = self._take_inventory()
            slicing = Slicing(self._findings, inventory, f"map {name}", function, hints or NO_HINTS)
            batch = self._batches.open(cutting, slicing.layout)
            slicing.lengths = None if lengths is None else [read_lengths(batch, lengths)]
            job = MapJob(inventory, batch, self._rollback, slicing, hints, output_device, pad_value)
            job.function = function
            job.sharing = slicing.ranks = self._parallelism.share_evaluation(inventory)
            self._driver.begin(job, name)
        return job

    @_takes_turn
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
        pad_value: float | None = None,
        lengths: Lengths = None,
    ) -> Result:
        """Runs forward, backward and the update on one batch, in as many slices as it takes.

        Args:
            loss_fn: Takes a slice, and returns its loss or a dict of terms, alone or as
                `(loss, outputs)`. It may run more than once on the same samples.
            batch: A nest of tensors and arrays, which are cut along their first dimension.
            weight: A hint, which is checked: a function that counts what the loss is a mean over
                in a slice, or a dict of them by term.
            reduction: A hint too: "sum" if the loss is a sum over samples.
            split: `split(batch, first, count)` cuts a batch that the usual rule cannot.
            samples: The number of samples, if the batch does not show it.
            size: Grows with the memory that a sample needs. By default, its bytes.
            name: Steps of each name are tuned on their own.
            pad_value: Fills outputs that differ in shape between slices.
            lengths: Each sample's length without padding, or a function of the batch that gives
                them. An `attention_mask` in the batch gives them too.
        """
        cutting = batch, split, samples, size
        hints = NO_HINTS if weight is None and reduction == "mean" else Hints(weight, reduction)
        job = self._begin_gradients(GradientJob, "step", name, loss_fn, cutting, hints, lengths)
        job.pad_value = pad_value
        return self._driver.run()

    @_takes_turn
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
        pad_value: float | None = None,
        lengths: Lengths = None,
    ) -> Result:
        """As `step`, but adds to the gradients that are there, and does not update."""
        cutting = batch, split, samples, size
        hints = Hints(weight, reduction)
        job = self._begin_gradients(GradientJob, "backward", name, loss_fn, cutting, hints, lengths)
        job.pad_value = pad_value
        return self._driver.run()

    @_takes_turn
    def update(self) -> Result:
        """Applies the pending gradients, and clears them. After GaveUp they are still pending."""
        with self._parallelism.attending():
            inventory = self._take_inventory()
            sharing = self._parallelism.share("update", inventory)
            job = UpdateJob(inventory, self._rollback, self._updater, sharing)
            self._driver.begin(job, "update")
        return self._driver.run()

    @_takes_turn
    def attempts(
        self,
        batch: Any,
        *,
        mode: Literal["step", "backward", "map"] = "step",
        weight: Weight = None,
        reduction: str = "mean",
        output_device: Device = "cpu",
        split: Split | None = None,
        samples: int | None = None,
        size: int | None = None,
        name: str | None = None,
        pad_value: float | None = None,
        lengths: Lengths = None,
        share: ShareFn | None = None,
        reorders: bool | Callable[[], bool] = False,
    ) -> Attempts:
        """Does what the method named `mode` does, with a loop of yours in place of its function:

            attempts = tuner.attempts(batch)
            for part in attempts:
                with part:
                    part.backward(loss_fn(part.batch))
            result = attempts.result

        The update is made as the loop ends, and leaving the loop early rolls the step back. The
        other arguments are that method's. Only `map` moves outputs to `output_device`.
        `share(slice, batch)` is one more hint: the factor on a slice's loss. With `reorders`, a
        padded batch may be sorted by length, so `part.first` must not serve as an index.
        """
        if mode not in _NAMES:
            raise OptionError(f"mode must be 'step', 'backward' or 'map', not {mode!r}")
        cutting, name = (batch, split, samples, size), _NAMES[mode] if name is None else name
        hints = Hints(weight, reduction, share)
        job: MapJob | GradientJob
        if mode == "map":
            job = self._begin_map(name, None, cutting, hints, output_device, pad_value, lengths)
        else:
            job = self._begin_gradients(GradientJob, mode, name, None, cutting, hints, lengths)
            job.pad_value = pad_value
        job.slicing.reorders = reorders
        return Attempts(self._driver, job)

    @_takes_turn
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
        cutting = batch, split, samples, size
        job = self._begin_gradients(CoupledJob, "step_coupled", name, embed_fn, cutting, NO_HINTS)
        job.use(embed_fn, loss_fn, for_loss)
        return self._driver.run()

    @_takes_turn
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
        pad_value: float | None = None,
        lengths: Lengths = None,
    ) -> Any:
        """Runs `fn` over a batch without gradients, and returns its outputs, joined.

        It returns None if the policy skips the batch. With `output_device=None`, outputs stay
        where they are.
        """
        cutting = batch, split, samples, size
        self._begin_map(name, fn, cutting, None, output_device, pad_value, lengths)
        return self._driver.run().outputs

    @_takes_turn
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
        checked = self._batches.open((batch, split, samples, size)).copying()
        job = VerifyJob(
            inventory, checked, self._rollback, loss_fn, Hints(weight, reduction), self._machine
        )
        job.sharing = self._parallelism.keep_apart()
        self._driver.begin(job, name)
        if self._driver.run().skipped:
            raise Error("the policy skipped the batch, so nothing was verified")
        return max(job.verdicts, key=lambda verdict: verdict.error)

    @_takes_turn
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
        checked = self._batches.open((batch, split, samples, size)).copying()
        job = DrillJob(
            inventory, checked, self._rollback, loss_fn, Hints(weight, reduction), self._model
        )
        job.sharing = self._parallelism.keep_apart()
        self._driver.begin(job, name)
        self._driver.run()
        if job.report is None:
            raise Error("the policy skipped the batch, so there was no drill")
        return job.report

    def exchange(self, message: bytes) -> list[bytes]:
        """Gives every rank's message, by rank. It takes no device memory.

        All ranks must call it equally often, whatever their slices and retries. Inside a step, it
        ends the attempt if another rank has failed, where a collective would hang."""
        return self._parallelism.exchange(message)

    def interrupt(self) -> None:
        """Makes the running call roll back before its next slice, or end its wait, and raise
        Interrupted; or else the next call. Safe in a signal handler and from any thread."""
        self._driver.is_interrupted = True

    def finish_evaluations(self) -> None:
        """From now on, an evaluation leaves a policy's stop to the next training step. It is for a
        loop that could not resume in the middle of one."""
        self._machine.finish_evaluations()

    @_takes_turn
    def reload_policy(self) -> None:
        """Reads the policy's file again. If it is wrong, this raises and the old policy stays."""
        self._settings.reload()

    def log_summary(self) -> None:
        """One line on what faults have cost since the last, if there were any. The tuner logs it
        by itself when it is dropped, or at exit."""
        self._summary.log()

    def state_dict(self) -> dict[str, Any]:
        """What the tuner has counted and learned, as plain numbers, lists and dicts."""
        jobs = self._machine.export_jobs()
        return {
            "version": STATE_VERSION if any("remedies" in job for job in jobs.values()) else 1,
            "jobs": jobs,
            "overflows": int(self._updater.scaling.overflows),
            "copies_slices": self._batches.copies_slices,
        }

    @_takes_turn
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sizes are hints, and are learned again if memory differs. Bad state changes nothing."""
        version = state.get("version") if isinstance(state, Mapping) else None
        if version not in range(1, STATE_VERSION + 1):
            raise OptionError(
                f"this is no tuner's state_dict of version 1 to {STATE_VERSION}: its version is "
                f"{version!r}; a later one needs a later batchfit"
            )
        try:
            overflows, copies_slices = int(state["overflows"]), bool(state["copies_slices"])
            self._machine.import_jobs(state["jobs"])
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise OptionError(f"the tuner's state_dict is damaged: {error}") from None
        self._updater.scaling.overflows = overflows
        self._batches.copies_slices = copies_slices
        self._changes.trust_next_model()
