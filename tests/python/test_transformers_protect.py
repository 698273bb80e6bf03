"""`protect`, and trainers with steps, counters and batches of their own."""

import subprocess
import sys
from collections import defaultdict
from functools import partial

import batchfit.transformers
import pytest
import torch
from batchfit.transformers import protect
from transformers_support import (
    SLICED,
    assert_same,
    build,
    fail_once,
    forward_sizes,
    llama,
    outcome,
    texts,
    trained,
    transformers,
)


def counting(base):
    class Counting(base):
        def __init__(self, *arguments, **keywords):
            super().__init__(*arguments, **keywords)
            self.calls = self.samples = self.tokens = 0
            self.seen = 0.0
            self.lengths, self.figures = [], defaultdict(list)

        def training_step(self, model, inputs, num_items_in_batch=None):
            self.calls += 1
            return super().training_step(model, inputs, num_items_in_batch)

        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            mask = inputs["attention_mask"]
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            self.samples += len(mask)
            self.seen += len(mask)
            self.tokens += mask.sum().item()
            self.lengths += mask.sum(1).tolist()
            chosen = outputs.logits.detach()[mask > 0]
            self.figures["largest"].append(chosen.max().item())
            self.figures["ratio"].append((chosen.square().sum() / mask.sum()).item())
            self.log({"own": chosen.mean().item()})
            return (loss, outputs) if return_outputs else loss

    return Counting


def counted(trainer):
    counts = [trainer.calls, trainer.samples, trainer.seen, trainer.tokens, trainer.lengths]
    return outcome(trainer), counts, dict(trainer.figures)


@pytest.mark.parametrize("way", ["protect", "above the mixin", "one fault"])
def test_what_a_trainer_counts_and_logs_is_the_stock_runs(tmp_path, way):
    make = partial(build, tmp_path, eval_strategy="epoch", num_train_epochs=1)
    stock = trained(make(base=counting(transformers.Trainer)))
    if way == "above the mixin":
        ours = make(base=counting(batchfit.transformers.Trainer), trainer={"batchfit": SLICED})
    else:
        ours = protect(
            make(base=counting(transformers.Trainer)), **SLICED if way == "protect" else {}
        )
    if way == "one fault":
        fail_once(ours.model, 4)
    sizes = forward_sizes(ours.model)
    assert_same(counted(trained(ours)), counted(stock))
    assert min(sizes) < 6 and type(ours).__name__ == "Counting"


def using_gradients(first_step):
    class Clipping(transformers.Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            loss = super().training_step(model, inputs, num_items_in_batch)
            if self.state.global_step >= first_step:
                self.log({"own": float(model.lm_head.weight.grad.norm())})
                torch.nn.utils.clip_grad_norm_(model.lm_head.parameters(), 0.01)
            return loss

    return Clipping


@pytest.mark.parametrize("first_step", [0, 1])
def test_a_step_that_uses_gradients_after_backward_is_kept_whole(tmp_path, first_step):
    make = partial(build, tmp_path, base=using_gradients(first_step), num_train_epochs=1)
    ours = protect(make(), exact="require", max_wait_seconds=0)
    for nth in (1, 2):
        fail_once(ours.model, nth)
    assert_same(outcome(trained(ours)), outcome(trained(make())))
    sliced = trained(protect(make(), max_slice=2))
    inexact = [line.get("batchfit/inexact_steps") for line in sliced.state.log_history]
    assert max(filter(None, inexact)) == sliced.state.global_step - first_step


def test_protect_refuses_by_name_and_then_leaves_the_trainer_as_it_was(tmp_path, monkeypatch):
    trainer = build(tmp_path)
    with pytest.raises(batchfit.OptionError, match="max_slice"):
        protect(trainer, max_slice=0)
    assert type(trainer) is transformers.Trainer and not hasattr(trainer, "tuner")
    with monkeypatch.context() as patches:
        patches.setattr(
            sys.modules["batchfit.transformers._refusals"].transformers, "__version__", "4.55.4"
        )
        with pytest.raises(batchfit.OptionError, match=r"transformers 4\.55\.4"):
            protect(trainer)
    with pytest.raises(batchfit.OptionError, match="already"):
        protect(protect(trainer))
    with pytest.raises(batchfit.OptionError, match="not a Linear"):
        protect(torch.nn.Linear(1, 1))


def test_samples_in_one_row_are_cut_at_their_bounds(tmp_path):
    def flatten(rows):
        kept = [{"input_ids": row["input_ids"][row["attention_mask"] > 0].tolist()} for row in rows]
        return {**transformers.DataCollatorWithFlattening()(kept), "use_cache": False}

    make = partial(build, tmp_path, trainer={"data_collator": flatten}, num_train_epochs=1)
    ours, samples = protect(make(), exact="require", **SLICED), []
    ours.model.register_forward_pre_hook(
        lambda _, __, inputs: samples.append(int((inputs["position_ids"] == 0).sum())),
        with_kwargs=True,
    )
    assert_same(outcome(trained(ours)), outcome(trained(make())))
    assert samples[-1] <= 3


class Patches(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.see, self.text = torch.nn.Linear(5, 8), llama()

    def forward(self, input_ids, attention_mask, labels, pixel_values, image_grid_thw):
        patches = self.see(pixel_values).split(image_grid_thw.prod(1).tolist())
        pictures = torch.stack([each.mean(0) for each in patches])[:, None]
        inputs = self.text.get_input_embeddings()(input_ids) + pictures
        return self.text(inputs_embeds=inputs, attention_mask=attention_mask, labels=labels)


def test_image_patches_are_cut_with_their_samples(tmp_path):
    def collate(rows):
        batch = transformers.default_data_collator(rows)
        grid = torch.stack(
            [torch.ones(len(rows)).long(), *(batch["input_ids"][:, :2].T % 3 + 1)], 1
        )
        patches = torch.arange(int(grid.prod(1).sum()) * 5).double().view(-1, 5).sin()
        return {**batch, "pixel_values": patches, "image_grid_thw": grid}

    make = partial(build, tmp_path, Patches, trainer={"data_collator": collate}, num_train_epochs=1)
    ours = protect(make(), exact="require", **SLICED)
    sizes = forward_sizes(ours.model)
    assert_same(outcome(trained(ours)), outcome(trained(make())))
    assert sizes[-1] <= 3


def test_logits_are_reduced_before_their_slices_are_joined(tmp_path, memory):
    def wide():
        model = llama()
        model.resize_token_embeddings(4000, mean_resizing=False)
        return model

    metrics = {
        "preprocess_logits_for_metrics": lambda logits, _: logits.argmax(-1),
        "compute_metrics": lambda found: {"sum": found.predictions.sum()},
    }
    make = partial(build, tmp_path, wide, texts(32), trainer=metrics, per_device_eval_batch_size=14)
    expected, ours = make().evaluate(), protect(make(), max_wait_seconds=0)
    with memory.room(14 * 24 * 4000 * 8 * 0.9):
        found = ours.evaluate()
    assert found["eval_sum"] == expected["eval_sum"]
    assert found["eval_loss"] == pytest.approx(expected["eval_loss"], 1e-5)


def test_the_trainers_log_has_figures_from_the_first_fault_on(tmp_path):
    ours = protect(build(tmp_path, num_train_epochs=1))
    fail_once(ours.model, 3)
    first, second, *_ = trained(ours).state.log_history
    assert "batchfit/slices" not in first
    assert (second["batchfit/retries"] > 0, second["batchfit/inexact_steps"]) == (True, 0)
    assert second["batchfit/lost_seconds"] > 0


SCRIPT = """
import batchfit, torch
model = torch.nn.Linear(1, 1)
tuner = batchfit.Tuner(model, torch.optim.SGD(model.parameters(), 0.1), exact="off")
def loss_fn(rows):
    if len(rows) > 4:
        raise MemoryError
    return model(rows).mean()
for _ in range(8):
    tuner.step(loss_fn, torch.ones(8, 1))
"""


@pytest.mark.parametrize(("level", "lines"), [("quiet", 0), ("info", 2), ("debug", 3)])
def test_faults_and_a_summary_show_with_no_logging_set_up(level, lines, monkeypatch):
    monkeypatch.setenv("BATCHFIT_LOG", level)
    run = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True)
    said = [line for line in run.stderr.splitlines() if "environment" not in line]
    assert min(len(said), 3) == lines, said
    assert not said or ("out of memory at slice 8" in said[0] and "were recovered" in said[-1])
