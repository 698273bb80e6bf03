"""Sums that begin during backward, against the plain loop and sums that wait for its end."""

import logging
import os
import signal
import sys
from collections import Counter
from functools import cache

import batchfit
import pytest
import torch
import torch.distributed as dist
from batchfit._parallel import buckets
from ddp_support import assert_identical, pair, share_out
from support import (
    SumOfViews,
    as_bits,
    assert_same_weights,
    classifier,
    make_batch,
    mlp,
    plain_step,
)
from torch import nn
from torch.utils.checkpoint import checkpoint


class Run:
    def __init__(self, *layers, **options):
        logging.disable(logging.ERROR)
        buckets.MAX_BUCKET_BYTES = 1024
        torch.manual_seed(0)
        layers = [make() for make in layers]
        net = mlp(nn.Linear(16, 4), nn.Tanh(), nn.Linear(4, 16), nn.Linear(16, 16), *layers)
        self.model, self.tuner, self.plain, self.optimizer = pair(net, **options)
        self.early_sums = 0
        self._stock_sum = self.tuner._parallelism._replicas.buckets._start_sum
        self.tuner._parallelism._replicas.buckets._start_sum = self._count_sum

    def _count_sum(self, flat):
        self.early_sums += torch._C._current_graph_task_id() != -1
        return self._stock_sum(flat)

    def draw(self, make=make_batch):
        batch, joined = share_out(dist.get_rank(), make)
        plain_step(self.optimizer, classifier(self.plain), joined)
        self.early_sums = 0
        return batch

    def step(self, make=make_batch):
        return self.tuner.step(classifier(self.model), self.draw(make))

    def finish(self):
        assert_same_weights(self.model.module, self.plain)
        return as_bits(self.model)


def quiet_steps(rank, memory):
    ends = []
    for slices in (1, 4):
        for may_overlap in (True, False):
            run = Run(max_slice=(64, 96, 40)[rank] // slices)
            run.tuner._parallelism._replicas.habits.unsteady |= set() if may_overlap else {0, 1}
            for step in range(3):
                assert run.step().attempts == 1
                assert (run.early_sums > 2) == (may_overlap and step > 0)
            ends.append(run.finish())
    assert ends[0] == ends[1] and ends[2] == ends[3]
    return ends


def test_from_the_second_step_on_sums_begin_in_backward_and_give_the_same_bits(run_ranks):
    assert_identical(run_ranks(3, quiet_steps))


def each_allocation_fails(rank, memory):
    @cache
    def clean_weights(slice_of_rank_1):
        run = Run()
        run.step()
        limit = slice_of_rank_1 if rank == 1 else None
        run.tuner = batchfit.Tuner(run.model, run.tuner.optimizer, max_slice=limit)
        run.step()
        return run.finish()

    endings = Counter()
    for nth in range(1, sys.maxsize, 3):
        run = Run(update_guard="snapshot")
        run.step()
        batch, refusals = run.draw(), memory.refusals
        with memory.failing(nth if rank == 1 else 0):
            result = run.tuner.step(classifier(run.model), batch)
        told = run.tuner.exchange(bytes([memory.refusals > refusals, max(result.slices)]))[1]
        if not told[0]:
            break
        endings[run.early_sums > 0, result.attempts] += 1
        assert run.finish() == clean_weights(told[1]), nth
    return endings


def test_a_fault_before_in_or_after_the_round_leaves_no_trace(run_ranks):
    first, _ = run_ranks(2, each_allocation_fails)
    assert first[True, 1] > 3 and first[True, 2] > 10


class Sometimes(nn.Linear):
    """It is `used` once, not at all, or also inside a backward of its own."""

    used = 1

    def forward(self, rows):
        if self.used == 2:
            rows = checkpoint(super().forward, rows, use_reentrant=True)
        return super().forward(rows) if self.used else rows


def changing_graphs(rank, memory):
    run = Run(lambda: Sometimes(16, 16).double())
    seen = []
    for Sometimes.used in (1, 1, 0, 1, 1, 2, 1, 1):
        seen.append((run.step().attempts, run.early_sums > 0))
    assert [attempts for attempts, _ in seen] == [1, 1, 1, 1, 1, 2, 1, 1]
    assert [index for index, (_, is_early) in enumerate(seen) if is_early] == [1, 4, 5]
    return run.finish()


def test_an_unused_layer_puts_the_sum_off_and_a_second_gradient_ends_overlap(run_ranks):
    assert_identical(run_ranks(2, changing_graphs))


def edited_after_backward(rank, memory, is_through_data):
    run = Run()
    run.step()
    for expected_attempts in (2, 1):
        attempts = run.tuner.attempts(run.draw())
        for part in attempts:
            with part:
                part.backward(classifier(run.model)(part.batch) * (1 + rank))
                for parameter in run.model.parameters():
                    (parameter.grad.data if is_through_data else parameter.grad).div_(1 + rank)
        assert attempts.result.attempts == expected_attempts
    return run.finish()


@pytest.mark.parametrize("is_through_data", [False, True])
def test_an_edit_after_backward_changes_only_its_own_ranks_part(run_ranks, is_through_data):
    assert_identical(run_ranks(2, edited_after_backward, is_through_data))


class SharesWithABranch(SumOfViews):
    """When the gradients of `right` and `gain` are there, the product has yet to read the first."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(16).double())

    def forward(self, rows):
        product = self.left.view(16, 16) @ self.left.view(16, 16)
        return (rows * self.gain) @ (product + self.right.view(16, 16))


def shared_memory(rank, memory):
    ends = []
    for layer in (SumOfViews, SharesWithABranch):
        run = Run(layer)
        for _ in range(3):
            assert run.step().attempts == 1
            assert run.early_sums == 0
        ends.append(run.finish())
    return ends


def test_no_sum_is_written_to_memory_that_something_else_uses(run_ranks):
    assert_identical(run_ranks(2, shared_memory))


def talks_in_the_round(rank, memory):
    def talk(_):
        if faults:
            raise faults.pop()
        dist.all_reduce(torch.ones(1))

    run, faults = Run(), [torch.OutOfMemoryError("CUDA out of memory")] * rank
    run.step()
    with next(run.model.parameters()).register_hook(talk):
        run.step(lambda _: make_batch(32))
    assert run.early_sums > 0
    return run.finish()


def test_a_collective_in_backward_does_not_wait_for_a_rank_that_is_in_the_round(run_ranks):
    assert_identical(run_ranks(2, talks_in_the_round, timeout=20))


def one_is_idle(rank, memory):
    run = Run()
    run.step()
    assert run.step(lambda samples: make_batch(samples * (samples == 64))).attempts == 1
    assert run.early_sums == 0
    return run.finish()


def test_a_rank_without_samples_need_not_come_to_the_vote(run_ranks):
    assert_identical(run_ranks(3, one_is_idle))


def ends_in_the_round(rank, memory, is_killed):
    def end(_):
        if rank == 1 and run.early_sums:
            raise os.kill(os.getpid(), signal.SIGKILL) if is_killed else KeyError("its own")

    run = Run()
    run.step()
    before, batch = as_bits(run.model), share_out(rank)[0]
    hook = next(run.model.parameters()).register_hook(end)
    with hook, pytest.raises((batchfit.Error, KeyError)[rank], match=("rank 1", "its own")[rank]):
        run.tuner.step(classifier(run.model), batch)
    assert as_bits(run.model) == before
    if not is_killed:
        run.step()
        run.finish()


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_rank_that_ends_in_the_middle_of_a_round_is_named(run_ranks, is_killed):
    run_ranks(2, ends_in_the_round, is_killed)
