"""Which way of training a tuner's arguments ask for."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from .._inventory import Inventory
from .._update.updater import Updater
from .one_process import OneProcess
from .replicas import Replicas
from .replicated import Replicated
from .sharded import Sharded, find_shard_group
from .shards import Shards, is_sharded
from .wrappers import find_group, find_wrappers


class Choice:
    """
    Attributes:
        group: The ranks that work together, or None.
        current: The way, once it is made.
    """

    current: OneProcess

    def __init__(self, models: Sequence[nn.Module], given: Any) -> None:
        self._shards = Shards()
        # The user has named the group, and so shares what no wrapper holds too.
        self._is_given = given is not None
        replicating = find_group(find_wrappers(models), given)
        self._shards.use_models(models)
        sharding = find_shard_group(models, self._shards, given)
        self.group = replicating if sharding is None else sharding

    def make(
        self, max_wait_seconds: Callable[[], float], inventory: Inventory, updater: Updater
    ) -> None:
        self._make_sharded = partial(Sharded, self.group, max_wait_seconds, self._shards, updater)
        if self.group is None:
            self.current = OneProcess()
        elif any(map(is_sharded, inventory.models)):
            self.current = self._make_sharded()
        else:
            replicas = Replicas(self.group, self._is_given, max_wait_seconds, inventory)
            self.current = Replicated(self.group, replicas, updater)

    def use_models(self, models: Sequence[nn.Module]) -> bool:
        """Tells whether the way has changed, as when a trainer shards its model to train it."""
        changes = self._is_given and not self.current.is_sharded and any(map(is_sharded, models))
        way = self._make_sharded() if changes else self.current
        way.use_models(models)
        if changes:
            self.current.use_optimizers([])
        self.current = way
        return changes

    def bypassing(self, runs_backward: bool) -> AbstractContextManager[None]:
        return self.current.bypassing(runs_backward)
