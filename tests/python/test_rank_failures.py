"""Whatever happens to one rank, none hangs. The launcher fails a test whose ranks do."""

import logging
import os
import signal
import threading
import time
from contextlib import nullcontext
from unittest import mock

import batchfit
import pytest
import torch
import torch.distributed as dist
from batchfit._parallel import buckets
from sharded import follow_one_ranks_policy
from support import as_bits, classifier, limited, make_batch, mlp, tuner_for
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP


def fail(*_):
    raise ValueError("bad label")


def press_ctrl_c(*_):
    raise KeyboardInterrupt


def endings(rank, memory):
    model, batch, saved, callbacks = DDP(mlp()), make_batch(8), [], {}
    tuner = tuner_for(
        model,
        on_give_up=lambda: saved.append(as_bits(model)),
        before_update=lambda: callbacks.get("before_update", list)(),
        on_roll_back=lambda: callbacks.get("on_roll_back", list)(),
    )
    good = classifier(model)
    tuner.step(good, batch)

    def check(on_rank_1, own_error, others_error, words, **with_callbacks):
        before = as_bits(model)
        callbacks.update(with_callbacks if rank == 1 else {})
        with pytest.raises(own_error if rank == 1 else others_error) as raised:
            on_rank_1() if rank == 1 else tuner.step(good, batch)
        callbacks.clear()
        if rank != 1:
            assert "rank 1" in str(raised.value) and words in str(raised.value)
        assert as_bits(model) == before
        assert tuner.step(good, batch).updated

    def step(loss_fn=good, data=batch):
        return lambda: tuner.step(loss_fn, data)

    check(step(fail), ValueError, batchfit.Error, "ValueError: bad label")
    check(step(press_ctrl_c), KeyboardInterrupt, batchfit.Error, "KeyboardInterrupt")
    check(step(data=object()), batchfit.BatchError, batchfit.Error, "cannot cut")
    check(step(), ValueError, batchfit.Error, "bad label", before_update=fail)
    check(step(limited(good, 4)), ValueError, batchfit.Error, "bad label", on_roll_back=fail)
    check(lambda: tuner.backward(good, batch), batchfit.Error, batchfit.Error, "another call")
    check(
        lambda: (tuner.interrupt(), tuner.step(good, batch)),
        batchfit.Interrupted,
        batchfit.Interrupted,
        "interrupted",
    )
    assert not saved
    last = as_bits(model)
    check(step(limited(good, 0)), batchfit.GaveUp, batchfit.GaveUp, "out of memory")
    assert saved == [last]
    return as_bits(model)


@pytest.mark.parametrize("count", [2, 3])
def test_an_error_on_one_rank_is_raised_there_and_named_on_the_others(run_ranks, count):
    first, *others = run_ranks(count, endings)
    assert others == [first] * (count - 1)


def skips_and_tears(rank, memory, folder):
    follow_one_ranks_policy("ZeRO", folder)
    model, batch = DDP(mlp()), make_batch(8)
    tuner, before = tuner_for(model, on_exhausted="skip", update_guard="none"), as_bits(model)
    assert tuner.step(limited(classifier(model), 0 if rank else 8), batch).skipped
    assert as_bits(model) == before
    if rank == 1:
        tuner.optimizer.register_step_post_hook(lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(batchfit.TornUpdate, match="rank 1" if rank == 0 else "the update raised"):
        tuner.step(classifier(model), batch)


def test_a_skip_a_stop_or_a_torn_update_holds_for_all(run_ranks, tmp_path):
    run_ranks(2, skips_and_tears, tmp_path)


def one_stops(rank, memory, victim, how):
    model, batch = DDP(mlp()), make_batch(8)
    tuner = tuner_for(model)
    tuner.step(classifier(model), batch)
    before = as_bits(model)

    def loss_fn(rows):
        if rank == victim:
            time.sleep(10 if how == "hangs" else 0)
            os.kill(os.getpid(), signal.SIGKILL)
        return classifier(model)(rows)

    messages = []
    for _ in range(2):
        with pytest.raises(batchfit.Error) as raised:
            tuner.step(loss_fn, batch)
        messages.append(str(raised.value))
    assert as_bits(model) == before
    return messages


@pytest.mark.parametrize("victim", [0, 2])
def test_a_killed_rank_is_named_by_the_others_long_before_the_groups_timeout(run_ranks, victim):
    results = run_ranks(3, one_stops, victim, "dies", timeout=3600)
    assert results.pop(victim) is None
    assert all(
        f"rank {victim}" in text and "has exited" in text for each in results for text in each
    )


def test_a_rank_that_falls_silent_ends_the_others_after_the_timeout(run_ranks):
    messages, _ = run_ranks(2, one_stops, 1, "hangs", timeout=4)
    assert "rank 1" in messages[0] and "did not answer" in messages[0]


def one_dies_in_the_update(rank, memory, guard):
    model, batch = DDP(mlp()), make_batch(8)
    tuner = tuner_for(model, update_guard=guard)
    tuner.step(classifier(model), batch)
    before = as_bits(model)
    if rank == 1:
        tuner.optimizer.register_step_post_hook(lambda *_: os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(batchfit.Error, match="rank 1") as raised:
        tuner.step(classifier(model), batch)
    return type(raised.value), as_bits(model) == before


@pytest.mark.parametrize(
    ("guard", "ending"),
    [("snapshot", (batchfit.Error, True)), ("auto", (batchfit.TornUpdate, False))],
)
def test_an_update_that_a_dead_rank_leaves_unconfirmed_is_undone_or_called_torn(
    run_ranks, guard, ending
):
    assert run_ranks(2, one_dies_in_the_update, guard) == [ending, None]


def long_wait(rank, memory):
    model, batch = DDP(mlp()), make_batch(8)
    tuner, loss_fn = (
        tuner_for(model, max_wait_seconds=60),
        limited(classifier(model), 8 * (1 - rank)),
    )

    def let_go_in_the_fourth_wait(record):
        loss_fn.most = 8 if "waiting 2 s" in record.getMessage() else loss_fn.most

    logging.getLogger("batchfit").addFilter(let_go_in_the_fourth_wait)
    assert tuner.step(loss_fn, batch).updated
    return as_bits(model), tuner.state_dict()["jobs"]["train"]["waited_seconds"]


def test_a_rank_may_wait_for_memory_longer_than_the_groups_timeout(run_ranks):
    first, second = run_ranks(2, long_wait, timeout=3)
    assert first[0] == second[0] and second[1] > 3


def ctrl_c_in_the_sum(rank, memory):
    buckets.MAX_BUCKET_BYTES = 256
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, all_reduce = DDP(mlp()), dist.all_reduce
    tuner = tuner_for(model)

    def press_and_reduce(*arguments, **keywords):
        signal.raise_signal(signal.SIGINT)
        return all_reduce(*arguments, **keywords)

    if rank == 1:
        dist.all_reduce = press_and_reduce
    with pytest.raises(KeyboardInterrupt) if rank == 1 else nullcontext():
        tuner.step(classifier(model), make_batch(8))
    return as_bits(model)


def test_ctrl_c_in_the_middle_of_the_sum_waits_for_the_step(run_ranks):
    first, second = run_ranks(2, ctrl_c_in_the_sum)
    assert first == second


def ctrl_c_at_a_sync_point(rank, memory):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model = DDP(mlp())
    tuner = tuner_for(model)
    # The first rank takes the second one's ballot, and answers only once the third has come.
    time.sleep((1, 0, 2)[rank])
    if rank == 1:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt if rank == 1 else batchfit.Error):
        tuner.step(classifier(model), make_batch(4))
    began = time.process_time()
    time.sleep(3 if rank == 1 else 0)
    return time.process_time() - began


def test_a_rank_that_ctrl_c_takes_out_of_a_sync_point_stays_idle(run_ranks):
    assert run_ranks(3, ctrl_c_at_a_sync_point)[1] < 0.3


def many_tuners(rank, memory):
    counts = []
    for _ in range(5):
        tuner_for(DDP(mlp()))
        counts.append(len(os.listdir("/proc/self/fd")))
    assert len(set(counts)) == 1


def test_tuners_leave_no_sockets_behind(run_ranks):
    run_ranks(2, many_tuners)


def full_device(rank, memory):
    """From the fault on, rank 1 is refused every allocation."""
    model = DDP(mlp())
    tuner = tuner_for(model)

    def loss_fn(rows):
        if rank == 1:
            memory.limit_bytes = 1
        return classifier(model)(rows)

    limit = memory.limit_bytes
    with pytest.raises(batchfit.GaveUp):
        tuner.step(loss_fn, make_batch(8))
    memory.limit_bytes = limit


def test_agreeing_needs_no_memory(run_ranks):
    run_ranks(2, full_device)


def refusals(rank, memory):
    def refuse(words, model, optimizer=None, **settings):
        with pytest.raises(batchfit.OptionError, match=words):
            batchfit.Tuner(model, optimizer, **settings)

    world, hooked = dist.group.WORLD, DDP(mlp())
    synced = mlp(nn.SyncBatchNorm(16))
    refuse(
        "give the tuner the DistributedDataParallel", synced, torch.optim.SGD(synced.parameters())
    )
    sharded = fully_shard(mlp(), mesh=dist.init_device_mesh("cpu", (2,)))
    refuse("beside FSDP", [hooked, sharded])
    with mock.patch.object(torch, "__version__", "2.99.0"):
        refuse("FSDP is not supported with PyTorch 2.99", sharded)
    refuse("outside DistributedDataParallel", [hooked, mlp()])
    refuse("sparse", nn.Embedding(2, 2, sparse=True), process_group=world)
    refuse("another model", mlp(width=4 + rank), process_group=world)
    refuse("must be a group", mlp(), process_group="world")
    with pytest.raises(batchfit.OptionError, match="needs a new tuner"):
        tuner_for(mlp()).model = hooked
    hooked.register_comm_hook(None, fp16_compress_hook)
    refuse("communication hook", hooked)


def test_what_cannot_keep_the_promises_is_refused_at_construction(run_ranks):
    run_ranks(2, refusals)
