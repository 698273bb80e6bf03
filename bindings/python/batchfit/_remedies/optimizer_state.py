"""The remedy `offload_optimizer`: optimizer state lives off the device.

A tensor of the state keeps its identity, and only its `data` is moved, so the optimizer's tables
and `state_dict()` stay valid. Whether it is parked is read from its storage and recorded nowhere
else. A rollback or a `load_state_dict` therefore cannot leave a record out of date.

The CPU computes on parked state where it lies, in a mapped file. An accelerator gets each run's
state for the length of that run, and then it is copied back.
"""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from .._inventory import parameters_of
from .._local import is_distributed, local_of
from .._replace import replacing
from .host_memory import Arena, failing_as, padded_bytes
from .saved_tensors import is_plain
from .streaming import can_stream, unwrap

NAME = "offload_optimizer"
LEVELS = 8

# The storages of parked tensors. One table for all, since two tuners may share an optimizer.
_PARKED = WeakIdKeyDictionary()


def computes_in_place(parameter: torch.Tensor) -> bool:
    return parameter.is_cpu


def count_state_tensors(optimizer: Optimizer) -> int:
    """How many of its own size a parameter is likely to get."""
    groups = optimizer.param_groups
    if type(unwrap(optimizer)) is torch.optim.SGD:
        return int(any(group["momentum"] for group in groups))
    return 2 + any(group.get("amsgrad") or group.get("centered") for group in groups)


def _is_parked(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage() in _PARKED


def _state_of(optimizer: Optimizer, parameter: torch.Tensor) -> list[torch.Tensor]:
    """Without counters, and without views, which would no longer see the tensor that they view."""
    state = optimizer.state.get(parameter)
    values = state.values() if isinstance(state, dict) else ()
    return [
        value
        for value in (local_of(each) for each in values if isinstance(each, torch.Tensor))
        if is_plain(value)
        and value.numel() > 1
        and not value.requires_grad
        and value.untyped_storage().nbytes() == value.nbytes
    ]


def _fetched(tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
    return tensor.to(parameter.device, copy=True)


def _copy_with_state_at_hand(optimizer: Optimizer, memo: dict[int, Any]) -> Optimizer:
    for parameter in parameters_of([optimizer]):
        for tensor in filter(_is_parked, _state_of(optimizer, parameter)):
            if id(tensor) not in memo:
                memo[id(tensor)] = _fetched(tensor, parameter)
    with replacing(optimizer, __deepcopy__=None):
        return copy.deepcopy(optimizer, memo)


class _ZerosFromArena(TorchFunctionMode):
    """New state is made where it will live, and so never takes room in PyTorch's allocator."""

    def __init__(self, parameters: Iterable[torch.Tensor], arena: Arena) -> None:
        self._ids = set(map(id, parameters))
        self._arena = arena

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_state = func is torch.zeros_like and args and id(args[0]) in self._ids
        if is_state and kwargs == {"memory_format": torch.preserve_format}:
            with suppress(OSError):
                zeros = self._arena.zeros_like(args[0], args[0].dtype)
                _PARKED[zeros.untyped_storage()] = True
                return zeros
        return func(*args, **(kwargs or {}))


class OptimizerState:
    def __init__(self) -> None:
        self._chosen: set[int] = set()
        self._arenas: dict[torch.device, Arena] = {}
        self._guards = ExitStack()
        self._is_own_step = False
        self.is_in_use = False

    def _arena_for(self, device: torch.device) -> Arena:
        return self._arenas.setdefault(device, Arena(device))

    def arrange(self, optimizers: Sequence[Optimizer], level: int, brings_back: bool) -> None:
        """Parks the level's share, from the first parameter on. It can be stopped at any point."""
        self.is_in_use = True
        self._guard(optimizers)
        owners = [(o, p) for o in optimizers if count_state_tensors(o) for p in parameters_of([o])]
        self._choose(owners, level)
        with failing_as(NAME):
            self._park(
                [(o, p) for o, p in owners if id(p) in self._chosen], expects_more=brings_back
            )
        if not brings_back:
            return
        for optimizer, parameter in owners:
            if id(parameter) not in self._chosen:
                self._bring_back(optimizer, parameter)
        if level == 0:
            self._guard([])
            self._arenas, self.is_in_use = {}, False

    def _choose(self, owners: list[tuple[Optimizer, torch.Tensor]], level: int) -> None:
        sizes = {
            id(p): p.nbytes
            for optimizer, p in owners
            if not torch.nn.parameter.is_lazy(p) and (p.requires_grad or p in optimizer.state)
        }
        left_bytes = sum(sizes.values()) * level / LEVELS
        self._chosen = set()
        for identity, nbytes in sizes.items():
            if left_bytes > 0:
                self._chosen.add(identity)
            left_bytes -= nbytes

    def _park(self, owners: list[tuple[Optimizer, torch.Tensor]], expects_more: bool) -> None:
        """Room for state that is yet to be made is taken too, since an update must not fail."""
        leaving: dict[int, torch.Tensor] = {}
        needs: dict[torch.device, int] = {}
        for optimizer, parameter in owners:
            need = 0
            for tensor in _state_of(optimizer, parameter):
                if tensor.device == parameter.device and not _is_parked(tensor):
                    leaving[id(tensor)] = tensor
                    need += padded_bytes(tensor.nbytes)
            if expects_more and not optimizer.state.get(parameter) and can_stream(optimizer):
                need = count_state_tensors(optimizer) * padded_bytes(local_of(parameter).nbytes)
            needs[parameter.device] = needs.get(parameter.device, 0) + need
        for device, need in needs.items():
            self._arena_for(device).reserve(need)
        for tensor in leaving.values():
            parked = self._arena_for(tensor.device).zeros_like(tensor, tensor.dtype).copy_(tensor)
            _PARKED[parked.untyped_storage()] = True
            tensor.data = parked

    @staticmethod
    def _bring_back(optimizer: Optimizer, parameter: torch.Tensor) -> None:
        for tensor in filter(_is_parked, _state_of(optimizer, parameter)):
            tensor.data = _fetched(tensor, parameter)

    def _guard(self, optimizers: Sequence[Optimizer]) -> None:
        """The user's own `optimizer.step()` needs the state on the device, and so does a copy."""
        self._guards.close()
        for optimizer in map(unwrap, optimizers):
            if not all(map(computes_in_place, parameters_of([optimizer]))):
                copier = partial(_copy_with_state_at_hand, optimizer)
                self._guards.callback(vars(optimizer).pop, "__deepcopy__", None)
                vars(optimizer)["__deepcopy__"] = copier
                self._guards.enter_context(optimizer.register_step_pre_hook(self._before_step))

    def _before_step(self, optimizer: Optimizer, *_: object) -> None:
        for parameter in () if self._is_own_step else parameters_of([optimizer]):
            if not computes_in_place(parameter):
                self._bring_back(optimizer, parameter)

    @contextmanager
    def own_step(self) -> Iterator[None]:
        self._is_own_step = True
        try:
            yield
        finally:
            self._is_own_step = False

    def holds_part_of(self, optimizer: Optimizer) -> bool:
        return bool(self._chosen) and not self._chosen.isdisjoint(
            map(id, parameters_of([optimizer]))
        )

    @contextmanager
    def at_hand(self, optimizer: Optimizer, parameters: list[torch.Tensor]) -> Iterator[None]:
        """Goes around the step of these parameters."""
        chosen = [p for p in parameters if id(p) in self._chosen]
        newcomers = [p for p in chosen if not optimizer.state.get(p)]
        made_in_place = [
            p for p in newcomers if computes_in_place(p) and p.numel() > 1 and not is_distributed(p)
        ]
        homes: list[tuple[torch.Tensor, torch.Tensor]] = []
        try:
            for parameter in parameters:
                if not computes_in_place(parameter):
                    for tensor in filter(_is_parked, _state_of(optimizer, parameter)):
                        homes.append((tensor, tensor.data))
                        tensor.data = _fetched(tensor, parameter)
            with (
                _ZerosFromArena(made_in_place, self._arena_for(torch.device("cpu")))
                if made_in_place and can_stream(optimizer)
                else nullcontext()
            ):
                yield
            for tensor, home in homes:
                home.copy_(tensor)
        finally:
            for tensor, home in homes:
                tensor.data = home
        # Failing here would tear the update. The next attempt tries again, and says so.
        if newcomers:
            with suppress(OSError):
                self._park([(optimizer, p) for p in newcomers], expects_more=False)
