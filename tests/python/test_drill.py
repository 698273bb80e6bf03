import copy
import dataclasses
import itertools
import random

import batchfit
import pytest
import torch
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    make_batch,
    mlp,
    plain_step,
    random_bits,
    sgd,
    tuner_for,
)
from torch import nn

seen_globally = 0


@dataclasses.dataclass(slots=True)
class Tally:
    loss: object = 0


class Careless(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.tally, self.table = 0, Tally(), None

    def forward(self, rows):
        global seen_globally
        seen_globally += len(rows)
        self.calls += 1
        self.tally.loss += 1
        if self.table is None:
            self.table = torch.ones(1)
        return rows * self.table


def test_a_careful_program_passes_and_is_left_as_it_was():
    model, batch = mlp(nn.BatchNorm1d(16), nn.Dropout(0.5)), make_batch(8)
    nn.utils.spectral_norm(model[0])
    tuner = tuner_for(model)
    tuner.backward(classifier(model), batch)
    before = as_bits([model, [p.grad for p in model.parameters()]]), random_bits()
    report = tuner.drill(lambda b: classifier(model)(b) * random.random(), batch)
    assert (report.passed, str(report)) == (True, "a fault leaves no trace")
    assert (as_bits([model, [p.grad for p in model.parameters()]]), random_bits()) == before


def test_state_that_is_not_rolled_back_is_named():
    model, history, noise = mlp(Careless()), [], torch.Generator()
    counter, tally = itertools.count(), Tally()

    def loss_fn(batch):
        history.append(next(counter))
        tally.loss += model[0](batch[0]).mean()
        return classifier(model)(batch) * torch.rand((), generator=noise)

    report = tuner_for(model).drill(loss_fn, make_batch(8))
    expected = {"model.1.tally.loss", "seen_globally", "history", "counter", "noise"}
    assert set(report.traces) == expected | {"tally.loss"}
    assert not report.same_gradient
    assert "model.1.tally.loss" in str(report)


def test_tracking_or_undoing_it_passes():
    model, history, noise, total = mlp(), [], torch.Generator(), {"samples": 0}

    def loss_fn(batch):
        history.append(1)
        total["samples"] += len(batch[0])
        return classifier(model)(batch) * torch.rand((), generator=noise)

    tuner = tuner_for(model, track=[noise, total], on_roll_back=history.clear)
    assert tuner.drill(loss_fn, make_batch(8)).passed


def test_state_that_cannot_be_seen_shows_in_the_gradient():
    model, factors = mlp(), itertools.cycle([1, 2])
    report = tuner_for(model).drill(lambda b: classifier(model)(b) * next(factors), make_batch(8))
    assert (report.traces, report.passed) == ((), False)


def test_a_batch_that_does_not_fit_is_drilled_in_a_slice(memory):
    model, batch = mlp(width=512), make_batch(1024)
    with memory.room(2 << 20):
        assert tuner_for(model).drill(classifier(model), batch).passed


def test_the_environment_drills_every_kind_of_call_and_the_result_stands(monkeypatch):
    monkeypatch.setenv("BATCHFIT_DRILL", "1")
    model = mlp()
    plain, tuner = copy.deepcopy(model), tuner_for(model)
    for _ in range(3):
        batch = make_batch(12)
        assert tuner.step(classifier(model), batch).attempts > 1
        assert tuner.backward(classifier(model), batch).attempts > 1
        assert tuner.update().attempts > 1
        tuner.step_coupled(lambda b: model(b[0]), lambda e, _: (e @ e.T).mean(), batch)
        for _ in range(2):
            plain_step(sgd(plain), classifier(plain), batch)
        plain_step(sgd(plain), lambda b: (plain(b[0]) @ plain(b[0]).T).mean(), batch)
        torch.testing.assert_close(tuner.map(lambda b: model(b[0]), batch), plain(batch[0]))
    assert_same_weights(model, plain)


def test_the_drill_shows_a_function_that_edits_its_batch():
    model = mlp()
    with pytest.raises(batchfit.BatchError, match="in place"):
        tuner_for(model, drill=1).step(lambda b: model(b[0].mul_(2)).mean(), make_batch(4))
