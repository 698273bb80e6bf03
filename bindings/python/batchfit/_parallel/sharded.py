"""Training a model whose weights are spread over the ranks, by FSDP or as DTensors."""

import zlib
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._errors import EmptyBatch, OptionError
from .._inventory import Inventory
from .._local import is_distributed, local_of
from .._update.updater import Updater
from . import fsdp1
from .buckets import Buckets
from .channel import channel_for
from .lockstep import Lockstep
from .one_process import Alone, Apart, OneProcess
from .shards import Shards
from .sharing import Averaging
from .sync_points import SyncPoint, SyncPoints
from .wrappers import find_wrappers


def _older_wrappers(shards: Shards) -> list[Any]:
    return [unit.wrapper for unit in shards.units if isinstance(unit, fsdp1.Unit)]


def _find_meshes(models: Sequence[nn.Module]) -> list[Any]:
    weights: list[Any] = [p for model in models for p in model.parameters() if is_distributed(p)]
    return list(dict.fromkeys(weight.device_mesh for weight in weights))


def find_shard_group(models: Sequence[nn.Module], shards: Shards, given: Any) -> Any:
    """The ranks that must unwind together, or None if nothing is sharded."""
    shards.settle()
    meshes, wrappers = _find_meshes(models), _older_wrappers(shards)
    groups = [group for mesh in meshes for group in mesh.get_all_groups()]
    sizes = [mesh.size() for mesh in meshes]
    for wrapper in wrappers:
        across = getattr(wrapper, "_inter_node_pg", None)
        groups += [wrapper.process_group, *([across] if across else [])]
        sizes.append(wrapper.process_group.size() * (across.size() if across else 1))
    if not groups:
        return None
    if find_wrappers(models):
        raise OptionError(
            "DistributedDataParallel is not supported beside FSDP or DTensors: shard every model, "
            "on a mesh with a dimension for the replicas"
        )
    needed = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
    candidates: list[Any] = [dist.group.WORLD, *groups] if given is None else [given]
    for group in candidates:
        fits = group.size() == max(*sizes, len(needed)) or given is not None
        if fits and needed <= set(dist.get_process_group_ranks(group)):
            return group
    if given is None and max(sizes) < len(needed):
        return dist.group.WORLD
    raise OptionError("pass a process_group= that holds every rank which shares the model")


def _clip_distributed(parameters: Sequence[torch.Tensor], max_norm: float) -> torch.Tensor:
    """PyTorch's own takes the gradients of one mesh at a time."""
    by_mesh: dict[Any, list[torch.Tensor]] = {}
    for grad in (p.grad for p in parameters if p.grad is not None):
        by_mesh.setdefault(getattr(grad, "device_mesh", None), []).append(grad)
    norms: list[Any] = [torch.nn.utils.get_total_norm(grads) for grads in by_mesh.values()]
    norms = [norm.full_tensor() if is_distributed(norm) else norm for norm in norms]
    total = norms[0] if len(norms) == 1 else torch.nn.utils.get_total_norm(norms)
    factor = torch.clamp(max_norm / (total + 1e-6), max=1.0)
    for grads in by_mesh.values():
        torch._foreach_mul_(list(map(local_of, grads)), factor.to(grads[0].device))
    return total


class Sharded(OneProcess):
    """The model reduces its gradients by itself. Every call is made in lockstep."""

    is_sharded = True

    def __init__(
        self, group: Any, max_wait_seconds: Callable[[], float], shards: Shards, updater: Updater
    ) -> None:
        super().__init__()
        self.group = group
        self._meet = cache(lambda: SyncPoints(channel_for(group), max_wait_seconds))
        self._shards, self._updater = shards, updater
        self._lockstep = Lockstep(self._meet, updater, shards, is_on=True)
        self._buckets = Buckets(group, 0)
        self._fingerprint = 0
        updater.clip = self._clip

    def _clip(self, parameters: Sequence[torch.Tensor], max_norm: float) -> torch.Tensor:
        with torch.no_grad():
            for root in _older_wrappers(self._shards)[:1]:
                norm: torch.Tensor = root.clip_grad_norm_(max_norm)
                return norm
            return _clip_distributed(parameters, max_norm)

    def use_models(self, models: Sequence[nn.Module]) -> None:
        self._shards.use_models(models)
        if find_shard_group(models, self._shards, self.group) is None:
            raise OptionError("a model that is not sharded needs a new tuner, made on every rank")
        wrappers = _older_wrappers(self._shards)
        if wrappers and self._updater.max_grad_norm is not None:
            clipped = set(wrappers[0].parameters())
            if any(p.requires_grad and p not in clipped for m in models for p in m.parameters()):
                raise OptionError(
                    "max_grad_norm needs all weights within one FullyShardedDataParallel; clip "
                    "in before_update instead"
                )

    def take_inventory(
        self, models: Sequence[nn.Module], optimizers: Sequence[torch.optim.Optimizer]
    ) -> Inventory:
        self._shards.settle()
        return Inventory(models, optimizers, self._shards.devices, self._shards.muting)

    def start(self, take_inventory: Callable[[], Inventory]) -> None:
        with self.attending():
            take_inventory()
            self._meet().start(self._fingerprint)

    def adopt(self, inventory: Inventory) -> None:
        """Shards differ in shape, so the ranks compare less of their models."""
        kinds = [type(optimizer).__name__ for optimizer in inventory.optimizers]
        self._fingerprint = zlib.crc32(repr((kinds, len(inventory.modules))).encode())
        kinds = [device.type for device in self.group._device_types]
        devices = [*inventory.accelerators(), torch.device("cpu")]
        self._home = next(device for device in devices if device.type in kinds)
        self._buckets.set_aside(self._home)

    def attending(self) -> AbstractContextManager[None]:
        return self._meet().attending()

    attending_evaluation = attending

    def accept_empty(self, error: EmptyBatch) -> None:
        raise EmptyBatch(f"with a sharded model, every rank needs a sample, and {error}") from None

    def share(self, call: str, inventory: Inventory) -> Alone:
        if call == "step_coupled":
            raise OptionError(
                "step_coupled is not supported with a sharded model; use step, with a loss that "
                "gathers the embeddings"
            )
        self._meet().program = zlib.crc32(call.encode(), self._fingerprint)
        parts = self._lockstep, self._buckets, self._home
        return Averaging(self._meet(), *parts, inventory, self._updater, call)

    def share_evaluation(self, inventory: Inventory) -> Alone:
        return self.share("map", inventory)

    def keep_apart(self) -> Alone:
        return Apart(self._lockstep.stand_ins.around_pass)

    def exchange(self, message: bytes) -> list[bytes]:
        return self._meet().meet(SyncPoint.EXCHANGE, message)
