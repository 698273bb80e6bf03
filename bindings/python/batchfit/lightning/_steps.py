"""Running a module's steps and hooks inside a tuner, so that only what commits is seen."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torchmetrics import Metric

from .. import Part, Tuner
from ..integration import SavedModules, replacing
from ._logs import Entry, Merger, Slice, merge_losses
from ._metrics import BatchMetrics, find_metrics
from ._refusals import refuse, refusing

Split = Callable[[Any, int, int], Any]

_CONTEXTS = {
    "training_step": "train_step_context",
    "validation_step": "val_step_context",
    "test_step": "test_step_context",
    "predict_step": "predict_step_context",
}
_COLLECTIVES = {name: refusing(name) for name in ("all_gather", "barrier", "broadcast", "reduce")}
# The ranks vote before these, in the calls that they make together.
_OTHER_COLLECTIVES = {name: _COLLECTIVES[name] for name in ("barrier", "broadcast")}
_METRIC_SYNC = refusing("a metric's compute()")


@dataclass(frozen=True)
class Settings:
    weight: Callable[[Any], Any] | None
    reduction: str
    split: Split | None
    samples: Callable[[Any], int] | None
    size: Callable[[Any], int] | None
    lengths: Callable[[Any], Any] | None
    verify: bool

    def cutting(self, batch: Any) -> dict[str, Any]:
        return {
            "split": self.split,
            "samples": None if self.samples is None else self.samples(batch),
            "size": None if self.size is None else self.size(batch),
        }

    def trimming(self) -> dict[str, Any]:
        return {"lengths": self.lengths, "reorders": True}


def loss_in(returned: Any) -> torch.Tensor | None:
    loss = returned.get("loss") if isinstance(returned, Mapping) else returned
    is_loss = isinstance(loss, torch.Tensor) and loss.ndim == 0 and loss.is_floating_point()
    return loss if is_loss else None


class Steps:
    """What training and evaluation share. `tuner` is set once that exists."""

    tuner: Tuner

    def __init__(self, trainer: Any, module: Any, settings: Settings) -> None:
        self.trainer = trainer
        self.module = module
        self.settings = settings
        self._log_options = list(inspect.signature(module.log).parameters)[2:]
        self._hold = torch.compiler.disable(self._hold_log)
        self._before_call = SavedModules()
        self._before_slice = SavedModules()
        self._largest_batches: dict[str, int] = {}
        self._keeps_slices = False
        self._watched: list[Metric] = []
        self._forget()

    def _forget(self) -> None:
        self.slices: list[Slice] = []
        self.loss: torch.Tensor | None = None
        self._entries: list[Entry] = []
        self._open_entries = self._entries
        self._logged: list[torch.Tensor] = []
        self._metrics = BatchMetrics()
        self._twins_before_slice = self._metrics.twins.copy()

    @contextmanager
    def call(self, keeps_slices: bool = False) -> Iterator[None]:
        """Goes around one call of the tuner, and logs what it committed."""
        self._forget()
        self._keeps_slices = keeps_slices
        self._watched = find_metrics(self.module)
        if keeps_slices:
            self._before_call.save([self.module])
        try:
            yield
        except BaseException:
            self.undo()
            raise
        finally:
            self._before_call.release()
            self._before_slice.release()
        self._log_entries()

    def undo(self) -> None:
        self._before_call.restore()
        self._forget()

    def roll_back(self) -> None:
        # Evaluation goes back one slice, when that is run again.
        if not self._keeps_slices:
            self.undo()

    @contextmanager
    def held(self, entries: list[Entry] | None = None, step: str = "") -> Iterator[None]:
        """Goes around the user's code, which may run more often on one rank than on another."""
        self._open_entries = self._entries if entries is None else entries
        with ExitStack() as stack:
            stack.callback(self._logged.clear)
            for owner in (self.module, *self.trainer.callbacks):
                stack.enter_context(replacing(owner, log=self._hold))
            if self.trainer.world_size > 1:
                is_voted = step == "training_step" or self.tuner.is_sharded
                refused = _OTHER_COLLECTIVES if is_voted else _COLLECTIVES
                stack.enter_context(replacing(self.trainer.strategy, **refused))
                for metric in self._watched:
                    if metric.dist_sync_on_step:
                        refuse("dist_sync_on_step", "a retry on one rank would hang the others")
                    stack.enter_context(replacing(metric, dist_sync_fn=_METRIC_SYNC))
            yield

    @contextmanager
    def slice(self, step: str, part: Part) -> Iterator[Slice]:
        first, count, slices = part.first, part.count, part.slices
        if part.is_trial:
            trial = Slice(first, count, count)
            with self.held(trial.entries, step):
                yield trial
            for entry in trial.entries:
                part.note(trial.as_mean(entry, self._keeps_slices))
            return
        if self._keeps_slices:
            self._mark_slice(first)
        weigh = self.settings.weight if slices > 1 and step != "predict_step" else None
        current = Slice(first, count, count if weigh is None else float(weigh(part.batch)))
        self.slices.append(current)
        watched = self._watched if slices > 1 else ()
        with self.held(current.entries, step), self._metrics.watching_slice(watched):
            yield current
        if part.index == slices - 1:
            self._merge(step, first + count)

    def _mark_slice(self, first: int) -> None:
        if first == 0:
            self._forget()
        elif self.slices[-1].first == first:
            self.slices.pop()
            self._before_slice.restore()
            self._metrics.twins = self._twins_before_slice.copy()
        else:
            self._twins_before_slice = self._metrics.twins.copy()
            self._before_slice.save(self._metrics.twins.values())

    def _merge(self, step: str, samples: int) -> None:
        largest = self._largest_batches[step] = max(samples, self._largest_batches.get(step, 0))
        is_sum = self.settings.reduction == "sum"
        self.loss = merge_losses(self.slices, is_sum)
        if len(self.slices) == 1:
            self._entries = self.slices[0].entries
            return
        with self._inside(step):
            self._entries = Merger(is_sum, self._metrics, largest).merge(self.slices)

    def take_loss(self, loss: torch.Tensor | None) -> None:
        """The tuner knows the slices' weights, and so the whole batch's loss."""
        if loss is not None and self.loss is not None and len(self.slices) > 1:
            self.loss = loss
            for entry in self._entries:
                entry.value = loss if entry.is_loss else entry.value

    def take_values(self, values: Mapping[str, torch.Tensor]) -> None:
        """The whole batch's, for what a step that returns no loss has logged."""
        for entry in self._entries if len(self.slices) > 1 else ():
            entry.value = values.get(entry.name, entry.value)

    @contextmanager
    def _inside(self, hook: str) -> Iterator[None]:
        """`log` files a value under the running hook, and precision sets a number's type."""
        plugin = self.trainer.precision_plugin
        precision = getattr(plugin, _CONTEXTS[hook])() if hook in _CONTEXTS else nullcontext()
        with replacing(self.module, _current_fx_name=hook), precision:
            yield

    def run(self, step: str, data: Any, *arguments: Any) -> Any:
        """Not through the strategy's DistributedDataParallel, but through its FSDP."""
        strategy = self.trainer.strategy
        if self.tuner.is_sharded:
            with replacing(self.module, _current_fx_name=step):
                return getattr(type(strategy), step)(strategy, data, *arguments)
        with self._inside(step):
            return getattr(self.module, step)(data, *arguments)

    def _hold_log(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        options.update(zip(self._log_options, arguments, strict=False))
        entry = Entry(self.module._current_fx_name, name, value, options)
        if isinstance(value, Metric):
            entry.metric, value = value, value._forward_cache
            entry.value = value
        if isinstance(value, torch.Tensor):
            # It is kept alive, or the loss could be given its address.
            self._logged.append(value.detach())
            entry.value, entry.address = value.detach().clone(), value.data_ptr()
            entry.source = self._metrics.source_of(value)
            entry.is_forward = any(
                getattr(m, "_forward_cache", None) is value for m in self._watched
            )
            entry.is_formula = (
                not entry.is_forward
                and loss_in(value) is not None
                and options.get("reduce_fx", "mean") == "mean"
            )
        self._open_entries.append(entry)

    def _log_entries(self) -> None:
        entries, self._entries = self._entries, []
        for entry in entries:
            with self._inside(entry.hook):
                if entry.metric is None:
                    self.module.log(entry.name, entry.value, **entry.options)
                    continue
                with replacing(entry.metric, _forward_cache=entry.value):
                    self.module.log(entry.name, entry.metric, **entry.options)
