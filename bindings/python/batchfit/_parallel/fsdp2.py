"""What batchfit knows about the inside of `fully_shard`."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from .._replace import replacing, replacing_in_class

# What a parameter group holds of a pass, before PyTorch 2.13.
_UNDER_WAY = (
    "_all_gather_result",
    "_post_reduce_event",
    "_all_reduce_state",
    "_reshard_after_forward_event",
    "_partial_reduce_output",
)


def _groups_of(state: Any) -> list[Any]:
    groups: list[Any] = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def _reset_by_hand(root: Any) -> None:
    """PyTorch has a method for this from 2.13 on."""
    context, comm, idle = root._state_ctx, root._comm_ctx, type(root._training_state).IDLE
    groups = [group for state in context.all_states for group in _groups_of(state)]
    results = [group._all_gather_result for group in groups if group._all_gather_result]
    for work in (result.all_gather_work for result in results if result.all_gather_work):
        work.wait()
    is_busy = results or comm.all_gather_state or context.post_backward_final_callback_queued
    if is_busy and root._device.type != "cpu":
        torch.accelerator.synchronize(root._device)
    comm.all_gather_state = comm.reduce_scatter_state = context.iter_forward_root = None
    vars(comm).get("reduce_scatter_states", []).clear()
    comm.post_forward_order.clear()
    context.post_backward_final_callback_queued = False
    for state in context.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
    for group in groups:
        vars(group).update(dict.fromkeys(_UNDER_WAY), _training_state=idle)
        group._post_forward_indices.clear()


def _reset(root: Any) -> None:
    """Later versions' own reset drops the reduced gradients, which is for a rollback to decide."""
    groups = [group for state in root._state_ctx.all_states for group in _groups_of(state)]
    weights = [weight.sharded_param for group in groups for weight in group.fsdp_params]
    gradients = [weight.grad for weight in weights]
    getattr(type(root), "_reset_iter_state", _reset_by_hand)(root)
    for weight, gradient in zip(weights, gradients, strict=True):
        if weight.grad is not gradient:
            weight.grad = gradient


class Unit:
    """One call of `fully_shard`."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self._groups = _groups_of(state)
        self.device = state._device

    def reducing(self) -> Iterator[AbstractContextManager[None]]:
        context = self.state._state_ctx
        if not context.is_last_backward or getattr(context, "manual_backward_finalization", False):
            yield replacing(context, is_last_backward=True, manual_backward_finalization=False)
        for group in self._groups:
            if not (group.reduce_grads and group.all_reduce_grads):
                yield replacing(group, reduce_grads=True, all_reduce_grads=True)

    def muting(self) -> Iterator[AbstractContextManager[None]]:
        state = self.state
        if state._is_root:
            yield replacing(state._state_ctx, post_backward_final_callback_queued=True)
            yield replacing(
                state,
                _training_state=state._training_state,
                _fsdp_param_group=None,
                _fsdp_param_groups=[],
                _states_to_backward_prefetch=[],
            )

    def settle(self, has_failed: bool) -> None:
        if self.state._is_root:
            _reset(self.state)
        for group in self._groups:
            group._to_sharded()
            for weight in group.fsdp_params if has_failed else ():
                # PyTorch's reset leaves these, and the next backward would add to them.
                vars(weight)["unsharded_accumulated_grad"] = None
                if hasattr(weight, "_unsharded_param"):
                    weight._unsharded_param.grad = None
                weight.free_unsharded_param()


def find_units(modules: Sequence[Any]) -> list[Unit]:
    return list(map(Unit, dict.fromkeys(module._get_fsdp_state() for module in modules)))


def noticing_roots(source: Any, notice: Callable[..., None]) -> AbstractContextManager[None]:
    """Each forward pass begins with this call, before it changes anything."""
    set_up = source.FSDPState._lazy_init

    def set_up_and_notice(state: Any) -> None:
        set_up(state)
        if state._is_root:
            notice(state, lambda: list(map(Unit, state._state_ctx.all_states)))

    return replacing_in_class(source.FSDPState, "_lazy_init", set_up_and_notice)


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
