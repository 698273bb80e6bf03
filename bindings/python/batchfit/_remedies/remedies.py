"""PyTorch's remedies, as the step uses them. Nothing here decides when, or how much."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from .._inventory import Inventory, parameters_of
from . import offload, optimizer_state
from .blocks import find_blocks
from .eager import running_eagerly
from .failure import RemedyFailed
from .recompute import Recompute
from .saved_tensors import CAN_STACK_HOOKS, is_refusal_of_hooks
from .streaming import can_stream, has_many_tensor_step, step_in_runs

__all__ = ["NARROW_TYPES", "OFFERS", "Offer", "Remedies", "RemedyFailed"]

NARROW_TYPES = (torch.float16, torch.bfloat16)

_UNCHANGED = nullcontext()


class Offer(NamedTuple):
    name: str
    cost: float
    """The share of a step's time that it adds at its full level."""
    unit: str
    """What its levels count. Empty if it has only one."""
    helps_slices: bool = False
    helps_update: bool = False
    helps_evaluation: bool = False


OFFERS = (
    Offer("single_tensor_update", 0.02, "", helps_update=True),
    Offer("offload_accumulation", 0.1, "", helps_slices=True),
    Offer("recompute", 0.35, "blocks", helps_slices=True),
    Offer("offload", 0.5, "parts", helps_slices=True),
    Offer(
        "offload_optimizer",
        0.8,
        "parts",
        helps_slices=True,
        helps_update=True,
        helps_evaluation=True,
    ),
)
_OF_UPDATE = [offer.name for offer in OFFERS if offer.helps_update]


def _gains_by_streaming(optimizer: Optimizer) -> bool:
    return can_stream(optimizer) and any(
        has_many_tensor_step(group) and len(group["params"]) > 1 for group in optimizer.param_groups
    )


class Remedies:
    """One for each tuner. While every level is 0, nothing is patched, hooked or allocated."""

    def __init__(self) -> None:
        self._levels: Mapping[str, int] = {}
        self._optimizers: Sequence[Optimizer] = ()
        self._recompute = Recompute([], [])
        self._offload = offload.Offload()
        self._state = optimizer_state.OptimizerState()
        self._changes_slices = False

    def count_levels(self, inventory: Inventory) -> dict[str, int]:
        """By name, and 0 for a remedy that cannot help. Later calls are about this inventory."""
        optimizers = self._optimizers = inventory.optimizers
        trained = [p for p in inventory.parameters if p.requires_grad]
        blocks = find_blocks(inventory.modules) if CAN_STACK_HOOKS else []
        self._recompute = Recompute(blocks, inventory.accelerators())
        has_state = any(map(optimizer_state.count_state_tensors, optimizers))
        return {
            "single_tensor_update": int(any(map(_gains_by_streaming, optimizers))),
            "offload_accumulation": int(any(p.dtype in NARROW_TYPES for p in trained)),
            "recompute": self._recompute.levels,
            "offload": offload.LEVELS if CAN_STACK_HOOKS else 0,
            "offload_optimizer": optimizer_state.LEVELS if has_state else 0,
        }

    def begin_attempt(self, levels: Mapping[str, int], updates: bool) -> None:
        """A name that is left out has level 0. Optimizer state comes back only for an update.

        It may raise RemedyFailed or run out of memory, and can then be called again."""
        self._levels = levels
        self._changes_slices = bool(levels.get("recompute") or levels.get("offload"))
        if not levels.get("offload"):
            self._offload.release()
        level = levels.get("offload_optimizer", 0)
        if level or (updates and self._state.is_in_use):
            self._state.arrange(self._optimizers, level, brings_back=updates)

    @property
    def offloads_accumulation(self) -> bool:
        return bool(self._levels.get("offload_accumulation"))

    def around_slice(self) -> AbstractContextManager[None]:
        """Goes around both forward and backward. Leaving it can raise RemedyFailed too."""
        return self._changing_slice() if self._changes_slices else _UNCHANGED

    @contextmanager
    def _changing_slice(self) -> Iterator[None]:
        recomputed, offloaded = self._levels.get("recompute"), self._levels.get("offload")
        if offloaded == offload.LEVELS:
            # Every activation leaves the device. A block's would all come back at once.
            recomputed = 0
        # So that a use within this one adds nothing.
        self._changes_slices = False
        try:
            with ExitStack() as stack:
                stack.enter_context(running_eagerly())
                if offloaded:
                    stack.enter_context(self._offload.applied(offloaded))
                if recomputed:
                    stack.enter_context(self._recompute.applied(recomputed))
                yield
        except RuntimeError as error:
            if not is_refusal_of_hooks(error):
                raise
            name = "offload" if offloaded else "recompute"
            raise RemedyFailed(
                name, f"the program allows no saved-tensor hooks ({error})"
            ) from None
        finally:
            self._changes_slices = True

    def _streams(self, optimizer: Optimizer) -> bool:
        """Whether its update's temporaries are those of its largest parameter alone."""
        if self._state.holds_part_of(optimizer):
            return can_stream(optimizer)
        return bool(self._levels.get("single_tensor_update")) and _gains_by_streaming(optimizer)

    @property
    def update_levels(self) -> tuple[int, ...]:
        """Of those that change how much memory the update takes."""
        levels = tuple([self._levels.get(name, 0) for name in _OF_UPDATE])
        return levels if any(levels) else ()

    def step_optimizer(self, optimizer: Optimizer) -> None:
        """In place of `optimizer.step()`. It never raises RemedyFailed."""
        if self._streams(optimizer):
            with self._state.own_step():
                step_in_runs(optimizer, partial(self._state.at_hand, optimizer))
        elif self._state.holds_part_of(optimizer):
            with self._state.own_step(), self._state.at_hand(optimizer, parameters_of([optimizer])):
                optimizer.step()
        else:
            optimizer.step()

    def drop_attempt(self) -> None:
        """After a failure. Optimizer state stays where it is, since moving it may need memory."""
        self._levels, self._changes_slices = {}, False
