"""What batchfit adds to a PyTorch step without a fault, beside the plain loop in the same run.

Fails if it adds over 0.1 ms to a small model, or over 1% to ResNet-18.
"""

import statistics
import sys
import time
from collections.abc import Callable

import batchfit
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models import resnet18

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def measure_seconds(work: Callable[[], object], steps: int) -> float:
    start = time.perf_counter()
    for _ in range(steps):
        work()
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - start) / steps


def compare(
    name: str, model: nn.Module, shape: tuple[int, ...], rounds: int, steps: int
) -> tuple[float, float]:
    """Gives the added seconds and the ratio: medians over rounds that run both, in turns."""
    model.to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    batch = torch.randn(shape, device=DEVICE), torch.randint(10, shape[:1], device=DEVICE)
    tuner = batchfit.Tuner(model, optimizer)

    def loss_fn(part: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(part[0]), part[1])

    def plain() -> None:
        loss_fn(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def tuned() -> None:
        tuner.step(loss_fn, batch)

    times: dict[Callable[[], None], list[float]] = {plain: [], tuned: []}
    for work in times:
        measure_seconds(work, 3)
    for index in range(rounds):
        for work in (plain, tuned) if index % 2 else (tuned, plain):
            times[work].append(measure_seconds(work, steps))
    pairs = list(zip(times[plain], times[tuned], strict=True))
    added = statistics.median(own - base for base, own in pairs)
    ratio = statistics.median(own / base for base, own in pairs)
    plain_ms = statistics.median(times[plain]) * 1e3
    print(f"| {name} | {plain_ms:.3f} | {added * 1e3:.3f} | {ratio:.4f} |")
    return added, ratio


def main() -> int:
    torch.set_num_threads(1)
    print(f"PyTorch {torch.__version__} on {DEVICE}, Adam")
    print("| model | plain ms | added ms | ratio |\n|---|---|---|---|")
    small = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    added, _ = compare("2-layer MLP, batch 32", small, (32, 32), rounds=200, steps=20)
    shape = (64, 3, 224, 224) if DEVICE.type == "cuda" else (16, 3, 64, 64)
    _, ratio = compare(f"ResNet-18, batch {shape}", resnet18(), shape, rounds=150, steps=1)
    return 0 if added <= 1e-4 and ratio <= 1.01 else 1


if __name__ == "__main__":
    sys.exit(main())
