"""A step without a fault on two ranks, beside stock DDP and FSDP2 in the same run.

Usage: torchrun --standalone --nproc-per-node 2 benchmarks/ranks_overhead.py
It uses NCCL if there is a GPU for each rank. Fails if a ratio is over its target.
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
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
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


def transformer(width: int, depth: int) -> nn.Module:
    layers = [
        nn.TransformerEncoderLayer(width, width // 64, 4 * width, 0.0, batch_first=True)
        for _ in range(depth)
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d((1, width)), nn.Flatten(), nn.GELU())


def shard(net: nn.Module) -> nn.Module:
    mesh = init_device_mesh(DEVICE.type, (dist.get_world_size(),))
    for layer in net.children():
        if isinstance(layer, nn.TransformerEncoderLayer):
            fully_shard(layer, mesh=mesh)
    fully_shard(net, mesh=mesh)
    return net


def compare(
    name: str,
    net: nn.Module,
    share: Callable[[nn.Module], nn.Module],
    shape: tuple[int, ...],
    steps: int,
    target: float,
) -> bool:
    """Takes the median ratio over rounds that run both, in turns."""
    stock, shared = (share(copy.deepcopy(net).to(DEVICE)) for _ in range(2))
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
        stock_ms = statistics.median(times[plain]) * 1e3
        print(f"| {name}, batch {shape} | {stock_ms:.2f} | {target} | {ratio:.3f} |", flush=True)
    return ratio <= target


def main() -> int:
    torch.set_num_threads(1)
    if HAS_GPUS:
        torch.cuda.set_device(DEVICE)
    dist.init_process_group("nccl" if HAS_GPUS else "gloo")
    if dist.get_rank() == 0:
        print(f"PyTorch {torch.__version__}, {dist.get_world_size()} ranks, {dist.get_backend()}")
        print("| model | stock ms | target | ratio |\n|---|---|---|---|")
    mlp = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    images = (64, 3, 224, 224) if HAS_GPUS else (16, 3, 64, 64)
    texts, steps = ((16, 1024, 1024), 5) if HAS_GPUS else ((8, 128, 256), 1)
    met = [
        compare("DDP, 2-layer MLP", mlp, DistributedDataParallel, (32, 32), 20, 1.2),
        compare("DDP, ResNet-18", resnet18(), DistributedDataParallel, images, steps, 1.05),
        compare("FSDP2, 6-layer transformer", transformer(texts[2], 6), shard, texts, steps, 1.03),
    ]
    dist.destroy_process_group()
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
