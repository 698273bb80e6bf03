"""Holding randomness still, so that some samples and their two parts can be compared.

Dropout is turned off. Any other draw of PyTorch's is recorded in the pass over all the samples, and
each part gets its own rows of that. A draw that has no such rows, as a permutation of the samples,
comes out differently, which is right: the samples meet there. Each operation also draws as it would
have, so that the generators move on as in a real slice.

Python's and NumPy's generators cannot be reached that way. For the second part, each goes on if it
is drawn from for every sample, and starts again if it is drawn from once for a batch.
"""

import pickle
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._rollback.randomness import Restore, save_generator
from .._rollback.snapshot import allocate_like
from .places import find_user

# A loop that draws until it likes the result must come to an end.
_MAX_REUSES = 1000
_WITHOUT_NOISE = {
    "native_dropout": {"train": False},
    "rrelu_with_noise": {"training": False},
    "rrelu_with_noise_backward": {"training": False},
}
_RATES = ("dropout_p", "dropout")


def is_random(operator: Any) -> bool:
    names = {argument.name for argument in operator._schema.arguments}
    is_seeded = torch.Tag.nondeterministic_seeded in operator.tags
    return is_seeded or "dropout_p" in names or operator._opname in _WITHOUT_NOISE


def _differing_side(shape: Sequence[int], larger: Sequence[int]) -> int | None:
    if len(shape) != len(larger):
        return None
    sides = [side for side in range(len(shape)) if shape[side] != larger[side]]
    return sides[0] if len(sides) == 1 and shape[sides[0]] < larger[sides[0]] else None


class Draws:
    """For one set of samples.

    Attributes:
        part: None in a pass over all the samples. Else its index, and its share of them.
        are_used: Whether more than dropout has been drawn.
    """

    def __init__(self) -> None:
        self._recorded: dict[object, dict[torch.Size, Tensor]] = {}
        self._uses: Counter[object] = Counter()
        self.generators: dict[int, Restore] = {}
        self.part: tuple[int, float] | None = None
        self.are_used = False

    def begin_pass(self) -> None:
        self._uses.clear()

    def _find(self, recorded: Mapping[torch.Size, Tensor], shape: torch.Size) -> Tensor | None:
        if self.part is None:
            return recorded.get(shape)
        index, share = self.part
        pieces = {}
        for larger, values in recorded.items():
            if (side := _differing_side(shape, larger)) is not None:
                rows = values.narrow(side, index and larger[side] - shape[side], shape[side])
                pieces[round(larger[side] * share) == shape[side]] = rows
        return pieces.get(True, recorded.get(shape, pieces.get(False)))

    def _hold(self, drawn: Tensor, settings: object) -> Tensor:
        """Writes over it. All draws of one shape at one line are the same, in a loop too."""
        frame = find_user(sys._getframe())
        key = frame.f_code.co_filename, frame.f_lineno, drawn.dtype, settings
        recorded = self._recorded.setdefault(key, {})
        self._uses[key] += 1
        self.are_used = True
        if drawn.numel() == 0 or self._uses[key] > _MAX_REUSES:
            return drawn
        if (found := self._find(recorded, drawn.shape)) is not None:
            return drawn.copy_(found)
        if self.part is None:
            recorded[drawn.shape] = allocate_like(drawn).copy_(drawn)
        return drawn

    def run(self, operator: Any, given: dict[str, Any], call: Callable[..., Any]) -> Any:
        """`call(**changes)` runs the operator, whose arguments are `given` by name."""
        name, generator = operator._opname, given.get("generator")
        if generator is not None and id(generator) not in self.generators:
            self.generators[id(generator)] = save_generator(generator)
        names = [argument.name for argument in operator._schema.arguments]
        if any(rate in names for rate in _RATES):
            return call(**dict.fromkeys(_RATES, 0.0))
        if name in _WITHOUT_NOISE:
            return call(**_WITHOUT_NOISE[name])
        chances = given.get("p", given.get("self")) if name.startswith("bernoulli") else None
        out = call()
        if type(out) is not Tensor:
            return out
        if name == "bernoulli_" and not isinstance(given.get("p"), Tensor):
            # Dropout divides its mask by the same chance.
            return out.fill_(given.get("p", 0.5) if out.is_floating_point() else 1)
        if name == "randperm":
            return out.copy_(torch.arange(len(out) - 1, -1, -1, device=out.device))
        # These two go on depending on their parameters, in which samples may have met.
        if isinstance(chances, Tensor):
            return out.copy_(self._hold(torch.rand(out.shape, device=out.device), name) < chances)
        if name == "normal" and "size" not in given:
            noise = self._hold(torch.randn_like(out), name)
            return out.copy_(noise * given.get("std", 1.0) + given["mean"])
        settings = [v for k, v in given.items() if isinstance(v, (int, float)) and k != "size"]
        choices = given["self"].shape[-1] if name == "multinomial" else None
        return self._hold(out, (name, choices, *settings))


def _state_of(generator: Any) -> object:
    if hasattr(generator, "getstate"):
        return generator.getstate()
    is_legacy = hasattr(generator, "get_state")
    return pickle.dumps(
        generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state
    )


class ForeignGenerators:
    """Python's, NumPy's and the given ones, from the state that they are in now."""

    def __init__(self, others: Sequence[Any]) -> None:
        numpy_random = sys.modules.get("numpy.random")
        modules = [sys.modules["random"], *filter(None, [numpy_random])]
        self._generators = [*modules, *(g for g in others if not isinstance(g, torch.Generator))]
        self._restores = [save_generator(generator) for generator in self._generators]
        self._at_start = self._after_whole = self._read()

    def _read(self) -> list[object]:
        return list(map(_state_of, self._generators))

    @property
    def are_used(self) -> bool:
        return self._after_whole != self._at_start

    def restore(self) -> None:
        for restore in self._restores:
            restore()

    def end_whole(self) -> None:
        self._after_whole = self._read()

    def end_first_part(self) -> None:
        for restore, now, then in zip(self._restores, self._read(), self._after_whole, strict=True):
            if now == then:
                restore()
