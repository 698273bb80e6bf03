"""One vote between 2 to 16 processes on this machine, beside gloo's smallest all_reduce.

Usage: python benchmarks/votes.py
With fewer cores than processes they take turns, so processor time says more than the clock.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from batchfit._parallel.channel import channel_for
from batchfit._parallel.sync_points import SyncPoint, SyncPoints

ROUNDS, CALLS = 15, 40


def measure_microseconds(work: Callable[[], object]) -> tuple[float, float]:
    """On the clock, and of the processor."""
    dist.barrier()
    start, used = time.perf_counter(), time.process_time()
    for _ in range(CALLS):
        work()
    return (time.perf_counter() - start) / CALLS * 1e6, (time.process_time() - used) / CALLS * 1e6


def run_rank(rank: int, count: int, folder: str) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=count, rank=rank)
    sync_points, number = SyncPoints(channel_for(dist.group.WORLD), lambda: 0), torch.zeros(1)
    subject = "all_gather of 1048576 bytes for 'layers.12'"
    rounds = [
        (
            *measure_microseconds(lambda: sync_points.attend(SyncPoint.COLLECTIVE, subject)),
            measure_microseconds(lambda: dist.all_reduce(number))[0],
        )
        for _ in range(ROUNDS)
    ]
    vote, processor, reduce = map(statistics.median, zip(*rounds, strict=True))
    busiest = max(sync_points.meet(SyncPoint.EXCHANGE, processor))
    if rank == 0:
        print(f"| {count} | {vote:.0f} | {vote / reduce:.2f} | {busiest:.0f} |", flush=True)
    dist.destroy_process_group()


def main() -> None:
    print("| processes | vote, µs | over gloo's all_reduce | busiest rank's processor, µs |")
    print("|---|---|---|---|", flush=True)
    for count in (2, 4, 8, 12, 16):
        with tempfile.TemporaryDirectory() as folder:
            context = multiprocessing.get_context("fork")
            ranks = [
                context.Process(target=run_rank, args=(r, count, folder)) for r in range(count)
            ]
            for process in ranks:
                process.start()
            for process in ranks:
                process.join()
            if any(process.exitcode for process in ranks):
                raise SystemExit(1)


if __name__ == "__main__":
    main()
