"""State that forward changes: where slices leave it, and what a rollback restores."""

import copy

import batchfit
import pytest
import torch
import torchmetrics
from exactness_support import assert_sliced_exactly, square
from programs import ADDITIVE_LAYERS, OTHER_LAYERS, WIDTH
from support import as_bits, classifier, limited, logged, make_batch, mlp, out_of_memory, tuner_for
from torch import nn

KEEPERS = ("spectral norm", "instance norm", "warm-up", "sample counter", "moving centre")


def around(layer):
    return nn.Sequential(nn.Linear(6, WIDTH), layer, nn.Linear(WIDTH, 3)).double()


def sequences():
    return torch.randn(16, 4, 6).double()


@pytest.mark.parametrize("name", KEEPERS)
def test_buffers_end_where_the_plain_loop_leaves_them(name):
    assert_sliced_exactly(around(ADDITIVE_LAYERS[name]()), square, sequences())


def test_the_older_spectral_norm_does_too():
    model = around(nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)))
    model[1].weight = model[1].weight.detach()
    assert_sliced_exactly(model, square, sequences())


def test_a_counter_in_a_plain_attribute_counts_steps():
    model = around(ADDITIVE_LAYERS["attribute"]())
    assert_sliced_exactly(model, square, sequences())
    assert model[1].count == 3


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.randn(4, WIDTH))
        self.register_buffer("sizes", torch.ones(4))
        self.register_buffer("sums", self.codes.clone())

    def forward(self, x):
        rows = x.detach().flatten(0, 1)
        picks = nn.functional.one_hot(torch.cdist(rows, self.codes).argmin(1), 4).to(x)
        nearest = (picks @ self.codes).view_as(x)
        self.sizes.lerp_(picks.sum(0), 0.1)
        self.sums.lerp_(picks.T @ rows, 0.1)
        self.codes.copy_(self.sums / self.sizes[:, None])
        return x + (nearest - x).detach()


def test_a_codebook_ends_where_the_plain_loop_leaves_it():
    assert_sliced_exactly(around(Codebook()), square, sequences())


def test_a_queue_is_named(caplog):
    model = around(OTHER_LAYERS["queue"]())
    result = tuner_for(model).step(limited(lambda x: square(model, x), 5, len), sequences())
    assert result.exact is False
    assert logged(caplog, "model.1.queue")


@pytest.mark.parametrize("dtype", [torch.float64, torch.bool])
def test_a_running_maximum_is_right_or_reported(dtype):
    def loss(model, inputs):
        model.peak.copy_(torch.maximum(model.peak, inputs.amax(0).sub(1).relu().to(dtype)))
        return square(model, inputs)

    model = mlp()
    model.register_buffer("peak", torch.zeros(6, dtype=dtype))
    tuner, results = tuner_for(model), []
    for step in range(12):
        plain, inputs = copy.deepcopy(model), torch.randn(16, 6).double() * (1 + step) / 4
        results.append(tuner.step(limited(lambda x: loss(model, x), 5, len), inputs).exact)
        loss(plain, inputs)
        assert not results[-1] or torch.equal(model.peak, plain.peak)
    assert results.count(True) > 3


def test_an_attribute_that_slices_leave_otherwise_is_named(caplog):
    def loss(inputs):
        model.latest = model(inputs).detach()
        return square(model, inputs)

    model = mlp()
    assert tuner_for(model).step(limited(loss, 5, len), torch.randn(16, 6).double()).exact
    assert logged(caplog, "another value in model.latest")


def failing_once(function):
    faults = [out_of_memory()]

    def wrapped(batch):
        loss = function(batch)
        if faults:
            raise faults.pop()
        return loss

    return wrapped


def test_a_rollback_restores_the_mode():
    model, modes, faults = mlp(nn.Dropout(0.5)), [], [out_of_memory()]

    def loss(batch):
        modes.append(model[1].training)
        model.eval()
        if faults:
            raise faults.pop()
        model.train()
        return classifier(model)(batch)

    tuner_for(model).step(loss, make_batch(16))
    assert len(modes) > 1
    assert all(modes)


@pytest.mark.parametrize("is_tracked", [True, False])
def test_a_metric_counts_each_sample_once(is_tracked):
    model, batch, metric = mlp(), make_batch(16), torchmetrics.SumMetric()
    models = [model] if is_tracked else [model, metric]
    tuner = batchfit.Tuner(models, track=[metric] * is_tracked)

    def loss(rows):
        metric.update(rows[1])
        return classifier(model)(rows)

    for _ in range(5):
        assert tuner.backward(limited(loss, 5), batch).exact is True
    assert metric.compute() == 5 * batch[1].sum()


def test_the_gradients_of_a_tracked_module_are_the_plain_loops():
    model, head, inputs = mlp(), nn.Linear(3, 2).double(), torch.randn(16, 6).double()
    plain = copy.deepcopy(nn.Sequential(model, head))
    calls = []

    def loss(rows):
        calls.append(len(rows))
        if len(rows) > 8 or calls.count(8) == 4:
            calls.append(8)
            raise out_of_memory()
        return square(head, model(rows))

    tuner_for(model, track=[head]).step(loss, inputs)
    square(plain, inputs).backward()
    torch.testing.assert_close(head.weight.grad, plain[1].weight.grad)


class Lookahead(torch.optim.Optimizer):
    def __init__(self, inner, failing_call):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.updates = inner, 0
        self.calls = iter(range(99))
        self.is_failing = lambda: next(self.calls) == failing_call

    def step(self):
        self.updates += 1
        self.inner.step()
        if self.is_failing():
            raise out_of_memory()


def test_a_rollback_restores_an_optimizer_within_another():
    def run(failing_call):
        torch.manual_seed(0)
        model, batch = mlp(), make_batch(16)
        optimizer = Lookahead(torch.optim.Adam(model.parameters()), failing_call)
        tuner = batchfit.Tuner(model, optimizer, update_guard="snapshot")
        for _ in range(3):
            tuner.step(classifier(model), batch)
        return as_bits([model, optimizer.inner]), optimizer.updates

    assert run(0) == run(1) == run(None)


def test_what_a_rollback_cannot_restore_is_named(caplog):
    model = mlp()
    model.bank = torch.zeros(1 << 17)

    def loss(batch):
        model.bank.add_(1)
        return classifier(model)(batch) * model.bank[0]

    tuner = tuner_for(model)
    assert tuner.step(failing_once(loss), make_batch(16)).exact is False
    assert logged(caplog, "model.bank")
    before = float(model.bank[0])
    assert tuner.step(failing_once(loss), make_batch(16)).exact is True
    assert model.bank[0] == before + 1


def test_hooks_that_a_first_forward_sets_up_are_added_once():
    model = mlp()
    model.is_hooked = False

    def loss(batch):
        if not model.is_hooked:
            model[0].register_forward_hook(lambda _module, _inputs, out: 2 * out)
            model.is_hooked = True
        return classifier(model)(batch)

    tuner_for(model).step(limited(loss, 5), make_batch(16))
    assert len(model[0]._forward_hooks) == 1
