"""Training in one process. Other ways of training derive from it, and fill in its blanks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._data.batch import Batch
from .._data.loss import BatchLoss
from .._errors import EmptyBatch, OptionError
from .._inventory import Inventory
from .._results import Result
from .sync_points import Vote
from .wrappers import bypassing, find_group, find_wrappers

_NOTHING = nullcontext()


class Alone:
    """The points at which one call works with other ranks, in their order. Here there are none.

    Attributes:
        needs_snapshot: What the ranks have settled for the update. None leaves it to this one.
        reasons: Why ranks have failed, by rank.
    """

    across_ranks = False
    needs_snapshot: bool | None = None
    reasons: Mapping[int, str] = {}

    def weigh(self, samples: int, loss: BatchLoss, whole: Callable[[], Any] | None) -> int:
        """Makes the loss a part of all ranks' loss, and gives all their samples."""
        return samples

    def begin_attempt(self) -> None:
        pass

    def join(
        self, embeddings: Any, batch: Batch, for_loss: Callable[[Any], Any]
    ) -> tuple[Any, Any, int, float]:
        """For a loss that compares samples: its two arguments, their samples, and its share."""
        return embeddings, for_loss(batch.whole()), batch.samples, 1

    def prepare(self, terms: Mapping[str, torch.Tensor], exact: bool | None) -> None:
        """After the last slice."""

    def vote(self, vote: Vote, reason: bytes) -> tuple[list[Vote], bool]:
        """Gives all ranks' votes, and whether this rank's slices must be run again."""
        return [vote], False

    def withdraw(self, error: BaseException) -> None:
        """In place of a vote, for a call that is abandoned."""

    def sum(self, result: Result) -> None:
        """The losses and gradients of this call's slices."""

    def sum_pending(self, result: Result) -> None:
        """The gradients that earlier calls have left."""

    def meet_before_step(self) -> None:
        pass

    def commit(self) -> None:
        pass


ALONE = Alone()


class OneProcess:
    """What a tuner keeps about the other ranks. Here there are none."""

    def __init__(self) -> None:
        self.group: Any = None
        self.wrappers: list[nn.parallel.DistributedDataParallel] = []
        self._may_meet_wrappers = dist.is_available() and dist.is_initialized()

    def use_models(self, models: Sequence[nn.Module]) -> None:
        wrappers = find_wrappers(models)
        if find_group(wrappers, self.group) is not self.group:
            raise OptionError("a model that ranks share needs a new tuner, made on every rank")
        self.wrappers = wrappers

    def use_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        pass

    def start(self, take_inventory: Callable[[], Inventory]) -> None:
        """Meets the other ranks, which the first collective call would do otherwise."""

    def adopt(self, inventory: Inventory) -> None:
        """For a model that is new or has changed."""

    def attending(self) -> AbstractContextManager[None]:
        """Goes around the start of each call that every rank makes."""
        return _NOTHING

    def accept_empty(self, error: EmptyBatch) -> None:
        raise error

    def share(self, call: str, inventory: Inventory) -> Alone:
        """For one call of the tuner's method of that name."""
        return ALONE

    def exchange(self, message: bytes) -> list[bytes]:
        return [message]

    def bypassing(self, runs_backward: bool) -> AbstractContextManager[None]:
        """Goes around all code of the user's that a call runs."""
        return bypassing(self.wrappers, runs_backward) if self._may_meet_wrappers else _NOTHING
