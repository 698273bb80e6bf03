"""What an update changes in optimizers, which may wrap others and keep state of their own."""

from collections.abc import Iterable
from typing import Any

import torch

_SAVED_WHOLE = ("state", "param_groups")
_MAX_DEPTH = 4


def _is_optimizer(value: Any) -> bool:
    return hasattr(type(value), "step") and all(
        hasattr(value, n) for n in ("param_groups", "state")
    )


class OptimizerParts:
    """The arguments for a snapshot.

    Attributes:
        contents: To save with all that they hold.
        containers: Of which only the identity of each item is to be saved.
    """

    def __init__(self, optimizers: Iterable[Any]) -> None:
        self.contents: list[Any] = []
        self.containers: list[Any] = []
        self._seen: set[int] = set()
        for optimizer in optimizers:
            self._search(optimizer, 0)

    def _search(self, value: Any, depth: int) -> None:
        if id(value) in self._seen or depth > _MAX_DEPTH:
            return
        self._seen.add(id(value))
        children: Iterable[Any] = ()
        if isinstance(value, torch.Tensor):
            # The weights that an update changes are saved anyway.
            self.contents += [] if value.requires_grad else [value]
        elif isinstance(value, dict):
            self.containers.append(value)
            children = value.values()
        elif isinstance(value, (list, tuple)):
            children = value
        elif _is_optimizer(value):
            self.contents += [value.state, *value.param_groups]
            self.containers += [vars(value), *(group["params"] for group in value.param_groups)]
            # A hook that has removed itself stays removed.
            children = [
                child
                for name, child in vars(value).items()
                if name not in _SAVED_WHOLE and not name.endswith("_hooks")
            ]
            depth = 0
        for child in children:
            self._search(child, depth + 1)
