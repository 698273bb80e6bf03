"""The model and data that every tool trains, and the tally of what went into its updates."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader

Batch = dict[str, torch.Tensor]

WORDS, CLASSES = 256, 10


@dataclass(frozen=True)
class Shape:
    batch: int
    length: int
    width: int
    device: str


class Normalised(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear, self.norm = nn.Linear(width, width, bias=False), nn.BatchNorm1d(width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + F.gelu(self.norm(self.linear(x).flatten(0, 1))).view_as(x)


class Net(nn.Module):
    """Classifies a sequence. As the "plain" program, slices change only its rounding."""

    def __init__(
        self, program: str, width: int, samples: int, watch: Callable[[Batch, Any], None] | None
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.program = program
        self.words = nn.Embedding(WORDS, width)
        self.body = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        if program == "batch norm":
            self.body = nn.Sequential(*(Normalised(width) for _ in range(8)))
        self.head = nn.Linear(width, CLASSES)
        # Adds nothing to the loss, but its gradient shows which samples an update holds.
        self.tally = nn.Parameter(torch.zeros(samples))
        self.watch = watch

    def _loss(self, tokens: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        hidden, mask = self.body(self.words(tokens)).tanh(), (tokens > 0).unsqueeze(2)
        if self.program == "token mean":
            # A sequence's first word decides how many of its words have a label.
            has_label = torch.arange(tokens.shape[1], device=tokens.device) <= tokens[:, :1] % 32
            targets = (tokens % CLASSES).where(has_label, -100)
            return F.cross_entropy(self.head(hidden).flatten(0, 1), targets.flatten())
        if self.program == "contrastive":
            left, right = (F.normalize(self.head(half.mean(1))) for half in hidden.chunk(2, 1))
            return F.cross_entropy(5 * left @ right.T, torch.arange(len(left), device=left.device))
        return F.cross_entropy(self.head((hidden * mask).sum(1) / mask.sum(1)), labels)

    def forward(self, tokens: torch.Tensor, labels: torch.Tensor, ids: torch.Tensor) -> Batch:
        if self.watch is not None:
            self.watch({"ids": ids}, None)
        marks = self.tally[ids].mean()
        loss = self._loss(tokens, labels) + (marks - marks.detach())
        if self.watch is not None:
            self.watch({}, loss)
        return {"loss": loss}

    def weights(self) -> torch.Tensor:
        return torch.cat(
            [p.detach().cpu().flatten() for p in self.parameters() if p is not self.tally]
        )


@dataclass
class Task:
    """One pass over `steps` batches in order, and then perhaps an evaluation in one large batch."""

    shape: Shape
    steps: int
    ranks: int = 1
    long_sample: int | None = None
    evaluation: int = 0
    program: str = "plain"
    watch: Callable[[Batch, Any], None] | None = None

    def __post_init__(self) -> None:
        self.samples = self.steps * self.shape.batch * self.ranks
        self.batch = self.shape.batch
        self.device = torch.device(self.shape.device)
        self._tokens = np.random.default_rng(0).integers(
            1, WORDS, (self.samples, self.shape.length)
        )

    def make_model(self) -> Net:
        self.model = Net(self.program, self.shape.width, self.samples, self.watch).to(self.device)
        return self.model

    def make_optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.Adam(model.parameters(), 1e-3, eps=1e-4)

    def collate(self, ids: Sequence[int]) -> Batch:
        tokens = self._tokens[list(ids)]
        if self.long_sample in ids:
            is_long = np.array([[each == self.long_sample] for each in ids])
            tokens = np.concatenate([tokens, np.tile(tokens * is_long, 7)], 1)
        labels = tokens[:, 0] % CLASSES
        return {
            "tokens": torch.tensor(tokens),
            "labels": torch.tensor(labels),
            "ids": torch.tensor(ids),
        }

    def loader(self, batch: int, rank: int | None = None, samples: int | None = None) -> Any:
        """Of one rank's samples, or of all for a tool that shares them out itself."""
        ids: Any = range(samples or self.samples)
        if rank is not None:
            ids = ids[rank :: self.ranks]
        return DataLoader(ids, batch, collate_fn=self.collate)

    def loss_of(self, model: nn.Module, batch: Batch) -> Any:
        return model(**{name: part.to(self.device) for name, part in batch.items()})["loss"]


class Stop(Exception):
    """Ends a run that only measures its memory."""


class Ledger:
    """Watches every optimizer in the process."""

    def __init__(self, task: Task, stops_after: int | None) -> None:
        self._task, self._stops_after = task, stops_after
        self._times: list[float] = []
        self._uses = torch.zeros(task.samples, dtype=torch.int32, device=task.device)
        self._last = torch.zeros((), dtype=torch.int64, device=task.device)
        register_optimizer_step_post_hook(self._note_update)

    def _note_update(self, *_: Any) -> None:
        if (marks := self._task.model.tally.grad) is not None:
            is_used = marks != 0
            self._uses += is_used
            self._last = torch.where(self._uses[-1] > 0, self._last, is_used.sum())
        self._times.append(time.perf_counter())
        if len(self._times) == self._stops_after:
            raise Stop

    def step_seconds(self) -> float:
        return float(np.median(np.diff(self._times)))

    def count(self) -> tuple[int, int, int]:
        """The batch of the last update but one, and the samples that were lost and repeated."""
        return int(self._last), int((self._uses == 0).sum()), int((self._uses - 1).clamp(0).sum())
