"""Which losses the Trainer can slice, and with what weights. The stock one is the reference."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import logged, out_of_memory
from transformers_support import (
    SHAPE,
    SLICED,
    assert_same,
    bert,
    bert_classifier,
    build,
    classes,
    forward_sizes,
    outcome,
    t5,
    texts,
    trained,
    transformers,
    without_loss_kwargs,
)


class ClassWeights(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        outputs = model(**inputs)
        loss = F.cross_entropy(outputs.logits, labels, torch.tensor([1.0, 5.0]).double())
        return (loss, outputs) if return_outputs else loss


def token_losses(outputs, labels):
    return F.cross_entropy(outputs.logits.transpose(1, 2), labels, reduction="none")


def over_items(outputs, labels, num_items_in_batch):
    return token_losses(outputs, labels).sum() / num_items_in_batch


def own_token_mean(outputs, labels, num_items_in_batch):
    return token_losses(outputs, labels).sum() / (labels != -100).sum().clamp(min=1)


def plain_sum(outputs, labels, num_items_in_batch):
    return token_losses(outputs, labels).sum() / 100


def contrastive(outputs, labels, num_items_in_batch):
    return F.cross_entropy(outputs.logits @ outputs.logits.T, torch.arange(len(labels)))


def with_small_penalty(outputs, labels, num_items_in_batch):
    return over_items(outputs, labels, num_items_in_batch) + 1e-4 * outputs.logits.square().mean()


def with_loss(function, **more):
    return {"trainer": {"compute_loss_func": function}, **more}


def alike_at_first():
    """Until the third micro-batch, a mean over tokens is also a mean over samples."""
    rows = texts()
    return [{**rows[1], "input_ids": row["input_ids"]} for row in rows[:16]] + rows[16:]


def few_labels():
    return [
        row if i % 8 in (1, 2) else {**row, "labels": row["labels"] * 0 - 100}
        for i, row in enumerate(texts())
    ]


def a_micro_batch_without_labels():
    return [{**row, "labels": row["labels"] * 0 - 100} for row in texts(8)] + texts(24)


def mixture_of_experts():
    config = transformers.MixtralConfig(
        **SHAPE, num_key_value_heads=2, num_local_experts=3, output_router_logits=True
    )
    config._experts_implementation = "eager"
    return transformers.MixtralForCausalLM(config)


def spans():
    """Only the fifth micro-batch has an answer beyond the text, which the model leaves out."""
    rows = [{"input_ids": r["input_ids"], "attention_mask": r["attention_mask"]} for r in texts(40)]
    return [
        {**row, "start_positions": 1, "end_positions": 99 if index == 32 else 2}
        for index, row in enumerate(rows)
    ]


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        return super().training_step(model, inputs, num_items_in_batch)


IN_ORDER = {"train_sampling_strategy": "sequential"}


LOSSES = {
    "over num_items_in_batch": {},
    "over shifted labels": {"make_model": without_loss_kwargs},
    "ignores num_items_in_batch": {"make_model": partial(bert, "MaskedLM")},
    "over samples": {"make_model": bert_classifier, "data": classes()},
    "class weights": {"make_model": bert_classifier, "data": classes(), "base": ClassWeights},
    "label smoothing": {"label_smoothing_factor": 0.1},
    "encoder and decoder": {"make_model": t5, "base": transformers.Seq2SeqTrainer},
    "own loss over items": with_loss(over_items),
    "own mean, alike at first": with_loss(own_token_mean, data=alike_at_first(), **IN_ORDER),
    "own sum, few labels": with_loss(plain_sum, data=few_labels(), **IN_ORDER),
    "no labels": {
        "make_model": partial(bert, "MaskedLM"),
        "data": a_micro_batch_without_labels(),
        **IN_ORDER,
    },
    "small penalty": with_loss(with_small_penalty),
    "router loss": {"make_model": mixture_of_experts},
    "own training_step": {"base": OwnStep},
    "rare divisor": {"make_model": partial(bert, "QuestionAnswering"), "data": spans(), **IN_ORDER},
    "activation checkpointing": {"activation_checkpointing": True, "max_grad_norm": 0},
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.slow
def test_slices_give_the_stock_run(tmp_path, loss):
    make = partial(build, tmp_path, eval_strategy="epoch", num_train_epochs=1, **LOSSES[loss])
    ours = make(batchfit=SLICED)
    sizes = forward_sizes(ours.model)
    assert_same(outcome(trained(ours)), outcome(trained(make())))
    assert 8 not in sizes


def test_bfloat16_slices_are_measured_despite_rounding(tmp_path):
    make = partial(build, tmp_path, without_loss_kwargs, bf16=True, num_train_epochs=1)
    found, expected = outcome(trained(make(batchfit=SLICED))), outcome(trained(make()))
    assert_same(found["log"], expected["log"], tolerance=1e-2)


@pytest.mark.parametrize("samples", [2, 8])
def test_where_two_samples_never_fit_a_sum_over_items_is_still_sliced(tmp_path, samples, caplog):
    def only_one(_model, _arguments, inputs):
        if len(inputs["input_ids"]) > 1:
            raise out_of_memory()

    sizes = {"per_device_train_batch_size": samples, "per_device_eval_batch_size": samples}
    make = partial(build, tmp_path, max_steps=3, eval_strategy="epoch", **sizes)
    ours = make(batchfit={})
    ours.model.register_forward_pre_hook(only_one, with_kwargs=True)
    assert_same(outcome(trained(ours)), outcome(trained(make())))
    assert logged(caplog, "could not be checked")


@pytest.mark.parametrize("loss", ["over shifted labels", "class weights", "own sum, few labels"])
def test_the_check_takes_no_more_samples_than_a_slice(tmp_path, loss):
    make = partial(build, tmp_path, max_steps=2, eval_strategy="epoch", **LOSSES[loss])
    ours = make(batchfit={"max_slice": 3})
    sizes = forward_sizes(ours.model)
    assert_same(outcome(trained(ours)), outcome(trained(make())))
    assert max(sizes) == 3


def test_a_contrastive_loss_gets_the_whole_batch_from_a_model_in_slices(tmp_path):
    settings = with_loss(contrastive, make_model=bert_classifier, data=classes())
    make = partial(build, tmp_path, num_train_epochs=1, **settings)
    ours, sizes = make(batchfit=SLICED), []
    ours.model.bert.embeddings.register_forward_hook(lambda _, __, out: sizes.append(len(out)))
    assert_same(outcome(trained(ours)), outcome(trained(make())))
    assert max(sizes[-12:]) == 3


@pytest.mark.parametrize(("share", "is_wrong"), [(1.0, False), (0.5, True)])
def test_given_shares_are_checked(tmp_path, caplog, share, is_wrong):
    ours = build(tmp_path, base=OwnStep, batchfit=SLICED, max_steps=2)
    ours.slice_share = lambda inputs, whole: share
    assert_same(outcome(trained(ours)), outcome(trained(build(tmp_path, max_steps=2))))
    assert len(logged(caplog, "weights that were given are wrong")) == is_wrong


@pytest.mark.parametrize("is_cut", [True, False])
def test_a_micro_batch_with_a_shared_row_is_cut_and_an_unknown_one_runs_whole(
    tmp_path, caplog, is_cut
):
    def collate(rows):
        more = {"position_ids": torch.arange(24)[None]} if is_cut else {"note": object()}
        return transformers.BatchEncoding({**transformers.default_data_collator(rows), **more})

    make = partial(build, tmp_path, trainer={"data_collator": collate}, max_steps=2)
    ours = make(batchfit=SLICED)
    sizes = forward_sizes(ours.model)
    assert_same(outcome(trained(ours)), outcome(trained(make())))
    assert (8 not in sizes, len(logged(caplog, "['note']"))) == (is_cut, not is_cut)
