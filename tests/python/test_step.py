"""Kinds of models, losses and precision."""

import copy
import gc

import batchfit
import pytest
import torch
import torch.nn.functional as F
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    limited,
    logged,
    make_batch,
    mlp,
    plain_twin,
    sgd,
    tuner_for,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


def checkpointed(reentrant):
    return lambda net: (
        lambda b: classifier(net[2])(
            (checkpoint(net[1], net[0](b[0]), use_reentrant=reentrant), b[1])
        )
    )


def summed(net):
    return lambda b: F.cross_entropy(net(b[0]), b[1], reduction="sum")


def class_weighted(net):
    return lambda b: F.cross_entropy(net(b[0]), b[1], weight=CLASS_WEIGHTS)


CLASS_WEIGHTS = torch.tensor([0.0, 1.0, 7.0]).double()


@pytest.mark.parametrize(
    ("make_loss", "arguments"),
    [
        (classifier, {}),
        (summed, {"reduction": "sum"}),
        (class_weighted, {"weight": lambda b: CLASS_WEIGHTS[b[1]].sum()}),
        (checkpointed(True), {}),
        (checkpointed(False), {}),
        (lambda net: classifier(torch.compile(net, backend="aot_eager")), {}),
    ],
    ids=["mean", "sum", "class weights", "reentrant checkpoint", "checkpoint", "compiled"],
)
@pytest.mark.parametrize("most", [1, 4])
def test_the_sliced_step_is_the_whole_batchs(make_loss, arguments, most):
    model, batch = mlp(), make_batch(11)
    expected, loss = plain_twin(model, make_loss, batch), make_loss(model)(batch).detach()
    result = tuner_for(model).step(limited(make_loss(model), most), batch, **arguments)
    assert_same_weights(model, expected)
    torch.testing.assert_close(result.loss, loss)
    assert (sum(result.slices), result.updated, result.skipped) == (11, True, False)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model_is_rolled_back():
    def train(most, **options):
        torch.manual_seed(0)
        model = torch.jit.script(mlp(nn.BatchNorm1d(16)))
        tuner_for(model, **options).step(limited(classifier(model), most), make_batch(8))
        return as_bits(model)

    assert train(4) == train(8, max_slice=4)


def test_a_lazy_model_trains():
    model = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.Linear(4, 3))
    tuner = tuner_for(model)
    loss_fn, batch = limited(classifier(model), 4), make_batch(8, torch.float32)
    first, second = (tuner.step(loss_fn, batch) for _ in range(2))
    assert first.slices == second.slices == (4, 4)
    assert second.loss < first.loss
    assert all(p.grad is None for p in model.parameters())


def test_terms_and_outputs_cover_the_whole_batch():
    model, batch = mlp(), make_batch(10)

    def loss_fn(b):
        logits = model(b[0])
        terms = {"class": F.cross_entropy(logits, b[1]), "size": logits.square().mean(), "off": 0}
        return terms, {"logits": logits, "labels": b[1].tolist()}

    terms, outputs = loss_fn(batch)
    result = tuner_for(model).step(limited(loss_fn, 4), batch)
    torch.testing.assert_close(result.losses, {**terms, "off": torch.zeros(())})
    torch.testing.assert_close(result.loss, terms["class"] + terms["size"])
    torch.testing.assert_close(result.outputs, outputs)
    assert not (result.loss.requires_grad or result.outputs["logits"].requires_grad)


def test_a_batch_of_weight_0_changes_nothing():
    model = mlp()
    before = as_bits(model)
    tuner = tuner_for(model, scaler=torch.amp.GradScaler("cpu"), max_grad_norm=1)
    result = tuner.step(
        lambda b: classifier(model)(b) * torch.nan, make_batch(4), weight=lambda b: 0
    )
    assert (result.loss, as_bits(model)) == (0, before)


def test_sparse_gradients_and_tied_weights_give_the_dense_result():
    def build(sparse):
        torch.manual_seed(0)
        model = nn.Sequential(
            nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 4), nn.Linear(4, 4)
        ).double()
        model[2].weight = model[1].weight
        return model

    model, dense, batch = (
        build(True),
        build(False),
        (torch.randint(9, (12,)), torch.randint(4, (12,))),
    )
    classifier(dense)(batch).backward()
    classifier(dense)(batch).backward()
    norm = nn.utils.clip_grad_norm_(dense.parameters(), 0.1)
    sgd(dense).step()
    tuner = batchfit.Tuner(
        model, sgd(model, momentum=0.5), max_grad_norm=0.1, update_guard="snapshot"
    )
    tuner.backward(classifier(model), batch)

    def fails_after_backward(part):
        if len(part[0]) > 4:
            classifier(model)(part).backward()
        return limited(classifier(model), 4)(part)

    tuner.backward(fails_after_backward, batch)
    torch.testing.assert_close(tuner.update().grad_norm, norm)
    assert_same_weights(model, dense)
    assert tuner.step(limited(classifier(model), 4), batch).updated


def failing_late(loss_fn, labels):
    """The second of two slices fails, when the first has left its gradient."""
    labels[:4], labels[4:] = 0, 1
    return limited(loss_fn, 3, count=lambda batch: batch[1].sum())


def test_an_input_that_needs_its_gradient_gets_it_once():
    model, (inputs, labels) = mlp(), make_batch(8)
    loss_fn = failing_late(classifier(model), labels)
    expected = torch.autograd.grad(classifier(model)((inputs.requires_grad_(), labels)), inputs)[0]
    assert tuner_for(model, max_slice=4).step(loss_fn, (inputs, labels)).attempts > 1
    torch.testing.assert_close(inputs.grad, expected)


def test_step_refuses_pending_gradients_until_they_are_applied_or_dropped():
    model, batch = mlp(), make_batch(4)
    tuner = tuner_for(model)
    for settle in (tuner.update, model.zero_grad, lambda: model.zero_grad(set_to_none=False)):
        assert not tuner.backward(classifier(model), batch).updated
        with pytest.raises(batchfit.Error, match=r"pending.*tuner\.update\(\)"):
            tuner.step(classifier(model), batch)
        settle()
        assert tuner.step(classifier(model), batch).updated


def test_unfreezing_or_a_new_model_forgets_the_sizes():
    model, batch = mlp(), make_batch(8)
    tuner = tuner_for(model, grow=False)
    for change in (
        lambda: model[0].requires_grad_(False),
        lambda: setattr(tuner, "model", [model, mlp()]),
    ):
        tuner.step(limited(classifier(model), 2), batch)
        assert tuner.step(classifier(model), batch).slices == (2, 2, 2, 2)
        change()
        assert tuner.step(classifier(model), batch).slices == (8,)


def test_autocast_around_the_loop_sees_each_update():
    def train(is_outside):
        torch.manual_seed(0)
        model, batch = mlp(dtype=torch.float32), make_batch(8, torch.float32)
        tuner = tuner_for(model)
        loss_fn = limited(torch.autocast("cpu", enabled=True)(classifier(model)), 4)
        with torch.autocast("cpu", enabled=is_outside):
            tuner.map(lambda b: model(b[0]), batch)
            return [float(tuner.step(loss_fn, batch).loss) for _ in range(5)]

    assert train(True) == pytest.approx(train(False), abs=2e-3)


def test_an_overflow_skips_every_optimizer_and_is_counted(caplog):
    caplog.set_level("INFO", "batchfit")
    model, batch = mlp(dtype=torch.float32), make_batch(8, torch.float32)
    scaler, before = torch.amp.GradScaler("cpu", init_scale=2.0**40), as_bits(model)
    tuner = batchfit.Tuner(model, [sgd(model[0]), sgd(model[2])], scaler=scaler, max_slice=4)
    loss_fn = torch.autocast("cpu", dtype=torch.float16)(classifier(model))
    overflows = 0
    while not tuner.step(loss_fn, batch).updated:
        overflows += 1
        assert as_bits(model) == before
    assert scaler.get_scale() == 2.0 ** (40 - overflows) < 2**30
    assert tuner.state_dict()["overflows"] == len(logged(caplog, "overflowed")) == overflows
    assert as_bits(model) != before


def bfloat16_error(memory, room, samples=512, **options):
    model = nn.Linear(64, 1000, bias=False).bfloat16()
    batch = (1 + torch.rand(samples, 64)).bfloat16()
    tuner = batchfit.Tuner(model, max_slice=1, max_wait_seconds=0, **options)
    with memory.room(room):
        result = tuner.backward(lambda x: model(x)[:, 0].mean(), batch)
    error = (model.weight.grad[0].double() / batch.double().mean(0) - 1).abs().max()
    return float(error), result


@pytest.mark.parametrize("samples", [32, 512])
@pytest.mark.parametrize("room", [10**7, 300_000, 262_000])
def test_16_bit_gradients_are_summed_in_float32_wherever_there_is_room(memory, room, samples):
    error, result = bfloat16_error(memory, room, samples)
    assert error < 2**-8
    assert result.remedies == (() if room == 10**7 else ("offload_accumulation",))


def test_a_drill_does_not_change_16_bit_sums(memory):
    torch.manual_seed(0)
    calm, _ = bfloat16_error(memory, 10**7)
    torch.manual_seed(0)
    drilled, result = bfloat16_error(memory, 10**7, drill=1)
    assert result.attempts > 1
    assert drilled == calm


def test_hugging_faces_batches_are_cut_and_its_outputs_joined():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=11, n_positions=8, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).double().eval()
    tokens = torch.randint(11, (6, 8))
    batch = transformers.BatchEncoding(
        {"input_ids": tokens, "labels": tokens.masked_fill(torch.rand(6, 8) < 0.4, -100)}
    )
    tuner = tuner_for(model, max_slice=4)

    outputs = tuner.map(lambda b: model(b.input_ids, output_hidden_states=True), batch)
    whole = model(tokens, output_hidden_states=True)
    assert type(outputs) is type(whole)
    torch.testing.assert_close(
        (outputs.logits, outputs["hidden_states"]), (whole.logits, whole.hidden_states)
    )

    expected = plain_twin(copy.deepcopy(model), lambda net: lambda b: net(**b).loss, batch)
    tuner.step(lambda b: model(**b), batch, weight=lambda b: (b["labels"][:, 1:] != -100).sum())
    assert_same_weights(model, expected, 1e-7)


class CachedTable(nn.Linear):
    def __init__(self):
        super().__init__(6, 3, dtype=torch.float64)
        self.length = 0
        self.register_buffer("table", None)

    def forward(self, x):
        if x.shape[1] > self.length:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1])
        return super().forward(x * self.table)


def test_a_rebuilt_buffer_is_rolled_back_with_the_attributes_that_describe_it():
    model, batch = CachedTable(), make_batch(8)
    expected = plain_twin(model, classifier, batch)
    tuner_for(model).step(limited(classifier(model), 4), batch)
    assert_same_weights(model, expected)


def test_a_function_may_ask_for_its_inputs_gradient():
    def adversarial(net):
        def loss_fn(batch):
            batch[0].requires_grad = True
            (slope,) = torch.autograd.grad(classifier(net)(batch), batch[0])
            return classifier(net)((batch[0].detach() + 0.1 * slope.sign(), batch[1]))

        return loss_fn

    model, batch = mlp(), make_batch(8)
    expected = plain_twin(model, adversarial, copy.deepcopy(batch))
    tuner_for(model).step(limited(adversarial(model), 4), batch)
    assert_same_weights(model, expected)


def test_a_tracked_leafs_gradient_is_rolled_back():
    model, temperature = mlp(), torch.ones((), requires_grad=True)
    batch, tuner = make_batch(8), tuner_for(model, track=[temperature], max_slice=4)
    loss_fn = failing_late(lambda b: classifier(model)(b) + temperature, batch[1])
    result = tuner.step(loss_fn, batch)
    assert result.exact and result.attempts > 1
    assert temperature.grad == 1


def test_checkpointed_batch_norm_ages_as_in_the_plain_loop():
    def make_loss(net):
        return lambda b: checkpoint(net, b[0], use_reentrant=False).square().mean()

    norm, batch = nn.BatchNorm1d(1).double(), [torch.tensor([[1.0], [3.0]] * 8).double()]
    expected = plain_twin(norm, make_loss, batch)
    tuner_for(norm, max_slice=2).step(make_loss(norm), batch)
    assert norm.num_batches_tracked == expected.num_batches_tracked
    torch.testing.assert_close(norm.running_mean, expected.running_mean)


def test_a_quiet_step_gives_the_cycle_collector_nothing_for_each_parameter():
    model = nn.ModuleList(nn.Linear(2, 2) for _ in range(500))
    tuner = tuner_for(model)
    counts = []

    def loss_fn(rows):
        counts.append(gc.get_count()[0])
        return model[0](rows).mean()

    tuner.step(loss_fn, torch.ones(2, 2))
    gc.collect()
    gc.disable()
    try:
        tuner.step(loss_fn, torch.ones(2, 2))
    finally:
        gc.enable()
    assert counts[1] < 200
