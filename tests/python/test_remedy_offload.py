"""Offloaded activations come back bit for bit, by way of a file or of an accelerator's ring."""

import os
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch
from batchfit._devices import transfer
from batchfit._remedies import host_memory, stores
from remedy_support import (
    FULL,
    Residual,
    Stack,
    Stepper,
    assert_fails,
    assert_plain,
    file_size_limit,
    language_loss,
    llama,
    momentum_sgd,
    open_file_bytes,
    square_loss,
    step_need,
)
from torch import nn
from torch.autograd.graph import disable_saved_tensors_hooks, saved_tensors_hooks

ALL = {"offload": FULL}
SLOT_BYTES = 1000


class LateLane(transfer.Lane):
    """Stands in for a side stream. It makes each copy as late as a device may."""

    def __init__(self):
        self.queued = []

    def start_copy(self, target, source):
        self.queued.append(entry := (target, source))
        assert len(self.queued) <= transfer.SLOTS and len(source) <= SLOT_BYTES

        def wait():
            while any(each is entry for each in self.queued):
                torch.Tensor.copy_(*self.queued.pop(0))

        return wait

    @contextmanager
    def after(self, mark):
        yield
        while self.queued:
            torch.Tensor.copy_(*self.queued.pop(0))


@pytest.fixture
def staged(monkeypatch):
    """CPU tensors take an accelerator's way."""
    monkeypatch.setattr(stores, "needs_staging", lambda device: True)
    monkeypatch.setattr(stores, "IN_FLIGHT_BYTES", 20_000)
    monkeypatch.setattr(transfer, "SLOT_BYTES", SLOT_BYTES)
    monkeypatch.setattr(transfer, "lane_for", lambda device: LateLane())


@pytest.fixture(params=["file", "staged"])
def either_way(request):
    if request.param == "staged":
        request.getfixturevalue("staged")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


def rows(count=64):
    return torch.randn(count, 16)


class Views(Residual):
    def forward(self, x):
        left, right = self.up(x).chunk(2, dim=1)
        wide = left.t()[:, 1:] @ right[1:] @ x[:1].expand(16, 16)
        turned = torch.complex(left, right).conj() * torch.complex(right, x)
        return x @ wide.tanh() + turned.real.tanh()


class Recurrent(nn.Module):
    """Its cells write to parts of one storage after other parts have been saved."""

    def __init__(self):
        super().__init__()
        self.cells = nn.ModuleList([nn.GRU(16, 16), nn.LSTM(16, 16)])

    def forward(self, x):
        x = x.view(2, -1, 16)
        for cell in self.cells:
            x = cell(x)[0]
        return x


MODELS = {
    "layers": lambda: Stack(lambda: Residual(nn.BatchNorm1d(32), nn.RReLU(), nn.Dropout())),
    "views": lambda: Stack(Views),
    "recurrent": Recurrent,
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("level", [3, FULL])
def test_models_give_the_plain_bits(name, level, either_way):
    assert_plain(MODELS[name], rows(), {"offload": level})


def test_llama_gives_the_plain_bits(either_way):
    assert_plain(llama, torch.randint(48, (2, 24)), ALL, make_loss=language_loss)


def test_a_graph_can_be_run_through_twice(either_way):
    def make_loss(model):
        def loss_fn(batch):
            loss = model(batch).square().mean()
            loss.backward(retain_graph=True)
            return loss

        return loss_fn

    assert_plain(Stack, rows(), ALL, make_loss=make_loss)


def test_each_level_needs_less_memory_and_nothing_stays(memory, folder):
    model, batch = Stack(lambda: Residual(nn.GELU(), nn.Dropout()), count=8), rows(512)
    live = memory.live_bytes
    needs = [step_need(memory, model, batch, {"offload": level}) for level in range(9)]
    assert needs == sorted(set(needs), reverse=True)
    assert needs[4] < 0.6 * needs[0] and needs[8] < 0.2 * needs[0]
    assert memory.live_bytes == live
    assert not open_file_bytes(folder)


def test_copies_in_flight_are_bounded(memory, staged):
    model, batch = Stack(lambda: Residual(nn.GELU(), nn.Dropout()), count=16), rows(64)
    model.requires_grad_(False).first.requires_grad_(True)
    assert step_need(memory, model, batch, ALL) < 0.3 * step_need(memory, model, batch, {})


def test_backward_fetches_ahead_in_reverse_order_and_each_storage_once(staged, monkeypatch):
    events, to_device = [], transfer.Transfer.to_device

    def fetch(self, target, host):
        events.append(("fetch", len(host) // 4 - 2000))
        return to_device(self, target, host)

    def loss_fn(batch):
        x = model(batch).sum().expand(2005)
        for index in range(5, -1, -1):
            x = x[: 2000 + index].clone()
            x.register_hook(lambda _, index=index: events.append(("used", index)))
            x = x * x
        return x.mean().square().square()

    monkeypatch.setattr(transfer.Transfer, "to_device", fetch)
    model = nn.Linear(16, 1)
    Stepper(model, momentum_sgd(model), **ALL).step(loss_fn, rows(1))
    assert [index for what, index in events if what == "fetch"] == list(range(6))
    assert events.index(("fetch", 3)) < events.index(("used", 0)) < events.index(("fetch", 4))


def test_only_activations_are_written_and_each_storage_once(folder):
    model, written = nn.Linear(64, 64), []

    def loss_fn(batch):
        left, right = (batch.sin() * model.weight.t()[0] + model(batch)).chunk(2)
        loss = (left * right * 2).sum() + (left * left).sum()
        del left, right
        loss = loss.square().square()
        written.extend(open_file_bytes(folder))
        assert not os.listdir(folder)
        return loss

    batch = torch.randn(64, 64)
    Stepper(model, momentum_sgd(model), **ALL).step(loss_fn, batch)
    # The sine, and the sum that was cut in two.
    assert written == [2 * batch.nbytes]


@pytest.mark.parametrize("count", [1, 64], ids=["kept", "offloaded"])
def test_an_edit_of_a_saved_tensor_is_still_an_error(count):
    model = nn.Linear(16, 16)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        Stepper(model, momentum_sgd(model), **ALL).step(
            lambda batch: model(batch).exp().add_(1).sum().square().square(), rows(count)
        )


@pytest.mark.parametrize("place", ["around the step", "in the function"])
def test_the_users_own_hooks_still_see_every_tensor(place):
    hooks = saved_tensors_hooks(lambda t: t.detach().bfloat16(), lambda t: t.float())

    def make_loss(model):
        def loss_fn(batch):
            with hooks:
                x = model.first(batch).tanh()
            return model(x).square().mean()

        return loss_fn

    if place == "in the function":
        assert_plain(Stack, rows(), ALL, make_loss=make_loss)
    else:
        with hooks:
            assert_plain(Stack, rows(), ALL)


@pytest.mark.parametrize("name", ["offload", "recompute"])
def test_a_program_that_has_disabled_hooks(name):
    model = Stack()
    with disable_saved_tensors_hooks("not here"):
        assert_fails(name, "disabled", model, square_loss(model), rows(), {name: FULL})


def test_a_function_that_allows_no_hooks():
    model = Stack()
    loss_fn = lambda batch: torch.func.grad(square_loss(model))(batch).sum()  # noqa: E731
    assert_fails("offload", "allows no saved-tensor hooks", model, loss_fn, rows(), ALL)


def test_a_full_disk():
    model = Stack()
    with file_size_limit(10_000):
        assert_fails("offload", "File too large", model, square_loss(model), rows(), ALL)


def test_a_missing_folder(monkeypatch, tmp_path):
    model = Stack()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    assert_fails("offload", "No such file.*missing", model, square_loss(model), rows(), ALL)


def test_a_full_host(staged, monkeypatch):
    monkeypatch.setattr(host_memory, "host_room_bytes", lambda: 5 << 20)
    model = Stack()
    assert_fails("offload", "host has 5 MiB left", model, square_loss(model), rows(), ALL)


KILLED = """
import os, signal, torch
from remedy_support import FULL, Stack, Stepper, open_file_bytes
def loss_fn(batch):
    loss = model(batch).sum()
    print(len(open_file_bytes(os.environ["TMPDIR"])), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
model = Stack()
stepper = Stepper(model, torch.optim.Adam(model.parameters()), offload=FULL, offload_optimizer=FULL)
stepper.step(loss_fn, torch.randn(64, 16))
"""


def test_a_killed_run_leaves_no_file(folder):
    here = os.path.dirname(__file__)
    done = subprocess.run([sys.executable, "-c", KILLED], cwd=here, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (-signal.SIGKILL, "2\n"), done.stderr
    assert not [path for path in folder.rglob("*") if path.is_file()]
