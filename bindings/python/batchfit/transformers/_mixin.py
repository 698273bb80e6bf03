"""Where the Trainer's loop meets the tuner."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers.trainer_utils import get_last_checkpoint

from .. import BatchError, Interrupted, Result, Stopped, Tuner
from ..integration import Tally, replacing
from . import _refusals
from ._checkpoints import LastStep, hold_counters, load_tuner, save_tuner
from ._events import Events
from ._gathers import Gathers
from ._ledger import Ledger
from ._micro_batch import MicroBatch
from ._parts import Parts
from ._prediction import Agreement, predict_in_slices
from ._prompts import make_inputs, makes_its_inputs, taking_inputs_as_they_are
from ._window import Window

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object

logger = logging.getLogger("batchfit")

Step = Callable[[Any, nn.Module, Any, Any], torch.Tensor]


def derive(trainer: Any, bases: tuple[type, ...], **methods: Any) -> None:
    """Makes it an instance of a class that goes by the same name."""
    kind = type(trainer)
    trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__, **methods})


def _step_on_made_inputs(trainer: Any, model: nn.Module, inputs: Any, items: Any) -> torch.Tensor:
    with taking_inputs_as_they_are(trainer):
        return transformers.Trainer.training_step(trainer, model, inputs, items)


class TrainerMixin(_Base):
    """Makes a Trainer survive running out of memory. Put it first: `class A(TrainerMixin, B)`.

    Args:
        batchfit: Keyword arguments for the `batchfit.Tuner`, which is `trainer.tuner`.
    """

    callback_handler: Events

    def __init__(
        self, *arguments: Any, batchfit: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        _refusals.check_version()
        _refusals.check_options(batchfit or {})
        super().__init__(*arguments, **keywords)
        self._protect(type(self), dict(batchfit or {}))

    def _protect(self, own_class: type[Any], options: dict[str, Any]) -> None:
        """`own_class` has the training_step that each slice runs."""
        if type(self).training_step is not TrainerMixin.training_step:
            derive(self, (own_class,), training_step=TrainerMixin.training_step)
        self.callback_handler = Events(self.callback_handler, self.accelerator)
        self.__own_step = own_class.training_step
        self.__is_inside = False
        self.__ledger, self.__tally = Ledger(vars(self)), Tally()
        self.__gathers = Gathers(self.accelerator) if self.args.world_size > 1 else None
        self.__preprocess: Any = None
        self.__is_looping = self.__knows_model = False
        self.__waiting: list[Any] = []
        self.__gradients: list[tuple[nn.Parameter, torch.Tensor]] = []
        self.__grad_norm: Any = None
        self.__is_stepping = False
        self.__last_step = LastStep()
        self.__until_train_returns = ExitStack()
        self.__has_met_obstacle = False
        self.__on_roll_back = options.pop("on_roll_back", None)
        options.setdefault("on_give_up", self.__save_last_step)
        self.tuner: Tuner = Tuner(
            self.model_wrapped,
            scaler=self.accelerator.scaler,
            before_update=self.__before_update,
            on_roll_back=self.__roll_back,
            process_group=torch.distributed.group.WORLD if self.args.world_size > 1 else None,
            # One rank alone may make a Trainer, as to save a model.
            defer_sync=True,
            **options,
        )
        self.tuner.finish_evaluations()
        _refusals.check_model(self)

    def slice_share(self, inputs: Any, whole: Any) -> float | None:
        """The factor on the loss of `inputs`, a slice of the micro-batch `whole`, such that the
        slices add up to its loss. batchfit checks an override, and needs none."""
        return None

    def create_accelerator_and_postprocess(self) -> None:
        _refusals.check_arguments(self.args)
        super().create_accelerator_and_postprocess()
        _refusals.check_accelerator(self.accelerator)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)  # type: ignore[no-untyped-call]
        if folder:
            load_tuner(self.tuner, folder, self.args)
        self.__last_step, self.__waiting, self.__knows_model = LastStep(), [], False
        self.tuner.has_stopped = False
        try:
            return super().train(resume_from_checkpoint, *arguments, **keywords)
        finally:
            self.__until_train_returns.close()
            self.callback_handler.rewind = None
            self.callback_handler.allow_clipping()
            self.tuner.log_summary()

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        if "loss" in logs:
            logs.update(self.__tally.take_figures())
        super().log(logs, *arguments, **keywords)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> Any:
        # After resuming, some versions end an update in the middle of these batches.
        if not self.__waiting:
            self.__last_step.mark(self)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """Holds micro-batches back until the last of an update, then makes all of that update."""
        if self.__is_inside:
            return super().training_step(model, inputs, num_items_in_batch)
        try:
            return self.__take_micro_batch(model, inputs, num_items_in_batch)
        except Stopped as stop:
            self.__end_training(stop)
        self.callback_handler.skip_clipping(None)
        self.optimizer._is_overflow = True  # type: ignore[union-attr]
        return torch.zeros((), device=self.args.device)

    def __end_training(self, stop: Stopped) -> None:
        """The checkpoint has been saved by now."""
        if not self.is_in_train:
            raise stop
        logger.warning("%s", stop)
        self.control.should_training_stop = True
        self.callback_handler.rewind = hold_counters(self)
        # With a limit of 1, the end of training would delete all checkpoints but the best.
        self.__until_train_returns.enter_context(replacing(self.args, save_total_limit=None))

    def __take_micro_batch(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any
    ) -> torch.Tensor:
        self.__attach()
        step = self.__own_step
        if makes_its_inputs(self, inputs):
            own_step = partial(self.__run, step, model, num_items_in_batch, inputs)
            inputs, step = make_inputs(self, self.tuner, own_step), _step_on_made_inputs
        divisor = getattr(self, "current_gradient_accumulation_steps", None)
        train = partial(self.__train, step, model, num_items_in_batch, divisor)
        self.__waiting.append((self.__read(inputs), train))
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        waiting, self.__waiting = self.__waiting, []
        # Dropout and BatchNorm must be in this mode when the tuner looks at them.
        model.train()
        window = Window(waiting, self.accelerator)
        result = self.__step(window, self.__hints(num_items_in_batch))
        if result.skipped:
            return self.__add_up([torch.tensor(math.nan, device=self.args.device)] * len(waiting))
        return self.__add_up(list(result.own_losses))

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **keywords: Any,
    ) -> Any:
        self.__attach()
        stock = partial(super().prediction_step, model)
        settings = prediction_loss_only, ignore_keys
        around: Callable[[], AbstractContextManager[None]] = nullcontext
        if makes_its_inputs(self, inputs):
            inputs = make_inputs(self, self.tuner, partial(stock, inputs, *settings, **keywords))
            around = partial(taking_inputs_as_they_are, self)
        count_items = getattr(self, "_get_num_items_in_batch", lambda *_: None)
        items = count_items([inputs], self.args.device)

        def predict(part: Any) -> Any:
            with around(), replacing(self, _get_num_items_in_batch=lambda *_: items):
                loss, logits, labels = stock(part, *settings, **keywords)
            if logits is not None and self.__preprocess is not None:
                logits = self.__preprocess(logits, labels)
            return loss, logits, labels

        if getattr(self.args, "predict_with_generate", False) and not prediction_loss_only:
            arguments = {**self.__hints(None), "name": "generate", "pad_value": self.__find_pad()}
        else:
            arguments = self.__hints(items)
        agreement = Agreement(self.tuner)
        batch, parts = self.__read(inputs), self.__begin_parts(agreement.exchange)
        run = partial(predict_in_slices, self.tuner, parts, batch, predict, **arguments)
        return agreement.run(run) if self.__is_looping else run()

    def evaluation_loop(self, *arguments: Any, **keywords: Any) -> Any:
        """Logits are reduced before their slices are joined, and gathered on the host."""
        self.__last_step.note_evaluation()
        self.__preprocess = self.preprocess_logits_for_metrics
        self.__is_looping, self.__knows_model = self.args.world_size > 1, False
        steps = self.args.eval_accumulation_steps
        if steps is None and not (
            keywords.get("prediction_loss_only") or self.args.prediction_loss_only
        ):
            steps = 1
        try:
            with (
                replacing(self, preprocess_logits_for_metrics=None),
                replacing(self.args, eval_accumulation_steps=steps),
            ):
                return super().evaluation_loop(*arguments, **keywords)
        finally:
            self.__preprocess, self.__is_looping = None, False

    def _has_mixed_mesh_grads(self, model: nn.Module) -> bool:
        """After the update, the loop must ask the accelerator, which has the norm from before."""
        return self.__is_stepping and super()._has_mixed_mesh_grads(model)

    def _save_rng_state(self, output_dir: str) -> None:
        """The one part of a checkpoint that every rank writes."""
        super()._save_rng_state(output_dir)
        save_tuner(self.tuner, output_dir, self.args)
        self.__last_step.note_checkpoint(self.state.global_step)

    def __attach(self) -> None:
        """The Trainer makes and wraps its model and optimizer when training starts."""
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        # FSDP may have sharded it in place.
        if self.tuner.model is not self.model_wrapped or not self.__knows_model:
            self.tuner.model, self.__knows_model = self.model_wrapped, True
        if self.tuner.optimizer is not optimizer:
            _refusals.check_optimizer(optimizer)
            self.tuner.optimizer = optimizer

    def __begin_parts(self, exchange: Callable[[bytes], list[bytes]]) -> Parts:
        if self.__gathers is not None:
            self.__gathers.begin_call(exchange)
        return Parts(self, self.__ledger, self.__gathers)

    def __may_reorder(self) -> bool:
        return not (self.__ledger.lists_samples or (self.__gathers and self.__gathers.are_used))

    def __read(self, inputs: Any) -> MicroBatch:
        batch = MicroBatch(inputs)
        if batch.obstacle is not None and not self.__has_met_obstacle:
            self.__has_met_obstacle = True
            logger.warning("a micro-batch cannot be cut if it does not fit: %s", batch.obstacle)
        return batch

    def __hints(self, items: Any) -> dict[str, Any]:
        """They serve where no check fits. Many models take `num_items_in_batch` and ignore it."""
        takes_items = self.model_accepts_loss_kwargs or self.compute_loss_func is not None
        is_overridden = getattr(self.slice_share, "__func__", None) is not TrainerMixin.slice_share
        return {
            "reduction": "sum" if items is not None and takes_items else "mean",
            "share": self.slice_share if is_overridden else None,
            "reorders": self.__may_reorder,
        }

    def __find_pad(self) -> float | None:
        """Each slice stops generating when its own samples have ended."""
        trainer: Any = self
        try:
            return int(trainer._pad_tensors_to_max_len(torch.zeros(1, 0, dtype=torch.long), 1))
        except (AttributeError, ValueError):
            return None

    def __run(self, step: Step, model: nn.Module, items: Any, inputs: Any) -> torch.Tensor:
        with replacing(self, _TrainerMixin__is_inside=True):
            return step(self, model, inputs, items)

    def __train(
        self, step: Step, model: nn.Module, items: Any, divisor: Any, inputs: Any
    ) -> torch.Tensor:
        with replacing(self, current_gradient_accumulation_steps=divisor):
            return self.__run(step, model, items, inputs)

    def __step(self, window: Window, hints: dict[str, Any]) -> Result:
        """Leaves things as the Trainer's loop expects after its update."""
        self.__is_stepping, self.__grad_norm = True, None
        try:
            result = window.step(self.tuner, self.__begin_parts(self.tuner.exchange), **hints)
        except (BatchError, Interrupted) as error:
            # Other ranks get another error, and would not take part in the checkpoint.
            if self.args.world_size == 1:
                self.__save_last_step(error)
            raise
        finally:
            gradients, self.__gradients, self.__is_stepping = self.__gradients, [], False
        self.__tally.add(result)
        self.callback_handler.skip_clipping(self.__grad_norm)
        # For on_optimizer_step. The loop clears them after it.
        for parameter, gradient in gradients:
            parameter.grad = gradient
        # accelerate does not see a fused optimizer's overflow, so there the schedule moves on.
        is_fused = getattr(self.tuner.optimizer, "_step_supports_amp_scaling", False)
        holds_schedule = result.skipped or not (is_fused or result.updated)
        self.optimizer._is_overflow = holds_schedule  # type: ignore[union-attr]
        return result

    def __before_update(self) -> None:
        model = self.model_wrapped
        parameters = list(model.parameters())
        ranks = 1 if self.tuner.is_sharded else self.args.world_size
        if ranks > 1 and (gradients := [p.grad for p in parameters if p.grad is not None]):
            # The tuner sums over ranks, where DistributedDataParallel takes the mean.
            torch._foreach_div_(gradients, ranks)
        # The tuner has unscaled them.
        with replacing(self.accelerator, unscale_gradients=lambda *_: None):
            self.__grad_norm = self.__clip(model)
        self.control = self.callback_handler.announce_update(self.args, self.state, self.control)
        self.__gradients = [(p, p.grad) for p in parameters if p.grad is not None]

    def __clip(self, model: nn.Module) -> Any:
        most = self.args.max_grad_norm
        if most and (clip := getattr(self, "_clip_grad_norm", None)):
            return clip(model)
        return self.accelerator.clip_grad_norm_(model.parameters(), most or math.inf)

    def __roll_back(self) -> None:
        self.__gradients, self.__grad_norm = [], None
        if self.__on_roll_back is not None:
            self.__on_roll_back()

    def __add_up(self, losses: list[Any]) -> torch.Tensor:
        """Logs all but the last loss as the loop would have, had they been known then."""
        if not hasattr(self, "_tr_loss"):  # Older versions keep that sum in a variable.
            return torch.stack(losses).sum()
        for loss in losses[:-1]:
            if self.args.logging_nan_inf_filter and not torch.isfinite(loss):
                loss = self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
            self._tr_loss += loss
        last: torch.Tensor = losses[-1]
        return last

    def __save_last_step(self, error: Exception) -> None:
        if self.__is_stepping:
            self.__last_step.rewind(self)
        # The others learn only later that a rank has given up on an evaluation.
        if self.__is_stepping or (self.is_in_train and self.args.world_size == 1):
            self.__last_step.save(self, may_overwrite=isinstance(error, Stopped))
