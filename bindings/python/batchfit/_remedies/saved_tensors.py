"""What recomputing and offloading both need of autograd's saved-tensor hooks."""

import traceback
from collections.abc import Callable
from typing import Any

import torch

Hooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]
"""A pack and an unpack function."""

CAN_STACK_HOOKS = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")
"""Older versions of PyTorch do not tell which hooks new ones would hide."""


def hooks_in_force() -> Hooks | None:
    hooks: Hooks | None = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks


def are_hooks_disabled() -> bool:
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is not None


def is_refusal_of_hooks(error: BaseException) -> bool:
    """Whether code that allows no hooks, such as torch.func.grad, has found some in force."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    return bool(frames) and frames[-1].f_code.co_name == "disable_saved_tensors_hooks"


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage, type, sizes and strides are all that there is to it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and not (tensor.is_conj() or tensor.is_neg() or tensor._is_zerotensor())
        and torch._C._has_storage(tensor)
    )


def version_of(tensor: torch.Tensor) -> int:
    """Counts its edits in place."""
    return 0 if tensor.is_inference() else tensor._version


class EditWatch:
    """Notices edits in place to a plain tensor or its views, without keeping their memory."""

    __slots__ = ("_alias", "_version")

    def __init__(self, tensor: torch.Tensor) -> None:
        # An alias shares the count of edits, and goes on sharing it when it is given other data.
        self._alias = tensor.detach()
        if not tensor.is_inference():
            self._alias.data = self._alias.new_empty(0)
        self._version = version_of(tensor)

    def has_seen_edit(self) -> bool:
        return version_of(self._alias) != self._version


def refuse_edited(shape: object) -> RuntimeError:
    """Autograd leaves its own check out for a tensor that went through hooks."""
    return RuntimeError(
        "one of the variables needed for gradient computation has been modified by an inplace "
        f"operation: a tensor of shape {shape}"
    )


class Kept:
    """A saved tensor that stays where it is, as without hooks."""

    __slots__ = ("_version", "tensor")

    def __init__(self, tensor: torch.Tensor) -> None:
        # An output refers to the node that saves it, which would make a cycle.
        self.tensor = tensor.detach()
        self._version = version_of(tensor)

    def unpack(self) -> torch.Tensor:
        if version_of(self.tensor) != self._version:
            raise refuse_edited(list(self.tensor.shape))
        return self.tensor


KEEPING_HOOKS: Hooks = (Kept, Kept.unpack)
