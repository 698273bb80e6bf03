"""The user's forward hooks inside a block that runs twice.

A hook that only looks, for example to collect features, must not run again: its list would get each
entry twice. One that changes what the block computes must. The first forward finds out which is
which. Since a hook may be left out, what it saves for backward is kept and not recomputed.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules import module as all_modules

from .._replace import undoing
from .arguments import leaves_of
from .block_state import BlockState
from .saved_tensors import KEEPING_HOOKS, Hooks, hooks_in_force, version_of


def _describe(module: nn.Module, arguments: tuple[Any, ...]) -> list[tuple[int, int]]:
    """Differs after anything that the hook was given has been replaced or edited."""
    values = chain(
        leaves_of(arguments), vars(module).values(), module.parameters(), module.buffers()
    )
    return [(id(v), version_of(v) if isinstance(v, torch.Tensor) else 0) for v in values]


@contextmanager
def _wrapping(modules: list[nn.Module], wrapper: Callable[..., Any]) -> Iterator[None]:
    tables = [all_modules._global_forward_pre_hooks, all_modules._global_forward_hooks]
    tables += [t for m in modules for t in (m._forward_pre_hooks, m._forward_hooks) if t]
    hooks = [(table, key, hook) for table in tables for key, hook in table.items()]

    def unwrap() -> None:
        for table, key, hook in hooks:
            if key in table:
                table[key] = hook

    with undoing(unwrap):
        for table, key, hook in hooks:
            table[key] = partial(wrapper, hook)
        yield


class HookLog:
    def __init__(self, state: BlockState) -> None:
        self._state = state
        # For each call of a hook that only looked, how to get to the random state after it.
        self._calls: list[Callable[[], None] | None] = []

    def recording(self, blocks_own: Hooks, outer: Hooks) -> Any:
        def record(hook: Callable[..., Any], module: nn.Module, *arguments: Any) -> Any:
            # The values are held, so that no new one can get the identity of an old one.
            before, held = _describe(module, arguments), list(vars(module).values())
            place = len(self._calls)
            self._calls.append(None)
            is_recomputed = hooks_in_force() == blocks_own
            with saved_tensors_hooks(*outer) if is_recomputed else nullcontext():
                result = hook(module, *arguments)
            is_same = result is None or result is arguments[-1]
            if is_same and _describe(module, arguments) == before:
                self._calls[place:] = [self._state.save_random()]
            del held
            return result

        return _wrapping(self._state.modules, record)

    def replaying(self) -> Any:
        calls = iter(self._calls)

        def replay(hook: Callable[..., Any], module: nn.Module, *arguments: Any) -> Any:
            if (restore_random := next(calls)) is not None:
                return restore_random()
            with saved_tensors_hooks(*KEEPING_HOOKS):
                return hook(module, *arguments)

        return _wrapping(self._state.modules, replay)
