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
from .shards import is_sharded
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

    @property
    def in_lockstep(self) -> bool:
        """Whether all ranks must make the same passes."""
        return False

    @property
    def is_outrun(self) -> bool:
        """Whether another rank has gone on to a new attempt."""
        return False

    @property
    def obstacle(self) -> str | None:
        """Where the ranks' slices have parted ways in this call."""
        return None

    @property
    def shares_gradients(self) -> bool:
        """Whether a trial's backward has sent any to other ranks, by the program's own code."""
        return False

    def around_pass(self, is_of_check: bool, slices: int) -> AbstractContextManager[None] | None:
        return None

    def around_update(self) -> AbstractContextManager[None]:
        return _NOTHING

    def pool(self, value: Any) -> Sequence[Any]:
        """The different values that ranks in lockstep have here, in the same order on each."""
        return [value]

    def propose(self, proposal: tuple[int, ...]) -> tuple[list[Any], bool]:
        """Gives all ranks' proposals, or with True their votes."""
        return [proposal], False

    def weigh(self, samples: int, loss: BatchLoss, whole: Callable[[], Any] | None) -> float:
        """Makes the loss a part of all ranks' loss, and gives all their samples."""
        return samples

    def count_in_all(self, own: int, by_samples: float) -> float:
        """The samples that this rank's are a share of. `by_samples` follows from `weigh`."""
        return by_samples

    def begin_attempt(self) -> None:
        pass

    def join(
        self, embeddings: Any, batch: Batch, for_loss: Callable[[Any], Any]
    ) -> tuple[Any, Any, int, float]:
        """For a loss that compares samples: its two arguments, their samples, and its share."""
        return embeddings, for_loss(batch.whole()), batch.samples, 1

    def expect_last_backward(self, slices: int) -> None:
        pass

    def end_backward(self) -> None:
        pass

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


class Apart(Alone):
    """For a call that one rank may make alone, although its program talks to the others."""

    def __init__(self, standing_in: Callable[[], AbstractContextManager[None]]) -> None:
        self._standing_in = standing_in

    def around_pass(self, is_of_check: bool, slices: int) -> AbstractContextManager[None]:
        return self._standing_in()


class OneProcess:
    """What a tuner keeps about the other ranks. Here there are none."""

    is_sharded = False

    def __init__(self) -> None:
        self.group: Any = None
        self.wrappers: list[nn.parallel.DistributedDataParallel] = []
        self._may_meet_wrappers = dist.is_available() and dist.is_initialized()

    def use_models(self, models: Sequence[nn.Module]) -> None:
        wrappers = find_wrappers(models)
        if find_group(wrappers, self.group) is not self.group or any(map(is_sharded, models)):
            raise OptionError("a model that ranks share needs a new tuner, made on every rank")
        self.wrappers = wrappers

    def use_optimizers(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        pass

    def take_inventory(
        self, models: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer]
    ) -> Inventory:
        return Inventory(models, optimizers)

    def start(self, take_inventory: Callable[[], Inventory]) -> None:
        """Meets the other ranks, which the first collective call would do otherwise."""
        if self._may_meet_wrappers:
            take_inventory()

    def adopt(self, inventory: Inventory) -> None:
        """For a model that is new or has changed."""
        if any(map(is_sharded, inventory.models)):
            raise OptionError("the model has been sharded since the tuner was made; make it anew")
        talks = inventory.has_sync_batch_norm or inventory.has_collective_optimizer
        if talks and inventory.optimizers and self.group is None and self._may_meet_wrappers:
            raise OptionError(
                "SyncBatchNorm and ZeroRedundancyOptimizer talk to other ranks; give the tuner the "
                "DistributedDataParallel, or pass process_group="
            )

    def attending(self) -> AbstractContextManager[None]:
        """Goes around the start of each call that every rank makes."""
        return _NOTHING

    def attending_evaluation(self) -> AbstractContextManager[None]:
        return _NOTHING

    def accept_empty(self, error: EmptyBatch) -> None:
        raise error

    def share(self, call: str, inventory: Inventory) -> Alone:
        """For one call of the tuner's method of that name."""
        return ALONE

    def share_evaluation(self, inventory: Inventory) -> Alone:
        return ALONE

    def keep_apart(self) -> Alone:
        """For `verify` and `drill`."""
        return ALONE

    def exchange(self, message: bytes) -> list[bytes]:
        return [message]

    def bypassing(self, runs_backward: bool) -> AbstractContextManager[None]:
        """Goes around all code of the user's that a call runs."""
        return bypassing(self.wrappers, runs_backward) if self._may_meet_wrappers else _NOTHING
