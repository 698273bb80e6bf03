"""The state of every random generator that a step may draw from."""

import ctypes
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from .._devices.generators import cuda_generators

Restore = Callable[[], object]

# 624 words and a position.
_MERSENNE_BYTES = 625 * 4


def _view(address: int, size: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * size).from_address(address)


# The object behind the module's functions. Its state follows its header.
_PYTHON_GENERATOR = random.getstate.__self__  # type: ignore[attr-defined]
_PYTHON_VIEW: Any = _view(
    id(_PYTHON_GENERATOR) + object.__basicsize__,
    random.Random.__mro__[1].__basicsize__ - object.__basicsize__,
)


def is_generator(value: Any) -> bool:
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and isinstance(value, (numpy_random.Generator, numpy_random.RandomState)):
        return True
    is_stateful = not isinstance(value, random.SystemRandom)
    return is_stateful and isinstance(value, (torch.Generator, random.Random))


def _restore_from_clone(generator: torch.Generator, clone: torch.Generator) -> None:
    generator.set_state(clone.get_state())


def _save_torch(generator: torch.Generator) -> Restore:
    """A clone is quicker than the state's tensor, and takes no room in PyTorch's allocator."""
    return partial(_restore_from_clone, generator, generator.clone_state())


def save_generator(generator: Any) -> Restore:
    if isinstance(generator, torch.Generator):
        return _save_torch(generator)
    if hasattr(generator, "getstate"):
        return partial(generator.setstate, generator.getstate())
    if hasattr(generator, "get_state"):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)


class Randomness:
    """Reading Python's or NumPy's state is slow, and most steps leave both alone. So each is read
    only if the generator's own bytes have changed, or it holds a spare normal deviate."""

    def __init__(self) -> None:
        # A bytearray compares with a view in place. One that is empty matches nothing.
        self._python_bytes, self._numpy_bytes = bytearray(), bytearray()
        self._restore_python: Restore = list
        self._restore_numpy: Restore = list
        self._numpy_bits: Any = None
        self._numpy_view: Any = None

    def _save_python(self) -> Restore:
        has_spare = _PYTHON_GENERATOR.gauss_next is not None
        if has_spare or self._python_bytes != _PYTHON_VIEW:
            self._restore_python = partial(random.setstate, random.getstate())
            self._python_bytes = bytearray(b"" if has_spare else _PYTHON_VIEW)
        return self._restore_python

    def _save_numpy(self, module: Any) -> Restore:
        bits = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
        if bits is None or type(bits) is not module.MT19937:
            return partial(module.set_state, module.get_state(legacy=False))
        if bits is not self._numpy_bits:
            self._numpy_view = _view(bits.ctypes.state_address, _MERSENNE_BYTES)
            self._numpy_bits = bits
        if self._numpy_bytes != self._numpy_view:
            state = module.get_state(legacy=False)
            self._restore_numpy = partial(module.set_state, state)
            self._numpy_bytes = bytearray(b"" if state["has_gauss"] else self._numpy_view)
        return self._restore_numpy

    def save(self, accelerators: Sequence[torch.device], tracked: Sequence[Any]) -> list[Restore]:
        """Gives the calls that restore it all."""
        restores = [self._save_python()]
        if numpy_random := sys.modules.get("numpy.random"):
            restores.append(self._save_numpy(numpy_random))
        for generator in (torch.default_generator, *cuda_generators()):
            restores.append(_save_torch(generator))
        for device in accelerators:
            if device.type == "cuda":
                continue
            module = torch.get_device_module(device)
            if hasattr(module, "get_rng_state"):
                restores.append(partial(module.set_rng_state, module.get_rng_state(device), device))
        for generator in tracked:
            restores.append(save_generator(generator))
        return restores
