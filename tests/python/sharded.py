"""Every way in which ranks wait for each other inside a step, and a sweep of faults over them.

Usage: python sharded.py [WAY ...] fails each allocation of one rank in turn, in the first step and
in the third. The test suite runs a share of that.
"""

import logging
import sys
import tempfile
import warnings
from collections import Counter
from functools import cache, partial
from pathlib import Path

import batchfit
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from capped import build_allocator
from ranks import launch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.nn import all_gather
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

WIDTH, CLASSES, SAMPLES, MAX_NORM = 12, 5, 8, 0.5


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, rows):
        return rows + self.down(self.up(rows).tanh())


class Net(nn.Module):
    def __init__(self, width=WIDTH, depth=2):
        super().__init__()
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm = nn.Identity()
        self.head = nn.Linear(width, CLASSES, bias=False)

    def forward(self, rows):
        for block in self.blocks:
            rows = block(rows)
        return self.head(self.norm(rows)).clone()


class SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        value = value.clone()
        dist.all_reduce(value)
        return value

    backward = forward


class NormOverRanks(nn.Module):
    """SyncBatchNorm runs only on a GPU. This does its work with the same kind of collectives."""

    def forward(self, rows):
        totals = torch.cat([rows.sum(0), rows.square().sum(0), rows.new_tensor([len(rows)])])
        totals = SumOverRanks.apply(totals)
        mean, square = (totals[:-1] / totals[-1]).chunk(2)
        return (rows - mean) / (square - mean.square() + 1e-5).sqrt()


@cache
def mesh(*shape):
    names = ("outer", "inner") if shape else None
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def fsdp2(model, on=None, **settings):
    for module in (*model.blocks, model):
        fully_shard(module, mesh=on or mesh(), **settings)
    return model


def fsdp1(model, **settings):
    policy = ModuleWrapPolicy([Block])
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **settings
    )


def tensor_parallel(model, on=None):
    for block in model.blocks:
        parallelize_module(
            block, on or mesh(), {"up": ColwiseParallel(), "down": RowwiseParallel()}
        )
    return model


def with_norm(model):
    model.norm = NormOverRanks()
    return DistributedDataParallel(model)


WAYS = {
    "FSDP2": fsdp2,
    "FSDP2, kept unsharded": partial(fsdp2, reshard_after_forward=False),
    "FSDP2, CPU offload": partial(fsdp2, offload_policy=CPUOffloadPolicy(pin_memory=False)),
    "FSDP2, mixed precision": partial(
        fsdp2, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    ),
    "FSDP2, hybrid": lambda model: fsdp2(model, mesh(2, 2)),
    "FSDP2 over tensor parallelism": lambda model: fsdp2(
        tensor_parallel(model, mesh(2, 2)["inner"]), mesh(2, 2)["outer"]
    ),
    "FSDP1": fsdp1,
    "FSDP1, original parameters": partial(fsdp1, use_orig_params=True),
    "FSDP1, mixed precision": partial(
        fsdp1, mixed_precision=MixedPrecision(torch.bfloat16, torch.float32)
    ),
    "tensor parallelism": tensor_parallel,
    "FSDP1, gradients only": partial(
        fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True
    ),
    "ZeRO": DistributedDataParallel,
    "a norm over all ranks": with_norm,
    "a loss that gathers": DistributedDataParallel,
}


def ranks_for(way):
    return 4 if way in ("FSDP2, hybrid", "FSDP2 over tensor parallelism") else 2


def classify(model, batch):
    return F.cross_entropy(model(batch[0]).to(batch[0].dtype), batch[1])


def contrast(embeddings):
    return (embeddings @ embeddings.T).logsumexp(1).mean()


def gather_and_contrast(model, batch):
    return contrast(torch.cat(all_gather(model(batch[0]))))


def adamw(parameters, kind=torch.optim.AdamW):
    return kind(parameters, lr=0.01, eps=1e-3)


def whole_weights(model):
    if isinstance(model, FullyShardedDataParallel):
        with FullyShardedDataParallel.summon_full_params(model):
            return torch.cat([p.detach().flatten() for p in model.parameters()])
    weights = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return torch.cat([p.detach().flatten() for p in weights])


class Run:
    """A model that the ranks share in some way, and its plain twin that sees all their samples."""

    def __init__(self, way, make_model=Net, loss=classify, **options):
        warnings.simplefilter("ignore")
        torch.manual_seed(0)
        self.dtype = torch.float32 if "precision" in way or "FSDP1" in way else torch.float64
        self.tolerance = 0.05 if "precision" in way else 1e-4 if "FSDP1" in way else 1e-9
        self.plain = make_model().to(self.dtype)
        torch.manual_seed(0)
        self.model = WAYS[way](make_model().to(self.dtype))
        self.start = whole_weights(self.plain)
        self.loss, self.plain_loss = partial(loss, self.model), partial(loss, self.plain)
        if way == "a loss that gathers":
            self.loss = partial(gather_and_contrast, self.model)
            self.plain_loss = lambda batch: contrast(self.plain(batch[0]))
        if way == "a norm over all ranks":
            self.plain.norm = nn.BatchNorm1d(WIDTH, affine=False).double()
        kind = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        self.optimizer = adamw(self.model.parameters(), *[kind] * (way == "ZeRO"))
        self.plain_optimizer = adamw(self.plain.parameters())
        settings = {"max_grad_norm": MAX_NORM, "max_wait_seconds": 0, **options}
        self.tuner = batchfit.Tuner(self.model, self.optimizer, **settings)
        sharing = {"tensor parallelism": dist.get_world_size(), "FSDP2 over tensor parallelism": 2}
        self.part, self.parts = (
            n // sharing.get(way, 1) for n in (dist.get_rank(), dist.get_world_size())
        )
        self._random = torch.Generator().manual_seed(1)

    def draw(self, samples=SAMPLES):
        """This rank's batch, and all ranks' joined. `samples` may have a number for each."""
        width = self.plain.head.in_features
        counts = [samples] * self.parts if isinstance(samples, int) else samples
        rows = torch.randn(sum(counts), width, dtype=self.dtype, generator=self._random)
        joined = rows, torch.randint(CLASSES, (sum(counts),), generator=self._random)
        return [column.split(counts)[self.part] for column in joined], joined

    def step_plainly(self, joined):
        loss = self.plain_loss(joined)
        loss.backward()
        nn.utils.clip_grad_norm_(self.plain.parameters(), MAX_NORM)
        self.plain_optimizer.step()
        self.plain_optimizer.zero_grad()
        return loss.detach()

    def step(self, samples=SAMPLES):
        own, joined = self.draw(samples)
        self.step_plainly(joined)
        return self.tuner.step(self.loss, own)

    def assert_plain_weights(self):
        found, expected = whole_weights(self.model), whole_weights(self.plain)
        miss = float((found - expected).norm() / (expected - self.start).norm())
        assert miss < self.tolerance, miss


def follow_one_ranks_policy(way, folder):
    """Rank 1's file changes, and no other's. All must skip or stop at the same step."""
    path, saves = folder / f"rank{dist.get_rank()}.lua", []

    def answer(hook, value):
        entry = f"{hook} = function() return {value} end" if dist.get_rank() == 1 else ""
        path.write_text(f"return {{ {entry} }}")

    answer("plan", "nil")
    run = Run(way, policy=path, reload_seconds=0, on_give_up=lambda: saves.append(True))
    run.step()
    answer("plan", "'skip'")
    assert run.tuner.step(run.loss, run.draw()[0]).skipped
    for hook in ("plan", "on_commit"):
        answer(hook, "'stop'")
        if hook == "on_commit":
            run.step()
        with pytest.raises(batchfit.Stopped):
            run.tuner.step(run.loss, run.draw()[0])
        run.tuner.map(run.model, run.draw()[0][0])
        run.assert_plain_weights()
    assert len(saves) == 2


def _step_with_fault(memory, way, earlier_steps, nth, **options):
    run = Run(way, **options)
    for _ in range(earlier_steps):
        run.step()
    own, joined = run.draw()
    run.step_plainly(joined)
    refusals = memory.refusals
    try:
        with memory.failing(nth if dist.get_rank() == 1 else 0):
            result = run.tuner.step(run.loss, own)
    except batchfit.TornUpdate:
        result = None
    has_struck = run.tuner.exchange(bytes([memory.refusals > refusals]))[1] == b"\1"
    return run, result, has_struck


def _clean_weights(way, earlier_steps, slices):
    run = Run(way)
    for _ in range(earlier_steps):
        run.step()
    limit = max(slices) if dist.get_rank() == 1 else None
    run.tuner = batchfit.Tuner(run.model, run.optimizer, max_grad_norm=MAX_NORM, max_slice=limit)
    assert run.step().slices == slices or limit is None
    return whole_weights(run.model)


def fail_each_allocation(rank, memory, way, earlier_steps, stride=1):
    """Gives how each of those steps has ended."""
    logging.disable(logging.ERROR)
    clean, endings = cache(partial(_clean_weights, way, earlier_steps)), []
    for nth in range(1 + earlier_steps % stride, sys.maxsize, stride):
        run, result, has_struck = _step_with_fault(memory, way, earlier_steps, nth)
        if not has_struck:
            break
        if result is None:
            endings.append("torn")
            continue
        most = run.tuner.exchange(bytes(result.slices))[1]
        endings.append("whole" if len(most) == 1 else "in slices")
        assert result.exact, nth
        assert torch.equal(whole_weights(run.model), clean(tuple(most))), (nth, result.slices)
        run.step()
        run.assert_plain_weights()
    return endings


def main():
    with tempfile.TemporaryDirectory() as folder:
        library = build_allocator(Path(folder))
        cases = [(way, ranks_for(way)) for way in sys.argv[1:] or WAYS]
        for way, count in cases + [("FSDP2", 3)] * (("FSDP2", 2) in cases):
            for earlier_steps in (0, 2):
                place = Path(tempfile.mkdtemp(dir=folder))
                arguments = fail_each_allocation, way, earlier_steps
                first, *others = launch(library, place, count, *arguments, hang_seconds=3600)
                assert first and all(each == first for each in others)
                print(
                    f"{way}, {count} ranks, step {earlier_steps + 1}: {dict(Counter(first))}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
