"""Which way of training a tuner's arguments ask for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from .._inventory import Inventory
from .._update.updater import Updater
from .one_process import OneProcess
from .replicas import Replicas
from .replicated import Replicated


def choose_parallelism(
    group: Any,
    is_given: bool,
    max_wait_seconds: float,
    models: Sequence[nn.Module],
    optimizers: Sequence[torch.optim.Optimizer],
    updater: Updater,
) -> OneProcess:
    """`is_given` tells that the user named the group, and so shares what no wrapper holds too."""
    if group is None:
        return OneProcess()
    replicas = Replicas(group, is_given, max_wait_seconds, Inventory(models, optimizers))
    return Replicated(group, replicas, updater)
