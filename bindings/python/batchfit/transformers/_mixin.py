"""Where the Trainer's loop meets the tuner."""

import logging
import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn
from transformers.trainer_utils import get_last_checkpoint

from .. import BatchError, Interrupted, Tuner
from ..integration import replacing
from . import _refusals
from ._checkpoints import LastStep, load_tuner, save_tuner
from ._events import Events
from ._micro_batch import MicroBatch
from ._prediction import Prediction
from ._probe import LossFn
from ._weights import Losses, Weights
from ._window import Window

if TYPE_CHECKING:
    _Base = transformers.Trainer
else:
    _Base = object

logger = logging.getLogger("batchfit")

_COLLECTIVES = ("gather", "gather_for_metrics", "reduce", "pad_across_processes")


class TrainerMixin(_Base):
    """Makes a Trainer survive running out of memory. Put it first: `class A(TrainerMixin, B)`.

    Args:
        batchfit: Keyword arguments for the `batchfit.Tuner`, which is `trainer.tuner`.
    """

    callback_handler: Events

    def __init__(
        self, *arguments: Any, batchfit: Mapping[str, Any] | None = None, **keywords: Any
    ) -> None:
        options = dict(batchfit or {})
        _refusals.check_version()
        _refusals.check_options(options)
        if type(self).training_step is not TrainerMixin.training_step:
            _refusals.refuse(
                "a training_step that overrides batchfit's",
                "it would not see each slice; write class Mine(TrainerMixin, MyTrainer)",
            )
        super().__init__(*arguments, **keywords)
        _refusals.check_model(self)
        self.callback_handler = Events(self.callback_handler, self.accelerator)
        self.__waiting: list[Any] = []
        self.__gradients: list[tuple[nn.Parameter, torch.Tensor]] = []
        self.__grad_norm: Any = None
        self.__is_stepping = False
        self.__losses = Losses()
        self.__last_step = LastStep()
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

    def slice_share(self, inputs: Any, whole: Any) -> float | None:
        """The factor on the loss of `inputs`, a slice of the micro-batch `whole`, such that the
        slices add up to its loss. An override is trusted. None has it measured."""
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
        self.__losses, self.__last_step = Losses(), LastStep()
        return super().train(resume_from_checkpoint, *arguments, **keywords)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> Any:
        self.__waiting = []
        self.__last_step.mark(self)
        return super().get_batch_samples(epoch_iterator, num_batches, device)

    def training_step(
        self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        """Holds micro-batches back until the last of an update, then makes all of that update."""
        self.__waiting.append(inputs)
        if not self.accelerator.sync_gradients:
            return torch.zeros((), device=self.args.device)
        waiting, self.__waiting = self.__waiting, []
        self.__attach()
        # Dropout and BatchNorm must be in this mode when the tuner looks at them.
        model.train()
        train = partial(self.__train, model, num_items_in_batch)
        is_stock = super().training_step.__func__ is transformers.Trainer.training_step  # type: ignore[attr-defined]
        loss_fn = partial(self.__compute_loss, model) if is_stock else None
        weights = [self.__weigh("train", i, model, loss_fn, num_items_in_batch) for i in waiting]
        window = Window(weights, train, self.accelerator)
        if not self.__step(window):
            return self.__add_up([torch.tensor(math.nan, device=self.args.device)] * len(waiting))
        return self.__add_up([window.losses[index] for index in range(len(waiting))])

    def prediction_step(
        self,
        model: nn.Module,
        inputs: Any,
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
        **keywords: Any,
    ) -> Any:
        self.__attach()
        stock = super().prediction_step
        items = self._get_num_items_in_batch([inputs], self.args.device)

        def predict(part: Any) -> Any:
            with self.__alone(), replacing(self, _get_num_items_in_batch=lambda *_: items):
                return stock(model, part, prediction_loss_only, ignore_keys, **keywords)

        if getattr(self.args, "predict_with_generate", False) and not prediction_loss_only:
            loss_fn = partial(self.__compute_loss_beside_generation, model)
            weights = self.__weigh("generate", inputs, model, loss_fn, None)
            pad = getattr(self, "_pad_tensors_to_max_len", None)
            return Prediction(weights, "labels" in inputs, predict, pad).run(self.tuner)
        loss_fn = partial(self.__compute_loss, model)
        weights = self.__weigh("eval", inputs, model, loss_fn, items)
        return Prediction(weights, self.__has_loss(inputs), predict, None).run(self.tuner)

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        return self.__grad_norm

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        return self.__grad_norm

    def _save_rng_state(self, output_dir: str) -> None:
        """The one part of a checkpoint that every rank writes."""
        super()._save_rng_state(output_dir)
        save_tuner(self.tuner, output_dir, self.args)
        self.__last_step.saved_step = self.state.global_step

    def __attach(self) -> None:
        """The Trainer makes and wraps its model and optimizer when training starts."""
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        if self.tuner.model is not self.model_wrapped:
            self.tuner.model = self.model_wrapped
        if self.tuner.optimizer is not optimizer:
            _refusals.check_optimizer(optimizer)
            self.tuner.optimizer = optimizer

    def __alone(self) -> AbstractContextManager[None]:
        if self.args.world_size == 1:
            return nullcontext()
        refusals = dict.fromkeys(_COLLECTIVES, _refusals.refuse_collective)
        return replacing(self.accelerator, **refusals)

    def __weigh(
        self, job: str, inputs: Any, model: nn.Module, loss_fn: LossFn | None, items: Any
    ) -> Weights:
        batch = MicroBatch(inputs)
        if batch.obstacle is not None and not self.__has_met_obstacle:
            self.__has_met_obstacle = True
            logger.warning("a micro-batch cannot be cut if it does not fit: %s", batch.obstacle)
        rules = self.__losses.rules_for(job, inputs, items)
        return Weights(batch, model, loss_fn, items, rules, self.slice_share)

    def __train(self, model: nn.Module, items: Any, inputs: Any) -> torch.Tensor:
        with self.__alone():
            return super().training_step(model, inputs, items)

    def __compute_loss(self, model: nn.Module, inputs: Any, items: Any) -> Any:
        with self.__alone(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._prepare_inputs(inputs), num_items_in_batch=items)

    def __compute_loss_beside_generation(self, model: nn.Module, inputs: Any, _items: Any) -> Any:
        """Seq2SeqTrainer does not go through compute_loss for it."""
        inputs = self._prepare_inputs(inputs)
        with self.compute_loss_context_manager():
            outputs = model(**inputs)
        if self.label_smoother is not None:
            return self.label_smoother(outputs, inputs["labels"])
        return outputs["loss"] if isinstance(outputs, dict) else outputs[0]

    def __has_loss(self, inputs: Any) -> bool:
        if self.label_names:
            return all(inputs.get(name) is not None for name in self.label_names)
        asked = inputs.get("return_loss")
        return bool(self.can_return_loss if asked is None else asked)

    def __step(self, window: Window) -> bool:
        """Leaves things as the Trainer's loop expects after its update. False after a skip."""
        self.__is_stepping, self.__grad_norm = True, None
        try:
            result = window.step(self.tuner)
        except (BatchError, Interrupted):
            # Other ranks get another error, and would not take part in the checkpoint.
            if self.args.world_size == 1:
                self.__save_last_step()
            raise
        finally:
            gradients, self.__gradients, self.__is_stepping = self.__gradients, [], False
        # For on_optimizer_step. The loop clears them after it.
        for parameter, gradient in gradients:
            parameter.grad = gradient
        # accelerate does not see a fused optimizer's overflow, so there the schedule moves on.
        is_fused = getattr(self.tuner.optimizer, "_step_supports_amp_scaling", False)
        holds_schedule = result.skipped or not (result.updated or is_fused)
        self.optimizer._is_overflow = holds_schedule  # type: ignore[union-attr]
        return not result.skipped

    def __before_update(self) -> None:
        model = self.model_wrapped
        parameters = list(model.parameters())
        ranks = self.args.world_size
        if ranks > 1 and (gradients := [p.grad for p in parameters if p.grad is not None]):
            # The tuner sums over ranks, where DistributedDataParallel takes the mean.
            torch._foreach_div_(gradients, ranks)
        # The tuner has unscaled them.
        with replacing(self.accelerator, unscale_gradients=lambda *_: None):
            stock: Any = super()
            norm = stock._clip_grad_norm(model) if self.args.max_grad_norm > 0 else None
            self.__grad_norm = stock._get_grad_norm(model, grad_norm=norm)
        self.control = self.callback_handler.announce_update(self.args, self.state, self.control)
        self.__gradients = [(p, p.grad) for p in parameters if p.grad is not None]

    def __roll_back(self) -> None:
        self.__gradients, self.__grad_norm = [], None
        if self.__on_roll_back is not None:
            self.__on_roll_back()

    def __add_up(self, losses: list[torch.Tensor]) -> torch.Tensor:
        """Logs all but the last loss as the loop would have, had they been known then."""
        for loss in losses[:-1]:
            if self.args.logging_nan_inf_filter and not torch.isfinite(loss):
                loss = self._tr_loss / (1 + self.state.global_step - self._globalstep_last_logged)
            self._tr_loss += loss
        return losses[-1]

    def __save_last_step(self) -> None:
        if self.__is_stepping:
            self.__last_step.rewind(self)
        # A rank gives up on an evaluation alone, but a checkpoint takes them all.
        if self.__is_stepping or (self.is_in_train and self.args.world_size == 1):
            self.__last_step.save(self)
