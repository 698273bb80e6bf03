"""The remedies on a GPU: the plain loop's bits, in less of the device's memory."""

import copy

import batchfit
import pytest
import torch
from batchfit._devices import transfer
from remedy_support import FULL, Residual, Stack, Stepper, assert_plain, square_loss
from support import as_bits, gpu_room, plain_step, sgd
from torch import nn

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

DEVICE = "cuda"
MIB = 1 << 20
REMEDIES = {
    "recompute": {"recompute": FULL},
    "offload": {"offload": FULL},
    "offload_optimizer": {"offload_optimizer": FULL},
    "single_tensor_update": {"single_tensor_update": FULL},
    "a part of each": {"recompute": 2, "offload": 4, "offload_optimizer": 4},
}


def noisy_model():
    return Stack(lambda: Residual(nn.BatchNorm1d(32), nn.Dropout())).to(DEVICE)


def adamw(model, **settings):
    return torch.optim.AdamW(model.parameters(), **{"foreach": True, **settings})


def rows(count=512):
    return torch.randn(count, 16, device=DEVICE)


def peak_bytes(work):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


def assert_equal_weights(model, plain):
    assert all(map(torch.equal, model.parameters(), plain.parameters()))


@pytest.mark.parametrize("name", REMEDIES)
@pytest.mark.parametrize("is_autocast", [False, True])
def test_each_remedy_gives_the_plain_bits(name, is_autocast, monkeypatch):
    # So that each activation goes round the ring several times.
    monkeypatch.setattr(transfer, "SLOT_BYTES", 3000)
    random_states = []

    def make_loss(model):
        def loss_fn(batch):
            random_states.append(as_bits(torch.cuda.get_rng_state()))
            with torch.autocast(DEVICE, torch.bfloat16, enabled=is_autocast):
                return square_loss(model)(batch)

        return loss_fn

    assert_plain(noisy_model, rows(), REMEDIES[name], make_loss=make_loss, make_optimizer=adamw)
    assert random_states[:3] == random_states[3:]


@pytest.mark.parametrize("settings", [{"fused": True}, {"capturable": True}, {"amsgrad": True}])
def test_other_kernels_of_the_optimizer_give_the_plain_bits(settings):
    def make_optimizer(model):
        return adamw(model, foreach=None, **settings)

    assert_plain(noisy_model, rows(), {"offload_optimizer": FULL}, make_optimizer=make_optimizer)


def test_a_copy_waits_for_the_stream_that_writes_its_tensor():
    copier, writer = transfer.Transfer(torch.device(DEVICE, 0)), torch.cuda.Stream()
    values = torch.randint(256, (150 * MIB,), dtype=torch.uint8)
    on_device, host = values.to(DEVICE), torch.zeros_like(values)
    source, target = torch.zeros_like(on_device), torch.zeros_like(on_device)
    torch.cuda.synchronize()
    with torch.cuda.stream(writer):
        torch.cuda._sleep(200_000_000)
        source.copy_(on_device)
    sent = copier.to_host(host, source, writer)
    copier.to_device(target, host).result()
    sent.result()
    assert torch.equal(host, values) and torch.equal(target, on_device)


@pytest.mark.parametrize("name", ["recompute", "offload"])
def test_large_activations_take_less_memory_and_little_of_it_pinned(name):
    """Each block saves about 200 MiB."""
    model = Stack(lambda: Residual(nn.GELU()), count=16).to(DEVICE)
    plain, batch = copy.deepcopy(model), rows(1 << 19)
    stepper = Stepper(model, sgd(model), **{name: FULL})
    pinned_bytes = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    for _ in range(2):
        plain_peak = peak_bytes(lambda: plain_step(sgd(plain), square_loss(plain), batch))
        peak = peak_bytes(lambda: stepper.step(square_loss(model), batch))
    assert peak < 0.45 * plain_peak
    assert_equal_weights(model, plain)
    added_bytes = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - pinned_bytes
    assert added_bytes <= transfer.SLOTS * transfer.SLOT_BYTES + MIB


def test_offloaded_state_serves_the_users_own_step_and_a_copy():
    model, batch = Stack().to(DEVICE), rows()
    plain = copy.deepcopy(model)
    stepper, optimizer = Stepper(model, adamw(model), offload_optimizer=FULL), adamw(plain)
    stepper.step(square_loss(model), batch)
    plain_step(optimizer, square_loss(plain), batch)
    assert all(state["exp_avg"].is_cpu for state in stepper.optimizer.state.values())
    for each, its_optimizer in (
        copy.deepcopy((model, stepper.optimizer)),
        (model, stepper.optimizer),
    ):
        twin, twins_optimizer = copy.deepcopy((plain, optimizer))
        plain_step(its_optimizer, square_loss(each), batch)
        plain_step(twins_optimizer, square_loss(twin), batch)
        assert as_bits([each, its_optimizer]) == as_bits([twin, twins_optimizer])


def test_offloaded_sums_are_those_made_on_the_device():
    model = nn.Sequential(nn.Linear(16, 4096), nn.Linear(4096, 2048)).to(DEVICE, torch.bfloat16)
    twin, batch = copy.deepcopy(model), rows(40).bfloat16()
    for each, levels in ((model, {"offload_accumulation": FULL}), (twin, {})):
        Stepper(each, sgd(each), slice=2, **levels).step(square_loss(each), batch)
    assert_equal_weights(model, twin)


def test_a_real_cap_brings_the_optimizers_state_to_the_host():
    """The weights take 256 MiB, and the plain step four times as much again."""
    model = nn.Sequential(*[nn.Linear(2048, 2048) for _ in range(16)]).to(DEVICE)
    plain, batch = copy.deepcopy(model), torch.randn(4, 2048, device=DEVICE)
    optimizer = adamw(plain)
    for _ in range(3):
        plain_step(optimizer, square_loss(plain), batch)
    tuner = batchfit.Tuner(model, adamw(model), min_slice=4, max_wait_seconds=0)
    with gpu_room(420 * MIB):
        results = [tuner.step(square_loss(model), batch) for _ in range(3)]
    assert all("offload_optimizer" in result.remedies for result in results)
    assert_equal_weights(model, plain)
