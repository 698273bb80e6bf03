"""Real allocation failures, one at every allocation of a step, against the plain loop."""

import itertools
import random
from functools import partial

import batchfit
import numpy as np
import pytest
import torch
from support import as_bits, classifier, make_batch, mlp, plain_step, random_bits, seed_all
from torch import nn

OPTIMIZERS = {
    "adam": lambda p: torch.optim.Adam(p, lr=0.01),
    "adamw_foreach": lambda p: torch.optim.AdamW(p, lr=0.01, foreach=True),
    "nesterov_foreach": lambda p: torch.optim.SGD(
        p, lr=0.01, momentum=0.9, nesterov=True, weight_decay=0.01, foreach=True
    ),
}


class Restless(nn.Module):
    """Draws from every generator, and changes its buffers in every way."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rebound", torch.zeros(()))
        self.register_buffer("edited", torch.zeros(2))
        self.register_buffer("late", None)
        self.register_buffer("expanded", torch.ones(1).expand(4), persistent=False)

    def forward(self, x):
        self.rebound = self.rebound + x.detach().mean()
        self.edited.data.add_(1)
        self.late = torch.ones(()) if self.late is None else self.late + 1
        return x * (1 + 0.01 * (random.random() + np.random.randn()))


class Run:
    def __init__(self, optimizer, steps_before=0, scaled=False, **options):
        seed_all()
        self.model = mlp(nn.BatchNorm1d(16), nn.Dropout(0.2), Restless(), dtype=torch.float32)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=1, enabled=scaled)
        self.batch = make_batch(8, torch.float32)
        self.tuner = batchfit.Tuner(
            self.model,
            self.optimizer,
            scaler=self.scaler if scaled else None,
            max_grad_norm=0.5,
            max_wait_seconds=0,
            **options,
        )
        for _ in range(steps_before):
            self.step()

    def step(self):
        return self.tuner.step(classifier(self.model), self.batch)

    def plain_step(self, slices):
        norm = self.model[1]
        counted = int(norm.num_batches_tracked)
        norm.momentum = 0.1 if len(slices) == 1 else 1 - 0.9 ** (1 / len(slices))
        for part in zip(*(tensor.split(slices) for tensor in self.batch), strict=True):
            self.scaler.scale(classifier(self.model)(part) * (len(part[0]) / 8)).backward()
        norm.num_batches_tracked.fill_(counted + 1)
        self.scaler.unscale_(self.optimizer)
        nn.utils.clip_grad_norm_(self.model.parameters(), 0.5)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()

    def state(self):
        gradients = [p.grad for p in self.model.parameters()]
        return as_bits([self.model, self.optimizer, self.scaler, gradients]), random_bits()


def sweep(memory, optimizer, steps_before, scaled=False, **options):
    """Gives the number of allocations, and how many of their failures tore the update."""
    expected, torn = {}, 0
    for nth in itertools.count(1):
        run = Run(optimizer, steps_before, scaled, **options)
        refusals = memory.refusals
        try:
            with memory.failing(nth):
                slices = run.step().slices
        except batchfit.TornUpdate:
            torn += 1
            continue
        state = run.state()
        if slices not in expected:
            plain = Run(optimizer, 0, scaled)
            for _ in range(steps_before):
                plain.plain_step((4, 4) if options.get("max_slice") else (8,))
            plain.plain_step(slices)
            expected[slices] = plain.state()
        assert state == expected[slices], f"allocation {nth}"
        if memory.refusals == refusals:
            return nth - 1, torn
    raise AssertionError


@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_failed_attempts_leave_no_trace(memory, optimizer, steps_before):
    allocations, torn = sweep(memory, optimizer, steps_before, update_guard="snapshot")
    assert allocations > 50
    assert torn == 0


@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.slow
def test_failed_attempts_leave_no_trace_in_later_slices_or_the_scaler(memory, steps_before):
    _, torn = sweep(memory, "adam", steps_before, scaled=True, update_guard="snapshot", max_slice=4)
    assert torn == 0


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.slow
def test_with_auto_the_first_step_is_exact_and_later_ones_exact_or_torn(memory, optimizer):
    assert sweep(memory, optimizer, 0)[1] == 0
    allocations, torn = sweep(memory, optimizer, 2)
    assert 0 < torn < allocations


def test_pending_gradients_survive_each_failure(memory):
    def run_with(nth):
        run = Run("nesterov_foreach", 1, scaled=True, update_guard="snapshot", min_slice=8)
        backward = partial(run.tuner.backward, classifier(run.model), run.batch)
        refusals = memory.refusals
        with memory.failing(nth):
            for call in (backward, backward, run.tuner.update):
                try:
                    call()
                except batchfit.GaveUp:
                    call()
        return run.state(), memory.refusals > refusals

    expected, _ = run_with(10**9)
    for nth in itertools.count(1):
        state, struck = run_with(nth)
        assert state == expected, f"allocation {nth}"
        if not struck:
            break
    assert nth > 100


@pytest.mark.parametrize("guard", ["auto", "snapshot", "none"])
@pytest.mark.parametrize("samples", [2, 4096])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_without_a_fault_it_is_the_plain_loop_and_fits_where_that_does(
    memory, optimizer, samples, guard
):
    def build():
        seed_all()
        model = mlp(nn.BatchNorm1d(64), nn.Dropout(0.2), width=64)
        return model, OPTIMIZERS[optimizer](model.parameters()), make_batch(samples)

    plain, plain_optimizer, batch = build()
    need = memory.need(
        lambda: [plain_step(plain_optimizer, classifier(plain), batch).item() for _ in range(4)]
    )
    expected = as_bits([plain, plain_optimizer]), random_bits()

    model, own_optimizer, batch = build()
    tuner = batchfit.Tuner(model, own_optimizer, update_guard=guard, max_wait_seconds=0)
    with memory.room(need):
        attempts = [tuner.step(classifier(model), batch).attempts for _ in range(4)]
    assert attempts == [1] * 4
    assert (as_bits([model, own_optimizer]), random_bits()) == expected


def test_what_is_tracked_is_restored():
    def train(failures):
        seed_all()
        model, teacher = mlp(), mlp()
        count, history, array = torch.zeros(()), {"seen": []}, np.zeros(2)
        generators = [
            torch.Generator(),
            random.Random(1),
            np.random.default_rng(1),
            np.random.RandomState(1),
        ]
        tuner = batchfit.Tuner(
            model,
            None,
            track=[teacher, count, history, array, *generators],
            min_slice=4,
            max_wait_seconds=1,
        )

        def loss_fn(batch):
            count.add_(1)
            array[0] += 1
            teacher[0].weight.data.mul_(0.5)
            history["seen"].append(
                [torch.rand(1, generator=generators[0]), *(g.random() for g in generators[1:])]
            )
            if next(failures, False):
                raise MemoryError
            return classifier(model)(batch)

        return tuner.step(loss_fn, make_batch(4)).attempts, as_bits(
            [teacher, count, history, array]
        )

    assert train(iter([True, True])) == (3, train(iter([]))[1])


def test_numpys_spare_normal_is_restored():
    model = mlp()
    tuner = batchfit.Tuner(model)
    np.random.seed(0)
    expected = list(np.random.randn(6))
    np.random.seed(0)
    drawn = []

    def loss_fn(batch):
        drawn.append(np.random.randn())
        if len(drawn) % 2:
            raise KeyError
        return classifier(model)(batch)

    for _ in range(6):
        with pytest.raises(KeyError):
            tuner.step(loss_fn, make_batch(2))
        tuner.step(loss_fn, make_batch(2))
    assert drawn[::2] == drawn[1::2] == expected
