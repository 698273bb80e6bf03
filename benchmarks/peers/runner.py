"""Runs one tool through one scenario, in fresh processes."""

import gc
import logging
import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import batchfit
import torch
import torch.distributed as dist
from scenarios import Cap, Scenario, Weather
from workload import Ledger, Shape, Stop, Task

GROUP_TIMEOUT = timedelta(seconds=15)
DEADLINE_SECONDS = 600

# Imports are left out of every tool's time. Those that are missing are ignored.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "torch._dynamo",
        "batchfit._tuner",
        "accelerate",
        "transformers.trainer",
        "lightning",
        "composer",
    ]
)

_FAILURES = {
    "Timed out": "hangs",
    "Application timeout": "hangs",
    "not supported with distributed": "refuses",
    "Expected to have finished reduction": "breaks DDP",
}


@dataclass
class Outcome:
    failure: str | None
    seconds: float = 0
    counts: tuple[int, int, int] = (0, 0, 0)
    start: Any = None
    weights: Any = None
    peak_bytes: int = 0
    step_seconds: float = 0
    """The median time from one update to the next."""
    late_steps: int = 0
    """Updates that were still sliced after a squeeze."""
    returned: Any = None


def _name_failure(error: BaseException) -> str:
    if batchfit.classify(error) == "out_of_memory" or "out-of-memory" in str(error):
        return "out of memory"
    for words, name in _FAILURES.items():
        if words in str(error):
            return name
    return f"{type(error).__name__}: {str(error).splitlines()[0][:70]}"


def _join_group(folder: str, rank: int, task: Task) -> None:
    for name, value in {"RANK": rank, "WORLD_SIZE": task.ranks}.items():
        os.environ[name] = os.environ[f"LOCAL_{name}"] = str(value)
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0", "OMP_NUM_THREADS": "1"}
    if task.device.type == "cuda":
        torch.cuda.set_device(rank)
    backend = "nccl" if task.device.type == "cuda" else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", GROUP_TIMEOUT, task.ranks, rank)


@dataclass
class Runner:
    shape: Shape
    allocator_library: Path
    needs: tuple[int, int] = (0, 0)
    """The bytes that training takes with slices of one, and with the whole batch."""

    def _make_task(self, scenario: Scenario) -> Task:
        batch, steps = self.shape.batch, scenario.steps
        long_sample = steps * batch * 2 // 5 + 1 if scenario.has_long_sample else None
        evaluation = scenario.evaluation_batches * batch
        return Task(self.shape, steps, scenario.ranks, long_sample, evaluation, scenario.program)

    def _measure(
        self, tool: Callable[[Task], Any], scenario: Scenario, folder: str, rank: int
    ) -> Outcome:
        task = self._make_task(scenario)
        if task.ranks > 1:
            _join_group(folder, rank, task)
        start = task.make_model().weights()
        task.loss_of(task.model, task.collate([0])).backward()
        del task.model
        ledger, cap = Ledger(task, scenario.stops_after), Cap(task.device, self.allocator_library)
        spared = replace(scenario, room=None)
        task.watch = weather = Weather(
            scenario if rank == task.ranks - 1 else spared, task, cap, self.needs
        )
        began = time.perf_counter()
        returned = None
        with suppress(Stop):
            returned = tool(task)
        if task.device.type == "cuda":
            torch.cuda.synchronize()
        seconds, peak_bytes = time.perf_counter() - began, cap.peak_bytes()
        cap.set(None)
        return Outcome(
            None,
            seconds,
            ledger.count(),
            start,
            task.model.weights(),
            peak_bytes,
            ledger.step_seconds(),
            weather.sliced_after_squeeze // task.batch,
            returned,
        )

    def _work(
        self, tool: Callable[[Task], Any], scenario: Scenario, folder: str, rank: int
    ) -> None:
        torch.set_num_threads(1)
        # Or each tool's collections would go through every other tool's modules.
        gc.freeze()
        warnings.simplefilter("ignore")
        logging.disable(logging.WARNING)
        try:
            outcome = self._measure(tool, scenario, folder, rank)
        except Exception as error:
            outcome = Outcome(_name_failure(error))
        torch.save(outcome, f"{folder}/{time.monotonic_ns()}.outcome")

    def run(self, tool: Callable[[Task], Any], scenario: Scenario) -> Outcome:
        """Of several ranks, the first failure counts, or else the last to finish."""
        with tempfile.TemporaryDirectory() as folder:
            ranks = [
                _CONTEXT.Process(target=self._work, args=(tool, scenario, folder, rank))
                for rank in range(scenario.ranks)
            ]
            for rank in ranks:
                rank.start()
            for rank in ranks:
                rank.join(DEADLINE_SECONDS)
                rank.kill()
            paths = sorted(Path(folder).glob("*.outcome"))
            outcomes: list[Outcome] = [torch.load(path, weights_only=False) for path in paths]
        if any(rank.exitcode == -6 for rank in ranks):
            return Outcome("a rank aborts")
        if len(outcomes) < scenario.ranks:
            return Outcome("hangs")
        return next((outcome for outcome in outcomes if outcome.failure), outcomes[-1])
