"""One rank of a sharded model cannot go on, and the others must learn that."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import batchfit
import pytest
import torch
import torch.distributed as dist
from batchfit._parallel import links
from sharded import Run, follow_one_ranks_policy


def inside_block(run, action):
    """On rank 1, between two collectives of forward."""
    hook = (lambda *_: action()) if dist.get_rank() == 1 else (lambda *_: None)
    return run.model.blocks[0].up.register_forward_hook(hook)


def raising(error):
    def action():
        raise error

    return action


def catching(function):
    def run(batch):
        with suppress(Exception):
            function(batch)
        return function(batch)

    return run


def failures(rank, memory, folder):
    follow_one_ranks_policy("FSDP2", folder)
    run = Run("FSDP2")

    def expect(action, kinds, words, loss=run.loss):
        with inside_block(run, action), pytest.raises(kinds[rank == 1]) as caught:
            run.tuner.step(loss, run.draw()[0])
        assert all(word in str(caught.value) for word in words) or (
            rank == 1 and "rank" in words[0]
        )
        run.step()
        run.assert_plain_weights()

    own = raising(KeyError("no such label"))
    expect(own, (batchfit.Error, KeyError), ["rank 1", "no such label"])
    swallowing = run.loss if rank == 1 else catching(run.loss)
    expect(own, (batchfit.Error, KeyError), ["rank 1", "no such label"], swallowing)
    expect(raising(KeyboardInterrupt()), (batchfit.Error, KeyboardInterrupt), ["rank 1"])
    expect(raising(MemoryError()), (batchfit.GaveUp,) * 2, ["rank 1", "gave up"])
    both = ["all_reduce of 12 bytes", "all_gather of", "'blocks.1'"]
    expect(lambda: dist.all_reduce(torch.ones(3)), (batchfit.Error,) * 2, both)
    expect(lambda: dist.send(torch.ones(3), 0), (batchfit.Error,) * 2, ["pipeline parallelism"])


@pytest.mark.parametrize("count", [2, 3])
def test_the_others_name_the_cause_and_all_can_go_on(run_ranks, count, tmp_path):
    run_ranks(count, failures, tmp_path)


def loses_rank(rank, memory, victim, action):
    links.FAN_OUT = 2
    run = Run("FSDP2")
    run.step()
    if rank == victim:
        run.model.blocks[0].up.register_forward_hook(lambda *_: action())
    with pytest.raises(batchfit.Error) as caught:
        run.tuner.step(run.loss, run.draw()[0])
    return str(caught.value)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def fall_silent():
    time.sleep(12)
    die()


@pytest.mark.parametrize(
    ("victim", "action", "words"),
    [(1, die, "it has exited"), (3, fall_silent, "not answer in time")],
)
def test_a_rank_that_is_lost_is_named_by_all_in_the_tree(run_ranks, victim, action, words):
    messages = run_ranks(4, loses_rank, victim, action, timeout=6)
    assert messages.pop(victim) is None
    assert all(f"rank {victim}" in each and words in each for each in messages), messages


def comes_late(rank, memory):
    run = Run("FSDP2")
    with inside_block(run, lambda: time.sleep(6)), pytest.raises(batchfit.Error) as caught:
        run.tuner.step(run.loss, run.draw()[0])
    return str(caught.value)


def test_a_rank_that_comes_after_the_deadline_learns_that_it_was_left(run_ranks):
    first, late = run_ranks(2, comes_late, timeout=3)
    assert "rank 1" in first and "rank 0" in late and "stopped waiting" in late


@pytest.mark.slow
def test_ranks_on_two_networks_survive_a_fault_and_end_when_their_link_is_cut():
    isolated = ["unshare", "--user", "--map-root-user", "--net"]
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.call([*isolated, "true"]):
        pytest.skip("it needs network namespaces")
    script = Path(__file__).with_name("two_networks.py")
    run = subprocess.run(
        [*isolated, sys.executable, script], capture_output=True, text=True, timeout=170
    )
    if run.returncode == 77:
        pytest.skip("the kernel has no virtual Ethernet")
    assert run.returncode == 0, run.stdout + run.stderr
    assert sorted(run.stdout.splitlines()) == ["rank 0 names rank 1", "rank 1 names rank 0"]
