"""How much memory an optimizer's update takes, beyond its state.

An update that runs without a snapshot must not run out of memory. So the first one is watched for
the temporaries that it holds at once. Before each later one, blocks of those sizes are allocated
and freed, which leaves them in the allocator's cache, where no other process can take them. They
are the blocks that the update would take anyway, so this flushes no cache that it would not.
"""

import math
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import cycle, islice
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from .._classify import classify
from .._inventory import Inventory
from .._remedies.streaming import has_many_tensor_step, unwrap

# Bytes, beside an empty tensor on their device: the quickest way to ask for them.
Blocks = list[tuple[torch.Tensor, int]]

# CUDA's allocator serves blocks up to this size from a pool of their own.
_SMALL_BYTES = 1 << 20
_SCALAR_SLACK_BYTES = 4096
_RADAM_WARM_UP_STEPS = 5


def blocks_of(sizes: Iterable[tuple[torch.device, int]]) -> Blocks:
    return [(torch.empty(0, dtype=torch.uint8, device=at), nbytes) for at, nbytes in sizes]


def count_bytes(blocks: Blocks) -> int:
    return sum(nbytes for _, nbytes in blocks)


def can_reserve(blocks: Blocks) -> bool:
    try:
        held = [empty.new_empty(nbytes) for empty, nbytes in blocks]
    except RuntimeError as error:
        if classify(error) != "out_of_memory":
            raise
        return False
    del held
    return True


def _storages_in(values: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, (list, tuple)):
            yield from _storages_in(value)
        elif type(value) in (torch.Tensor, torch.nn.Parameter):
            dense = value._values() if value.is_sparse else value
            if torch._C._has_storage(dense):
                yield dense.untyped_storage()


class _Allocation(NamedTuple):
    """`first` and `last` number the calls of PyTorch between which it has lived."""

    device: torch.device
    nbytes: int
    first: int
    last: int


def _find_peak(allocations: Sequence[_Allocation]) -> list[int]:
    """The sizes of those that hold the most together."""
    changes = [(each.first, each.nbytes) for each in allocations]
    changes += [(each.last + 1, -each.nbytes) for each in allocations]
    held, peak = 0, (0, 0)
    for call, change in sorted(changes):
        held += change
        peak = max(peak, (held, call))
    return [each.nbytes for each in allocations if each.first <= peak[1] <= each.last]


class Temporaries(TorchFunctionMode):
    """Notes the memory that calls of PyTorch return and that is let go of again."""

    def __init__(self) -> None:
        super().__init__()
        self._calls = 0
        self._watched: dict[int, weakref.ref[torch.UntypedStorage]] = {}
        self._freed: list[_Allocation] = []

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        returned = function(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling():
            self._note(returned, [*args, *(kwargs or {}).values()])
        return returned

    def _note(self, returned: Any, given: list[Any]) -> None:
        self._calls += 1
        known = set(map(id, _storages_in(given)))
        for storage in _storages_in([returned]):
            if id(storage) not in known and id(storage) not in self._watched:
                begun = _Allocation(storage.device, storage.nbytes(), self._calls, 0)
                note_end = partial(self._note_end, id(storage), begun)
                self._watched[id(storage)] = weakref.ref(storage, note_end)

    def _note_end(self, key: int, begun: _Allocation, _reference: object) -> None:
        self._watched.pop(key, None)
        self._freed.append(begun._replace(last=self._calls))

    def find_blocks(self, inventory: Inventory, updated: Collection[int]) -> Blocks:
        """For the updates that follow this one. `updated` has the id of each parameter that has
        had an earlier one."""
        self._watched.clear()
        sizes: list[tuple[torch.device, int]] = []
        for device in dict.fromkeys(parameter.device for parameter in inventory.optimized):
            freed = [each for each in self._freed if each.device == device]
            found = _find_peak([each for each in freed if each.nbytes > _SMALL_BYTES])
            found += _find_peak([each for each in freed if each.nbytes <= _SMALL_BYTES])
            if found:
                sizes += [(device, n) for n in _join_small(_expect(found, inventory, updated))]
        return blocks_of(sizes)


def _join_small(sizes: list[int]) -> list[int]:
    """Each block costs time in every step."""
    whole, rest = divmod(sum(size for size in sizes if size <= _SMALL_BYTES), _SMALL_BYTES)
    large = [size for size in sizes if size > _SMALL_BYTES]
    return [*large, *[_SMALL_BYTES] * whole, rest + _SCALAR_SLACK_BYTES]


def _is_warming_up(optimizer: torch.optim.Optimizer) -> bool:
    return (
        isinstance(unwrap(optimizer), torch.optim.RAdam)
        and not all(map(has_many_tensor_step, optimizer.param_groups))
        and any(each["step"] <= _RADAM_WARM_UP_STEPS for each in optimizer.state.values() if each)
    )


def _expect(sizes: list[int], inventory: Inventory, updated: Collection[int]) -> list[int]:
    """Later updates may need more. Experts that this one has passed over may all take part in the
    next. And tensor by tensor, RAdam takes three more temporaries once it adapts its rate."""
    stepped = sum(p.numel() for p in inventory.optimized if p.grad is not None)
    idle = sum(p.numel() for p in inventory.optimized if p.grad is None and id(p) in updated)
    more = islice(cycle(sorted(sizes, reverse=True)), math.ceil(len(sizes) * idle / (stepped or 1)))
    return [*sizes, *more, *[max(sizes)] * 3 * any(map(_is_warming_up, inventory.optimizers))]
