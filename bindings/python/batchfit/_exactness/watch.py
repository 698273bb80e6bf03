"""Watching one forward pass: which lines it runs, and what its totals are."""

import enum
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from .._errors import Error
from .places import Path, find_caller, is_compiled, place_of
from .totals import PRODUCTS, READERS, SCALINGS, Kind, Reduction, first_of, operand_of

Key = tuple[Path, Kind, int]
"""With the number of times that the pass has been there before."""


class Role(enum.Enum):
    TOTAL = enum.auto()
    MEAN_OF_SAMPLES = enum.auto()
    """A sum whose terms have been divided by the number of samples already."""
    COUNT = enum.auto()
    """This and the next two are operands."""
    INVERSE_COUNT = enum.auto()
    CONSTANT = enum.auto()


@dataclass
class Sites:
    """Where a program adds its samples up.

    Attributes:
        roles: By turn. Turn -1 stands for all that are not listed, as in a loop over time.
        derived: Operands that follow from totals, and so are right once those are.
    """

    roles: dict[Path, dict[tuple[Kind, int], Role | None]] = field(default_factory=dict)
    derived: set[Key] = field(default_factory=set)

    def role_of(self, key: Key) -> Role | None:
        path, kind, turn = key
        roles = self.roles.get(path, {})
        return roles.get((kind, turn), roles.get((kind, -1)))


class Reading(NamedTuple):
    role: Role | None
    reduction: Reduction
    shape: torch.Size
    value: Tensor | None
    edge: Any
    """Into the graph, if the value has one."""
    magnitude: Tensor | None
    """Of what was added up, which may cancel. Only trials take it."""


Substitute = Callable[[Key, Reading, Any], Any]
"""Gives what the program gets in place of a total or an operand."""

_ADDING = (Tensor.sum, torch.sum, Tensor.mean, torch.mean)
_GET_GRADIENT = Tensor.grad.__get__  # type: ignore[union-attr]


class GradientsUsed(Error):
    """After its loss, a pass has asked for a gradient, which no slice has for the whole batch."""


class Settled(Tensor):
    """Values that do not come from the slice at hand, such as all ranks' figures. A sum over them,
    or over anything that is computed from them, is not taken for one over the slice's samples."""


class Watch(TorchFunctionMode):
    """It costs a few microseconds for each call of PyTorch, and nothing within compiled code.

    Attributes:
        paths: Each with whether it lies in compiled code. That is worked out only for new ones.
        sizes: The number of values in all of a path's results.
        allows_gradients: While a framework's own code runs between the loss and backward.
    """

    allows_gradients = False

    def __init__(
        self, sites: Sites, known: set[Path], substitute: Substitute | None, is_trial: bool
    ) -> None:
        super().__init__()
        self._sites = sites
        self._known = known
        self._substitute = substitute
        self._is_trial = is_trial
        self._turns: Counter[tuple[Path, Kind]] = Counter()
        self._is_stopped = False
        self.paths: dict[Path, bool] = {}
        self.sizes: dict[Path, int] = {}
        self.readings: dict[Key, Reading] = {}
        self.narrowest_bytes = 8

    def stop(self) -> None:
        self._is_stopped = True

    def drop_graph(self) -> None:
        self.readings = {key: each._replace(edge=None) for key, each in self.readings.items()}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        inner = sys._getframe(1)
        if self._is_stopped:
            if func == _GET_GRADIENT and not self.allows_gradients and find_caller(inner):
                raise GradientsUsed("the step reads or changes gradients after its backward")
            return func(*args, **kwargs)
        if (frame := find_caller(inner)) is None:
            return func(*args, **kwargs)
        # A term with a coefficient of 0 has not been seen at work.
        is_muted = func in PRODUCTS and operand_of(args) == 0
        path = place_of(frame), None if is_muted else func
        if self._is_read(path) and Settled not in types:
            out = self._call_and_read(path, func, args, kwargs)
        else:
            out = func(*args, **kwargs)
        if isinstance(out, Tensor):
            if path not in self.sizes:
                self._see_first(path, inner, out)
            self.sizes[path] = self.sizes.get(path, 0) + out.numel()
        return out

    def _is_read(self, path: Path) -> bool:
        return path in self._sites.roles

    def _role_of(self, key: Key) -> Role | None:
        return self._sites.role_of(key)

    def _see_first(self, path: Path, frame: FrameType, out: Tensor) -> None:
        self.paths[path] = path not in self._known and is_compiled(frame)
        if out.is_floating_point() and (out.requires_grad or not torch.is_grad_enabled()):
            self.narrowest_bytes = min(self.narrowest_bytes, out.element_size())

    def _call_and_read(
        self, path: Path, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if func in SCALINGS and (operand := operand_of(args)) is not None:
            reduction = Reduction(Kind.OPERAND, (), float(operand))
            args = args[0], self._read(path, reduction, args[0].shape, operand, None)
        out = func(*args, **kwargs)
        first = out[0] if isinstance(out, tuple) else out
        if not isinstance(first, Tensor) or first.layout != torch.strided or first.is_nested:
            return out
        for reduction in READERS[func](args, kwargs, first):
            if reduction.kind is Kind.MEETING:
                self._read(path, reduction, first.shape, None, None)
            elif first is out:
                terms = first_of(args, kwargs) if func in _ADDING else None
                given = self._read(path, reduction, out.shape, out, terms)
                is_in_place = bool(args) and out is args[0] and out is not given
                first = out = out.copy_(given) if is_in_place else given
        return out

    def _keeps_value(self, out: Tensor) -> bool:
        return True

    def _read(
        self, path: Path, reduction: Reduction, shape: torch.Size, out: Any, terms: Tensor | None
    ) -> Any:
        key = path, reduction.kind, self._turns[path, reduction.kind]
        self._turns[path, reduction.kind] += 1
        role = self._role_of(key)
        if role is None:
            return out
        value = edge = magnitude = None
        if isinstance(out, Tensor):
            edge = get_gradient_edge(out) if out.requires_grad else None
            if self._keeps_value(out):
                value = out.detach().clone()
                reduction = reduction._replace(divisor=float(reduction.divisor))
                if self._is_trial and terms is not None and terms.is_floating_point():
                    magnitude = torch.linalg.vector_norm(terms.detach(), 1)
                    magnitude /= max(terms.numel(), 1) if reduction.kind is Kind.MEAN else 1
        reading = self.readings[key] = Reading(role, reduction, shape, value, edge, magnitude)
        return out if self._substitute is None else self._substitute(key, reading, out)
