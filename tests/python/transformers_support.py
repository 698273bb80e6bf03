"""Tiny real models, their data, and runs of the stock Trainer and of ours."""

from contextlib import nullcontext

import pytest
import torch
from support import out_of_memory

transformers = pytest.importorskip("transformers")

from batchfit.transformers import TrainerMixin  # noqa: E402

WORDS, LENGTH = 40, 24
SHAPE = {
    "vocab_size": WORDS,
    "hidden_size": 8,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": LENGTH,
    "initializer_range": 0.3,
    "pad_token_id": 0,
}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
ARGUMENTS = {
    "per_device_train_batch_size": 8,
    "per_device_eval_batch_size": 8,
    "gradient_accumulation_steps": 2,
    "num_train_epochs": 2,
    "learning_rate": 0.02,
    # With the usual one, Adam turns the rounding of a gradient near 0 into a whole step.
    "adam_epsilon": 1e-3,
    "weight_decay": 0.1,
    "max_grad_norm": 0.5,
    "optim": "adamw_torch",
    "logging_steps": 1,
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": "none",
}
SLICED = {"max_slice": 3}


def llama(**config):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPE, **config))


def bert(head):
    config = transformers.BertConfig(**SHAPE, **NO_DROPOUT)
    return getattr(transformers, f"BertFor{head}")(config)


def bert_classifier():
    return bert("SequenceClassification")


def without_loss_kwargs():
    model = llama()
    model.accepts_loss_kwargs = False
    return model


def t5():
    shape = {"d_model": 8, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(
        vocab_size=WORDS, dropout_rate=0.0, decoder_start_token_id=0, **shape
    )
    return transformers.T5ForConditionalGeneration(config)


def texts(samples=38):
    """Of uneven length. Every fourth has no label."""
    generator = torch.Generator().manual_seed(1)
    rows = []
    for index in range(samples):
        words = torch.randint(2, WORDS, (LENGTH,), generator=generator)
        mask = torch.arange(LENGTH) < torch.randint(3, LENGTH, (), generator=generator)
        labels = words.where(mask & (index % 4 > 0), -100)
        rows.append({"input_ids": words * mask, "attention_mask": mask.long(), "labels": labels})
    return rows


def classes(samples=38):
    return [{**row, "labels": row["input_ids"][0] % 2} for row in texts(samples)]


def build(folder, make_model=llama, data=None, batchfit=None, base=None, trainer=(), **arguments):
    """The stock trainer, or with `batchfit` ours. `trainer` holds more of its arguments."""
    base = base or transformers.Trainer
    is_seq2seq = issubclass(base, transformers.Seq2SeqTrainer)
    kind = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
    torch.manual_seed(0)
    model = make_model()
    if not arguments.get("bf16"):
        model.double()
    data = data or texts()
    keywords = {"train_dataset": data, "eval_dataset": data[:14], **dict(trainer)}
    if batchfit is not None:
        base = type("Ours", (TrainerMixin, base), {})
        keywords["batchfit"] = {"max_wait_seconds": 0, **batchfit}
    made = base(model, kind(str(folder), **{**ARGUMENTS, **arguments}), **keywords)
    made.remove_callback(transformers.PrinterCallback)
    return made


def trained(trainer, cap=None, resume=None):
    with cap or nullcontext():
        trainer.train(resume)
    return trainer


def log_of(trainer):
    timings = ("runtime", "per_second", "preparation_time", "step_time")
    return [
        {
            name: float(value)
            for name, value in line.items()
            if not (name.endswith(timings) or name.startswith("batchfit/"))
        }
        for line in trainer.state.log_history
    ]


def outcome(trainer):
    """All that a run leaves, but for its timings."""
    # `assert_same` lets NaN match NaN, which only the log has a reason to hold.
    assert all(parameter.isfinite().all() for parameter in trainer.model.parameters())
    return {
        "weights": trainer.model.state_dict(),
        "moments": trainer.optimizer.state_dict()["state"],
        "schedule": trainer.lr_scheduler.last_epoch,
        "log": log_of(trainer),
    }


def assert_same(found, expected, tolerance=2e-5):
    """The models take their loss in float32, whatever their own type."""
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def forward_sizes(model):
    """A list that grows by the number of samples in each forward pass."""
    sizes = []
    model.register_forward_pre_hook(
        lambda _, __, inputs: sizes.append(len(inputs["attention_mask"])), with_kwargs=True
    )
    return sizes


def fail_once(model, nth):
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == nth:
            raise out_of_memory()

    model.register_forward_hook(fail)


class Starve(transformers.TrainerCallback):
    """From one step on, no forward pass fits."""

    def __init__(self, trainer, steps):
        self.steps, self.step = steps, 0
        trainer.add_callback(self)
        trainer.model.register_forward_hook(self.fail)

    def on_step_begin(self, args, state, control, **_):
        self.step = state.global_step

    def fail(self, *_):
        if self.step in self.steps:
            raise out_of_memory()
