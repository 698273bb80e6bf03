"""What batchfit knows about the inside of FullyShardedDataParallel."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from .._replace import replacing

_BUFFERS = ("_full_param_padded", "_full_prec_full_param_padded", "_mp_shard")


class Unit:
    """One wrapper."""

    def __init__(self, wrapper: Any, is_rolled_back: bool = True) -> None:
        self.wrapper = self.state = wrapper
        self.device = wrapper.compute_device
        handle = wrapper._handle
        self._placeholders: list[tuple[Any, str, torch.Tensor]] = []
        if is_rolled_back and handle is not None and not handle._use_orig_params:
            self._make_placeholders(handle.flat_param, handle.device)

    def _make_placeholders(self, flat: Any, device: torch.device) -> None:
        """Between passes, FSDP leaves views of freed memory in the modules. A rollback would read
        them, and these have their shapes."""
        blank = torch.full((), math.nan, dtype=flat.dtype, device=device)
        by_place = {
            (module, name): blank.expand(shape)
            for (name, module, _), shape in zip(flat._param_infos, flat._shapes, strict=True)
        }
        for name, module, _, first_name, first_module, _ in flat._shared_param_infos:
            by_place[module, name] = by_place[first_module, first_name]
        self._placeholders = [(vars(m), name, tensor) for (m, name), tensor in by_place.items()]

    def reducing(self) -> Iterator[AbstractContextManager[None]]:
        if not self.wrapper._sync_gradients:
            yield replacing(self.wrapper, _sync_gradients=True)

    def muting(self) -> Iterator[AbstractContextManager[None]]:
        wrapper = self.wrapper
        if wrapper._is_root and wrapper._handle is not None:
            yield replacing(wrapper._handle, _ran_pre_backward_hook=True)
        elif wrapper._is_root:
            state = wrapper.training_state
            yield replacing(wrapper, _post_backward_callback_queued=True, training_state=state)

    def settle(self, has_failed: bool) -> None:
        wrapper, handle = self.wrapper, self.wrapper._handle
        wrapper.training_state = type(wrapper.training_state).IDLE
        wrapper._post_backward_callback_queued = False
        wrapper._exec_order_data.handles_post_forward_order.clear()
        if handle is None:
            return
        flat = handle.flat_param
        handle._training_state = type(handle._training_state).IDLE
        handle._ran_pre_backward_hook = handle._needs_pre_backward_unshard = False
        handle._prefetched, handle._post_forward_index = False, None
        if (hook := vars(flat).pop("_post_backward_hook_state", None)) is not None:
            hook[-1].remove()
        if has_failed:
            vars(flat).pop("_saved_grad_shard", None)
            flat.grad, flat._post_backward_called = None, False
        self._reshard(handle, has_failed)
        for table, name, placeholder in self._placeholders:
            table[name] = placeholder

    def _reshard(self, handle: Any, has_failed: bool) -> None:
        """FSDP takes a buffer that is allocated for one that holds the weights."""
        flat = handle.flat_param
        buffers = [getattr(flat, name, None) for name in _BUFFERS]
        held = [each.untyped_storage() for each in buffers if each is not None]
        held = [storage for storage in held if storage.nbytes()]
        if not (held or has_failed or handle._skipped_use_sharded_views):
            return
        if handle.device.type != "cpu":
            torch.accelerator.synchronize(handle.device)
        handle._use_sharded_flat_param()
        for storage in held:
            storage.resize_(0)
        if handle._use_orig_params and has_failed:
            handle._use_sharded_grad_views()


def find_units(wrappers: Sequence[Any]) -> list[Unit]:
    """Outer ones come first. They are set up now, since a rollback would undo half of that."""
    for wrapper in wrappers:
        wrapper.check_is_root()
    return list(map(Unit, wrappers))


def noticing_roots(source: Any, notice: Callable[..., None]) -> AbstractContextManager[None]:
    """Each forward pass begins with this call, before it changes anything."""
    set_up = source._lazy_init

    def set_up_and_notice(state: Any, module: Any) -> None:
        set_up(state, module)
        if state._is_root:
            notice(state, lambda: [Unit(each, False) for each in state._all_fsdp_states])

    return replacing(source, _lazy_init=set_up_and_notice)


def name_subject(frame: FrameType) -> str | None:
    if frame.f_code.co_name == "_all_gather_flat_param":
        return f"FSDP unit {frame.f_locals['self']._handle_index}"
    if frame.f_code.co_name == "_post_backward_hook":
        return f"FSDP unit {frame.f_locals['handle']._handle_index}"
    return None
