"""What batchfit knows about the inside of `fully_shard`."""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

from .._replace import replacing


class Unit:
    """One call of `fully_shard`."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self.device = state._device

    def reducing(self) -> Iterator[AbstractContextManager[None]]:
        if not self._state._state_ctx.is_last_backward:
            yield replacing(self._state._state_ctx, is_last_backward=True)
        for group in self._state._fsdp_param_groups:
            if not (group.reduce_grads and group.all_reduce_grads):
                yield replacing(group, reduce_grads=True, all_reduce_grads=True)

    def muting(self) -> Iterator[AbstractContextManager[None]]:
        state = self._state
        if state._is_root:
            yield replacing(state._state_ctx, post_backward_final_callback_queued=True)
            yield replacing(
                state,
                _training_state=state._training_state,
                _fsdp_param_groups=[],
                _states_to_backward_prefetch=[],
            )

    def settle(self, has_failed: bool) -> None:
        if self._state._is_root:
            self._state._reset_iter_state()
        for group in self._state._fsdp_param_groups:
            group._to_sharded()
            for weight in group.fsdp_params if has_failed else ():
                # PyTorch's reset leaves these, and the next backward would add to them.
                weight.unsharded_accumulated_grad = None
                if hasattr(weight, "_unsharded_param"):
                    weight._unsharded_param.grad = None
                weight.free_unsharded_param()


def find_units(modules: Sequence[Any]) -> list[Unit]:
    return list(map(Unit, dict.fromkeys(module._get_fsdp_state() for module in modules)))


def name_subject(frame: FrameType) -> str | None:
    if not frame.f_code.co_filename.endswith("_fsdp_param_group.py"):
        return None
    variables = frame.f_locals
    name = repr(variables["self"]._module_fqn or "the root")
    reduced = variables.get("fsdp_params_with_grad", ())
    if len(reduced) in (0, len(variables["self"].fsdp_params)):
        return name
    which = zlib.crc32(repr([weight._param_fqn for weight in reduced]).encode())
    return f"{len(reduced)} weights ({which:08x}) of {name}"
