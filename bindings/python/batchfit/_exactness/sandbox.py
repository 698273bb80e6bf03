"""What lets a trial change nothing: every write to a tensor that was there before can be undone."""

import functools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .._local import local_of
from .._rollback.snapshot import allocate_like, is_bound_to
from .draws import Draws, is_random
from .places import is_of_sharding

_PLAIN = (Tensor, torch.nn.Parameter)
# Each with its argument that is indexed.
_INDEXING = {
    **dict.fromkeys(("gather", "index_select", "index_add", "scatter", "scatter_add"), "self"),
    **dict.fromkeys(("index", "index_put"), "self"),
    "embedding": "weight",
}


class _Habits(NamedTuple):
    names: list[str]
    written: list[str]
    returns_new: bool
    is_random: bool
    indexed: str | None


@functools.cache
def _study(operator: Any) -> _Habits:
    schema = operator._schema
    return _Habits(
        [argument.name for argument in schema.arguments],
        [a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write],
        all(value.alias_info is None for value in schema.returns),
        is_random(operator),
        _INDEXING.get(operator._opname.rstrip("_")) if operator.namespace == "aten" else None,
    )


def _tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            value = local_of(value)
        if type(value) in _PLAIN:
            if value.layout == torch.strided and not value.is_nested and not value.is_meta:
                yield value
        elif type(value) in (list, tuple):
            yield from _tensors_in(value)


def address_of(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def refuse_stray_indices(indexed: Tensor, given: dict[str, Any]) -> None:
    """A batch that is cut the wrong way may index past a tensor's end. On the CPU that is an error,
    but an accelerator dies of it."""
    indices = given.get("indices", given.get("index"))
    dim = given.get("dim", 0)
    for index in indices if isinstance(indices, (list, tuple)) else [indices]:
        is_mask = index is not None and index.element_size() == 1
        if index is not None and not is_mask and index.numel() and indexed.ndim:
            highest = max(int(index.max()), -1 - int(index.min()))
            if highest >= indexed.shape[dim]:
                raise IndexError(f"index {highest} is out of bounds for size {indexed.shape[dim]}")
        dim += index.ndim if index is not None and is_mask else 1


class Sandbox(TorchDispatchMode):
    """It also holds randomness still. One serves all passes of a trial.

    Attributes:
        written: By address, the older tensors that have been written to.
        read: The addresses that have been read for another purpose than their own update.
    """

    supports_higher_order_operators = True

    def __init__(self, draws: Draws, weights: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._draws = draws
        self._new: set[int] = set()
        self._copies: list[tuple[Tensor, Tensor]] = []
        # No operator is called for `weight.data = ...`.
        self._aliases = [(weight, weight.data) for weight in _tensors_in(weights)]
        self.written: dict[int, Tensor] = {}
        self.read: set[int] = set()

    def leave_alone(self, tensors: Iterable[Tensor | None]) -> None:
        self._new.update(map(address_of, _tensors_in(tensors)))

    def _save(self, tensor: Tensor) -> None:
        address, storage = address_of(tensor), tensor.untyped_storage()
        if address not in self._new and address not in self.written and storage.nbytes():
            if is_of_sharding(sys._getframe()):
                return
            raw = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(storage)
            self._copies.append((raw, allocate_like(raw).copy_(raw)))
            self.written[address] = tensor if tensor._base is None else tensor._base

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            return func(*args, **kwargs)
        habits = _study(func)
        given = dict(zip(habits.names, args, strict=False), **kwargs)
        for tensor in _tensors_in([given.get(name) for name in habits.written]):
            self._save(tensor)
        if habits.returns_new or habits.written:
            inputs = [value for name, value in given.items() if name not in habits.written]
            self.read.update(map(address_of, _tensors_in(inputs)))
        if habits.indexed is not None and not given[habits.indexed].is_cpu:
            refuse_stray_indices(given[habits.indexed], given)

        def call(**changes: Any) -> Any:
            changed = [
                changes.get(name, arg) for name, arg in zip(habits.names, args, strict=False)
            ]
            return func(*changed, **{name: changes.get(name, v) for name, v in kwargs.items()})

        out = self._draws.run(func, given, call) if habits.is_random else func(*args, **kwargs)
        if habits.returns_new:
            self.leave_alone([out])
        return out

    def find_rebound(self) -> list[Tensor]:
        return [weight for weight, alias in self._aliases if not is_bound_to(weight, alias)]

    def undo(self) -> None:
        for weight, alias in self._aliases:
            if not weight.is_set_to(alias):
                weight.data = alias
        with torch.inference_mode():
            for raw, saved in self._copies:
                raw.copy_(saved)
