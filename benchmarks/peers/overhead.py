"""What a step without a fault costs, beside the plain loop in the same process."""

import random
import statistics
import time
from collections.abc import Callable

import batchfit
import loops
import torch
import torch.nn.functional as F
from runner import Runner
from scenarios import Scenario
from table import Tool, installed_peers
from torch import nn
from torchvision.models import resnet18


def _time(work: Callable[[], object], steps: int, device: str) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        work()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


def _compare(
    model: nn.Module, shape: tuple[int, ...], device: str, rounds: int, steps: int
) -> tuple[float, float, float]:
    """Gives the added seconds, the ratio, and that of the plain loop to itself: all medians."""
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    batch = torch.randn(shape, device=device), torch.randint(2, shape[:1], device=device)
    tuner = batchfit.Tuner(model, optimizer)

    def loss_fn(part: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        return F.cross_entropy(model(part[0]), part[1])

    def plain() -> None:
        loss_fn(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def tuned() -> None:
        tuner.step(loss_fn, batch)

    works = (plain, tuned, plain)
    times: list[list[float]] = [[] for _ in works]
    for work in works:
        _time(work, 3, device)
    order = random.Random(0)
    for _ in range(rounds):
        for index in order.sample(range(len(works)), len(works)):
            times[index].append(_time(works[index], steps, device))
    rows = list(zip(*times, strict=True))
    return (
        statistics.median(own - base for base, own, _ in rows),
        statistics.median(own / base for base, own, _ in rows),
        statistics.median(again / base for base, _, again in rows),
    )


def resnet_ratios(device: str) -> tuple[float, float]:
    if device == "cuda":
        return _compare(resnet18(), (256, 3, 224, 224), device, rounds=20, steps=5)[1:]
    return _compare(resnet18(), (16, 3, 64, 64), device, rounds=100, steps=1)[1:]


def small_model_seconds(device: str) -> float:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    return _compare(model, (32, 32), device, rounds=100, steps=20)[0]


def seconds_with_tensors(count: int, device: str) -> float:
    """A step whose function uses one layer, so the rest is the cost of `count` tensors."""
    layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(count // 2)).to(device)
    tuner = batchfit.Tuner(layers, torch.optim.SGD(layers.parameters()))
    rows = torch.ones(2, 2, device=device)

    def step() -> None:
        tuner.step(lambda part: layers[0](part).mean(), rows)

    return min(_time(step, 10, device) for _ in range(10))


def peers_seconds(runner: Runner) -> dict[str, float]:
    """What each adds to the time from one update to the next."""
    tools: dict[str, Tool] = {"plain": loops.plain, "batchfit": loops.with_batchfit}
    tools |= installed_peers(runner.shape.device)
    seconds: dict[str, list[float]] = {name: [] for name in tools}
    for _ in range(3):
        for name, tool in tools.items():
            seconds[name].append(runner.run(tool, Scenario("no fault", steps=600)).step_seconds)
    plain = min(seconds.pop("plain"))
    return {name: min(each) - plain for name, each in seconds.items()}
