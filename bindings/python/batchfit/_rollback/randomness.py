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
    """NumPy takes long to give its state, and most steps leave that alone. So it is read only if
    the generator's own bytes have changed, or it holds a spare normal deviate."""

    def __init__(self) -> None:
        # A bytearray compares with a view in place. One that is empty matches nothing.
        self._numpy_bytes = bytearray()
        self._restore_numpy: Restore = list
        self._numpy_bits: Any = None
        self._numpy_view: Any = None

    def _save_numpy(self, module: Any) -> Restore:
        bits = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
        if bits is None or type(bits) is not module.MT19937:
            return partial(module.set_state, module.get_state(legacy=False))
        if bits is not self._numpy_bits:
            view = ctypes.c_char * _MERSENNE_BYTES
            self._numpy_view = view.from_address(bits.ctypes.state_address)
            self._numpy_bits = bits
        if self._numpy_bytes != self._numpy_view:
            state = module.get_state(legacy=False)
            self._restore_numpy = partial(module.set_state, state)
            self._numpy_bytes = bytearray(b"" if state["has_gauss"] else self._numpy_view)
        return self._restore_numpy

    def save(self, accelerators: Sequence[torch.device], tracked: Sequence[Any]) -> list[Restore]:
        """Gives the calls that restore it all."""
        restores = [save_generator(random)]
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
