"""Which parts of a model are taken for its blocks."""

import pytest
import torch
from batchfit._remedies.blocks import find_blocks
from remedy_support import FULL, Residual, Stack, assert_plain, count_levels, llama, step_need
from torch import nn
from torchvision.models import resnet18


def names(model):
    paths = {module: path for path, module in model.named_modules()}
    return [
        paths[module] + ("" if layers is None else f"[{layers.start}:{layers.stop}]")
        for module, layers in find_blocks(model.modules())
    ]


class Holder(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        for part in self.children():
            x = part(x)
        return x


class Other(Holder):
    pass


def residuals(count):
    return nn.ModuleList(Residual() for _ in range(count))


def flat(units=9):
    make = lambda: (nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout())  # noqa: E731
    return nn.Sequential(*[layer for _ in range(units) for layer in make()])


def convolutions():
    make = lambda: (nn.Conv1d(4, 4, 1), nn.GELU())  # noqa: E731
    return nn.Sequential(nn.Unflatten(1, (4, 4)), *[layer for _ in range(16) for layer in make()])


CASES = {
    "llama": (lambda: llama(2), ["model.layers.0", "model.layers.1"]),
    "stages": (resnet18, [f"layer{stage}.{index}" for stage in "1234" for index in "01"]),
    "encoder and decoder": (
        lambda: nn.Transformer(8, 2, 2, 3, 8, batch_first=True),
        [f"encoder.layers.{i}" for i in "01"] + [f"decoder.layers.{i}" for i in "012"],
    ),
    "two towers": (
        lambda: Holder(a=Stack(count=2), b=Stack(count=2)),
        ["a.blocks.0", "a.blocks.1", "b.blocks.0", "b.blocks.1"],
    ),
    "nested lists": (
        lambda: Holder(levels=nn.ModuleList([residuals(2), residuals(1)])),
        ["levels.0.0", "levels.0.1", "levels.1.0"],
    ),
    "attributes": (lambda: Holder(a=Residual(), b=Residual(), c=nn.Linear(1, 1)), ["a", "b"]),
    "experts": (
        lambda: nn.Sequential(*[Holder(experts=residuals(4)) for _ in range(2)]),
        ["0", "1"],
    ),
    "one block for many calls": (
        lambda: Holder(body=Stack(count=1), head=nn.Linear(1, 1)),
        ["body.blocks.0"],
    ),
    "flat": (flat, ["[0:12]", "[12:24]", "[24:36]"]),
    "flat around blocks": (
        lambda: nn.Sequential(*flat(1), Residual(), Residual(), nn.Linear(1, 1)),
        ["[0:4]", "4", "5"],
    ),
    "nothing repeats": (lambda: Holder(a=Residual(), b=Other(c=nn.Linear(1, 1))), ["a", "b"]),
    "wrapped": (
        lambda: Holder(module=torch.compile(Stack(count=2), backend="eager")),
        ["module._orig_mod.blocks.0", "module._orig_mod.blocks.1"],
    ),
    "single layers": (lambda: Holder(a=nn.Linear(1, 1), b=nn.Linear(1, 1)), []),
    "copied for each device": (lambda: nn.DataParallel(Stack()), []),
}


@pytest.mark.parametrize("name", CASES)
def test_blocks_are_found_without_a_hint(name):
    make, expected = CASES[name]
    assert names(make()) == expected


def test_levels_cover_several_models_and_stay_within_a_byte():
    model = Stack(count=3)
    assert count_levels([model, Stack(count=2), model.blocks[0]])["recompute"] == 5
    assert count_levels(Stack(count=300))["recompute"] == 255


@pytest.mark.parametrize("make", [flat, convolutions])
def test_segments_give_the_plain_bits_in_less_memory(make, memory):
    batch = torch.randn(256, 16)
    assert_plain(make, batch, {"recompute": FULL})
    model = make()
    plain = step_need(memory, model, batch, {})
    assert step_need(memory, model, batch, {"recompute": FULL}) < 0.55 * plain
