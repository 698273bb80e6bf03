"""The Lightning callback on one rank, against stock Lightning with enough memory."""

import subprocess
import sys
from contextlib import nullcontext

import batchfit
import lightning.pytorch as pl
import pytest
import torch
import torch.nn.functional as F
from batchfit.lightning import BatchFit
from lightning.pytorch.callbacks import BatchSizeFinder, ModelCheckpoint, OnExceptionCheckpoint
from lightning_support import (
    ROOM,
    SAMPLES,
    WINDOWS,
    FailOnce,
    Logging,
    Masked,
    Plain,
    Starving,
    Summed,
    as_lists,
    assert_close,
    batch_fit,
    convolutions,
    fit,
    half_precision,
    loader,
    make_batches,
    make_trainer,
    overriding,
)
from support import CountingWaits, examples, out_of_memory, random_bits
from test_trimming import WIDTH, Tagger, pool, pooled, tokens
from test_trimming import make_batch as make_padded
from torch import nn

BY_VALUE = {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"}


class SometimesNone(Plain):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return None if batch_idx == 1 else loss


class Warming(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        optimizer.param_groups[0]["lr"] *= 1.5

    def on_before_zero_grad(self, optimizer):
        self.log("old_gradient", 0.0 if self.global_step == 0 else self.net[0].bias.grad.sum())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        (Logging, dict),
        (Logging, lambda: WINDOWS),
        (Plain, lambda: {"precision": "32-true", **BY_VALUE}),
        (Plain, lambda: {"precision": "bf16-mixed", "accumulate_grad_batches": 3}),
        (Plain, lambda: {**half_precision(), **WINDOWS}),
        (Plain, lambda: half_precision(2.0**20)),
        (SometimesNone, dict),
        (SometimesNone, lambda: WINDOWS),
        (SometimesNone, lambda: {**half_precision(), "accumulate_grad_batches": 3}),
        (Warming, dict),
    ],
)
def test_without_a_fault_every_bit_and_hook_is_stock(kind, settings):
    def run(*callbacks):
        module = kind(nn.BatchNorm2d(4), nn.Dropout(0.2))
        return repr(fit(module, make_batches(samples=6), *callbacks, **settings())), random_bits()

    assert run(BatchFit()) == run()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [(Logging, {}), (Logging, WINDOWS), (Plain, BY_VALUE), (SometimesNone, WINDOWS), (Warming, {})],
)
def test_it_finishes_as_stock_would_under_a_cap_that_kills_stock(memory, kind, settings):
    batches = make_batches()
    stock = fit(kind(), batches, **settings)
    with memory.room(ROOM), pytest.raises(RuntimeError, match="allocate"):
        fit(kind(), batches, **settings)
    with memory.room(ROOM):
        ours = fit(kind(), batches, batch_fit(grow=kind is not Warming), **settings)
    assert_close(ours, stock)


@pytest.mark.parametrize("settings", [{}, WINDOWS])
@pytest.mark.slow
def test_a_cap_below_one_samples_need_is_survived(memory, settings):
    def make():
        torch.manual_seed(0)
        blocks = [nn.Sequential(nn.Conv2d(4, 4, 1), nn.GELU(), nn.Softsign()) for _ in range(12)]
        return Logging(nn.Upsample(scale_factor=2), nn.Sequential(*blocks))

    batches, one = make_batches(2, samples=6), make().double()
    room = 0.7 * memory.need(lambda: one(batches[0][0][:1]).sum().backward())
    settings = {"max_epochs": 1, **settings}
    stock = fit(make(), batches, **settings)
    with memory.room(room):
        with pytest.raises(batchfit.GaveUp):
            fit(make(), batches, batch_fit(remedies="none"), **settings)
        ours = fit(make(), batches, batch_fit(), **settings)
    assert_close(ours, stock)


@pytest.mark.parametrize("settings", [half_precision, lambda: {"precision": "bf16-mixed"}])
def test_mixed_precision_survives_too(memory, settings):
    batches, before = make_batches(), memory.refusals
    stock = fit(Plain(), batches, **settings())
    with memory.room(ROOM / 4):
        ours = fit(Plain(), batches, batch_fit(), **settings())
    assert memory.refusals > before
    assert ours["scaler"] == stock["scaler"]
    assert_close(ours["weights"], stock["weights"], 5e-3)


@pytest.mark.parametrize("settings", [{}, WINDOWS])
@pytest.mark.parametrize(
    ("hook", "places"),
    [
        ("on_train_batch_start", (3, 25, 50)),
        ("on_before_backward", (9,)),
        ("on_before_optimizer_step", (2, 30, 50)),
        ("on_validation_batch_start", (20, 60)),
    ],
)
def test_a_fault_anywhere_leaves_no_trace_in_logs_or_metrics(memory, hook, places, settings):
    batches, settings = make_batches(2), {"max_epochs": 1, **settings}
    batch_idx = int("validation" in hook or "accumulate_grad_batches" in settings)
    stock = fit(Logging(), batches, **settings)
    for nth in places:
        before = memory.refusals
        ours = fit(
            Logging(), batches, batch_fit(), FailOnce(memory, hook, nth, batch_idx), **settings
        )
        assert memory.refusals == before + 1
        assert_close(ours, stock)


class LateFaults(Logging):
    """The second slice fails after it has logged, so evaluation keeps the first."""

    batch_size = 2 * SAMPLES
    calls = iter(())

    def validation_step(self, batch, batch_idx):
        loss = super().validation_step(batch, batch_idx)
        if next(self.calls, False):
            raise out_of_memory()
        return loss

    test_step = validation_step


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_evaluation_is_sliced(memory, stage):
    batches = make_batches(2, samples=2 * SAMPLES)

    def run(*callbacks, faults=()):
        module = LateFaults()
        module.calls = iter(faults)
        results = getattr(make_trainer(*callbacks), stage)(module, loader(batches), **quiet)
        return [list(map(as_lists, results)), module.seen, module.guesses]

    quiet = {} if stage == "predict" else {"verbose": False}
    stock = run()
    with memory.room(ROOM), pytest.raises(RuntimeError, match="allocate"):
        run()
    with memory.room(ROOM):
        assert_close(run(batch_fit()), stock)
    assert_close(run(batch_fit(max_slice=16), faults=[False, True, False, True]), stock)


@pytest.mark.parametrize(
    ("kind", "options"),
    [(Masked, {"weight": lambda batch: (batch[1] != 0).sum()}), (Summed, {"reduction": "sum"})],
)
def test_a_loss_that_is_no_mean_over_samples_is_right_whether_told_or_not(kind, options):
    batches = make_batches()
    batches[0][1][:5] = 0
    ours = fit(kind(), batches, batch_fit(max_slice=5, verify=True, **options))
    assert_close(ours, fit(kind(), batches))
    assert_close(fit(kind(), batches, batch_fit(max_slice=5)), fit(kind(), batches))
    with pytest.raises(batchfit.BatchError, match=r"slicing changes.*weight= is wrong"):
        fit(
            kind(),
            batches,
            batch_fit(verify=True, weight=lambda batch: batch[1].sum() + len(batch[1])),
        )


def test_none_for_some_slices_is_an_error():
    class Picky(Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) if batch[1][0] else None

    batches = make_batches(1)
    batches[0][1][[0, 12]] = torch.tensor([1, 0])
    with pytest.raises(batchfit.BatchError, match="None for some slices"):
        fit(Picky(), batches, batch_fit(max_slice=12))


@pytest.mark.parametrize("settings", [{}, WINDOWS])
def test_a_skipped_batch_is_as_one_that_returns_none(memory, settings):
    batches, settings = make_batches(), {"max_epochs": 1, **settings}
    ours = fit(Starving(memory, (0, 1)), batches, batch_fit(on_exhausted="skip"), **settings)
    assert_close(ours["weights"], fit(SometimesNone(), batches, **settings)["weights"])
    assert ours["views"]["batch_end", 1][0] == {}
    assert ours["lines"][-1][1]["batches_epoch"] == 2


class Resumable:
    def __init__(self, batches):
        self.batches, self.position = batches, 0

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        self.position %= len(self)
        while self.position < len(self):
            self.position += 1
            yield self.batches[self.position - 1]

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("at", [(0, 0), (0, 3), (1, 0), (1, 1), (1, 4)])
def test_the_checkpoint_of_a_give_up_resumes_with_the_failed_batch(memory, tmp_path, at, window):
    def run(module, *callbacks, ckpt_path=None):
        trainer = make_trainer(*callbacks, accumulate_grad_batches=window)
        trainer.fit(module, Resumable(make_batches(5, samples=2)), ckpt_path=ckpt_path)
        progress = trainer.fit_loop.epoch_loop.batch_progress.total
        steps = [step for step, line in trainer.logger.lines if "batches_step" in line]
        return as_lists(module.state_dict()), trainer.global_step, progress, steps[-1]

    with pytest.raises(batchfit.GaveUp):
        run(Starving(memory, at), OnExceptionCheckpoint(tmp_path), batch_fit())
    resumed = run(Starving(memory, None), ckpt_path=tmp_path / "on_exception.ckpt")
    assert resumed == run(Starving(memory, None))


@pytest.mark.parametrize(
    ("saver", "window", "condition"),
    [
        (ModelCheckpoint, 1, "s.index == 3"),
        (ModelCheckpoint, 1, "s.index == 6"),
        (ModelCheckpoint, 2, "s.name == 'update' and s.index == 3"),
        (OnExceptionCheckpoint, 2, "s.name == 'backward' and s.index == 4"),
    ],
)
def test_a_stop_ends_the_fit_with_a_checkpoint_that_resumes_with_the_next_batch(
    tmp_path, saver, window, condition
):
    def run(*callbacks, ckpt_path=None):
        module, trainer = Plain().double(), make_trainer(*callbacks, accumulate_grad_batches=window)
        trainer.fit(module, Resumable(make_batches(5, samples=2)), ckpt_path=ckpt_path)
        progress = trainer.fit_loop.epoch_loop.batch_progress.total
        return as_lists(module.state_dict()), trainer.global_step, progress

    policy, folder = tmp_path / "stop.lua", tmp_path / "saved"
    policy.write_text(f"return {{ plan = function(s) return {condition} and 'stop' end }}")
    callback, unbroken = batch_fit(policy=policy), run()
    assert run(saver(folder), callback)[1] < unbroken[1] and callback.has_stopped
    path = "last" if saver is ModelCheckpoint else folder / "last-stopped.ckpt"
    assert run(saver(folder), ckpt_path=path) == unbroken


@pytest.mark.parametrize("step", [2, 4, 5], ids=["first epoch", "at a start", "second epoch"])
def test_a_stop_resumes_with_the_trained_weights_and_the_scheduled_window(tmp_path, step):
    def run(folder, *callbacks, ckpt_path=None):
        callbacks += (
            pl.callbacks.GradientAccumulationScheduler({0: 2, 1: 3}),
            pl.callbacks.WeightAveraging(),
            ModelCheckpoint(tmp_path / folder, save_last=True),
        )
        module, trainer = Plain().double(), make_trainer(*callbacks)
        trainer.fit(module, Resumable(make_batches(6, samples=2)), ckpt_path=ckpt_path)
        return as_lists(module.state_dict()), trainer.global_step

    policy, unbroken = tmp_path / "stop.lua", run("stock")
    condition = f"s.only_updates and s.index == {step}"
    policy.write_text(f"return {{ plan = function(s) return {condition} and 'stop' end }}")
    assert run("ours", batch_fit(policy=policy))[1] == step - 1
    assert run("by name", BatchFit(), ckpt_path=tmp_path / "ours" / "last.ckpt") == unbroken
    assert run("ours", BatchFit(), ckpt_path="last") == unbroken


@pytest.mark.parametrize("ending", ["stop", "give_up"])
@pytest.mark.parametrize("by_callback", [False, True], ids=["usual checkpoint", "on_give_up"])
@pytest.mark.parametrize("interval", [1.0, 3, 2], ids=["epoch", "in a window", "after a window"])
def test_a_fit_that_is_ended_in_validation_resumes_exactly(tmp_path, interval, by_callback, ending):
    def make(*callbacks):
        if hasattr(pl.callbacks, "WeightAveraging"):
            callbacks += (pl.callbacks.WeightAveraging(),)
        return make_trainer(*callbacks, accumulate_grad_batches=2, **settings)

    def run(trainer, module, ckpt_path=None):
        trainer.fit(module, Resumable(batches), validation, ckpt_path=ckpt_path)
        return as_lists(module.state_dict()), trainer.global_step

    policy, batches = tmp_path / "end.lua", make_batches(4, samples=2)
    policy.write_text(
        f"return {{ plan = function(s) return s.evaluates and s.index > 2 and '{ending}' end }}"
    )
    settings = {"val_check_interval": interval, "max_epochs": 3}
    validation, module = loader(batches[:2]), Logging().double()
    path = tmp_path / ("last-stopped.ckpt" if ending == "stop" else "on_exception.ckpt")
    if by_callback:
        trainer = make(batch_fit(policy=policy, on_give_up=lambda _: trainer.save_checkpoint(path)))
    else:
        trainer = make(OnExceptionCheckpoint(tmp_path), batch_fit(policy=policy))
    with nullcontext() if ending == "stop" else pytest.raises(batchfit.GaveUp):
        run(trainer, module)
    assert module.training
    assert run(make(), Logging().double(), path) == run(make(), Logging().double())
    if ending == "stop":
        assert trainer.validate(module, validation, verbose=False)[0]


def test_on_give_up_can_save_it_too(memory, tmp_path):
    batches, path = make_batches(), tmp_path / "last.ckpt"
    trainer = make_trainer(batch_fit(on_give_up=lambda: trainer.save_checkpoint(path)))
    with pytest.raises(batchfit.GaveUp):
        trainer.fit(Starving(memory, (0, 2)), Resumable(batches))
    resumed = Plain().double()
    make_trainer(BatchFit()).fit(resumed, Resumable(batches), ckpt_path=path)
    assert as_lists(resumed.state_dict()) == fit(Plain(), batches)["weights"]


def test_a_torn_update_is_not_saved(memory, tmp_path):
    fault = FailOnce(memory, "on_before_optimizer_step", 25, 0)
    callbacks = fault, OnExceptionCheckpoint(tmp_path), batch_fit(update_guard="none")
    with pytest.raises(batchfit.TornUpdate):
        fit(Plain(), make_batches(), *callbacks)
    assert not list(tmp_path.iterdir())


def test_checkpoints_resume_both_ways_and_keep_the_slice_size(memory, tmp_path):
    def first_epoch(name, *callbacks):
        saver = ModelCheckpoint(tmp_path, name)
        fit(Plain(), batches, saver, *callbacks, max_epochs=1)
        return saver.best_model_path

    def resume(path, *callbacks):
        return fit(Plain().double(), batches, *callbacks, ckpt_path=path)["weights"]

    batches = make_batches()
    unbroken, stock = fit(Plain(), batches)["weights"], first_epoch("stock")
    with memory.room(ROOM):
        ours = first_epoch("ours", batch_fit(grow=False))
        assert_close(resume(stock, batch_fit()), unbroken)
        before = memory.refusals
        resumed = resume(ours, batch_fit(grow=False))
    assert memory.refusals == before
    assert_close(resumed, unbroken)
    assert_close(resume(ours), unbroken)


def test_stock_callbacks_and_the_sanity_check_see_no_difference():
    def run(*callbacks):
        averaging = pl.callbacks.StochasticWeightAveraging(0.01, swa_epoch_start=1)
        windows = pl.callbacks.GradientAccumulationScheduler({1: 2})
        settings = {"max_epochs": 3, "num_sanity_val_steps": 1, "enable_progress_bar": True}
        module, batches = Logging(nn.BatchNorm2d(4)), make_batches(samples=6)
        return repr(fit(module, batches, averaging, windows, *callbacks, **settings))

    assert run(BatchFit()) == run()


def test_a_ragged_batch_is_sliced_with_split_or_without():
    class Ragged(Plain):
        def training_step(self, batch, batch_idx):
            return super().training_step((torch.stack(batch[0]), batch[1]), batch_idx)

    batches = [(list(images), labels) for images, labels in make_batches()]
    assert_close(fit(Ragged(), batches, batch_fit(max_slice=7)), fit(Ragged(), batches))
    callback = batch_fit(
        split=lambda batch, first, count: [part[first : first + count] for part in batch],
        samples=lambda batch: len(batch[1]),
        max_slice=7,
    )
    assert_close(fit(Ragged(), batches, callback), fit(Ragged(), batches))


class QuietFinder(BatchSizeFinder):
    def setup(self, *_, **__):
        pass


def call_closure(self, epoch, batch_idx, optimizer, optimizer_closure):
    optimizer_closure()
    optimizer.step()


@pytest.mark.parametrize(
    ("words", "members", "settings"),
    [
        ("automatic_optimization=False", {"automatic_optimization": False}, {}),
        ("LBFGS", {"configure_optimizers": lambda self: torch.optim.LBFGS(self.parameters())}, {}),
        ("dataloader_iter", {"training_step": lambda self, dataloader_iter: None}, {}),
        ("Odd.backward", {"backward": lambda self, loss: loss.backward()}, {}),
        ("this optimizer_step", {"optimizer_step": call_closure}, {}),
        ("this optimizer_step", {"optimizer_step": lambda *_: None}, {}),
        ("optimizer_zero_grad", {"optimizer_zero_grad": lambda *_: None}, {}),
        ("BatchSizeFinder", {"configure_callbacks": lambda self: QuietFinder()}, {}),
        (
            "DeepSpeedStrategy",
            {},
            {"strategy": type("DeepSpeedStrategy", (pl.strategies.SingleDeviceStrategy,), {})()},
        ),
    ],
)
def test_what_cannot_keep_the_promises_is_refused_by_name(words, members, settings):
    with pytest.raises(batchfit.OptionError, match=words):
        fit(overriding(**members), make_batches(), BatchFit(), **settings)


@pytest.mark.parametrize("options", [{"max_grad_norm": 1}, {"samples": 3}, {"reduction": "max"}])
def test_bad_arguments_are_refused(options):
    with pytest.raises(batchfit.OptionError, match=next(iter(options))):
        BatchFit(**options)


def test_the_pytorch_lightning_package_works_too(memory):
    import pytorch_lightning

    class Other(pytorch_lightning.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.net = convolutions()

        forward, configure_optimizers = Plain.forward, Plain.configure_optimizers
        training_step = Plain.training_step

    module, batches = Other(), make_batches()
    with memory.room(ROOM):
        trainer = make_trainer(batch_fit(), package=pytorch_lightning, logger=False)
        trainer.fit(module, loader(batches))
    assert_close(as_lists(module.state_dict()), fit(Plain(), batches)["weights"])


def test_without_lightning_the_error_names_the_extra():
    code = "import sys; sys.modules.update(lightning=None, pytorch_lightning=None)\n"
    code += "import batchfit.lightning"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "batchfit[lightning]" in run.stderr.splitlines()[-1]


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in examples("docs/lightning.md"):
        exec(code, names)
        names["trainer"].fit(Plain(), loader(make_batches(2, samples=4)))
        assert names["trainer"].global_step > 0


class LoggingNumbers(Plain):
    def training_step(self, batch, batch_idx):
        self.log("constant", 0.5)
        return super().training_step(batch, batch_idx)


def test_a_batch_that_runs_whole_waits_for_the_device_no_more_than_in_stock_lightning():
    def count_waits(batches, *callbacks):
        trainer = make_trainer(*callbacks)
        with CountingWaits() as counting:
            trainer.fit(LoggingNumbers(), loader(make_batches(batches)))
        return counting.waits

    stock = count_waits(6) - count_waits(3)
    assert count_waits(6, BatchFit()) - count_waits(3, BatchFit()) <= stock


class LoggingWithoutLoss(Plain):
    def validation_step(self, batch, batch_idx):
        logits, labels = self(batch[0]), batch[1].masked_fill(batch[1] == 0, -100)
        self.log("mean", F.cross_entropy(logits, labels))
        self.log("sum", F.cross_entropy(logits, labels, reduction="sum"))


def test_what_a_sliced_validation_step_only_logs_is_the_whole_batchs():
    def validate(*callbacks):
        batches = loader(make_batches())
        return make_trainer(*callbacks).validate(LoggingWithoutLoss(), batches, verbose=False)

    assert_close(validate(BatchFit(max_slice=5)), validate())


class Tagging(Plain):
    def __init__(self, logs_padding):
        super().__init__()
        self.net, self.logs_padding, self.widths = Tagger(), logs_padding, []
        # Out of the tuner's sight, since a list that grows would stop the sorting.
        self.widths = self.widths.append, self.widths.copy

    def training_step(self, batch, batch_idx):
        self.widths[0](batch["ids"].size(1))
        loss, figure = tokens(self.net, batch), self.net(batch) if self.logs_padding else None
        self.log("loss", loss, batch_size=len(batch["ids"]))
        self.log("figure", pooled(self.net, batch) if figure is None else figure.mean())
        return loss

    validation_step = training_step

    def predict_step(self, batch):
        return pool(self.net, batch)


@pytest.mark.parametrize("logs_padding", [False, True])
def test_a_padded_batch_is_trimmed_unless_what_it_logs_reads_the_padding(logs_padding):
    def run(*callbacks):
        module, batches = Tagging(logs_padding), loader([make_padded(step) for step in range(2)])
        trainer = make_trainer(*callbacks, max_epochs=1)
        trainer.fit(module, batches)
        width = module.widths[1]()[-1]
        scores = trainer.validate(module, batches, verbose=False)
        return width, [module.state_dict(), scores, trainer.predict(module, batches)]

    (width, found), (_, expected) = run(BatchFit(optimize="speed")), run()
    torch.testing.assert_close(found, expected)
    assert (width == WIDTH) == logs_padding
