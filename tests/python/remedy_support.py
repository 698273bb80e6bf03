"""Running steps under given remedies, and comparing them with the plain loop's."""

import copy
import os
import re
import resource
import tempfile
import unittest
from contextlib import contextmanager, suppress
from pathlib import Path

import batchfit
import torch
from batchfit._inventory import Inventory
from batchfit._remedies.remedies import Remedies
from support import as_bits, plain_step, random_bits, seed_all
from torch import nn

FULL = 255
NAMES = (
    "single_tensor_update",
    "offload_accumulation",
    "recompute",
    "offload",
    "offload_optimizer",
)

# A job's name holds the slice and the levels. A retry keeps them, unless a remedy has failed.
_POLICY = """
local names = { %s }
local function choose(step)
  local numbers, remedies = step.name:gmatch("%%d+"), {}
  local slice = math.min(tonumber(numbers()), step.samples)
  for _, name in ipairs(names) do
    local level = math.min(tonumber(numbers()), step.offered[name] or 0)
    if level > 0 then remedies[name] = level end
  end
  return { slice = slice, remedies = remedies }
end
return {
  plan = choose,
  on_oom = function(step) return #step.failed_remedies == 0 and choose(step) end,
}
""" % ", ".join(map(repr, NAMES))  # noqa: UP031 (Lua is full of braces)


class Stepper:
    """A tuner whose policy asks for the remedies in `levels`, which can change between steps."""

    def __init__(self, model, optimizer, slice=1 << 30, settings=None, **levels):
        self.levels, self.optimizer, self._slice = levels, optimizer, slice
        with tempfile.TemporaryDirectory() as folder:
            policy = Path(folder, "given.lua")
            policy.write_text(_POLICY)
            self.tuner = batchfit.Tuner(
                model, optimizer, policy=policy, max_wait_seconds=0, **(settings or {})
            )

    @property
    def name(self):
        return " ".join(map(str, [self._slice, *(self.levels.get(name, 0) for name in NAMES)]))

    def step(self, loss_fn, batch):
        """Insists on the remedies, since a step that fell back would also give the plain result."""
        self.result = self.tuner.step(loss_fn, batch, name=self.name)
        assert set(self.result.remedies) == {name for name, level in self.levels.items() if level}
        return self.result.loss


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
    """The step goes on without the remedy, and the log has these words for why."""
    stepper = Stepper(model, torch.optim.Adam(model.parameters()), **levels)
    with unittest.TestCase().assertLogs("batchfit", "DEBUG") as log:
        result = stepper.tuner.step(loss_fn, batch, name=stepper.name)
    assert result.updated and result.attempts == 2 and name not in result.remedies
    assert re.search(f"{name}.*{words}", "\n".join(log.output)), log.output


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
