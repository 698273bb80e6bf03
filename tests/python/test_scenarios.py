"""Ways in which other tools have failed their users."""

import copy
import gc
import io
import logging
import subprocess
import sys
import time
from pathlib import Path

import batchfit
import pytest
import torch
import torch.nn.functional as F
from batchfit._memory import Devices
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    limited,
    logged,
    make_batch,
    mlp,
    out_of_memory,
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
    assert calls == [8] * 1000 + [4, 4]
    assert caplog.messages == [
        "step 1000: out of memory at slice 8; retrying as 2 x 4 (batch stays 8); "
        "cause unknown: the readings do not tell"
    ]


def train_from(checkpoint, steps, most):
    torch.manual_seed(0)
    model, batches = mlp(), [make_batch(32) for _ in range(40)]
    tuner, done = tuner_for(model), 0
    if checkpoint:
        saved = torch.load(io.BytesIO(checkpoint), weights_only=True)
        model.load_state_dict(saved["model"])
        tuner.load_state_dict(saved["tuner"])
        done = saved["tuner"]["jobs"]["train"]["steps"]
    attempts = [
        tuner.step(limited(classifier(model), most), b).attempts for b in batches[done:steps]
    ]
    file = io.BytesIO()
    torch.save(
        {"model": model.state_dict(), "tuner": tuner.state_dict(), "attempts": attempts}, file
    )
    return file.getvalue()


@pytest.mark.parametrize("most_after", [12, 5])
def test_a_new_process_resumes_where_the_last_stopped(most_after):
    program = (
        "import sys, test_scenarios as t;"
        f"sys.stdout.buffer.write(t.train_from(sys.stdin.buffer.read(), 40, {most_after}))"
    )
    child = subprocess.run(
        [sys.executable, "-c", program],
        input=train_from(None, 20, 12),
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        check=True,
    )
    resumed, unbroken = (
        torch.load(io.BytesIO(data)) for data in (child.stdout, train_from(None, 40, 12))
    )
    assert resumed["tuner"]["jobs"]["train"]["steps"] == 40
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=1e-12)
    if most_after == 12:
        assert resumed["attempts"] == unbroken["attempts"][20:]
        assert as_bits(resumed["model"]) == as_bits(unbroken["model"])


@pytest.mark.parametrize("good_steps", [0, 50])
def test_when_nothing_fits_it_gives_up_in_order(memory, good_steps):
    model, batch, saved = mlp(nn.BatchNorm1d(16)), make_batch(32), []
    tuner = tuner_for(model, on_give_up=lambda: saved.append(model.state_dict()))
    for _ in range(good_steps):
        tuner.step(classifier(model), batch)
    before, refusals = as_bits(model), memory.refusals
    with pytest.raises(batchfit.GaveUp) as raised, memory.room(0):
        tuner.step(classifier(model), batch)
    assert memory.refusals - refusals < 30
    assert "DefaultCPUAllocator" in str(raised.value.__cause__)
    for words in (f"step {good_steps + 1}:", "down to slice 2", "samples 0 to", "batch[0] (32, 6)"):
        assert words in str(raised.value)
    assert as_bits(model) == as_bits(saved[0]) == before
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


def test_the_search_leaves_nothing_behind(memory):
    def held_after(**options):
        before = memory.live_bytes
        model, batch = mlp(width=256), make_batch(256)
        tuner = tuner_for(model, **options)
        with memory.room(400_000):
            slices = [tuner.step(classifier(model), batch).slices for _ in range(6)]
        return max(slices[-1]), memory.live_bytes - before

    found, held = held_after()
    assert found < 256
    assert held_after(max_slice=found) == (found, held)


@pytest.mark.parametrize(
    ("message", "calls"),
    [
        ("CUDA error: out of memory", [8, 4, 4]),
        ("CUDA driver error: device not ready", [8, 4, 4]),
        ("x INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp:1", [8, 4, 4]),
        ("input tensor must fit into 32-bit index math", [8, 4, 4]),
        ("CUDA error: an illegal memory access was encountered", [8]),
        ("size mismatch", [8]),
    ],
)
def test_only_what_a_smaller_slice_can_cure_is_retried(message, calls):
    model, seen, error = mlp(), [], RuntimeError(message)

    def loss_fn(batch):
        seen.append(len(batch[0]))
        if seen[-1] > 4:
            raise error
        return classifier(model)(batch)

    if len(calls) > 1:
        tuner_for(model).step(loss_fn, make_batch(8))
    else:
        with pytest.raises(RuntimeError) as raised:
            tuner_for(model).step(loss_fn, make_batch(8))
        assert raised.value is error
        assert raised.traceback[-1].name == "loss_fn"
    assert seen == calls


def test_a_suspect_error_that_stays_comes_back_without_waiting(monkeypatch):
    monkeypatch.setattr(time, "sleep", pytest.fail)
    error, calls = RuntimeError("CUDA driver error: device not ready"), []

    def loss_fn(batch):
        calls.append(batch)
        raise error

    with pytest.raises(RuntimeError) as raised:
        tuner_for(mlp(), max_wait_seconds=300, on_exhausted="skip").step(loss_fn, make_batch(8))
    assert raised.value is error
    assert len(calls) == 5


def test_a_fault_on_a_dead_device_is_not_retried(monkeypatch):
    def synchronise(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Devices, "synchronise", synchronise)
    model = mlp()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tuner_for(model, on_give_up=pytest.fail).step(limited(classifier(model), 4), make_batch(8))


def test_a_restart_begins_below_the_size_that_killed_the_device():
    model, seen = mlp(), []

    def loss_fn(batch):
        seen.append(len(batch[0]))
        if seen[-1] > 64:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return classifier(model)(batch)

    first, restarted = tuner_for(model), tuner_for(model)
    with pytest.raises(RuntimeError, match="illegal"):
        first.step(loss_fn, make_batch(128))
    restarted.load_state_dict(first.state_dict())
    restarted.step(loss_fn, make_batch(128))
    assert seen == [128, 64, 64]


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


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient + torch.empty(2**60 if len(gradient) > 32 else 1).zero_()


def test_faults_in_backward_leak_nothing_even_without_the_collector(memory, monkeypatch):
    model, batch, held = mlp(width=256), make_batch(64), []

    def loss_fn(part):
        # The side branch is still queued when the main one fails.
        side = model[0](part[0]).tanh()
        return (
            classifier(model[1:])((FailsInBackward.apply(model[0](part[0])), part[1]))
            + (side * side).mean()
        )

    def note_held():
        held.append(memory.live_bytes)
        assert all(p.grad is None for p in model.parameters())

    tuner = tuner_for(model, on_roll_back=note_held)
    baseline = memory.live_bytes
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
    gc.disable()
    try:
        for step in range(100):
            assert tuner.step(loss_fn, batch, name=str(step)).attempts == 2
    finally:
        gc.enable()
    assert held == [baseline] * 100
    assert memory.live_bytes == baseline


def test_on_roll_back_frees_what_a_wrapper_kept(memory):
    def search(keeps):
        model, batch, kept = mlp(width=256), make_batch(256), []

        def loss_fn(part):
            hidden = model[0](part[0])
            if keeps:
                kept.append(hidden)
            loss = classifier(model[1:])((hidden.tanh(), part[1]))
            kept.clear()
            return loss

        tuner = tuner_for(model, on_roll_back=kept.clear)
        with memory.room(700_000):
            return [tuner.step(loss_fn, batch).slices for _ in range(6)][-1]

    assert search(True) == search(False) != (256,)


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


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_fault_half_way_through_the_update_is_not_applied_twice_or_bisected(steps_before):
    model, batch = mlp(), make_batch(8)
    plain = copy.deepcopy(model)
    optimizers, plain_optimizers = (
        [torch.optim.Adam(net[i].parameters()) for i in (0, 2)] for net in (model, plain)
    )
    tuner = batchfit.Tuner(model, optimizers, update_guard="snapshot" if steps_before else "auto")
    faults = [True] + [False] * steps_before

    def fail_once(*_):
        if faults and faults.pop():
            raise out_of_memory()

    optimizers[1].register_step_pre_hook(fail_once)
    for _ in range(steps_before + 1):
        result = tuner.step(classifier(model), batch)
        plain.zero_grad()
        classifier(plain)(batch).backward()
        for optimizer in plain_optimizers:
            optimizer.step()
    assert (result.attempts, result.slices) == (2, (8,))
    assert as_bits([model, optimizers]) == as_bits([plain, plain_optimizers])


@pytest.mark.parametrize("is_cyclic", [True, False])
def test_a_leak_is_collected_if_it_can_be_and_reported_if_not(memory, caplog, is_cyclic):
    model, batch, kept = mlp(width=4096), make_batch(256), []
    tuner, seen = tuner_for(model), set()
    gc.disable()
    try:
        with memory.room(40 << 20):
            for _ in range(37):
                seen.add(tuner.step(classifier(model), batch).slices)
                leaked = [torch.empty(1 << 20, dtype=torch.uint8)]
                (leaked if is_cyclic else kept).append(leaked)
    finally:
        gc.enable()
    assert tuner.state_dict()["jobs"]["train"]["faults"] > 0
    assert (seen == {(256,)}) == is_cyclic
    assert len(logged(caplog, "is rising")) == (not is_cyclic)
