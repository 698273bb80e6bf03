"""Models, plain loops and comparisons that the tests share."""

import copy
import random
import re
from contextlib import contextmanager
from pathlib import Path

import batchfit
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

ROOT = Path(__file__).parents[2]


def examples(page):
    """The Python snippets on one page of the manual."""
    return re.findall(r"^```python\n(.*?)^```", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)


def mlp(*middle, dtype=torch.float64, width=16):
    return nn.Sequential(nn.Linear(6, width), *middle, nn.Tanh(), nn.Linear(width, 3)).to(dtype)


class SumOfViews(nn.Module):
    """Autograd gives its two parameters gradients in the same memory."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Parameter(torch.randn(256).double() / 8) for _ in range(2))

    def forward(self, rows):
        return rows @ (self.left.view(16, 16) + self.right.view(16, 16))


def make_batch(samples, dtype=torch.float64):
    return torch.randn(samples, 6, dtype=dtype), torch.randint(3, (samples,))


def classifier(model):
    return lambda batch: F.cross_entropy(model(batch[0]), batch[1])


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB")


def limited(loss_fn, most, count=lambda batch: len(batch[0])):
    """Fails after the forward pass, for slices over `most` samples. `.most` can be changed."""

    def function(batch):
        loss = loss_fn(batch)
        if count(batch) > function.most:
            raise out_of_memory()
        return loss

    function.most = most
    return function


def sgd(model, **settings):
    return torch.optim.SGD(model.parameters(), lr=0.1, **settings)


def tuner_for(model, **settings):
    return batchfit.Tuner(model, sgd(model), **{"max_wait_seconds": 0, **settings})


def plain_step(optimizer, loss_fn, batch):
    optimizer.zero_grad()
    loss = loss_fn(batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def plain_twin(model, make_loss, batch):
    """A copy of the model after one step of the plain loop."""
    twin = copy.deepcopy(model)
    plain_step(sgd(twin), make_loss(twin), batch)
    return twin


def assert_same_weights(model, reference, tolerance=1e-12):
    torch.testing.assert_close(
        dict(model.named_parameters()), dict(reference.named_parameters()), rtol=0, atol=tolerance
    )


def as_bits(value):
    """Plain data that is equal only if every bit is."""
    if isinstance(value, torch.Tensor):
        return (
            value.dtype,
            value.shape,
            value.detach().cpu().to_dense().flatten().view(torch.uint8).tolist(),
        )
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if hasattr(value, "state_dict"):
        return as_bits(value.state_dict())
    if isinstance(value, dict):
        return {key: as_bits(item) for key, item in value.items()}
    return [as_bits(item) for item in value] if isinstance(value, (list, tuple)) else value


def seed_all(seed=0):
    torch.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def random_bits():
    return as_bits([torch.get_rng_state(), hash(random.getstate()), np.random.get_state()])


def logged(caplog, words):
    return [record for record in caplog.records if words in record.getMessage()]


class CountingWaits(TorchFunctionMode):
    """Counts the calls that would wait for a device."""

    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.waits += function.__name__ in ("item", "tolist", "__bool__", "__float__", "__int__")
        return function(*args, **(kwargs or {}))


@contextmanager
def gpu_room(extra_bytes):
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + extra_bytes
    torch.cuda.set_per_process_memory_fraction(min(allowed / torch.cuda.mem_get_info()[1], 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
