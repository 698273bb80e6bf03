"""A model on several ranks beside its plain twin, which trains on the joined batch."""

import copy

import batchfit
import torch
import torch.distributed as dist
from support import make_batch
from torch.nn.parallel import DistributedDataParallel as DDP

SAMPLES = (64, 96, 40)


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01, eps=1e-3)


def share_out(rank, make=make_batch):
    """This rank's batch, and all ranks' joined. Every rank draws the same numbers."""
    parts = [make(samples) for samples in SAMPLES[: dist.get_world_size()]]
    return parts[rank], [torch.cat(column) for column in zip(*parts, strict=True)]


def pair(model, wrap=DDP, **settings):
    plain, shared = copy.deepcopy(model), wrap(model)
    tuner = batchfit.Tuner(shared, adam(model), **{"max_wait_seconds": 0, **settings})
    return shared, tuner, plain, adam(plain)


def assert_identical(results):
    assert all(result == results[0] for result in results)
