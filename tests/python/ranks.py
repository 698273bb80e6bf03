"""Runs a function in real processes that form a gloo group.

    def program(rank, memory, *arguments): ...      # at the top level of a test module
    def test(run_ranks):
        first, second = run_ranks(2, program, *arguments)

`memory` is that process's capped allocator. The environment is the one that torchrun sets. A rank
that was killed gives None, and one that raises or hangs fails the test.
"""

import gc
import multiprocessing
import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from capped import install_allocator

# Importing PyTorch once, and forking that, saves seconds in each test.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", "pytest", "batchfit._tuner"])


def _run(library, folder, rank, count, timeout, program, arguments):
    for name, value in {"RANK": rank, "WORLD_SIZE": count}.items():
        os.environ[name] = os.environ[f"LOCAL_{name}"] = str(value)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "GLOO_SOCKET_IFNAME": "lo"}
    torch.set_num_threads(1)
    torch.manual_seed(0)
    gc.freeze()
    memory = install_allocator(library)
    dist.init_process_group(
        "gloo", f"file://{folder}/store", timedelta(seconds=timeout), count, rank
    )
    torch.save(program(rank, memory, *arguments), folder / str(rank))


def launch(library, folder, count, program, *arguments, timeout=60, hang_seconds=180):
    """`timeout` is the group's."""
    processes = [
        CONTEXT.Process(
            target=_run, args=(library, folder, rank, count, timeout, program, arguments)
        )
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    ends_at = time.monotonic() + hang_seconds
    for process in processes:
        process.join(max(ends_at - time.monotonic(), 0))
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    assert set(codes) <= {0, -signal.SIGKILL}, f"exit codes {codes}, where None is a hang"
    return [
        torch.load(folder / str(rank), weights_only=False) if code == 0 else None
        for rank, code in enumerate(codes)
    ]
