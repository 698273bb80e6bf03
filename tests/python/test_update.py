"""The update's guard, and Ctrl-C."""

import copy
import signal
import time
from contextlib import suppress
from functools import partial

import batchfit
import pytest
import torch
from batchfit._rollback import snapshot
from support import (
    CountingWaits,
    as_bits,
    classifier,
    limited,
    logged,
    make_batch,
    mlp,
    out_of_memory,
    plain_step,
    plain_twin,
    tuner_for,
)
from torch import nn


def fail_in_update(optimizer, error):
    def fail(*_):
        raise error

    return optimizer.register_step_post_hook(fail)


def test_an_unguarded_fault_is_torn_and_saves_no_checkpoint():
    model = mlp()
    tuner = tuner_for(model, update_guard="none", on_give_up=pytest.fail)
    fail_in_update(tuner.optimizer, out_of_memory())
    with pytest.raises(batchfit.TornUpdate, match="reload a checkpoint") as raised:
        tuner.step(classifier(model), make_batch(4))
    assert isinstance(raised.value.__cause__, torch.OutOfMemoryError)


def test_a_guarded_error_is_undone_and_comes_back_unchanged():
    model, error = mlp(), KeyError("mine")
    tuner = batchfit.Tuner(model, torch.optim.Adam(model.parameters()))
    before = as_bits([model, tuner.optimizer])
    fail_in_update(tuner.optimizer, error)
    with pytest.raises(KeyError) as raised:
        tuner.step(classifier(model), make_batch(4))
    assert raised.value is error
    assert as_bits([model, tuner.optimizer]) == before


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


def deep_adam(foreach):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(64, 64) for _ in range(16)))
    return model, torch.optim.Adam(model.parameters(), foreach=foreach), torch.randn(2, 64)


def test_under_a_real_cap_auto_falls_back_on_single_tensors_and_never_tears(memory):
    plain, plain_optimizer, batch = deep_adam(foreach=False)
    need = memory.need(
        lambda: [
            plain_step(plain_optimizer, lambda x: plain(x).sum(), batch).item() for _ in range(6)
        ]
    )
    model, optimizer, batch = deep_adam(foreach=True)
    tuner = batchfit.Tuner(model, optimizer, max_wait_seconds=0)
    with memory.room(need * 2):
        attempts = [tuner.step(lambda x: model(x).sum(), batch).attempts for _ in range(2)]
    with memory.room(need * 0.45):
        attempts += [tuner.step(lambda x: model(x).sum(), batch).attempts for _ in range(4)]
    assert attempts == [1, 1, 3, 1, 1, 1]
    assert optimizer.param_groups[0]["foreach"] is True
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_an_update_that_never_fits_gives_up_without_shrinking(memory):
    model, optimizer, batch = deep_adam(foreach=False)
    before = as_bits([model, optimizer])
    with (
        pytest.raises(batchfit.GaveUp, match=r"down to slice 2 .*the update needs more memory"),
        memory.room(400_000),
    ):
        tuner = batchfit.Tuner(model, optimizer, max_wait_seconds=0, remedies="none")
        tuner.step(lambda x: model(x).sum(), batch)
    assert as_bits([model, optimizer]) == before


@pytest.fixture
def _full_host(monkeypatch):
    monkeypatch.setattr(snapshot, "_CHECKED_FROM_BYTES", 0)
    monkeypatch.setattr(snapshot, "host_room_bytes", lambda: 0)


@pytest.mark.usefixtures("_full_host")
def test_safeguards_that_find_no_host_memory_are_dropped_with_one_warning_each(caplog):
    model = mlp(nn.BatchNorm1d(16))
    tuner = tuner_for(model, update_guard="snapshot")
    for _ in range(3):
        assert tuner.step(classifier(model), make_batch(4)).updated
    assert len(logged(caplog, "to guard the update")) == len(logged(caplog, "to save buffers")) == 1


@pytest.mark.usefixtures("_full_host")
def test_gradients_that_could_not_be_saved_are_never_retried_on():
    model = mlp()
    tuner = tuner_for(model)
    tuner.backward(classifier(model), make_batch(4))
    with pytest.raises(batchfit.Error, match="could not be saved"):
        tuner.backward(limited(classifier(model), 2), make_batch(4))
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("place", ["slice", "wait", "guarded update"])
def test_ctrl_c_rolls_back_and_is_raised(place, monkeypatch):
    model, batch, calls = mlp(nn.BatchNorm1d(16)), make_batch(8), []
    tuner = tuner_for(model, max_wait_seconds=300, max_slice=4, on_give_up=pytest.fail)
    before = as_bits(model)

    def press(*_):
        signal.raise_signal(signal.SIGINT)

    def loss_fn(part):
        calls.append(part)
        if place == "slice" and len(calls) == 2:
            press()
        return limited(classifier(model), 0 if place == "wait" else 4)(part)

    monkeypatch.setattr(time, "sleep", press)
    hook = tuner.optimizer.register_step_post_hook(press)
    with pytest.raises(KeyboardInterrupt):
        tuner.step(loss_fn, batch)
    assert as_bits(model) == before
    assert all(p.grad is None for p in model.parameters())
    hook.remove()
    assert tuner.step(classifier(model), batch).updated


def test_ctrl_c_in_an_unguarded_update_lets_it_finish():
    model, batch = mlp(), make_batch(8)
    expected = plain_twin(model, classifier, batch)
    tuner = tuner_for(model, update_guard="none")
    tuner.optimizer.register_step_pre_hook(lambda *_: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        tuner.step(classifier(model), batch)
    assert as_bits(model) == as_bits(expected)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_gradient_from_before_update_is_applied_once():
    model, unused = mlp(), nn.Linear(1, 1)
    expected = unused.bias.detach() - 1
    optimizer = torch.optim.SGD([*model.parameters(), unused.bias], lr=1)
    hook = fail_in_update(optimizer, out_of_memory())
    tuner = batchfit.Tuner(
        model,
        optimizer,
        on_roll_back=hook.remove,
        before_update=lambda: setattr(unused.bias, "grad", torch.ones(1)),
    )
    assert tuner.step(classifier(model), make_batch(4)).attempts == 2
    assert unused.bias == expected


def scaled_run(tunes, fused):
    """The third step overflows. Gives the waits for a value in each step, and how it ends."""
    torch.manual_seed(0)
    model, batch = mlp(dtype=torch.float32), make_batch(8, torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler, waits, results = torch.amp.GradScaler("cpu"), [], []
    tuner = batchfit.Tuner(model, optimizer, scaler=scaler)
    for factor in (1, 1, torch.inf, 1):
        with CountingWaits() as counting:
            if tunes:
                results.append(tuner.step(lambda b, f=factor: classifier(model)(b) * f, batch))
            else:
                scaler.scale(classifier(model)(batch) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        waits.append(counting.waits)
    told = [result.updated for result in results], tuner.state_dict()["overflows"]
    return waits[1:], as_bits([model, optimizer, scaler]), told


@pytest.mark.parametrize("fused", [False, True])
def test_a_loss_scaler_waits_for_the_device_no_more_than_in_the_plain_loop(fused):
    *found, told = scaled_run(True, fused)
    *expected, _ = scaled_run(False, fused)
    assert found == expected and (sum(found[0]) == 0) == fused
    assert told == ([True, True, False, True], 1)


def test_the_need_of_an_update_that_grows_is_reserved_in_advance(memory):
    """RAdam's sixth step takes five temporaries, and its first two."""
    steps = []
    for copies in range(3, 12):
        model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2)))
        optimizer = torch.optim.RAdam(model.parameters())
        tuner = batchfit.Tuner(model, optimizer, max_wait_seconds=0, remedies="none")
        step = partial(tuner.step, lambda x, net=model: net(x).sum(), torch.ones(1, 256))
        for _ in range(5):
            step()
        with suppress(batchfit.GaveUp), memory.room(model[0].weight.nbytes * (copies + 0.2)):
            step()
        steps.append({int(state["step"]) for state in optimizer.state.values()})
    assert steps == [{5}] * 4 + [{6}] * 5


def test_experts_that_were_first_updated_apart_are_reserved_for_together(memory):
    experts = nn.ModuleList(nn.Linear(256, 256, bias=False) for _ in range(8))
    optimizer = torch.optim.Adam(experts.parameters(), foreach=True)
    tuner = batchfit.Tuner(experts, optimizer, max_wait_seconds=0)
    for expert in experts:
        tuner.step(lambda x, net=expert: net(x).sum(), torch.ones(1, 256))
    with memory.room(experts[0].weight.nbytes * 13):
        result = tuner.step(lambda x: sum(net(x).sum() for net in experts), torch.ones(1, 256))
    assert result.remedies == ("single_tensor_update",)
    assert {int(state["step"]) for state in optimizer.state.values()} == {2}


def orthogonalise(grad):
    gram = grad @ grad.T
    return grad + (gram + gram @ gram) @ grad


class Compiled(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self._direction = torch.jit.trace(orthogonalise, torch.ones(2, 2))

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(self._direction(weight.grad), alpha=1e-9)


def turn_on_decay(optimizer):
    optimizer.param_groups[0]["weight_decay"] = 0.1


@pytest.mark.filterwarnings("ignore:.*jit:DeprecationWarning")
@pytest.mark.parametrize(
    ("kind", "is_sparse", "change"),
    [
        (Compiled, False, repr),
        (torch.optim.SGD, False, turn_on_decay),
        (torch.optim.SparseAdam, True, repr),
    ],
)
def test_an_update_that_needs_more_than_was_seen_does_not_tear(memory, kind, is_sparse, change):
    endings = set()
    for halves in range(2, 24):
        model = nn.Embedding(256, 256, sparse=is_sparse)
        tuner = batchfit.Tuner(model, kind(model.parameters()), max_wait_seconds=0, remedies="none")
        step = partial(tuner.step, lambda rows, net=model: net(rows).sum())
        step(torch.arange(8)[None])
        change(tuner.optimizer)
        try:
            with memory.room(model.weight.nbytes * (halves + 0.3) / 2):
                endings.add(step(torch.arange(256 if is_sparse else 8)[None]).updated)
        except batchfit.GaveUp:
            endings.add(False)
    assert endings == {False, True}


def test_only_a_small_snapshot_is_pinned(monkeypatch):
    asked, allocate = [], snapshot.allocate_like
    monkeypatch.setattr(
        snapshot, "allocate_like", lambda t, pin: (asked.append(pin), allocate(t))[1]
    )
    for mib in (1, 129):
        snapshot.TensorSnapshot().save([torch.empty(mib << 20, dtype=torch.uint8)])
    assert asked == [True, False]
