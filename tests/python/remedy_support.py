"""Running steps under given remedies, and comparing them with the plain loop's."""

import copy
import os
import resource
from contextlib import contextmanager, suppress

import pytest
import torch
from batchfit._inventory import Inventory
from batchfit._remedies.remedies import Remedies, RemedyFailed
from support import as_bits, plain_step, random_bits, seed_all
from torch import nn

FULL = None


class Stepper:
    """Steps under the remedies in `levels`, which can be changed between steps."""

    def __init__(self, model, optimizer, **levels):
        self.levels = levels
        self.optimizer = optimizer
        self.remedies = Remedies()
        models = model if isinstance(model, list) else [model]
        self.counts = self.remedies.count_levels(Inventory(models, [optimizer]))

    def step(self, loss_fn, batch):
        levels = {k: self.counts[k] if v is FULL else v for k, v in self.levels.items()}
        self.optimizer.zero_grad()
        self.remedies.begin_attempt(levels, updates=True)
        with self.remedies.around_slice():
            loss = loss_fn(batch)
            loss.backward()
        self.remedies.step_optimizer(self.optimizer)
        self.optimizer.zero_grad()
        return loss.detach()


def momentum_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def square_loss(model):
    return lambda batch: model(batch).float().square().mean()


def train(model, batch, levels, make_loss=square_loss, make_optimizer=momentum_sgd, steps=3):
    """Everything that the steps leave behind, as bits. Without `levels` it is the plain loop."""
    optimizer, loss_fn = make_optimizer(model), make_loss(model)
    stepper = None if levels is None else Stepper(model, optimizer, **levels)
    seed_all(1)
    losses = []
    for _ in range(steps):
        data = copy.deepcopy(batch)
        losses.append(
            plain_step(optimizer, loss_fn, data) if stepper is None else stepper.step(loss_fn, data)
        )
    return {
        "losses": as_bits([loss.float() for loss in losses]),
        "model": as_bits(model),
        "optimizer": as_bits(optimizer),
        "random": random_bits(),
    }


def assert_plain(make_model, batch, levels, **settings):
    """Gives the plain loop's model and the remedy's."""
    models, results = [], []
    for each in (None, levels):
        seed_all()
        models.append(make_model())
        results.append(train(models[-1], batch, each, **settings))
    assert [key for key in results[0] if results[0][key] != results[1][key]] == []
    return models


def step_need(memory, model, batch, levels, make_loss=square_loss):
    """The bytes that a second step takes on top of what is there."""
    stepper = Stepper(model, torch.optim.SGD(model.parameters(), lr=0.01), **levels)
    stepper.step(make_loss(model), batch)
    return memory.need(lambda: stepper.step(make_loss(model), batch))


def assert_fails(name, words, model, loss_fn, batch, levels):
    """The remedy says that it cannot work. Only the mechanism shows this, and no tuner."""
    optimizer, remedies = torch.optim.Adam(model.parameters()), Remedies()
    counts = remedies.count_levels(Inventory([model], [optimizer]))
    with pytest.raises(RemedyFailed, match=words) as caught:
        remedies.begin_attempt({k: counts[k] if v is FULL else v for k, v in levels.items()}, True)
        with remedies.around_slice():
            loss_fn(batch).backward()
    assert caught.value.name == name


def count_levels(model, optimizer=None):
    models = model if isinstance(model, list) else [model]
    return Remedies().count_levels(Inventory(models, [] if optimizer is None else [optimizer]))


@contextmanager
def file_size_limit(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def open_file_bytes(folder):
    """The size of each file in the folder that this process has open."""
    sizes = []
    for descriptor in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(folder)):
                sizes.append(os.fstat(int(descriptor)).st_size)
    return sizes


class Residual(nn.Module):
    def __init__(self, *middle, width=16):
        super().__init__()
        self.up = nn.Linear(width, 2 * width)
        self.middle = nn.Sequential(*middle)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.middle(self.up(x))))


class Stack(nn.Module):
    def __init__(self, make_block=Residual, count=4):
        super().__init__()
        self.first = nn.Linear(16, 16)
        self.blocks = nn.ModuleList(make_block() for _ in range(count))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return x


def llama(layers=4, **settings):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 88, "num_attention_heads": 4}
    config = LlamaConfig(vocab_size=48, num_hidden_layers=layers, **{**sizes, **settings})
    return LlamaForCausalLM(config).train()


def language_loss(model):
    return lambda tokens: model(input_ids=tokens, labels=tokens).loss
