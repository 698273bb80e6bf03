"""The modules, the data, the faults and the record of a run that the Lightning tests share."""

import copy
import logging
import warnings

import lightning.pytorch as pl
import torch
import torch.nn.functional as F
from batchfit.lightning import BatchFit
from lightning.pytorch.plugins import MixedPrecision
from support import as_bits, seed_all
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import Metric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassAUROC, MulticlassF1Score

SAMPLES = 24
# Stock Lightning needs about 1.5 MB more than it starts with.
ROOM = 800_000
WINDOWS = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.05}

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)


def make_batches(count=3, samples=SAMPLES, seed=1):
    generator = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(samples, 1, 12, 12, dtype=torch.float64, generator=generator),
            torch.randint(3, (samples,), generator=generator),
        )
        for _ in range(count)
    ]


def loader(batches):
    return DataLoader(batches, batch_size=None)


def convolutions(*middle):
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, padding=1),
        *middle,
        nn.Tanh(),
        nn.Conv2d(4, 4, 3, padding=1),
        nn.Tanh(),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 3),
    )


class Plain(pl.LightningModule):
    def __init__(self, *middle):
        super().__init__()
        seed_all()
        self.net = convolutions(*middle)

    def forward(self, images):
        return self.net(images.to(self.dtype))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.8)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Count(Metric):
    """Its state changes in place."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")

    def update(self, labels):
        self.total += len(labels)

    def compute(self):
        return self.total


class Logging(Plain):
    """Uses every way of keeping figures that Lightning's manual shows."""

    batch_size = SAMPLES

    def __init__(self, *middle):
        super().__init__(*middle)
        self.f1 = MulticlassF1Score(3)
        self.auroc = MulticlassAUROC(3)
        self.scores = MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3)])
        self.counts = nn.ModuleDict({"train_count": Count(), "val_count": Count()})
        self.guesses = []
        self.seen = 0

    def figures(self, stage, batch):
        logits, labels = self(batch[0]), batch[1]
        loss = F.cross_entropy(logits, labels)
        both = {"on_step": True, "on_epoch": True, "sync_dist": True}
        chosen = logits[labels > 0]
        self.log(f"{stage}_loss", loss, **both)
        self.log(f"{stage}_float", loss.item() / 3, batch_size=len(labels), **both)
        self.log(f"{stage}_fixed", logits.mean(), batch_size=self.batch_size, **both)
        self.log(f"{stage}_chosen", chosen.mean(), batch_size=len(chosen), **both)
        self.log(f"{stage}_sum", logits.sum(), reduce_fx="sum", **both)
        self.log(f"{stage}_max", logits.max(), reduce_fx=torch.max, **both)
        self.log_dict({f"{stage}_min": logits.min().item()}, reduce_fx="min", **both)
        self.counts[f"{stage}_count"].update(labels)
        self.log(f"{stage}_count", self.counts[f"{stage}_count"], on_step=False, on_epoch=True)
        self.seen += len(labels)
        self.guesses.extend(logits.argmax(1).tolist())
        return loss, logits

    def training_step(self, batch, batch_idx):
        loss, logits = self.figures("train", batch)
        self.f1(logits, batch[1])
        self.log("f1", self.f1, on_step=True, on_epoch=True)
        return {"loss": loss, "logits": logits}

    def validation_step(self, batch, batch_idx):
        loss, logits = self.figures("val", batch)
        self.log("auroc", self.auroc(logits, batch[1]), sync_dist=True)
        self.scores.update(logits, batch[1])
        self.log_dict(self.scores)
        return loss

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch[0])

    def on_before_optimizer_step(self, optimizer):
        self.log("updates", 1.0, reduce_fx="sum", on_epoch=True, sync_dist=True)


class Masked(Logging):
    reduction = "mean"

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self(batch[0]), batch[1], ignore_index=0, reduction=self.reduction)
        self.log("loss", loss, batch_size=len(batch[1]), on_epoch=True)
        return loss

    validation_step = training_step


class Summed(Masked):
    reduction = "sum"


class Starving(Plain):
    """No slice of one batch fits."""

    def __init__(self, memory, at):
        super().__init__()
        self.double()
        self.room, self.at = memory.room, at

    def training_step(self, batch, batch_idx):
        self.log("batches", 1.0, reduce_fx="sum", on_epoch=True)
        is_starved = (self.current_epoch, batch_idx) == self.at
        with self.room(0 if is_starved else 2**40):
            return super().training_step(batch, batch_idx)


def overriding(**members):
    return type("Odd", (Plain,), members)()


class FailOnce(pl.Callback):
    """Fails the nth allocation after a hook is first called in one batch."""

    def __init__(self, memory, hook, nth, batch_idx):
        self.memory, self.nth, self.batch_idx = memory, nth, batch_idx
        setattr(self, hook, self.arm)

    def arm(self, trainer, *_):
        if self.nth and trainer.fit_loop.epoch_loop.batch_idx == self.batch_idx:
            self.memory.fails_at, self.nth = self.memory.allocations + self.nth, 0


def gradients_of(module):
    return [None if p.grad is None else p.grad.tolist() for p in module.parameters()]


def as_lists(value):
    """Out of the capped allocator."""
    if isinstance(value, dict):
        return {key: as_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, torch.Tensor) else value


class Record(pl.Callback):
    """What hooks see. A hook that runs again after a fault replaces its entry."""

    def __init__(self):
        self.order, self.views = [], {}

    def see(self, trainer, hook, view):
        self.order.append(hook)
        self.views[hook, trainer.fit_loop.epoch_loop.total_batch_idx] = view

    def on_before_zero_grad(self, trainer, module, optimizer):
        self.order.append("zero_grad")

    def on_before_backward(self, trainer, module, loss):
        self.order.append("before_backward")

    def on_after_backward(self, trainer, module):
        self.see(trainer, "after_backward", gradients_of(module))

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.see(trainer, "step", [gradients_of(module), optimizer.param_groups[0]["lr"]])

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        view = [as_lists(outputs), gradients_of(module), trainer.global_step]
        self.see(trainer, "batch_end", view)

    def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.see(trainer, f"validation_{batch_idx}", as_lists(outputs))


class Lines(pl.loggers.Logger):
    name, version = "lines", 0

    def __init__(self):
        super().__init__()
        self.lines = []

    def log_metrics(self, metrics, step=None):
        if "batchfit/slices" in metrics:
            return
        self.lines.append((step, as_lists(metrics)))

    def log_hyperparams(self, params):
        pass


def make_trainer(*callbacks, package=pl, **settings):
    warnings.filterwarnings("ignore", module=r"(pytorch_)?lightning|torchmetrics")
    usual = {
        "accelerator": "cpu",
        "precision": "64-true",
        "max_epochs": 2,
        "logger": Lines(),
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": any(isinstance(c, pl.callbacks.Checkpoint) for c in callbacks),
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return package.Trainer(callbacks=list(callbacks), **{**usual, **settings})


def half_precision(scale=2.0**10):
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, growth_interval=2)
    return {"precision": None, "plugins": MixedPrecision("16-mixed", "cpu", scaler)}


def batch_fit(**options):
    return BatchFit(**{"max_wait_seconds": 0, **options})


def fit(module, batches, *callbacks, ckpt_path=None, **settings):
    """All that a run leaves behind."""
    record = Record()
    trainer = make_trainer(record, *callbacks, **settings)
    validation = loader(batches[:2]) if isinstance(module, Logging) else None
    trainer.fit(module, loader(batches), validation, ckpt_path=ckpt_path)
    loops = copy.deepcopy(trainer.fit_loop.state_dict())
    return {
        "order": record.order,
        "views": record.views,
        "weights": as_lists(module.state_dict()),
        "lines": trainer.logger.lines,
        "kept": [getattr(module, name, None) for name in ("seen", "guesses")],
        "loops": as_bits(loops),
        "scaler": trainer.precision_plugin.state_dict(),
    }


def assert_close(ours, stock, tolerance=1e-10, path=""):
    """Of two runs, all but how often the hooks ran."""
    __tracebackhide__ = True
    if isinstance(stock, dict):
        assert ours.keys() == stock.keys(), path
        for key in stock.keys() - {"order"}:
            assert_close(ours[key], stock[key], tolerance, f"{path}/{key}")
    elif isinstance(stock, (list, tuple)):
        for index, (left, right) in enumerate(zip(ours, stock, strict=True)):
            assert_close(left, right, tolerance, f"{path}/{index}")
    elif isinstance(stock, float):
        assert abs(ours - stock) <= tolerance * max(1, abs(stock)), (path, ours, stock)
    else:
        assert ours == stock, path
