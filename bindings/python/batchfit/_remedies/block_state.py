"""The state that a block's forward starts from, so that a second forward can start from it too."""

import inspect
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from operator import is_
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.weak import WeakIdKeyDictionary

from .._data.nest import is_array
from .._replace import undoing
from .._rollback.randomness import is_generator
from .saved_tensors import is_plain, version_of

_MODULE_TABLES = frozenset(vars(nn.Module()))
_ATOMS = frozenset((bool, int, float, str, type(None), torch.dtype, torch.device))
_CONTAINERS = (list, dict, set, deque)
# How far the search goes from a module, so that it does not go through a data set or a trainer.
_MAX_DEPTH = 4
_MAX_SEARCHED_ITEMS = 256
_SMALL_BYTES = 64 << 10
_INTEGERS = {1: torch.uint8, 2: torch.int16}
_ATTENTION_KERNELS: dict[SDPBackend, Callable[[], bool]] = {
    SDPBackend.FLASH_ATTENTION: torch.backends.cuda.flash_sdp_enabled,
    SDPBackend.EFFICIENT_ATTENTION: torch.backends.cuda.mem_efficient_sdp_enabled,
    SDPBackend.MATH: torch.backends.cuda.math_sdp_enabled,
    SDPBackend.CUDNN_ATTENTION: torch.backends.cuda.cudnn_sdp_enabled,
}

# For each weight that a block has been seen with, whether it was edited through `.data`.
_IS_EDITED_UNCOUNTED = WeakIdKeyDictionary()


def save_random(devices: Iterable[torch.device], generators: Iterable[Any]) -> Callable[[], None]:
    """Gives the call that restores it. That needs no memory, and so cannot fail."""
    numpy_random = sys.modules.get("numpy.random")
    restores = []
    sources: list[Any] = [torch.default_generator, random, *generators]
    for each in sources:
        if hasattr(each, "getstate"):
            restores.append(partial(each.setstate, each.getstate()))
        elif hasattr(each, "get_state"):
            restores.append(partial(each.set_state, each.get_state()))
        else:
            restores.append(partial(setattr, each.bit_generator, "state", each.bit_generator.state))
    if numpy_random is not None:
        restores.append(partial(numpy_random.set_state, numpy_random.get_state(legacy=False)))
    for device in devices:
        module = torch.get_device_module(device)
        restores.append(partial(module.set_rng_state, module.get_rng_state(device), device))

    def restore() -> None:
        for each in restores:
            each()

    return restore


def _is_programs_own(kind: type) -> bool:
    """A logger, a lock or a queue is not the block's state, and other threads may be using it."""
    package = kind.__module__.partition(".")[0]
    is_library = package in sys.stdlib_module_names and package != "__main__"
    return kind.__name__.endswith("Namespace") or not (is_library or issubclass(kind, type))


def _find_shared_state(kind: type[nn.Module]) -> list[Any]:
    """The containers and generators that a class's forward names, outside of its instances."""
    if kind.forward.__module__.startswith("torch."):
        return []
    forward = inspect.unwrap(kind.forward)
    if not inspect.isfunction(forward):
        return []
    names = set(forward.__code__.co_names)
    tables = [forward.__globals__, *map(vars, kind.__mro__)]
    found = [table[name] for table in tables for name in table.keys() & names]
    for cell in forward.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            found.append(cell.cell_contents)
    return [each for each in found if isinstance(each, _CONTAINERS) or is_generator(each)]


def _contents_of(container: Any) -> Any:
    return dict(container) if isinstance(container, dict) else list(container)


def _holds(container: Any, contents: Any) -> bool:
    if len(container) != len(contents):
        return False
    if isinstance(container, dict) and not all(map(is_, container.values(), contents.values())):
        return False
    return all(map(is_, container, contents))


def _fill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        # A Counter's update would add.
        for key, value in contents.items():
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _copies_of(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    copies = [torch.empty_like(tensor) for tensor in tensors]
    _copy(copies, tensors)
    return copies


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)


def _allowed_attention_kernels() -> list[SDPBackend]:
    return [kernel for kernel, is_allowed in _ATTENTION_KERNELS.items() if is_allowed()]


def _checksum_of(weight: torch.Tensor) -> torch.Tensor:
    """The sum wraps around, since a wider type would take a copy of the weight."""
    integers = weight.detach().unsqueeze(-1).view(_INTEGERS.get(weight.itemsize, torch.int32))
    return integers.sum(dtype=integers.dtype)


class BlockState:
    """Attributes, containers, generators and tensors, as they are when this is made.

    Buffers are copied, because BatchNorm and `.data` write to them without counting an edit.
    Weights and activations are too large for that, and are only watched for counted edits. A weight
    also has its checksum compared, but only around its first forward, since that takes time."""

    def __init__(self, roots: Iterable[Any], devices: Sequence[torch.device]) -> None:
        self.modules: list[nn.Module] = []
        self._devices = devices
        self._seen: set[int] = set()
        self._containers: list[tuple[Any, Any]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._generators: list[Any] = []
        self._watched: list[tuple[torch.Tensor, int, bool]] = []
        self._copied: list[torch.Tensor] = []
        self._checksums: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._edits_weight = False
        self._attention_kernels = _allowed_attention_kernels()
        self.is_lazy = False
        self._search(roots, 0)
        self._seen.clear()
        self._aliases = [tensor.data for tensor in self._copied]
        self._copies = _copies_of(self._aliases)
        self._restore_random = self.save_random()

    def save_random(self) -> Callable[[], None]:
        return save_random(self._devices, self._generators)

    def _search(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            if type(value) in _ATOMS or id(value) in self._seen:
                continue
            self._seen.add(id(value))
            if isinstance(value, torch.Tensor):
                self._note_tensor(value)
            elif isinstance(value, nn.Module):
                self._note_module(value, depth)
            elif depth < _MAX_DEPTH:
                self._note_other(value, depth + 1)

    def _note_module(self, module: nn.Module, depth: int) -> None:
        self.modules.append(module)
        attributes = vars(module)
        weights, buffers, children = module._parameters, module._buffers, module._modules
        hooks = (module._forward_pre_hooks, module._forward_hooks)
        self._containers += [(table, dict(table)) for table in (attributes, *hooks)]
        for table in (weights, buffers, children):
            if table:
                self._containers.append((table, dict(table)))
                self._search(table.values(), depth)
        self._search([attributes[name] for name in attributes.keys() - _MODULE_TABLES], depth)
        if id(type(module)) not in self._seen:
            self._seen.add(id(type(module)))
            self._search(_find_shared_state(type(module)), depth)

    def _note_other(self, value: Any, depth: int) -> None:
        if isinstance(value, (tuple, *_CONTAINERS)):
            if not isinstance(value, tuple):
                self._containers.append((value, _contents_of(value)))
            if len(value) <= _MAX_SEARCHED_ITEMS:
                self._search(value.values() if isinstance(value, dict) else value, depth)
        elif is_generator(value):
            self._generators += [] if isinstance(value, random.SystemRandom) else [value]
        elif is_array(value):
            if value.flags.writeable and value.nbytes <= _SMALL_BYTES:
                self._arrays.append((value, value.copy()))
        elif _is_programs_own(type(value)) and hasattr(value, "__dict__"):
            self._note_other(vars(value), depth)

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        if nn.parameter.is_lazy(tensor):
            self.is_lazy = True
        elif (
            tensor.requires_grad
            or tensor.is_inference()
            or not is_plain(tensor.data)
            or 0 in tensor.stride()
            or (isinstance(tensor, nn.Parameter) and tensor.nbytes > _SMALL_BYTES)
        ):
            self._watch(tensor)
            if isinstance(tensor, nn.Parameter):
                self._note_weight(tensor)
        else:
            self._copied.append(tensor)

    def _note_weight(self, weight: torch.Tensor) -> None:
        is_edited = _IS_EDITED_UNCOUNTED.get(weight)
        if is_edited is None and is_plain(weight.data):
            self._checksums.append((weight, _checksum_of(weight)))
        elif is_edited:
            self._edits_weight = True

    def compare_weights(self) -> None:
        """After the first forward."""
        for weight, before in self._checksums:
            is_edited = _IS_EDITED_UNCOUNTED[weight] = not torch.equal(before, _checksum_of(weight))
            self._edits_weight |= is_edited
        self._checksums = []

    def _watch(self, tensor: torch.Tensor) -> None:
        self._watched.append((tensor, version_of(tensor), tensor.requires_grad))

    def drop_needless_copies(self) -> None:
        """After the first forward: a large tensor that it left alone is only watched from now."""
        for index in reversed(range(len(self._copied))):
            tensor, copy = self._copied[index], self._copies[index]
            if copy.nbytes > _SMALL_BYTES and torch.equal(tensor, copy):
                self._watch(tensor)
                del self._copied[index], self._aliases[index], self._copies[index]

    def can_return(self) -> bool:
        """Not once a tensor that was only watched has changed."""
        if self._edits_weight:
            return False
        return all(
            version_of(tensor) == version and tensor.requires_grad == required_grad
            for tensor, version, required_grad in self._watched
        ) and all(
            alias.shape == copy.shape
            for alias, copy in zip(self._aliases, self._copies, strict=True)
        )

    @contextmanager
    def returned_to(self) -> Iterator[None]:
        """Afterwards everything is as it was just before, whatever has been changed within."""
        containers = [
            (container, contents if _holds(container, contents) else _contents_of(container))
            for container, contents in self._containers
        ]
        arrays = [(array, array.copy()) for array, _ in self._arrays]
        aliases = [tensor.data for tensor in self._copied]
        copies, restore_random = _copies_of(self._aliases), self.save_random()

        def come_back() -> None:
            self._put(containers, arrays, aliases, copies)
            restore_random()

        with undoing(come_back):
            changed = zip(self._containers, containers, strict=True)
            earlier = [then for then, now in changed if then[1] is not now[1]]
            self._put(earlier, self._arrays, self._aliases, self._copies)
            self._restore_random()
            is_same = self._attention_kernels == _allowed_attention_kernels()
            with nullcontext() if is_same else sdpa_kernel(self._attention_kernels):
                yield

    def _put(
        self,
        containers: list[tuple[Any, Any]],
        arrays: list[tuple[Any, Any]],
        aliases: list[torch.Tensor],
        copies: list[torch.Tensor],
    ) -> None:
        for container, contents in containers:
            if not _holds(container, contents):
                _fill(container, contents)
        for array, values in arrays:
            array[...] = values
        for tensor, alias in zip(self._copied, aliases, strict=True):
            tensor.data = alias
        _copy(self._aliases, copies)
