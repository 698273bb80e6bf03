"""Real allocation failures under each remedy, and the kinds of step that remedies must serve."""

import copy
import itertools

import batchfit
import pytest
import torch
from batchfit._remedies import optimizer_state
from ddp_support import assert_identical
from remedy_support import FULL, Residual, Stack, Stepper, momentum_sgd, square_loss, step_need
from support import as_bits, plain_step, random_bits, seed_all
from torch import nn
from torch.nn.parallel import DistributedDataParallel

REMEDIES = {
    "recompute": {"recompute": FULL},
    "offload": {"offload": FULL},
    "offload_optimizer": {"offload_optimizer": FULL},
    "single_tensor_update": {"single_tensor_update": FULL},
    "a part of each": {"recompute": 1, "offload": 4, "offload_optimizer": 4},
}


def noisy_model(count=2):
    return Stack(lambda: Residual(nn.BatchNorm1d(32), nn.Dropout(0.2)), count)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, foreach=True)


def state_of(model, optimizer):
    """The bytes, which are quicker to compare hundreds of times than lists of numbers."""
    states = [value for p in model.parameters() for value in optimizer.state.get(p, {}).values()]
    tensors = [*model.state_dict().values(), *states]
    return [t.flatten().view(torch.uint8).numpy().tobytes() for t in tensors], random_bits()


def sweep(memory, make_stepper, steps, expected):
    """Fails each allocation of the last step in turn. Gives how many failures tore the update."""
    torn = 0
    for nth in itertools.count(1):
        seed_all()
        model, stepper, batch = make_stepper()
        updates = []
        stepper.optimizer.register_step_pre_hook(lambda *_, updates=updates: updates.append(1))
        for levels in steps:
            stepper.levels, refusals = levels, memory.refusals
            try:
                with memory.failing(nth if levels is steps[-1] else 0):
                    stepper.step(square_loss(model), batch)
            except batchfit.TornUpdate:
                assert len(updates) == len(steps), f"allocation {nth} is not the update's"
                torn += 1
                break
        else:
            assert state_of(model, stepper.optimizer) == expected, f"allocation {nth}"
        if memory.refusals == refusals:
            assert nth > 50
            return torn
    raise AssertionError


def sweep_adamw(memory, steps, **settings):
    seed_all()
    model, batch = noisy_model(), torch.randn(16, 16)
    optimizer = adamw(model)
    for _ in steps:
        plain_step(optimizer, square_loss(model), batch)

    def make_stepper():
        model = noisy_model()
        return model, Stepper(model, adamw(model), settings=settings), torch.randn(16, 16)

    return sweep(memory, make_stepper, list(map(dict, steps)), state_of(model, optimizer))


@pytest.mark.parametrize("name", REMEDIES)
@pytest.mark.slow
def test_a_first_step_is_exact_whichever_allocation_fails(memory, name):
    assert sweep_adamw(memory, [REMEDIES[name]]) == 0


@pytest.mark.parametrize("name", REMEDIES)
@pytest.mark.slow
def test_a_later_step_is_exact_or_says_that_it_is_torn(memory, name):
    sweep_adamw(memory, [REMEDIES[name]] * 2)


@pytest.mark.parametrize("before, now", [(2, 8), (8, 3)], ids=["leaving", "returning"])
@pytest.mark.slow
def test_a_snapshot_undoes_an_update_while_state_moves(memory, before, now, monkeypatch):
    # As on an accelerator, each run's state is fetched.
    monkeypatch.setattr(optimizer_state, "computes_in_place", lambda parameter: False)
    steps = [{"offload_optimizer": level} for level in (before, now)]
    assert sweep_adamw(memory, steps, update_guard="snapshot") == 0


@pytest.mark.slow
def test_offloaded_sums_are_exact_whichever_allocation_fails(memory):
    def make_stepper():
        model = nn.Linear(4, 2, bias=False).bfloat16()
        return model, Stepper(model, momentum_sgd(model), slice=1), torch.randn(17, 4).bfloat16()

    seed_all()
    model, stepper, batch = make_stepper()
    shares = [
        torch.autograd.grad(square_loss(model)(row[None]) * (1 / 17), model.weight)[0]
        for row in batch
    ]
    model.weight.grad = sum(share.float() for share in shares).bfloat16()
    stepper.optimizer.step()
    expected = state_of(model, stepper.optimizer)
    assert sweep(memory, make_stepper, [{"offload_accumulation": FULL}], expected) == 0


@pytest.mark.parametrize("name", REMEDIES)
def test_a_loss_scaler_that_overflows_at_first(name):
    def train(levels):
        seed_all()
        model, batch = noisy_model(), torch.randn(16, 16)
        optimizer = adamw(model)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40, backoff_factor=2.0**-16)
        loss_fn = torch.autocast("cpu", torch.float16)(square_loss(model))
        stepper = Stepper(model, optimizer, settings={"scaler": scaler}, **levels)
        for _ in range(4):
            if levels:
                stepper.step(loss_fn, batch)
            else:
                scaler.scale(loss_fn(batch)).backward()
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
        assert scaler.get_scale() == 2.0**8
        return state_of(model, optimizer)

    assert train(REMEDIES[name]) == train({})


@pytest.mark.parametrize("name", ["recompute", "offload"])
@pytest.mark.parametrize("is_coupled", [False, True], ids=["step", "step_coupled"])
def test_slices_give_the_same_bits_with_and_without(name, is_coupled):
    def contrast(embeddings, _):
        return (embeddings @ embeddings.T).logsumexp(1).mean()

    def train(levels):
        seed_all()
        model, batch = noisy_model(), torch.randn(48, 16)
        stepper = Stepper(model, adamw(model), slice=16, **levels)
        for _ in range(2):
            if is_coupled:
                result = stepper.tuner.step_coupled(model, contrast, batch, name=stepper.name)
            else:
                result = stepper.tuner.step(square_loss(model), batch, name=stepper.name)
            assert (result.slices, result.remedies) == ((16, 16, 16), tuple(levels))
        return state_of(model, stepper.optimizer)

    assert train(REMEDIES[name]) == train({})


def one_rank_uses_each_remedy(rank, memory):
    results = []
    for levels in ({}, *REMEDIES.values()):
        seed_all()
        model = noisy_model(8)
        shared = DistributedDataParallel(copy.deepcopy(model))
        stepper = Stepper(shared, adamw(shared), **(levels if rank == 1 else {}))
        seed_all(rank)
        for _ in range(3):
            stepper.step(square_loss(shared), torch.randn(32, 16))
        results.append(as_bits([shared, stepper.optimizer]))
    batch = torch.randn(1024, 16)
    needs = [step_need(memory, shared, batch, each) for each in ({}, REMEDIES["recompute"])]
    assert needs[1] < 0.5 * needs[0]
    return results


def test_ranks_stay_identical_when_only_one_uses_a_remedy(run_ranks):
    first, second = run_ranks(2, one_rank_uses_each_remedy)
    assert_identical(first + second)
