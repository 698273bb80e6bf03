"""What a training run may count on while its slices change, and when nothing fits."""

import copy
import logging
import time

import batchfit
import pytest
import torch
import torch.nn.functional as F
from batchfit._devices.memory import Devices
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    limited,
    logged,
    make_batch,
    mlp,
    plain_step,
    plain_twin,
    sgd,
    tuner_for,
)
from torch import nn


def test_shrinking_keeps_the_schedule():
    model = mlp()
    plain = copy.deepcopy(model)
    tuner, plain_optimizer = tuner_for(model), sgd(plain)
    schedules = [
        torch.optim.lr_scheduler.CosineAnnealingLR(o, 100)
        for o in (tuner.optimizer, plain_optimizer)
    ]
    loss_fn, seen = limited(classifier(model), 32), set()
    for step in range(100):
        loss_fn.most = 32 >> (step // 25)
        batch = make_batch(32)
        result = tuner.step(loss_fn, batch)
        plain_step(plain_optimizer, classifier(plain), batch)
        seen.add(max(result.slices))
        assert result.updated
        for schedule in schedules:
            schedule.step()
        assert schedules[0].get_last_lr() == schedules[1].get_last_lr()
    assert seen >= {32, 16, 8, 4}
    assert_same_weights(model, plain)


def test_every_update_sees_each_sample_once():
    model = nn.Linear(32, 1, bias=False).double()
    gradients = []
    tuner = tuner_for(model, before_update=lambda: gradients.append(model.weight.grad.clone()))
    for _ in range(10):
        result = tuner.step(
            limited(lambda b: model(b[0]).sum(), 12), [torch.eye(32).double()], reduction="sum"
        )
    assert result.slices == (11, 11, 10)
    assert torch.equal(torch.cat(gradients), torch.ones(10, 32).double())


def test_a_late_fault_redoes_one_step_and_logs_one_line(caplog):
    caplog.set_level(logging.INFO, "batchfit")
    model, batch, calls = mlp(), make_batch(8), []
    tuner = tuner_for(model)
    loss_fn = limited(lambda b: calls.append(len(b[0])) or classifier(model)(b), 8)
    for step in range(1, 1001):
        loss_fn.most = 4 if step == 1000 else 8
        tuner.step(loss_fn, batch)
    assert calls[:1000] == [8] * 1000 and calls[-2:] == [4, 4]
    assert caplog.messages == [
        "step 1000: out of memory at slice 8; retrying as 2 x 4 (batch stays 8); "
        "cause unknown: the readings do not tell"
    ]


@pytest.mark.parametrize("good_steps", [0, 50])
def test_when_nothing_fits_it_gives_up_in_order(memory, good_steps):
    model, batch, saved = mlp(nn.BatchNorm1d(16)), make_batch(32), []
    tuner = tuner_for(model, on_give_up=lambda: saved.append(as_bits(model)))
    for _ in range(good_steps):
        tuner.step(classifier(model), batch)
    before, refusals = as_bits(model), memory.refusals
    with pytest.raises(batchfit.GaveUp) as raised, memory.room(0):
        tuner.step(classifier(model), batch)
    assert memory.refusals - refusals < 60
    assert "DefaultCPUAllocator" in str(raised.value.__cause__)
    for words in (f"step {good_steps + 1}:", "down to slice 2", "samples 0 to", "batch[0] (32, 6)"):
        assert words in str(raised.value)
    assert as_bits(model) == saved[0] == before
    assert tuner.step(classifier(model), batch).slices == (32,)


def test_batch_norm_never_gets_a_slice_of_one_and_its_error_is_no_fault():
    model = mlp(nn.BatchNorm1d(16))
    tuner = tuner_for(model)
    assert tuner.step(limited(classifier(model), 4), make_batch(9)).slices == (3, 3, 3)
    with pytest.raises(batchfit.GaveUp):
        tuner.step(limited(classifier(model), 1), make_batch(9))
    with pytest.raises(ValueError, match="Expected more than 1 value"):
        tuner.step(classifier(model), make_batch(1))


@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_warns_once_and_ages_by_step(caplog, momentum):
    norm = nn.BatchNorm1d(1, momentum=momentum).double()
    whole = copy.deepcopy(norm)
    tuner = tuner_for(norm)
    for level in (1.0, 5.0, 2.0):
        batch = torch.tensor([[level - 1], [level + 1]] * 8).double()
        tuner.step(limited(lambda b: norm(b[0]).mean(), 4), [batch])
        whole(batch)
    assert len(logged(caplog, "BatchNorm")) == 1
    assert (norm.momentum, norm.num_batches_tracked) == (momentum, 3)
    torch.testing.assert_close(norm.running_mean, whole.running_mean)


def test_a_size_that_thrashes_the_allocator_is_left(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "batchfit")
    model, seen = mlp(), []
    monkeypatch.setattr(Devices, "have_flushed", lambda _: seen[-1] > 8)
    tuner = tuner_for(model)
    loss_fn = limited(lambda b: seen.append(len(b[0])) or classifier(model)(b), 16)
    slices = [len(tuner.step(loss_fn, make_batch(16)).slices) for _ in range(200)]
    assert slices[:5] == [1, 1, 1, 2, 2]
    assert slices.count(1) < 12
    assert logged(caplog, "keeps flushing its cache")


def test_token_weights_give_the_whole_batchs_mean():
    model = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 5)).double()
    tokens, labels = torch.randint(5, (3, 500)), torch.randint(5, (3, 500))
    labels[0, 1:] = labels[2] = -100

    def make_loss(net):
        return lambda b: F.cross_entropy(net(b[0]).transpose(1, 2), b[1])

    expected, loss = (
        plain_twin(model, make_loss, (tokens, labels)),
        make_loss(model)((tokens, labels)),
    )
    result = tuner_for(model, max_slice=1).step(
        make_loss(model), (tokens, labels), weight=lambda b: (b[1] != -100).sum()
    )
    assert_same_weights(model, expected)
    torch.testing.assert_close(result.loss, loss.detach())


def test_an_outer_accumulator_sees_the_same_norm_and_loss_at_any_slice():
    def accumulate(max_slice):
        torch.manual_seed(0)
        model = mlp()
        tuner = tuner_for(model, max_slice=max_slice, max_grad_norm=1.0)
        losses = [
            tuner.backward(lambda b: classifier(model)(b) / 4, make_batch(8)).loss for _ in range(4)
        ]
        return sum(losses), tuner.update().grad_norm, model.state_dict()

    for max_slice in (4, 1):
        torch.testing.assert_close(accumulate(max_slice), accumulate(8), rtol=0, atol=1e-13)


def test_it_outwaits_a_neighbour_and_grows_back(memory, monkeypatch, caplog):
    model, batch, waits = mlp(width=256), make_batch(256), []
    tuner = tuner_for(model, max_wait_seconds=300)

    def sleep(seconds):
        waits.append(seconds)
        if sum(waits) >= 30:
            del neighbour[1:]

    monkeypatch.setattr(time, "sleep", sleep)
    with memory.room(2_500_000):
        assert tuner.step(classifier(model), batch).slices == (256,)
        neighbour = [torch.empty(size, dtype=torch.uint8) for size in (2_000_000, 499_000)]
        assert len(tuner.step(classifier(model), batch).slices) > 2
        neighbour.clear()
        assert [tuner.step(classifier(model), batch).slices for _ in range(20)][-1] == (256,)
    assert 30 <= sum(waits) < 40
    assert logged(caplog, "waiting")[0].levelno == logging.WARNING


def test_evaluation_that_cannot_fit_still_saves_the_weights():
    model, saved = mlp(), []
    tuner = tuner_for(model, on_give_up=saved.append)
    with pytest.raises(batchfit.GaveUp, match="eval step 1"):
        tuner.map(limited(lambda b: model(b[0]), 0), make_batch(8))
    assert isinstance(saved[0], batchfit.GaveUp)
