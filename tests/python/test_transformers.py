"""Faults, checkpoints and refusals in the Trainer, against the stock one with enough memory."""

import subprocess
import sys
from functools import partial

import batchfit
import pytest
import torch
from support import as_bits, logged, out_of_memory
from transformers_support import (
    ARGUMENTS,
    LENGTH,
    NO_DROPOUT,
    SHAPE,
    SLICED,
    Starve,
    assert_same,
    bert_classifier,
    build,
    classes,
    forward_sizes,
    llama,
    outcome,
    t5,
    texts,
    trained,
    transformers,
)


@pytest.mark.parametrize("settings", [{}, {"bf16": True, "optim": "adamw_torch_fused"}])
def test_without_a_fault_every_bit_is_the_stock_trainers(tmp_path, settings):
    model = partial(llama, attention_dropout=0.2)
    settings = {"eval_strategy": "epoch", "include_num_input_tokens_seen": "all", **settings}
    make = partial(build, tmp_path, model, gradient_accumulation_steps=3, **settings)
    stock, ours = make(), make(batchfit={})
    sizes = forward_sizes(stock.model), forward_sizes(ours.model)
    torch.manual_seed(1)
    expected = outcome(trained(stock))
    torch.manual_seed(1)
    assert_same(outcome(trained(ours)), expected, tolerance=0)
    assert sizes[0] == sizes[1]


def test_a_cap_that_kills_the_stock_trainer_is_survived(tmp_path, memory):
    make = partial(build, tmp_path, eval_strategy="epoch", per_device_eval_batch_size=14)
    stock, doomed, ours = make(), make(), make(batchfit={})
    room = 0.6 * memory.need(stock.train)
    with pytest.raises(RuntimeError) as death:
        trained(doomed, memory.room(room))
    assert batchfit.classify(death.value) == "out_of_memory"
    assert_same(outcome(trained(ours, memory.room(room))), outcome(stock))


def deep(kind, takes_items=True):
    """Activations outweigh all else."""
    shape = {**SHAPE, "num_hidden_layers": 8, "max_position_embeddings": 6 * LENGTH}
    is_bert = "Bert" in kind
    model = getattr(transformers, kind)
    made = model(
        model.config_class(**shape | {"initializer_range": 0.1}, **NO_DROPOUT if is_bert else {})
    )
    made.accepts_loss_kwargs = takes_items
    return made


@pytest.mark.parametrize("samples", [2, 5])
@pytest.mark.parametrize(
    "make_model",
    [
        partial(deep, "LlamaForCausalLM"),
        partial(deep, "LlamaForCausalLM", takes_items=False),
        partial(deep, "BertForMaskedLM"),
    ],
    ids=["a sum over items", "a mean over shifted labels", "a mean over labels"],
)
@pytest.mark.slow
def test_a_cap_below_one_samples_need_is_survived(tmp_path, memory, make_model, samples):
    labelled = [row for row in texts() if row["labels"].max() > 0]
    data = [{name: column.repeat(6) for name, column in row.items()} for row in labelled]
    make = partial(build, tmp_path, make_model, data, max_steps=2)
    room = 0.7 * memory.need(make(per_device_train_batch_size=1).train)
    make = partial(make, per_device_train_batch_size=samples)
    with pytest.raises(batchfit.GaveUp):
        trained(make(batchfit={"remedies": "none"}), memory.room(room))
    assert_same(outcome(trained(make(batchfit={}), memory.room(room))), outcome(trained(make())))


class FailInStep:
    """Fails the nth allocation of the first update's forward, backward, clipping and update."""

    def __init__(self, memory, nth):
        self.memory, self.nth, self.allocations = memory, nth, None

    def wrap(self, tuner):
        class Counted:
            def __init__(counted, *arguments, **keywords):
                counted.attempts = type(tuner).attempts(tuner, *arguments, **keywords)

            def __iter__(counted):
                before = self.memory.allocations
                with self.memory.failing(self.nth if self.allocations is None else -before):
                    yield from counted.attempts
                self.allocations = self.allocations or self.memory.allocations - before
                counted.result = counted.attempts.result

        tuner.attempts = Counted


def test_a_fault_anywhere_in_adams_first_step_is_survived(tmp_path, memory):
    make = partial(build, tmp_path, max_steps=2)
    expected = outcome(trained(make()))

    def run(nth):
        ours, fault = make(batchfit={}), FailInStep(memory, nth)
        fault.wrap(ours.tuner)
        assert_same(outcome(trained(ours)), expected)
        return fault.allocations

    total, refusals = run(10**9), memory.refusals
    places = [*range(5, total, total // 8), *range(total - 100, total, 25)]
    for nth in places:
        run(nth)
    assert memory.refusals - refusals == len(places)


class Witness(transformers.TrainerCallback):
    def __init__(self):
        self.events, self.gradients = [], []
        for name in vars(transformers.TrainerCallback):
            if name.startswith("on_"):
                setattr(self, name, partial(self.note, name))

    def note(self, name, args, state, control, model, **_):
        self.events.append((name, state.global_step))
        if name in ("on_pre_optimizer_step", "on_optimizer_step", "on_step_end"):
            head = model.lm_head.weight
            self.gradients.append(None if head.grad is None else head.grad.clone())


def test_callbacks_see_the_stock_events_and_gradients(tmp_path):
    stock, ours = Witness(), Witness()
    trained(build(tmp_path, trainer={"callbacks": [stock]}))
    trained(build(tmp_path, trainer={"callbacks": [ours]}, batchfit=SLICED))
    assert ours.events == stock.events
    assert_same(ours.gradients, stock.gradients)


class Scaled(transformers.Trainer):
    """What fp16 sets up on a GPU, with a scale at which the first step overflows."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        scaler = self.accelerator.scaler = torch.amp.GradScaler("cpu", 2.0**40, 2.0, 2.0**-32)
        self.accelerator.unscale_gradients = lambda: scaler.unscale_(self.optimizer.optimizer)

    def compute_loss_context_manager(self):
        return torch.autocast("cpu", torch.float16)


@pytest.mark.parametrize("optim", ["adamw_torch", "adamw_torch_fused"])
def test_a_loss_scale_overflow_is_the_stock_trainers(tmp_path, optim):
    def run(**more):
        trainer = build(tmp_path, base=Scaled, optim=optim, max_steps=3, **more)
        trainer.model.float()
        return trained(trainer)

    stock, whole, sliced = run(), run(batchfit={}), run(batchfit=SLICED)
    assert_same(outcome(whole), outcome(stock), tolerance=0)
    assert_same(outcome(sliced)["log"][1:], outcome(stock)["log"][1:], tolerance=1e-2)
    assert sliced.accelerator.scaler.get_scale() == stock.accelerator.scaler.get_scale() == 256


def test_prediction_under_a_cap_gives_the_stock_outputs(tmp_path, memory):
    make = partial(build, tmp_path, bert_classifier, classes(), per_device_eval_batch_size=32)
    stock, ours = make(), make(batchfit={})
    room = 0.4 * memory.need(lambda: stock.predict(classes()))
    with memory.room(room):
        with pytest.raises(RuntimeError):
            stock.predict(classes())
        found = ours.predict(classes())
    expected = stock.predict(classes())
    assert_same(found[:2], expected[:2], tolerance=1e-12)
    assert_same(found.metrics["test_loss"], expected.metrics["test_loss"], tolerance=1e-12)


def test_generation_in_slices_gives_the_stock_tokens(tmp_path):
    def predict(**more):
        trainer = build(
            tmp_path, t5, base=transformers.Seq2SeqTrainer, predict_with_generate=True, **more
        )
        trainer.model.generation_config.max_length = 2
        # Samples end at different lengths.
        return trainer.predict(
            texts(8), max_new_tokens=6, eos_token_id=list(range(1, 15)), repetition_penalty=50.0
        )

    found, expected = predict(batchfit={"max_slice": 1}), predict()
    assert len({int((row > 0).sum()) for row in expected.predictions}) > 1
    assert_same(found[:2], expected[:2], tolerance=0)
    assert_same(found.metrics["test_loss"], expected.metrics["test_loss"])


def test_checkpoints_resume_in_either_trainer(tmp_path, caplog):
    make = partial(build, save_strategy="steps", save_steps=2)
    expected = outcome(trained(make(tmp_path / "stock")))
    trained(make(tmp_path / "ours", batchfit=SLICED))
    for folder, options in (("stock", SLICED), ("ours", None), ("ours", {})):
        resumed = make(tmp_path / "resumed", batchfit=options)
        found = outcome(trained(resumed, resume=str(tmp_path / folder / "checkpoint-2")))
        assert_same({**found, "log": found["log"][:-1]}, {**expected, "log": expected["log"][:-1]})
    state = tmp_path / "ours/checkpoint-6/batchfit_state.json"
    assert resumed.tuner.state_dict()["jobs"]["train"]["steps"] == 6
    state.write_text("{")
    trained(make(tmp_path / "ours", batchfit={}), resume=True)
    assert logged(caplog, "learned again")


@pytest.mark.parametrize("step", [1, 3], ids=["within an epoch", "between epochs"])
def test_giving_up_leaves_a_checkpoint_that_resumes_bit_for_bit(tmp_path, step):
    model = partial(llama, attention_dropout=0.2)
    settings = {"save_strategy": "steps", "include_num_input_tokens_seen": "all"}
    make = partial(build, make_model=model, **settings)
    stock = trained(make(tmp_path / "stock"))
    ours = make(tmp_path / "ours", batchfit={})
    Starve(ours, [step])
    with pytest.raises(batchfit.GaveUp):
        ours.train()
    assert [path.name for path in (tmp_path / "ours").iterdir()] == [f"checkpoint-{step}"]
    resumed = trained(make(tmp_path / "ours"), resume=True)
    assert as_bits(resumed.model) == as_bits(stock.model)
    assert resumed.state.num_input_tokens_seen == stock.state.num_input_tokens_seen
    assert resumed.state.total_flos == stock.state.total_flos


@pytest.mark.parametrize(
    ("condition", "step"),
    [("s.index == 2", 1), ("s.index == 4", 3), ("s.evaluates and s.index == 2", 3)],
    ids=["within an epoch", "between epochs", "in an evaluation"],
)
def test_a_stop_ends_training_with_a_checkpoint_that_resumes_exactly(tmp_path, condition, step):
    policy = tmp_path / "stop.lua"
    policy.write_text(f"return {{ plan = function(s) return {condition} and 'stop' end }}")
    model = partial(llama, attention_dropout=0.2)
    settings = {"save_strategy": "epoch", "include_num_input_tokens_seen": "all"}
    settings["eval_strategy"] = "epoch" if "evaluates" in condition else "no"
    make = partial(build, make_model=model, **settings)
    stock = trained(make(tmp_path / "stock"))
    ours = make(tmp_path / "ours", batchfit={"policy": policy})
    assert ours.train().global_step == ours.lr_scheduler.last_epoch == step
    assert ours.tuner.has_stopped and "eval_loss" in ours.evaluate()
    assert [path.name for path in (tmp_path / "ours").iterdir()] == [f"checkpoint-{step}"]
    resumed = trained(make(tmp_path / "ours", batchfit={}), resume=True)
    assert as_bits(resumed.model) == as_bits(stock.model) and not resumed.tuner.has_stopped
    assert resumed.state.num_input_tokens_seen == stock.state.num_input_tokens_seen
    assert resumed.state.total_flos == stock.state.total_flos


@pytest.mark.parametrize(
    ("step", "settings"),
    [
        (2, {"eval_strategy": "steps", "eval_steps": 1, "save_steps": 9}),
        (3, {"eval_strategy": "epoch", "save_steps": 3}),
        (3, {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "save_total_limit": 1}),
    ],
    ids=["an evaluation is due", "one follows the step's checkpoint", "only the best is kept"],
)
def test_a_stop_loses_no_evaluation_and_its_checkpoint_stays(tmp_path, step, settings):
    def course(trainer):
        evaluated = [line["step"] for line in trainer.state.log_history if "eval_loss" in line]
        return evaluated, trainer.lr_scheduler.state_dict(), as_bits(trainer.model)

    policy = tmp_path / "stop.lua"
    condition = f"s.name == 'train' and s.index == {step}"
    policy.write_text(f"return {{ on_commit = function(s) return {condition} and 'stop' end }}")
    make = partial(
        build,
        save_strategy="steps",
        per_device_train_batch_size=16,
        gradient_accumulation_steps=1,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"patience": 0, "threshold": 0.9},
        metric_for_best_model="loss",
        load_best_model_at_end="save_total_limit" in settings,
        **settings,
    )
    ours = trained(make(tmp_path / "ours", batchfit={"policy": policy}))
    assert (tmp_path / "ours" / f"checkpoint-{step}").exists()
    assert ours.args.save_total_limit == settings.get("save_total_limit")
    resumed = trained(make(tmp_path / "ours", batchfit={}), resume=True)
    assert course(resumed) == course(trained(make(tmp_path / "stock")))


def test_a_last_checkpoint_that_fails_is_not_left_half_written(tmp_path):
    def fail():
        raise out_of_memory()

    ours = build(tmp_path, batchfit={}, save_strategy="steps", save_steps=2)
    starve = Starve(ours, [3])
    save = ours._save_scaler
    ours._save_scaler = lambda folder: fail() if starve.step == 3 else save(folder)
    with pytest.raises(batchfit.GaveUp):
        ours.train()
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-2"]


def test_a_skipped_batch_holds_the_schedule_and_an_evaluation_is_never_skipped(tmp_path):
    ours = build(tmp_path, batchfit={"on_exhausted": "skip"}, max_steps=3)
    starve = Starve(ours, [1])
    ours.train()
    assert (ours.state.global_step, ours.lr_scheduler.last_epoch) == (3, 2)
    assert {int(state["step"]) for state in ours.optimizer.state.values()} == {2}
    starve.step = 1
    with pytest.raises(batchfit.GaveUp, match="every sample"):
        ours.evaluate()


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("deepspeed", "config.json", "DeepSpeed"),
        ("auto_find_batch_size", True, "auto_find_batch_size"),
        ("optim", "adalomo", "adalomo"),
        ("optim", "galore_adamw_layerwise", "during backward"),
        ("_n_gpu", 2, "DataParallel"),
    ],
)
def test_settings_that_break_a_promise_are_refused_by_name(tmp_path, name, value, words):
    arguments = transformers.TrainingArguments(str(tmp_path), **ARGUMENTS)
    setattr(arguments, name, value)
    with pytest.raises(batchfit.OptionError, match=words):
        batchfit.transformers.Trainer(llama(), arguments)


def test_what_would_bypass_the_tuner_is_refused(tmp_path):
    with pytest.raises(batchfit.OptionError, match="TrainingArguments"):
        build(tmp_path, batchfit={"max_grad_norm": 1.0})


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['accelerate'] = None; import batchfit.transformers"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "batchfit[transformers]" in run.stderr.splitlines()[-1]


def short_texts():
    """One in eight is long."""
    rows = []
    for index, row in enumerate(texts(32)):
        mask = row["attention_mask"] * (torch.arange(LENGTH) < (4 if index % 8 else LENGTH))
        labels = row["input_ids"].where(mask > 0, -100)
        rows.append(
            {"input_ids": row["input_ids"] * mask, "attention_mask": mask, "labels": labels}
        )
    return rows


@pytest.mark.parametrize("options", [{"optimize": "speed"}, SLICED])
@pytest.mark.parametrize("is_classifier", [False, True])
def test_trimmed_slices_give_the_stock_run_and_predictions(tmp_path, options, is_classifier):
    data, widths = short_texts(), []
    if is_classifier:
        data = [{**row, "labels": row["input_ids"][0] % 2} for row in data]
    model = bert_classifier if is_classifier else llama
    make = partial(build, tmp_path, model, data, eval_strategy="epoch", num_train_epochs=1)
    ours, stock = make(batchfit=options), trained(make())
    ours.model.register_forward_pre_hook(
        lambda _, __, inputs: widths.append(inputs["input_ids"].size(1)), with_kwargs=True
    )
    assert_same(outcome(trained(ours)), outcome(stock))
    assert widths[-1] < LENGTH / 2
    assert_same(ours.predict(data)[:2], stock.predict(data)[:2])
