"""Offloading the optimizer's state, and streaming its update, leave the update's bits alone."""

from functools import partial

import pytest
import torch
from batchfit._remedies import optimizer_state
from remedy_support import FULL, Stack, Stepper, assert_plain, square_loss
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
