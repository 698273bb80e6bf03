"""The modes that a thread runs in. An interrupt that strikes while a `with` statement begins or
ends leaves its mode on, and so they are put right once more when a call has failed."""

from traceback import clear_frames

import torch
from torch.overrides import _pop_mode
from torch.utils import _python_dispatch

from .._remedies.saved_tensors import CAN_STACK_HOOKS, hooks_in_force
from .._replace import count_replacements, undo_replacements


def _clear_dispatch_flags() -> None:
    """While one of them is set, torch.compile leaves all code as it is."""
    names = vars(_python_dispatch)
    names.update(
        {name: False for name, flag in names.items() if name.startswith("_is_in_") and flag is True}
    )
    names.get("set_is_in_mode_without_ignore_compile_internals", bool)(False)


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
            _python_dispatch._pop_mode()
        if not self._dispatch_modes:
            _clear_dispatch_flags()
        while CAN_STACK_HOOKS and hooks_in_force() not in (self._hooks, None):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        torch.set_grad_enabled(self._has_grad)
        undo_replacements(self._replacements)
