"""What a tuner keeps about the other ranks."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import OptionError, Overruled
from .._inventory import Inventory
from .buckets import Buckets
from .channel import Channel
from .meetings import Meeting, Meetings
from .wrappers import shares_buffers

# The attempts between waits take time too.
_WAIT_FACTOR = 2


def find_group(wrappers: Sequence[DistributedDataParallel], given: Any) -> Any:
    if given is not None and not (dist.is_available() and isinstance(given, dist.ProcessGroup)):
        raise OptionError(
            "process_group must be a group that this process is in, such as "
            f"torch.distributed.group.WORLD, not a {type(given).__name__}"
        )
    groups = [wrapper.process_group for wrapper in wrappers] + ([] if given is None else [given])
    if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
        raise OptionError("the models and process_group must all span the same ranks")
    return groups[-1] if groups else None


def _timeout_of(group: Any) -> timedelta:
    try:
        timeout: timedelta = group._get_backend(group._device_types[0]).options._timeout
    except (AttributeError, IndexError, RuntimeError):
        return dist.default_pg_timeout
    return timeout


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
        if torch.nn.parameter.is_lazy(parameter):
            raise OptionError("run a model with lazy modules once before sharing it between ranks")
        if type(parameter).__name__ == "DTensor":
            raise OptionError("DTensor is not supported: it waits for other ranks inside the step")


def _can_travel(tensor: torch.Tensor | None) -> bool:
    return (
        type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.is_contiguous()
    )


class Peers:
    """Every rank creates it at the same point of its program."""

    def __init__(self, group: Any, is_given: bool, max_wait_seconds: float) -> None:
        self.group = group
        self._is_given = is_given
        patience = _timeout_of(group) + timedelta(seconds=_WAIT_FACTOR * max_wait_seconds)
        self.meetings = Meetings(Channel(group, patience))
        self._own_buffers: set[int] = set()

    def start(self, inventory: Inventory, wrappers: Sequence[DistributedDataParallel]) -> None:
        """Gives what no wrapper has made equal the first rank's values."""
        with self.meetings.attending():
            self.adopt(inventory, wrappers)
            self.buckets = Buckets(self.group, sum(p.nbytes for p in inventory.parameters))
            self.set_aside(inventory)
            self.meetings.program = inventory.fingerprint()
            try:
                self.meetings.meet(Meeting.START)
            except Overruled:
                rank, reason = min(self.meetings.reasons.items())
                raise OptionError(f"rank {rank} cannot train with this one: {reason}") from None
        self.buckets.warm_up()
        wrapped = {
            id(tensor) for each in wrappers for tensor in each.state_dict(keep_vars=True).values()
        }
        for tensor in [*inventory.parameters, *self.shared_buffers(inventory)]:
            if self._is_given and id(tensor) not in wrapped:
                dense = tensor.detach().contiguous()
                self.buckets.broadcast([dense])
                tensor.detach().copy_(dense)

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

    def set_aside(self, inventory: Inventory) -> None:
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
