"""What happens to memory during a run. Every failure is a real one of PyTorch's allocator."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from capped import install_allocator
from workload import Batch, Task

SQUEEZE = (0.3, 0.5)
"""The part of the run, in samples that have gone forward, during which a squeeze lasts."""


@dataclass(frozen=True)
class Scenario:
    """Room is the share of one whole batch's activations that fits. None is no cap."""

    title: str
    steps: int = 100
    room: float | None = None
    squeezed_room: float | None = None
    has_long_sample: bool = False
    starves_an_update: bool = False
    evaluation_batches: int = 0
    ranks: int = 1
    stops_after: int | None = None
    program: str = "plain"


SCENARIOS = {
    "cap": Scenario("a fixed cap", steps=500, room=0.4),
    "squeeze": Scenario("a squeeze that ends", room=1.5, squeezed_room=0.2),
    "long": Scenario("one long sample", room=1.5, has_long_sample=True),
    "optimizer": Scenario("a fault in the optimizer", starves_an_update=True),
    "evaluation": Scenario("a fault in evaluation", room=1.5, evaluation_batches=8),
    "rank": Scenario("a fault on one rank", room=0.4, ranks=2),
    "norm": Scenario("BatchNorm", room=0.4, program="batch norm"),
    "tokens": Scenario("a token mean", room=0.4, program="token mean"),
    "contrast": Scenario("a contrastive loss", room=0.4, program="contrastive"),
}


class Cap:
    def __init__(self, device: torch.device, allocator_library: Path) -> None:
        self._host = install_allocator(allocator_library) if device.type == "cpu" else None

    def held_bytes(self) -> int:
        if self._host is not None:
            return int(self._host.live_bytes)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def peak_bytes(self) -> int:
        return torch.cuda.max_memory_reserved() if self._host is None else self._host.peak_bytes

    def set(self, limit_bytes: int | None) -> None:
        if self._host is not None:
            self._host.limit_bytes = limit_bytes or 1 << 62
            return
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((limit_bytes or total) / total)


class Weather:
    """Moves the cap as the model is used, whichever tool uses it."""

    def __init__(self, scenario: Scenario, task: Task, cap: Cap, needs: tuple[int, int]) -> None:
        self._scenario, self._task, self._cap, self._needs = scenario, task, cap, needs
        self._seen = 0
        self.sliced_after_squeeze = 0
        """In samples."""
        self._is_squeezed = self._has_starved = self._is_starving = False
        self._give(scenario.room)

    def _give(self, room: float | None) -> None:
        least, whole = self._needs
        self._cap.set(None if room is None else int(least + room * (whole - least)))

    def __call__(self, batch: Batch, loss: Any) -> None:
        """Before a forward pass with its batch, and after it with its loss."""
        scenario, progress = self._scenario, self._seen / self._task.samples
        if loss is not None:
            if scenario.starves_an_update and progress > 0.4 and not self._has_starved:
                self._has_starved = True
                engine = torch.autograd.Variable._execution_engine
                loss.register_hook(lambda _: engine.queue_callback(self._starve))
            return
        samples = len(batch["ids"])
        self._seen += samples
        self.sliced_after_squeeze += samples * (
            progress >= SQUEEZE[1] and samples < self._task.batch
        )
        is_squeezed = scenario.squeezed_room is not None and SQUEEZE[0] <= progress < SQUEEZE[1]
        if is_squeezed != self._is_squeezed or self._is_starving:
            self._give(scenario.squeezed_room if is_squeezed else scenario.room)
        self._is_squeezed, self._is_starving = is_squeezed, False

    def _starve(self) -> None:
        """From the end of backward to the next forward, there is room for one large tensor."""
        self._is_starving = True
        self._cap.set(self._cap.held_bytes() + max(p.nbytes for p in self._task.model.parameters()))
