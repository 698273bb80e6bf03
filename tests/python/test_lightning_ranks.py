"""The Lightning callback on two real ranks, against stock Lightning with enough memory."""

from contextlib import nullcontext

import batchfit
import pytest
import torch
from batchfit._parallel import buckets
from lightning.pytorch.callbacks import OnExceptionCheckpoint
from lightning_support import (
    ROOM,
    WINDOWS,
    FailOnce,
    Logging,
    Plain,
    Starving,
    Summed,
    assert_close,
    batch_fit,
    fit,
    half_precision,
    make_batches,
    overriding,
)

DDP = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False}


def without_open_windows(run):
    """There, hooks see a rank's share of the gradient."""
    views = run["views"]
    return {**run, "views": {key: views[key] for key in views if ("step", key[1]) in views}}


def survive(rank, memory, batches):
    buckets.MAX_BUCKET_BYTES = 2048  # So that steps sum during backward.

    def compare(kind, *callbacks, room=None, **settings):
        stock, before = fit(kind(), batches, **DDP, **settings), memory.refusals
        with memory.room(room) if room and rank == 1 else nullcontext():
            ours = fit(kind(), batches, *callbacks, **DDP, **settings)
        assert (memory.refusals > before) == (rank == 1)
        assert_close(without_open_windows(ours), without_open_windows(stock))
        return ours["weights"]

    def in_update(batch_idx):
        return FailOnce(memory, "on_before_optimizer_step", 30 * rank, batch_idx)

    return [
        compare(Logging, batch_fit(), room=ROOM),
        compare(Logging, batch_fit(), room=ROOM, **WINDOWS),
        compare(Logging, batch_fit(), in_update(0)),
        compare(Logging, batch_fit(), in_update(1), **WINDOWS),
        compare(Summed, batch_fit(reduction="sum"), room=ROOM),
    ]


def overflow(batches):
    def run(*callbacks):
        return fit(Plain(), batches, *callbacks, **DDP, **half_precision(2.0**21))

    ours, stock = run(batch_fit()), run()
    assert 0 < ours["scaler"]["scale"] < 2.0**21
    assert_close(ours["lines"], stock["lines"])
    return ours["scaler"], ours["weights"]


def give_up_and_resume(rank, memory, batches, folder):
    starving = Starving(memory, (1, 0) if rank == 1 else None)
    with pytest.raises(batchfit.GaveUp):
        fit(starving, batches, batch_fit(), OnExceptionCheckpoint(folder), **DDP)
    with memory.room(ROOM if rank == 0 else 2**40):
        path = folder / "on_exception.ckpt"
        return fit(Plain().double(), batches, batch_fit(), ckpt_path=path, **DDP)["weights"]


def refuse(rank, batches):
    def gather_on_rank_1(self, batch, batch_idx):
        loss = Plain.training_step(self, batch, batch_idx)
        return self.all_gather(loss) if rank == 1 else loss

    with pytest.raises(batchfit.Error, match="to all_gather"):
        fit(overriding(training_step=gather_on_rank_1), batches, batch_fit(), **DDP)


def program(rank, memory, folder):
    batches = make_batches(seed=rank)
    refuse(rank, batches)
    resumed = give_up_and_resume(rank, memory, batches, folder)
    return resumed, survive(rank, memory, batches), overflow(make_batches(samples=4, seed=rank))


@pytest.mark.slow
def test_two_ranks_end_as_stock_would_when_one_runs_out_of_memory(run_ranks, tmp_path):
    first, second = run_ranks(2, program, tmp_path)
    assert first == second
    pairs = zip(make_batches(seed=0), make_batches(seed=1), strict=True)
    joined = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs]
    assert_close(first[0], fit(Plain(), joined)["weights"])
