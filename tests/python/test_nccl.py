"""Two NCCL ranks with real faults. With one GPU they share it, and talk over sockets."""

import copy
import os
from contextlib import nullcontext
from functools import partial

import batchfit
import pytest
import torch
import torch.distributed as dist
from ddp_support import assert_identical, pair, share_out
from sharded import Net, adamw, classify, fsdp2, tensor_parallel, whole_weights
from support import as_bits, assert_same_weights, classifier, gpu_room, make_batch, mlp, plain_step
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MIB = 1 << 20


def nccl_group(rank):
    if torch.cuda.device_count() < 2:
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo"}
    device = rank % torch.cuda.device_count()
    torch.cuda.set_device(device)
    return dist.new_group(backend="nccl")


def join_nccl(rank, net, **settings):
    group = nccl_group(rank)
    device = torch.cuda.current_device()
    parts = pair(
        net.cuda(),
        lambda net: DistributedDataParallel(net, [device], process_group=group),
        **settings,
    )
    warm_up = [part.cuda() for part in make_batch(4)]
    classifier(parts[2])(warm_up).backward()
    return parts


def gpu_batches(rank, factor):
    return share_out(rank, lambda samples: [part.cuda() for part in make_batch(factor * samples)])


def faults(rank, memory):
    """In the slices, then in Adam's first update, then in a later one."""
    layers = [nn.Linear(2048, 2048) for _ in range(4)]
    model, tuner, plain, optimizer = join_nccl(rank, mlp(*layers, width=2048))
    hoard, results = [], []
    tuner._rollback.on_roll_back = hoard.clear
    for factor, extra_mib, hoarded_mib in ((1, 700, 400), (256, 700, 0), (1, 400, 200)):
        batch, joined = gpu_batches(rank, factor)
        with gpu_room(extra_mib * MIB) if rank == 1 else nullcontext():
            hoard.append(torch.empty(hoarded_mib * MIB * rank, dtype=torch.uint8, device="cuda"))
            results.append(tuner.step(classifier(model), batch))
        torch.testing.assert_close(
            results[-1].loss, plain_step(optimizer, classifier(plain), joined)
        )
    assert [result.attempts > 1 for result in results] == [True, rank == 1, True]
    assert_same_weights(model.module, plain, 1e-9)
    return [float(parameter.sum()) for parameter in model.parameters()]


def test_faults_on_one_rank_end_with_the_weights_of_one_process(run_ranks):
    assert_identical(run_ranks(2, faults))


def full_card(rank, memory):
    """Rank 1 fills the card, so that neither PyTorch nor NCCL could get anything new."""
    model, tuner, _, _ = join_nccl(rank, mlp(nn.BatchNorm1d(16)))
    batch, hoard = gpu_batches(rank, 1)[0], []

    def fill_and_fail(rows):
        size = torch.cuda.mem_get_info()[0] if rank == 1 else 0
        while size >= 512:
            try:
                hoard.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
            except torch.OutOfMemoryError:
                size //= 2
        return classifier(model)(rows)

    tuner.step(classifier(model), batch)
    with pytest.raises(batchfit.GaveUp, match="rank 1" if rank == 0 else "gave up on"):
        tuner.step(fill_and_fail, batch)
    hoard.clear()
    torch.cuda.empty_cache()
    dist.barrier()
    torch.cuda.set_sync_debug_mode("error")
    assert tuner.step(classifier(model), batch).updated
    torch.cuda.set_sync_debug_mode("default")
    return as_bits(model)


def test_the_ranks_agree_on_a_full_card_and_a_quiet_step_does_not_synchronise(run_ranks):
    assert_identical(run_ranks(2, full_card))


def coupled(rank, memory):
    def contrast(embeddings, labels):
        return ((embeddings @ embeddings.T).log_softmax(1) * (labels[:, None] == labels)).mean()

    model, tuner, plain, optimizer = join_nccl(rank, mlp(), max_slice=100 - 70 * rank)
    batch, joined = gpu_batches(rank, 1)
    tuner.step_coupled(lambda b: model(b[0].cpu()), contrast, batch, for_loss=lambda b: b[1])
    plain_step(optimizer, lambda b: contrast(plain(b[0]), b[1]), joined)
    assert_same_weights(model.module, plain, 1e-9)
    return as_bits(model)


def test_the_coupled_step_spans_the_ranks(run_ranks):
    assert_identical(run_ranks(2, coupled))


def share_model(way, net, group):
    if way == "FSDP1":
        return FullyShardedDataParallel(net, group, use_orig_params=True)
    if way in ("SyncBatchNorm", "ZeRO"):
        net = nn.SyncBatchNorm.convert_sync_batchnorm(net, group)
        return DistributedDataParallel(net, process_group=group)
    return (fsdp2 if way == "FSDP2" else tensor_parallel)(net, DeviceMesh.from_group(group, "cuda"))


def in_lockstep(rank, memory, ways):
    group = nccl_group(rank)
    for way in ways:
        plain = Net(width=256, depth=8)
        if way == "SyncBatchNorm":
            plain.norm = nn.BatchNorm1d(256)
        plain = plain.double().cuda()
        model, start = share_model(way, copy.deepcopy(plain), group), whole_weights(plain)
        zero = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.AdamW)
        kind = partial(zero, process_group=group) if way == "ZeRO" else torch.optim.AdamW
        tuner = batchfit.Tuner(model, adamw(model.parameters(), kind), process_group=group)
        optimizer = adamw(plain.parameters())
        for samples in (8, 16384, 8):
            joined = torch.randn(samples, 256).double().cuda(), torch.randint(5, (samples,)).cuda()
            own = joined if way == "tensor parallelism" else [c.chunk(2)[rank] for c in joined]
            with gpu_room(300 * MIB) if rank == 1 and samples > 8 else nullcontext():
                result = tuner.step(partial(classify, model), own)
            assert result.exact and (rank == 0 or samples == 8 or result.attempts > 1), way
            plain_step(optimizer, partial(classify, plain), joined)
        found, expected = whole_weights(model), whole_weights(plain)
        assert (found - expected).norm() < 1e-8 * (expected - start).norm(), way


def test_ranks_that_wait_for_each_other_survive_one_ranks_faults(run_ranks):
    run_ranks(2, in_lockstep, ["FSDP2", "SyncBatchNorm", "FSDP1", "tensor parallelism", "ZeRO"])
