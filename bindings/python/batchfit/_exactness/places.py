"""Where in the user's program an operation was called."""

import functools
import os
import sysconfig
import traceback
from pathlib import Path as FilePath
from types import FrameType
from typing import Any

import torch

Path = tuple[str, int, Any]
"""A file, a line, and the function of PyTorch's that was called there."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OWN = str(FilePath(__file__).parents[1]) + os.sep
_CHECKPOINT = _TORCH + os.path.join("utils", "checkpoint.py")
_OVERRIDES = _TORCH + "overrides.py"
LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))


@functools.cache
def _is_beneath(file: str) -> bool:
    return file.startswith((_TORCH, _OWN))


def find_user(frame: FrameType) -> FrameType:
    """The nearest frame outside PyTorch and batchfit."""
    while frame.f_back is not None and _is_beneath(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def find_caller(frame: FrameType) -> FrameType | None:
    """The same, but None for the work of batchfit and of checkpointing."""
    if not _is_beneath(frame.f_code.co_filename):
        return frame
    if frame.f_code.co_filename == _OVERRIDES and frame.f_back and frame.f_back.f_back:
        frame = frame.f_back.f_back
    return None if frame.f_code.co_filename.startswith((_OWN, _CHECKPOINT)) else find_user(frame)


def is_compiled(frame: FrameType) -> bool:
    """Whether it is within a call of what torch.compile gave, even if that runs eagerly now."""
    return any(each.f_code.co_name == "compile_wrapper" for each, _ in traceback.walk_stack(frame))


def find_module(frame: FrameType) -> torch.nn.Module | None:
    """The innermost that is running. Only PyTorch's frames are asked for their variables: a frame
    keeps the answer, and the user's would then hold activations for longer."""
    for each, _ in traceback.walk_stack(frame):
        if each.f_code.co_name == "_wrapped_call_impl":
            module: torch.nn.Module = each.f_locals["self"]
            return module
    return None


def spell_path(path: Path) -> str:
    file, line, function = path
    name = getattr(function, "__name__", "a product").strip("_")
    return f"{name} at {os.path.basename(file)}:{line}"


def is_users(file: str) -> bool:
    return not file.startswith((*LIBRARY_FOLDERS, _TORCH, _OWN))
