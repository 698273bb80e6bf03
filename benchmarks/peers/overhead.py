"""What a step without a fault costs, beside the plain loop in the same process."""

import math
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import batchfit
import loops
import torch
import torch.nn.functional as F
from batchfit._replace import replacing
from runner import Runner
from scenarios import Scenario
from table import Tool, installed_peers
from torch import nn
from torchvision.models import resnet18

_WARM_UP_ROUNDS = 3


@dataclass(frozen=True)
class Overhead:
    """Medians, over rounds in which the plain loop and batchfit take turns in random order."""

    added_seconds: float
    ratio: float
    interval: tuple[float, float]
    """In which the ratio's true median lies, with 95% confidence."""
    own_seconds: float
    """What batchfit adds outside forward, backward and the optimizer. This one is a mean, so that
    rare work, such as the cycle collector's, counts."""
    plain_seconds: float


class _Stopwatch:
    def __init__(self) -> None:
        self.seconds = 0.0

    def timing(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            returned = function(*arguments, **keywords)
            self.seconds += time.perf_counter() - began
            return returned

        return timed


def _time(work: Callable[[], object], steps: int, device: str) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        work()
    if device == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


def _interval_of_median(values: list[float]) -> tuple[float, float]:
    """The number of values below the true median is binomial, whatever their distribution."""
    ordered = sorted(values)
    outside = int((len(ordered) - 1.96 * math.sqrt(len(ordered))) / 2)
    return ordered[outside - 1], ordered[-outside]


def _compare(
    model: nn.Module, shape: tuple[int, ...], device: str, rounds: int, steps: int
) -> Overhead:
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-5)
    batch = torch.randn(shape, device=device), torch.randint(2, shape[:1], device=device)
    tuner = batchfit.Tuner(model, optimizer)
    inside = _Stopwatch()
    loss_fn = inside.timing(lambda part: F.cross_entropy(model(part[0]), part[1]))

    def plain() -> None:
        loss_fn(batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    def tuned() -> None:
        tuner.step(loss_fn, batch)

    def take_turn(work: Callable[[], None]) -> tuple[float, float]:
        """A step's seconds in all, and outside PyTorch's three parts."""
        inside.seconds = 0
        seconds = _time(work, steps, device)
        return seconds, seconds - inside.seconds / steps

    order = random.Random(0)
    with (
        replacing(torch.autograd, backward=inside.timing(torch.autograd.backward)),
        replacing(optimizer, step=inside.timing(optimizer.step)),
    ):
        turns = [
            {work: take_turn(work) for work in order.sample([plain, tuned], 2)}
            for _ in range(_WARM_UP_ROUNDS + rounds)
        ][_WARM_UP_ROUNDS:]
    ratios = [turn[tuned][0] / turn[plain][0] for turn in turns]
    return Overhead(
        statistics.median(turn[tuned][0] - turn[plain][0] for turn in turns),
        statistics.median(ratios),
        _interval_of_median(ratios),
        statistics.mean(turn[tuned][1] - turn[plain][1] for turn in turns),
        statistics.median(turn[plain][0] for turn in turns),
    )


def of_resnet(device: str) -> Overhead:
    if device == "cuda":
        return _compare(resnet18(), (256, 3, 224, 224), device, rounds=50, steps=5)
    # On a shared processor one step differs from the next by 5%, and the target is 1%.
    return _compare(resnet18(), (16, 3, 64, 64), device, rounds=1000, steps=1)


def of_small_model(device: str) -> Overhead:
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
    return _compare(model, (32, 32), device, rounds=500, steps=20)


def with_tensors(count: int, device: str) -> Overhead:
    """Of every ten, seven are parameters with a gradient and Adam's state, and three buffers."""
    blocks = [
        nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2), nn.PReLU())
        for _ in range(count // 10)
    ]
    return _compare(nn.Sequential(*blocks), (8, 2), device, rounds=100 + 300_000 // count, steps=1)


def peers_seconds(runner: Runner) -> dict[str, float]:
    """What each adds to the time from one update to the next."""
    tools: dict[str, Tool] = {"plain": loops.plain, "batchfit": loops.with_batchfit}
    tools |= installed_peers(runner.shape.device)
    tools.pop("accelerate, restarting", None)
    seconds: dict[str, list[float]] = {name: [] for name in tools}
    for _ in range(3):
        for name, tool in tools.items():
            seconds[name].append(runner.run(tool, Scenario("no fault", steps=600)).step_seconds)
    plain = min(seconds.pop("plain"))
    return {name: min(each) - plain for name, each in seconds.items()}
