"""The tools that are a loop. Each trains task.model, and then evaluates it if the task says so."""

import gc
import math
import time
from contextlib import nullcontext
from functools import partial
from typing import Any

import batchfit
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from workload import Batch, Task


def _set_up(task: Task) -> tuple[Any, torch.optim.Optimizer, Any]:
    model: Any = task.make_model()
    if task.ranks > 1:
        model = DistributedDataParallel(model)
    rank = dist.get_rank() if task.ranks > 1 else 0
    return model, task.make_optimizer(model), task.loader(task.batch, rank)


def _cut(batch: Batch, slices: int) -> list[Batch]:
    if slices == 1:
        return [batch]
    columns = {name: column.tensor_split(slices) for name, column in batch.items()}
    return [{name: parts[i] for name, parts in columns.items()} for i in range(slices)]


def _step(task: Task, model: Any, optimizer: Any, batch: Batch, slices: int) -> None:
    for index, part in enumerate(_cut(batch, slices), 1):
        with model.no_sync() if task.ranks > 1 and index < slices else nullcontext():
            loss = task.loss_of(model, part)
            (loss if slices == 1 else loss * (len(part["ids"]) / len(batch["ids"]))).backward()
    optimizer.step()
    optimizer.zero_grad()


@torch.no_grad()
def evaluate(task: Task, batch_size: int) -> None:
    if task.evaluation:
        for batch in task.loader(batch_size, samples=task.evaluation):
            task.loss_of(task.model, batch)


def plain(task: Task) -> None:
    model, optimizer, loader = _set_up(task)
    for batch in loader:
        _step(task, model, optimizer, batch, 1)
    evaluate(task, task.evaluation)


def by_hand(task: Task, slices: int) -> None:
    model, optimizer, loader = _set_up(task)
    for batch in loader:
        _step(task, model, optimizer, batch, slices)
    evaluate(task, math.ceil(task.batch / slices))


def halving(task: Task) -> None:
    """Redoes a step that ran out of memory in twice as many slices, and never grows them again."""
    model, optimizer, loader = _set_up(task)

    def persist(work: Any, slices: int) -> int:
        while True:
            try:
                work(slices)
                return slices
            except RuntimeError as error:
                if batchfit.classify(error) != "out_of_memory" or slices >= task.batch:
                    raise
            optimizer.zero_grad()
            slices *= 2

    slices = 1
    for batch in loader:
        slices = persist(lambda k, batch=batch: _step(task, model, optimizer, batch, k), slices)
    persist(lambda k: evaluate(task, task.evaluation // k), 1)


def with_batchfit(task: Task) -> None:
    model, optimizer, loader = _set_up(task)
    tuner = batchfit.Tuner(model, optimizer, max_wait_seconds=10)
    for batch in loader:
        tuner.step(lambda b: task.loss_of(model, b), batch)
    if task.evaluation:
        tuner.map(lambda b: task.loss_of(model, b), task.collate(range(task.evaluation)))


def in_turns(task: Task, choices: list[int]) -> tuple[float, float]:
    """batchfit's time over that of the best hand-chosen number of slices, and over its own without
    checks. Each batch is run in every way in turn, so that a drifting machine slows all alike."""
    gc.unfreeze()  # batchfit pays for its collections in full, as in a program with many imports.
    model, optimizer, loader = _set_up(task)
    tuners = [batchfit.Tuner(model, optimizer, exact=exact) for exact in ("prefer", "off")]
    ways: list[Any] = [partial(each.step, lambda b: task.loss_of(model, b)) for each in tuners]
    ways += [partial(_step, task, model, optimizer, slices=slices) for slices in choices]
    seconds = [0.0] * len(ways)
    for index, batch in enumerate(loader):
        for turn in range(index, index + len(ways)):
            began = time.perf_counter()
            ways[turn % len(ways)](batch)
            if task.device.type == "cuda":
                torch.cuda.synchronize()
            seconds[turn % len(ways)] += time.perf_counter() - began
    return seconds[0] / min(seconds[2:], default=seconds[0]), seconds[0] / seconds[1]
