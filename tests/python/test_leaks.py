"""Memory that stays held after a fault: by batchfit, by the graph or by the program."""

import gc

import pytest
import torch
from support import (
    classifier,
    logged,
    make_batch,
    mlp,
    tuner_for,
)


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

    tuner = tuner_for(model, on_roll_back=note_held, exact="off")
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
