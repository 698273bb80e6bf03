"""The remedy `recompute`: blocks drop their activations, and run again when backward needs them.

For the length of a slice every block has a `forward` of its own. The first blocks that turn out to
hold activations are the ones that are recomputed, so frozen and unused blocks do not count.
"""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from .._replace import replacing, unwinding
from .arguments import Arguments
from .block_call import NAME, BlockCall, copy_with_strides, reach_of
from .blocks import Block, is_plain_sequential
from .failure import RemedyFailed
from .saved_tensors import are_hooks_disabled, hooks_in_force, is_plain, version_of
from .spot_check import SpotCheck

_MAX_LEVELS = 255
# A copy has the gaps too: that of one time step would be as large as the whole sequence.
_MAX_SPREAD = 2

_Key = tuple[int, range | None]


class Forward(partial[Any]):
    """A model that is copied or pickled during a slice gets the forward that this stands in for."""

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (vars(self)["__wrapped__"],)


def _run_layers(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _note_edits(has_edited: dict[_Key, bool], key: _Key, is_edited: bool) -> None:
    has_edited[key] = is_edited or has_edited.get(key, False)


def _can_checkpoint() -> bool:
    """Not where nothing is saved, and not inside another checkpoint or its second forward."""
    if not torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1:
        return False
    if are_hooks_disabled() or torch._C._are_functorch_transforms_active():
        return False
    hooks = hooks_in_force()
    return hooks is None or getattr(hooks[0], "__module__", "") != "torch.utils.checkpoint"


class SliceRecompute:
    def __init__(
        self, count: int, devices: Sequence[torch.device], has_edited: dict[_Key, bool]
    ) -> None:
        self._count = count
        self._devices = devices
        self._has_edited = has_edited
        self._chosen: set[_Key] = set()
        self._copies: dict[
            int, tuple[weakref.ref[torch.Tensor], int, weakref.ref[torch.Tensor]]
        ] = {}
        self._is_in_block = False
        self.check = SpotCheck()

    def call(
        self, key: _Key, members: list[nn.Module], function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        is_chosen = key in self._chosen or len(self._chosen) < self._count
        if not is_chosen or self._is_in_block or not _can_checkpoint():
            return function(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        tensors = arguments.tensors
        if not any(t.requires_grad for t in tensors) and not any(
            p.requires_grad for member in members for p in member.parameters()
        ):
            return function(*args, **kwargs)
        held = self._hold(key, tensors)
        note_edits = partial(_note_edits, self._has_edited, key)
        block_call = BlockCall(function, members, arguments, self._devices, note_edits)
        self._is_in_block = True
        try:
            output = block_call.run(partial(function, *args, **kwargs), held, self.check)
        finally:
            self._is_in_block = False
        if block_call.is_recomputed:
            self._chosen.add(key)
        return output

    def _hold(self, key: _Key, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """The block may edit an input in place, and so may its caller, as in `x += block(x)`. So
        activations are held as copies until a backward has shown that nobody does."""
        has_edited = self._has_edited.get(key)
        if has_edited is False:
            return tensors
        plain = [tensor for tensor in tensors if is_plain(tensor) and tensor.numel() > 0]
        storages = [tensor.untyped_storage()._cdata for tensor in plain]
        # Copies of two views of one storage would not see each other's edits.
        copied = {
            id(tensor)
            for tensor, storage in zip(plain, storages, strict=True)
            if storages.count(storage) == 1
            and reach_of(tensor) <= _MAX_SPREAD * tensor.numel()
            and (has_edited or tensor.grad_fn is not None or tensor is tensors[0])
        }
        return [self._copy_once(tensor) if id(tensor) in copied else tensor for tensor in tensors]

    def _copy_once(self, tensor: torch.Tensor) -> torch.Tensor:
        """Many blocks may get the same tensor, as a decoder's do the encoder's output."""
        if id(tensor) in self._copies:
            original, version, copy = self._copies[id(tensor)]
            found = copy()
            if found is not None and original() is tensor and version == version_of(tensor):
                return found
        made = copy_with_strides(tensor.detach())
        self._copies[id(tensor)] = (weakref.ref(tensor), version_of(tensor), weakref.ref(made))
        return made

    def run_sequential(self, sequential: nn.Sequential, segments: list[range], input: Any) -> Any:
        layers, done = list(sequential), 0
        for segment in segments:
            members = layers[segment.start : segment.stop]
            for layer in layers[done : segment.start]:
                input = layer(input)
            if members:
                key = (id(sequential), segment)
                input = self.call(key, members, partial(_run_layers, members), input)
            done = segment.stop
        for layer in layers[done:]:
            input = layer(input)
        return input


class Recompute:
    def __init__(self, blocks: Sequence[Block], devices: Sequence[torch.device]) -> None:
        self._blocks = blocks
        self._devices = devices
        self._has_edited: dict[_Key, bool] = {}
        self.levels = min(len(blocks), _MAX_LEVELS)

    def _make_forwards(self, run: SliceRecompute) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
        segments: dict[Any, list[range]] = {}
        for module, layers in self._blocks:
            if layers is None:
                forward = Forward(run.call, (id(module), None), [module], module.forward)
                # Some models choose a block's arguments by its signature.
                yield module, update_wrapper(forward, module.forward, updated=())
            else:
                segments.setdefault(module, []).append(layers)
        for sequential, ranges in segments.items():
            if is_plain_sequential(sequential):
                forward = Forward(run.run_sequential, sequential, ranges)
                yield sequential, update_wrapper(forward, sequential.forward, updated=())

    @contextmanager
    def applied(self, level: int) -> Iterator[None]:
        if are_hooks_disabled():
            raise RemedyFailed(NAME, "the program has disabled saved-tensor hooks")
        count = math.ceil(level * len(self._blocks) / max(self.levels, 1))
        run = SliceRecompute(count, self._devices, self._has_edited)
        with ExitStack() as stack:
            for module, forward in self._make_forwards(run):
                stack.enter_context(replacing(module, forward=forward))
            stack.enter_context(unwinding())
            yield
        if not run.check.passes():
            raise RemedyFailed(NAME, "a block gave other values when it ran again")
