"""Fingerprints of the Python state that a function can reach, by name."""

import ctypes
import io
import itertools
import logging
import operator
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from .._data.nest import as_list, is_array, is_scalar
from .._local import is_a, local_of
from .._rollback.randomness import is_generator
from .places import LIBRARY_FOLDERS

Named = Iterable[tuple[str, Any]]

MAX_VALUES = 200_000
MAX_ITEMS = 1000
# Larger tensors are mostly data sets, and are judged by their version alone.
MAX_HASHED_BYTES = 256 << 20

_COMPUTED = "computed"
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")


def _hash_tensor(tensor: torch.Tensor) -> object:
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or tensor.is_nested:
        return None
    if tensor.layout != torch.strided or tensor.nbytes > MAX_HASHED_BYTES:
        return None if tensor.is_inference() else tensor._version
    host = tensor.detach().cpu().contiguous()
    kind = _COMPUTED if tensor.grad_fn is not None else None
    return kind, host.shape, zlib.crc32(ctypes.string_at(host.data_ptr(), host.nbytes))


def _hash_generator(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return _hash_tensor(generator.get_state())
    if isinstance(generator, random.Random):
        return hash(generator.getstate())
    return repr(getattr(generator, "bit_generator", generator).__getstate__())


def _fingerprint(value: Any) -> object:
    """Of the value itself, without what it holds. None stands for nothing to compare."""
    if isinstance(value, torch.Tensor):
        return _hash_tensor(local_of(value))
    if is_array(value):
        return zlib.crc32(value.tobytes()) if value.nbytes <= MAX_HASHED_BYTES else None
    if is_generator(value):
        return _hash_generator(value)
    if value is not None and (is_scalar(value) or isinstance(value, itertools.count)):
        return repr(value)
    if isinstance(value, (dict, list, tuple, set, deque, bytearray)):
        return len(value)
    if isinstance(value, io.IOBase):
        with suppress(OSError, ValueError):
            return value.tell()
    return operator.length_hint(value) if isinstance(value, Iterator) else None


def _is_users(kind: Any) -> bool:
    module = sys.modules.get(getattr(kind, "__module__", None) or "")
    if module is None or module.__name__ == "__main__":
        return True
    path = getattr(module, "__file__", None)
    return path is not None and not path.startswith(LIBRARY_FOLDERS)


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)


def _seen_by(function: types.FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            yield name, cell.cell_contents
    if _is_users(function):
        scope = function.__globals__
        yield from ((name, scope[name]) for name in _names_in(function.__code__) if name in scope)


def _attributes_of(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    slots = [
        name for kind in type(value).__mro__ for name in as_list(vars(kind).get("__slots__", ()))
    ]
    attributes = {name: getattr(value, name, None) for name in slots if not name.startswith("__")}
    for name, child in (attributes | dict(getattr(value, "__dict__", {}))).items():
        if isinstance(value, torch.nn.Module) and name in _MODULE_TABLES:
            yield from ((f"{path}.{key}", item) for key, item in dict(child or {}).items())
        elif is_a(value, "FullyShardedDataParallel"):
            continue
        elif "_hook" not in name and (not name.startswith("__") or name == "__call__"):
            yield f"{path}.{name}", child
    for kind in filter(_is_users, type(value).__mro__):
        yield kind.__name__, kind


def _children(path: str, value: Any) -> Named:
    if isinstance(value, types.FunctionType):
        return _seen_by(value)
    if isinstance(value, types.MethodType):
        return [("self", value.__self__), (path, value.__func__)]
    if isinstance(value, partial):
        return [(path, value.func), (f"{path}.args", value.args), *value.keywords.items()]
    if isinstance(value, types.GeneratorType):
        local = getattr(value.gi_frame, "f_locals", {})
        return [(f"{path}.{name}", child) for name, child in local.items()]
    if isinstance(value, dict):
        return [(f"{path}[{k!r}]", v) for k, v in itertools.islice(value.items(), MAX_ITEMS)]
    if isinstance(value, (list, tuple, deque)):
        return [(f"{path}[{i}]", v) for i, v in enumerate(itertools.islice(value, MAX_ITEMS))]
    is_closed = (
        isinstance(value, (types.ModuleType, logging.Logger, torch.Tensor))
        or (isinstance(value, type) and not _is_users(value))
        or str(type(value).__module__).startswith("batchfit.")
    )
    return [] if is_closed or is_scalar(value) else _attributes_of(path, value)


def walk(roots: Named, most: int = MAX_VALUES) -> Iterator[tuple[str, Any]]:
    """Breadth first, so that each value gets its shortest name."""
    seen: dict[int, Any] = {}
    queue = deque(roots)
    while queue and len(seen) < most:
        path, value = queue.popleft()
        if id(value) not in seen or is_scalar(value):
            seen[id(value)] = value
            yield path, value
            queue.extend(_children(path, value))


def take_fingerprints(roots: Named) -> dict[str, object]:
    found: dict[str, object] = {}
    for path, value in walk(roots):
        own = _fingerprint(value)
        found[path] = hash((found[path], own)) if path in found else own
    return found


def find_changes(
    before: Mapping[str, object], after: Mapping[str, object], is_first_run: bool
) -> list[str]:
    """What held a value before, and holds another now. A container stands for its items.

    A first run may leave tensors that every run computes anew, such as a normalised weight."""
    changed: list[str] = []
    for path, fingerprint in before.items():
        differs = fingerprint is not None and after.get(path, fingerprint) != fingerprint
        now = after.get(path)
        if is_first_run and isinstance(now, tuple) and now[0] == _COMPUTED:
            continue
        if differs and not path.startswith(tuple(f"{outer}[" for outer in changed)):
            changed.append(path)
    return changed
