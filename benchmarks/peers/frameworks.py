"""The peers, each set up to keep the effective batch where it has a way to."""

import math
import tempfile
from typing import Any

import torch
from loops import evaluate
from workload import Task


def with_accelerate(task: Task, resumes: bool) -> None:
    """Goes on with half the batch and twice the accumulation: from the last update, or else from
    the start with a new model, as accelerate's example does."""
    from accelerate import Accelerator
    from accelerate.utils import find_executable_batch_size

    def searching(size: int) -> Any:
        sizes = (size >> halvings for halvings in range(1, 64))
        return find_executable_batch_size(None, size, lambda: next(sizes))

    def start() -> Any:
        accelerator.free_memory()
        net = task.make_model()
        return accelerator.prepare(net, task.make_optimizer(net))

    accelerator = Accelerator(cpu=task.device.type == "cpu")
    kept = start() if resumes else None
    updates = 0

    def train(size: int) -> None:
        nonlocal updates
        model, optimizer = kept or start()
        model.zero_grad()
        accelerator.gradient_accumulation_steps, accelerator.step = task.batch // size, 0
        loader = task.loader(size, accelerator.process_index)
        if resumes:
            loader = accelerator.skip_first_batches(loader, updates * task.batch // size)
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(task.loss_of(model, batch))
                optimizer.step()
                optimizer.zero_grad()
                updates += accelerator.sync_gradients

    searching(task.batch)(train)()
    if task.evaluation:
        searching(task.evaluation)(lambda size: evaluate(task, size))()


def with_trainer(task: Task) -> None:
    from transformers import Trainer, TrainingArguments
    from transformers.trainer_callback import PrinterCallback

    model = task.make_model()
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            auto_find_batch_size=True,
            per_device_train_batch_size=task.batch,
            per_device_eval_batch_size=task.evaluation or 1,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            max_grad_norm=0,
            use_cpu=task.device.type == "cpu",
            dataloader_pin_memory=False,
            ddp_find_unused_parameters=False,
            remove_unused_columns=False,
            prediction_loss_only=True,
            logging_strategy="no",
            logging_nan_inf_filter=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        samples: Any = range(task.samples)
        collate: Any = task.collate
        trainer = Trainer(
            model, arguments, collate, samples, optimizers=(task.make_optimizer(model), None)
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
        if task.evaluation:
            trainer.evaluate(samples[: task.evaluation])


def with_lightning(task: Task) -> None:
    """Finds the largest batch, and then accumulates the largest even part of it that is no more."""
    import lightning
    from lightning.pytorch.tuner.tuning import Tuner

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.net, self.batch_size = task.make_model(), task.batch

        def training_step(self, batch: Any) -> Any:
            return self.net(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return task.make_optimizer(self)

        def train_dataloader(self) -> Any:
            return task.loader(self.batch_size, self.global_rank)

        def val_dataloader(self) -> Any:
            return task.loader(self.batch_size, samples=task.evaluation)

    def make_trainer(**settings: Any) -> Any:
        return lightning.Trainer(
            accelerator=task.device.type,
            devices=task.ranks,
            strategy="ddp" if task.ranks > 1 else "auto",
            use_distributed_sampler=False,
            max_epochs=1,
            barebones=True,
            default_root_dir=folder,
            **settings,
        )

    def find(method: Any, most: int, **settings: Any) -> int:
        # The first trial uses a loader that was made from the attribute, whatever init_val is.
        module.batch_size = 2
        finder = Tuner(make_trainer(**settings))
        found = finder.scale_batch_size(
            module, method=method, mode="binsearch", margin=0, max_val=most
        )
        return min(found or 1, most)

    module = Module()
    with tempfile.TemporaryDirectory() as folder:
        largest = find("fit", task.batch, limit_val_batches=0)
        slices = next(
            k for k in range(math.ceil(task.batch / largest), task.batch + 1) if task.batch % k == 0
        )
        module.batch_size = task.batch // slices
        make_trainer(accumulate_grad_batches=slices, limit_val_batches=0).fit(module)
        if task.evaluation:
            module.batch_size = find("validate", task.evaluation)
            make_trainer().validate(module, verbose=False)


def with_composer(task: Task) -> None:
    from composer import Trainer
    from composer.core import Evaluator
    from composer.models import ComposerModel
    from torchmetrics import MeanMetric

    class Model(ComposerModel):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.net = task.make_model()

        def forward(self, batch: Any) -> Any:
            return self.net(**batch)["loss"]

        def eval_forward(self, batch: Any, outputs: Any = None) -> Any:
            return self.forward(batch) if outputs is None else outputs

        def loss(self, outputs: Any, batch: Any) -> Any:
            return outputs

        def get_metrics(self, is_train: bool = False) -> dict[str, Any]:
            return {} if is_train else {"loss": MeanMetric()}

        def update_metric(self, batch: Any, outputs: Any, metric: Any) -> None:
            metric.update(outputs)

    model = Model()
    trainer = Trainer(
        model=model,
        optimizers=task.make_optimizer(model),
        train_dataloader=task.loader(task.batch),
        max_duration="1ep",
        device="gpu",
        device_train_microbatch_size="auto",
        precision="fp32",
        progress_bar=False,
    )
    trainer.fit()
    if task.evaluation:
        loader = task.loader(task.evaluation, samples=task.evaluation)
        trainer.eval(Evaluator(label="eval", dataloader=loader, device_eval_microbatch_size="auto"))
