"""One batch of Lightning's automatic optimisation, with its hooks in their stock order."""

import math
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal

import torch

from .. import BatchError, Part, Result
from ..integration import Tally, replacing
from ._refusals import check_classes, is_overridden, refuse
from ._steps import Steps

_STEP = "training_step"


def _refuse_optimizer_step() -> None:
    refuse(
        "this optimizer_step",
        "it must call optimizer.step(closure=optimizer_closure) once, and not the closure itself",
    )


def _unpack(returned: Any) -> tuple[torch.Tensor | None, dict[str, Any]]:
    if returned is None:
        return None, {}
    others = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
    loss = others.pop("loss", None)
    if not isinstance(loss, torch.Tensor):
        raise BatchError("training_step must return a tensor, a dict with one as 'loss', or None")
    return loss, others


class Training:
    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._trainer = steps.trainer
        self._loop = steps.trainer.fit_loop.epoch_loop.automatic_optimization
        self._run_stock = self._loop.run
        self.scaler = getattr(steps.trainer.precision_plugin, "scaler", None)
        self.tally = Tally()
        self._wants_verdict = steps.settings.verify
        # Lightning leaves an update's gradients in place until after the next forward pass.
        self._kept_gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self._loss: torch.Tensor | None = None
        self._outputs: dict[str, Any] | None = None
        self._has_run_after_backward = self._has_tried = False

    def run(self, optimizer: Any, batch_idx: int, kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Stands in for the loop's method, and gives the outputs of on_train_batch_end."""
        if self._loop._skip_backward:
            return dict(self._run_stock(optimizer, batch_idx, kwargs))
        if self._steps.tuner.optimizer is not optimizer:
            check_classes(optimizer)
            self._steps.tuner.optimizer = optimizer
        self._batch_idx = batch_idx
        self._opens_window = batch_idx % self._trainer.accumulate_grad_batches == 0
        batch, *self._arguments = kwargs.values()
        self._outputs = None
        if self._wants_verdict:
            self._verify(batch)
        if self._trainer.fit_loop._should_accumulate():
            self._differentiate("backward", batch)
            self._after_backward()
        else:
            with replacing(self._trainer.strategy, optimizer_step=partial(self._step, batch)):
                self._loop._optimizer_step(batch_idx, _refuse_optimizer_step)
        outputs, self._outputs = self._outputs, None
        if outputs is None:
            _refuse_optimizer_step()
        return outputs or {}

    def log_figures(self) -> None:
        """Straight to the loggers, since each rank's differ and `self.log` may wait for all."""
        trainer = self._trainer
        if trainer.fit_loop._should_accumulate() or trainer.global_step % (
            trainer.log_every_n_steps or math.inf
        ):
            return
        if figures := self.tally.take_figures():
            for each in trainer.loggers:
                each.log_metrics(figures, trainer.global_step - 1)

    def _step(self, batch: Any, _optimizer: Any, closure: Any, **keywords: Any) -> Any:
        if closure is not _refuse_optimizer_step or keywords or self._outputs is not None:
            _refuse_optimizer_step()
        with self._seeing_scaled_gradients():
            if self._opens_window:
                self._differentiate("step", batch)
            else:
                self._close_window(batch)
        self._put_gradients_back()
        return self._loss

    def _close_window(self, batch: Any) -> None:
        result = self._differentiate("backward", batch)
        if self._loss is None and not result.skipped and self.scaler is not None:
            # Lightning's scaler makes no update when the window's last step returns None.
            self._clear_gradients()
        with self._steps.call():
            self._steps.tuner.update()

    def _differentiate(self, mode: Literal["step", "backward"], batch: Any) -> Result:
        self._loss, self._has_run_after_backward = None, False
        if self._opens_window:
            progress = self._loop.optim_progress.optimizer.zero_grad
            self._zero_grad_counts = vars(progress.total).copy(), vars(progress.current).copy()
            self._keep_gradients()
            self._clear_gradients()
        with self._steps.call():
            attempts = self._steps.tuner.attempts(
                batch, mode=mode, **self._arguments_for(batch), **self._steps.settings.trimming()
            )
            for part in attempts:
                self._has_tried = False
                with part:
                    self._run_slice(part)
                    self._has_tried = part.is_trial
            result = attempts.result
            self.tally.add(result)
            if result.own_losses and (loss := result.own_losses[0]) is not None:
                self._steps.take_loss(loss * self._count_divisor())
        if self._steps.loss is not None:
            self._loss = self._steps.loss / self._trainer.accumulate_grad_batches
        if result.skipped or self._loss is None:
            self._loss, self._outputs = None, {}
        else:
            self._outputs = {"loss": self._loss, **result.outputs[_STEP]}
        return result

    def _arguments_for(self, batch: Any) -> dict[str, Any]:
        settings = self._steps.settings
        weighing = {"weight": settings.weight, "reduction": settings.reduction}
        return {**weighing, **settings.cutting(batch)}

    @torch.enable_grad()
    def _run_slice(self, part: Part) -> None:
        steps, window = self._steps, self._trainer.accumulate_grad_batches
        with steps.slice(_STEP, part) as current:
            loss, others = _unpack(steps.run(_STEP, part.batch, *self._arguments))
            if loss is None:
                part.report(outputs={_STEP: {}})
                self._before_backward(part, None)
            else:
                current.loss = loss.detach()
                loss, ranks = loss / window, self._count_divisor() // window
                before = partial(self._before_backward, part, loss)
                part.backward((loss / ranks if ranks > 1 else loss, {_STEP: others}), before)
        self._loss = None if steps.loss is None else steps.loss / window

    def _count_divisor(self) -> int:
        """Of the module's loss. The tuner adds up the ranks' sums, and Lightning averages them."""
        is_added = self._steps.settings.reduction == "sum" and not self._steps.tuner.is_sharded
        ranks = self._trainer.world_size if is_added else 1
        return int(self._trainer.accumulate_grad_batches * ranks)

    def _before_backward(self, part: Part, loss: torch.Tensor | None) -> None:
        if part.is_trial:
            return
        self._check_missing_losses()
        if self._opens_window and part.first == 0:
            self._zero_gradients()
        if loss is not None:
            self._trainer.precision_plugin.pre_backward(loss, self._steps.module)

    def _check_missing_losses(self) -> None:
        slices = self._steps.slices
        if slices[-1].loss is None and self._trainer.world_size > 1:
            refuse("a training_step that returns None on several ranks", "nor does Lightning")
        if len({each.loss is None for each in slices if each.weight > 0}) > 1:
            raise BatchError(
                "training_step returned None for some slices only, so what the whole batch would "
                "return is unknown; give such slices a weight= of 0, or return a loss"
            )

    def _zero_gradients(self) -> None:
        optimizer = self._steps.tuner.optimizer
        progress = self._loop.optim_progress.optimizer.zero_grad
        # A failed attempt has been counted too.
        vars(progress.total).update(self._zero_grad_counts[0])
        vars(progress.current).update(self._zero_grad_counts[1])
        self._put_gradients_back()
        self._loop._on_before_zero_grad(optimizer)
        self._loop._optimizer_zero_grad(self._batch_idx, optimizer)
        if is_overridden(self._steps.module, "optimizer_zero_grad") and any(
            parameter.grad is not None for parameter in self._parameters()
        ):
            refuse(
                "an optimizer_zero_grad that leaves gradients",
                "a retry starts without them; call optimizer.zero_grad(set_to_none=True)",
            )

    def _parameters(self) -> list[torch.Tensor]:
        return [p for group in self._steps.tuner.optimizer.param_groups for p in group["params"]]

    def _clear_gradients(self) -> None:
        for parameter in self._parameters():
            parameter.grad = None

    def _keep_gradients(self) -> None:
        """Not a shard's, which FSDP would take for those of this step."""
        if not self._steps.tuner.is_sharded:
            self._kept_gradients = [(p, p.grad) for p in self._parameters()]

    def _put_gradients_back(self) -> None:
        for parameter, gradient in self._kept_gradients:
            parameter.grad = gradient
        self._kept_gradients = []

    def _after_backward(self) -> None:
        if self._loss is not None and not self._has_run_after_backward:
            self._has_run_after_backward = True
            self._trainer.precision_plugin.post_backward(self._loss, self._steps.module)

    def _seeing_scaled_gradients(self) -> Any:
        """on_after_backward comes after the ranks' gradients are reduced, but before unscaling."""
        if self.scaler is None:
            return nullcontext()
        unscale = self.scaler.unscale_

        def unscale_after_hook(optimizer: Any) -> None:
            with self._steps.held():
                self._after_backward()
            unscale(optimizer)

        return replacing(self.scaler, unscale_=unscale_after_hook)

    def before_update(self) -> None:
        steps = self._steps
        with steps.held():
            self._after_backward()
            self._trainer.precision_plugin._after_closure(steps.module, steps.tuner.optimizer)
        self._keep_gradients()

    def roll_back(self) -> None:
        """The old gradients make room after a fault, but not after a trial that went well."""
        self._has_run_after_backward = False
        if not self._has_tried:
            self._kept_gradients = []

    def _verify(self, batch: Any) -> None:
        steps = self._steps

        def run_slice(data: Any) -> torch.Tensor | None:
            with steps.held(step=_STEP):
                return _unpack(steps.run(_STEP, data, *self._arguments))[0]

        with steps.call():
            verdict = steps.tuner.verify(run_slice, batch, **self._arguments_for(batch))
            steps.undo()
        if not verdict.exact:
            raise BatchError(f"slicing changes training_step's gradient: {verdict.cause}")
        self._wants_verdict = False
