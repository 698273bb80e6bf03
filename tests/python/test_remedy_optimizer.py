"""Offloading the optimizer's state, and streaming its update, leave the update's bits alone."""

import copy
import io
from functools import partial

import pytest
import torch
from batchfit._remedies import optimizer_state
from remedy_support import (
    FULL,
    Stack,
    Stepper,
    assert_fails,
    assert_plain,
    count_levels,
    file_size_limit,
    open_file_bytes,
    square_loss,
)
from support import as_bits, plain_step
from torch import nn, optim

ALL = {"offload_optimizer": FULL}
SINGLE = {"single_tensor_update": FULL}


@pytest.fixture(params=["in place", "fetched"])
def where(request, monkeypatch):
    """The second is what an accelerator does."""
    if request.param == "fetched":
        monkeypatch.setattr(optimizer_state, "computes_in_place", lambda parameter: False)
    return request.param


class Normalised(optim.Optimizer):
    """Its parameters meet, and it makes new state in each step."""

    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        parameters = self.param_groups[0]["params"]
        norm = sum(p.grad.square().sum() for p in parameters).sqrt()
        for p in parameters:
            self.state[p]["mean"] = 0.9 * self.state[p].get("mean", 0) + p.grad / norm
            p -= 0.01 * self.state[p]["mean"]


class Clipping(optim.AdamW):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.01)
        super().step()


def two_groups(parameters):
    parameters = list(parameters)
    return optim.AdamW([{"params": parameters[::2], "lr": 0.1}, {"params": parameters[1::2]}])


OPTIMIZERS = {
    "AdamW": optim.AdamW,
    "foreach": partial(optim.Adam, foreach=True, amsgrad=True, weight_decay=0.1),
    "fused": partial(optim.AdamW, fused=True),
    "SGD": partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True, foreach=True),
    "Muon": lambda parameters: optim.Muon([p for p in parameters if p.dim() == 2]),
    "two groups": two_groups,
    "parameters meet": Normalised,
    "subclass": Clipping,
} | {
    name: getattr(optim, name)
    for name in (
        "Adadelta",
        "Adafactor",
        "Adagrad",
        "Adamax",
        "ASGD",
        "NAdam",
        "RAdam",
        "RMSprop",
        "Rprop",
    )
}


def rows():
    return torch.randn(8, 16)


def wide_model(layers=8):
    return nn.Sequential(*[nn.Linear(128, 128) for _ in range(layers)])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_give_the_plain_bits(name, where):
    for level in (3, FULL):
        make_optimizer = lambda model: OPTIMIZERS[name](model.parameters())  # noqa: E731
        assert_plain(Stack, rows(), {"offload_optimizer": level}, make_optimizer=make_optimizer)


@pytest.mark.parametrize("name", ["foreach", "SGD"])
def test_a_single_tensor_update_gives_the_plain_bits(name):
    assert_plain(Stack, rows(), SINGLE, make_optimizer=lambda m: OPTIMIZERS[name](m.parameters()))


def test_adamw_trains_in_little_more_than_half_the_plain_peak(memory):
    def peak(levels):
        def run():
            model = wide_model()
            stepper = Stepper(model, optim.AdamW(model.parameters()), **levels)
            for _ in range(3):
                stepper.step(square_loss(model), torch.ones(2, 128))

        return memory.need(run)

    peaks = [peak({"offload_optimizer": level}) for level in range(0, 9, 2)]
    assert peaks == sorted(set(peaks), reverse=True)
    assert peaks[-1] < 0.55 * peaks[0]


def test_a_single_tensor_update_has_the_temporaries_of_one_tensor(memory):
    def need(levels):
        model = wide_model(16)
        stepper = Stepper(model, optim.Adam(model.parameters(), foreach=True), **levels)
        stepper.step(square_loss(model), torch.ones(2, 128))
        return memory.need(lambda: stepper.step(square_loss(model), torch.ones(2, 128)))

    one_bytes = 128 * 129 * 4
    # The gradients, and the room that the guard tries before the update.
    assert need(SINGLE) < (16 + 4) * one_bytes < 31 * one_bytes < need({})


def test_remedies_are_offered_only_where_they_help():
    def offered(make):
        model = Stack()
        counts = count_levels(model, make(model.parameters()))
        return bool(counts["single_tensor_update"]), bool(counts["offload_optimizer"])

    assert offered(optim.SGD) == (False, False)
    assert offered(optim.Adam) == (False, True)
    assert offered(OPTIMIZERS["foreach"]) == (True, True)
    assert offered(OPTIMIZERS["fused"]) == (False, True)
    assert offered(partial(Clipping, foreach=True)) == (False, True)


def twins(make=optim.AdamW, **levels):
    model = Stack()
    plain = copy.deepcopy(model)
    return (
        model,
        Stepper(model, make(model.parameters()), **levels),
        plain,
        make(plain.parameters()),
    )


def test_hooks_and_the_scheduler_see_one_whole_step(where, recwarn):
    model, stepper, plain, optimizer = twins(**ALL)
    seen = []

    def note(each, *_):
        seen.append((len(each.param_groups[0]["params"]), as_bits(model) == as_bits(plain)))

    stepper.optimizer.register_step_pre_hook(note)
    stepper.optimizer.register_step_post_hook(note)
    schedulers = [optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (stepper.optimizer, optimizer)]
    for batch in (rows(), rows()):
        plain_step(optimizer, square_loss(plain), batch)
        stepper.step(square_loss(model), batch)
        for scheduler in schedulers:
            scheduler.step()
    assert seen == [(18, False), (18, True)] * 2
    assert not [warning for warning in recwarn if "lr_scheduler" in str(warning.message)]


def test_an_optimizer_behind_accelerates_wrapper():
    from accelerate import Accelerator
    from accelerate.state import AcceleratorState, GradientState

    def make_optimizer(model):
        return Accelerator(cpu=True).prepare(optim.Adam(model.parameters(), foreach=True))

    try:
        assert_plain(Stack, rows(), ALL, make_optimizer=make_optimizer)
        model = Stack()
        assert count_levels(model, make_optimizer(model))["single_tensor_update"] == 1
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


def test_between_steps_the_optimizer_is_an_ordinary_one(where):
    model, stepper, plain, optimizer = twins(**ALL)

    def reload(each):
        file = io.BytesIO()
        torch.save(each.state_dict(), file)
        assert file.tell() < 3 * sum(p.nbytes for p in model.parameters())
        file.seek(0)
        each.load_state_dict(torch.load(file))

    def copy_state(each):
        assert as_bits(copy.deepcopy(each)) == as_bits(optimizer)

    def own_step(each):
        plain_step(each, square_loss(plain if each is optimizer else model), torch.ones(2, 16))

    for use in (reload, copy_state, own_step, lambda each: each.load_state_dict(each.state_dict())):
        batch = rows()
        stepper.step(square_loss(model), batch)
        plain_step(optimizer, square_loss(plain), batch)
        use(stepper.optimizer)
        use(optimizer)
        assert as_bits([model, stepper.optimizer]) == as_bits([plain, optimizer])


@pytest.mark.parametrize("make", [optim.AdamW, Normalised])
def test_state_comes_and_goes_and_its_files_do_not_pile_up(make, where, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    model, stepper, plain, optimizer = twins(make)
    weights_bytes = sum(p.nbytes for p in model.parameters())
    for level in [8, 8, 2, 6, 1, 8, 3] * 5 + [0]:
        stepper.levels, batch = {"offload_optimizer": level}, rows()
        stepper.step(square_loss(model), batch)
        plain_step(optimizer, square_loss(plain), batch)
        assert sum(open_file_bytes(tmp_path)) < 8 * weights_bytes
        assert not list(tmp_path.iterdir())
    assert as_bits([model, stepper.optimizer]) == as_bits([plain, optimizer])
    assert not open_file_bytes(tmp_path)
    assert not stepper.optimizer._optimizer_step_pre_hooks
    assert vars(stepper.optimizer).keys() == vars(optimizer).keys()


def test_a_full_disk_is_found_before_the_first_update():
    model = Stack()
    with file_size_limit(4096):
        assert_fails("offload_optimizer", "too large", model, square_loss(model), rows(), ALL)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("levels", [ALL, SINGLE], ids=["offloaded", "single"])
def test_a_tied_weight_that_is_listed_twice(levels, where):
    def make_optimizer(model):
        return optim.Adam([*model.parameters(), model.first.weight], foreach=True)

    assert_plain(Stack, rows(), levels, make_optimizer=make_optimizer)
