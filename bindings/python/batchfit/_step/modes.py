"""The modes that a thread runs in. An interrupt that strikes while a `with` statement begins or
ends leaves its mode on, and so they are put right once more when a call has failed."""

from traceback import clear_frames

import torch
from torch.overrides import _pop_mode
from torch.utils._python_dispatch import _get_current_dispatch_mode

from .._remedies.saved_tensors import CAN_STACK_HOOKS, hooks_in_force
from .._replace import count_replacements, undo_replacements


class SavedModes:
    __slots__ = ("_dispatch_modes", "_function_modes", "_has_grad", "_hooks", "_replacements")

    def __init__(self) -> None:
        self._function_modes = torch._C._len_torch_function_stack()
        self._dispatch_modes = torch._C._len_torch_dispatch_stack()
        self._has_grad = torch.is_grad_enabled()
        self._hooks = hooks_in_force() if CAN_STACK_HOOKS else None
        self._replacements = count_replacements()

    def restore(self, error: BaseException | None) -> None:
        # A context that a frame still holds would end later, and take another's mode off.
        if error is not None and not isinstance(error, Exception):
            clear_frames(error.__traceback__)
        while torch._C._len_torch_function_stack() > self._function_modes:
            _pop_mode()
        while torch._C._len_torch_dispatch_stack() > self._dispatch_modes:
            mode = _get_current_dispatch_mode()
            assert mode is not None
            mode.__exit__(None, None, None)
        while CAN_STACK_HOOKS and hooks_in_force() not in (self._hooks, None):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        torch.set_grad_enabled(self._has_grad)
        undo_replacements(self._replacements)
