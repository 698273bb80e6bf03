"""A step without a fault on two ranks, beside stock DistributedDataParallel in the same run.

Usage: torchrun --standalone --nproc-per-node 2 benchmarks/ranks_overhead.py
It uses NCCL if there is a GPU for each rank. Fails if ResNet-18's ratio is over 1.05.
"""

import copy
import os
import statistics
import sys
import time
from collections.abc import Callable

import batchfit
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchvision.models import resnet18

HAS_GPUS = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
DEVICE = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if HAS_GPUS else "cpu")


def measure_seconds(work: Callable[[], object], steps: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        work()
    if HAS_GPUS:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def compare(name: str, net: nn.Module, shape: tuple[int, ...], steps: int) -> float:
    """Gives the median ratio over rounds that run both, in turns."""
    stock, shared = (DistributedDataParallel(copy.deepcopy(net).to(DEVICE)) for _ in range(2))
    optimizer = torch.optim.Adam(stock.parameters(), lr=1e-5)
    tuner = batchfit.Tuner(shared, torch.optim.Adam(shared.parameters(), lr=1e-5))
    batch = torch.randn(shape, device=DEVICE), torch.randint(10, shape[:1], device=DEVICE)

    def plain() -> None:
        F.cross_entropy(stock(batch[0]), batch[1]).backward()
        optimizer.step()
        optimizer.zero_grad()

    def tuned() -> None:
        tuner.step(lambda part: F.cross_entropy(shared(part[0]), part[1]), batch)

    times: dict[Callable[[], None], list[float]] = {plain: [], tuned: []}
    for work in times:
        measure_seconds(work, 3)
    for index in range(30):
        for work in (plain, tuned) if index % 2 else (tuned, plain):
            times[work].append(measure_seconds(work, steps))
    ratio: float = statistics.median(own / base for base, own in zip(*times.values(), strict=True))
    if dist.get_rank() == 0:
        print(
            f"| {name}, batch {shape} | {statistics.median(times[plain]) * 1e3:.2f} | {ratio:.3f} |"
        )
    return ratio


def main() -> int:
    torch.set_num_threads(1)
    if HAS_GPUS:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if HAS_GPUS else "gloo")
    if dist.get_rank() == 0:
        print(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks, {dist.get_backend()}")
        print("| model | stock ms | ratio |\n|---|---|---|")
    compare(
        "2-layer MLP", nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), (32, 32), 20
    )
    shape = (64, 3, 224, 224) if HAS_GPUS else (16, 3, 64, 64)
    ratio = compare("ResNet-18", resnet18(), shape, 5 if HAS_GPUS else 1)
    dist.destroy_process_group()
    return int(ratio > 1.05)


if __name__ == "__main__":
    sys.exit(main())
