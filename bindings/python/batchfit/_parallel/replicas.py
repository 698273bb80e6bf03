"""Keeping the ranks' copies of a model equal."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from .._errors import OptionError
from .._inventory import Inventory
from .buckets import MIN_BUCKET_BYTES, Buckets
from .channel import channel_for
from .overlap import Habits
from .sync_points import SyncPoints
from .wrappers import shares_buffers


def _check_modules(inventory: Inventory) -> None:
    if not inventory.parameters:
        raise OptionError("a model that is shared between ranks needs parameters")
    for module in inventory.modules:
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag)) and module.sparse:
            raise OptionError(
                f"{type(module).__name__}(sparse=True) is not supported across ranks: summing "
                "sparse gradients takes memory that cannot be set aside"
            )
    for parameter in inventory.parameters:
        if is_lazy(parameter):
            raise OptionError("run a model with lazy modules once before sharing it between ranks")


def _can_travel(buffer: torch.Tensor) -> bool:
    """An expanded tensor cannot be written to, and a large one must travel as it lies."""
    if type(buffer) is not torch.Tensor or buffer.layout != torch.strided:
        return False
    if buffer.is_contiguous():
        return True
    is_dense = torch.empty_like(buffer, device="meta").stride() == buffer.stride()
    return is_dense or (0 not in buffer.stride() and buffer.nbytes <= MIN_BUCKET_BYTES)


class Replicas:
    def __init__(
        self,
        group: Any,
        is_given: bool,
        max_wait_seconds: Callable[[], float],
        inventory: Inventory,
    ) -> None:
        self._group, self._is_given, self._max_wait_seconds = group, is_given, max_wait_seconds
        self.buckets = Buckets(group, sum(p.nbytes for p in inventory.parameters if not is_lazy(p)))
        self.are_gradients_summed = False
        """Whether the gradients that are pending are all ranks' already."""
        self.habits = Habits()
        self._own_buffers: set[int] = set()
        self._equal = WeakIdKeyDictionary()
        self._strangers: list[torch.Tensor] = []
        self._has_met = False

    @cached_property
    def sync_points(self) -> SyncPoints:
        """The first use is collective."""
        return SyncPoints(channel_for(self._group), self._max_wait_seconds)

    def make_equal(self, fingerprint: int) -> None:
        """Gives the first rank's values to whatever is new and no wrapper has made equal."""
        if self._has_met and not self._strangers:
            return
        self.sync_points.start(fingerprint)
        if not self._has_met:
            self.buckets.warm_up(self._summed_types)
        self._has_met = True
        while self._strangers:
            tensor = self._strangers.pop()
            dense = tensor.detach().contiguous()
            self.buckets.broadcast([dense])
            tensor.detach().copy_(dense)
            self._equal[tensor] = True

    def adopt(self, inventory: Inventory, wrappers: Sequence[DistributedDataParallel]) -> None:
        """For a model that is new or has changed."""
        _check_modules(inventory)
        wrapped = {id(parameter) for wrapper in wrappers for parameter in wrapper.parameters()}
        loose = [p for p in inventory.parameters if p.requires_grad and id(p) not in wrapped]
        if loose and not self._is_given:
            raise OptionError(
                f"a parameter of shape {tuple(loose[0].shape)} is outside DistributedDataParallel; "
                "if all ranks are to share it, wrap it too or pass process_group="
            )
        keeping = [wrapper for wrapper in wrappers if not shares_buffers(wrapper)]
        self._own_buffers = {id(module) for wrapper in keeping for module in wrapper.modules()}
        self._set_aside(inventory)
        types = [p.dtype for p in inventory.parameters if p.is_floating_point()]
        self._summed_types = list(dict.fromkeys([torch.float32, *types]))
        for wrapper in wrappers:
            if wrapper not in self._equal:
                for each in (wrapper, *wrapper.parameters(), *wrapper.buffers()):
                    self._equal[each] = True
        shared = [p for p in inventory.parameters if self._is_given or id(p) in wrapped]
        # Later, every update shares the buffers anyway.
        shared += self.shared_buffers(inventory) if self._is_given and not self._has_met else []
        self._strangers = [tensor for tensor in shared if tensor not in self._equal]

    def _set_aside(self, inventory: Inventory) -> None:
        for device in dict.fromkeys(p.device for p in inventory.parameters if p.requires_grad):
            self.buckets.set_aside(device)
        self.home = next(
            (p for p in inventory.parameters if p.requires_grad), inventory.parameters[0]
        ).device
        """Where the losses are summed, and the buffers that are shared lie."""
        self.buckets.set_aside(self.home)

    def shared_buffers(self, inventory: Inventory) -> list[torch.Tensor]:
        """One that is not persistent is a cache, which may differ from rank to rank."""
        return [
            buffer
            for module in inventory.buffered
            if id(module) not in self._own_buffers
            for name, buffer in module._buffers.items()
            if buffer is not None
            and name not in module._non_persistent_buffers_set
            and _can_travel(buffer)
            and buffer.device == self.home
        ]
