"""Where in the user's program an operation was called."""

import copy
import functools
import os
import sysconfig
import traceback
from collections.abc import Iterator
from itertools import islice
from pathlib import Path as FilePath
from types import CodeType, FrameType
from typing import Any

import torch

Place = tuple[str, int, object]
"""A file, a line, and the columns of one call in it."""
Path = tuple[Place, Any]
"""With the function of PyTorch's that was called there."""

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OWN = str(FilePath(__file__).parents[1]) + os.sep
_CHECKPOINT = _TORCH + os.path.join("utils", "checkpoint.py")
_OVERRIDES = _TORCH + "overrides.py"
_MODULES = _TORCH + os.path.join("nn", "modules")
_FSDP = _TORCH + os.path.join("distributed", "fsdp")
_DTENSOR = _TORCH + os.path.join("distributed", "tensor")
_COPY = copy.__file__
_METRICS = f"{os.sep}torchmetrics{os.sep}"
LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))

_PLACES: dict[tuple[int, int], tuple[Place, CodeType]] = {}


@functools.cache
def _is_beneath(file: str) -> bool:
    return file.startswith((_TORCH, _OWN))


@functools.cache
def _is_ignored(file: str) -> bool:
    """A metric adds up its slices by itself, and an integration may copy it for that."""
    return file == _COPY or _METRICS in file


def find_user(frame: FrameType) -> FrameType:
    """The nearest frame outside PyTorch and batchfit."""
    while frame.f_back is not None and _is_beneath(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def _frames_within(frame: FrameType | None, folders: tuple[str, ...]) -> Iterator[FrameType]:
    """Up to the nearest module, or code of the user's."""
    while frame is not None and _is_beneath(file := frame.f_code.co_filename):
        if file.startswith(_MODULES):
            return
        if file.startswith(folders):
            yield frame
        frame = frame.f_back


def frames_of_sharding(frame: FrameType) -> Iterator[FrameType]:
    return _frames_within(frame, (_FSDP,))


def is_of_sharding(frame: FrameType, with_tensors: bool = False) -> bool:
    """Whether this is FSDP at work on its own buffers, or also DTensor on its placements."""
    return any(_frames_within(frame, (_FSDP, _DTENSOR) if with_tensors else (_FSDP,)))


def find_caller(frame: FrameType) -> FrameType | None:
    """The same, but None for the work of batchfit, of checkpointing, of FSDP and of metrics."""
    if _is_beneath(frame.f_code.co_filename):
        if frame.f_code.co_filename == _OVERRIDES and frame.f_back and frame.f_back.f_back:
            frame = frame.f_back.f_back
        if frame.f_code.co_filename.startswith((_OWN, _CHECKPOINT)) or is_of_sharding(frame):
            return None
        frame = find_user(frame)
    return None if _is_ignored(frame.f_code.co_filename) else frame


def place_of(frame: FrameType) -> Place:
    code, offset = frame.f_code, frame.f_lasti
    # Hashing a code object goes through all that it holds.
    if (known := _PLACES.get((id(code), offset))) is None:
        positions: Any = getattr(code, "co_positions", tuple)()
        place = code.co_filename, frame.f_lineno, next(islice(positions, offset // 2, None), None)
        known = _PLACES[id(code), offset] = place, code
    return known[0]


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
    (file, line, _), function = path
    name = getattr(function, "__name__", "a product").strip("_")
    return f"{name} at {os.path.basename(file)}:{line}"


def is_users(file: str) -> bool:
    return not file.startswith((*LIBRARY_FOLDERS, _TORCH, _OWN))
