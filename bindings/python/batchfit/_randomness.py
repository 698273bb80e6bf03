"""The state of every random generator that a step may draw from."""

import ctypes
import random
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ._classify import classify
from ._errors import logger

Restore = Callable[[], object]

# 624 words and a position.
_MERSENNE_BYTES = 625 * 4


def is_generator(value: Any) -> bool:
    numpy_random = sys.modules.get("numpy.random")
    if numpy_random and isinstance(value, (numpy_random.Generator, numpy_random.RandomState)):
        return True
    return isinstance(value, (torch.Generator, random.Random))


def _restore_from_clone(generator: torch.Generator, clone: torch.Generator) -> None:
    try:
        generator.set_state(clone.get_state())
    except RuntimeError as error:
        if classify(error) != "out_of_memory":
            raise
        logger.warning("no memory to restore PyTorch's random state, so a retry draws anew")


def _save_torch(generator: torch.Generator) -> Restore:
    """The state leaves PyTorch's allocator, so that it costs no room and restoring needs none."""
    try:
        state = generator.get_state()
    except RuntimeError as error:
        if classify(error) != "out_of_memory":
            raise
        return partial(_restore_from_clone, generator, generator.clone_state())
    saved = ctypes.string_at(state.data_ptr(), state.numel())
    return lambda: generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


def _save_generator(generator: Any) -> Restore:
    if isinstance(generator, torch.Generator):
        return _save_torch(generator)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if hasattr(generator, "get_state"):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)


class Randomness:
    def __init__(self) -> None:
        self._numpy_bytes: bytes | None = None
        self._numpy_state: Any = None

    def _save_numpy(self, module: Any) -> Restore:
        """Reading NumPy's state is slow and most steps leave it alone, so its bytes are compared
        first. They leave out a spare normal deviate, so a state that has one is always read."""
        bits = module.get_bit_generator() if hasattr(module, "get_bit_generator") else None
        is_mersenne = type(bits) is module.MT19937
        raw = (
            ctypes.string_at(bits.ctypes.state_address, _MERSENNE_BYTES)
            if bits and is_mersenne
            else None
        )
        if raw is None or raw != self._numpy_bytes or self._numpy_state["has_gauss"]:
            self._numpy_state, self._numpy_bytes = module.get_state(legacy=False), raw
        return partial(module.set_state, self._numpy_state)

    def save(self, accelerators: Sequence[torch.device], tracked: Sequence[Any]) -> list[Restore]:
        """Gives the calls that restore it all."""
        restores = [
            _save_torch(torch.default_generator),
            partial(random.setstate, random.getstate()),
        ]
        if numpy_random := sys.modules.get("numpy.random"):
            restores.append(self._save_numpy(numpy_random))
        # The tuple is empty until CUDA is in use, and reading a generator opens no device.
        restores.extend(map(_save_torch, torch.cuda.default_generators))
        for device in accelerators:
            module = torch.get_device_module(device)
            if device.type != "cuda" and hasattr(module, "get_rng_state"):
                restores.append(partial(module.set_rng_state, module.get_rng_state(device), device))
        restores.extend(map(_save_generator, tracked))
        return restores
