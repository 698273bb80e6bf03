"""How much memory an optimizer's update takes, beyond its state.

An update that runs without a snapshot must not run out of memory. So the first of each kind is
watched. Before each later one, its blocks are taken and freed in the same order. That leaves them
in the allocator's cache, where no other process can take them, and flushes no cache that the update
itself would not."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from operator import le
from typing import NamedTuple

import torch

from .._classify import classify
from .._inventory import Inventory
from .._local import local_of
from .._remedies.streaming import has_many_tensor_step, unwrap
from .temporaries import Temporaries, Temporary

# A block's number, an empty tensor on its device, and its bytes, or 0 to free it.
Rehearsal = list[tuple[int, torch.Tensor, int]]

# CUDA's allocator serves blocks up to this size from a pool of their own.
_SMALL_BYTES = 1 << 20
_SCALAR_SLACK_BYTES = 4096
_RADAM_WARM_UP_STEPS = 5
_MAX_NEEDS = 16
_MAX_REHEARSALS = 3
_SETTINGS = ("weight_decay", "momentum", "nesterov", "maximize", "amsgrad", "foreach", "fused")


def _empty_on(device: torch.device) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device)


def holding(sizes: Iterable[tuple[torch.device, int]]) -> Rehearsal:
    """All at once."""
    return [(-1 - index, _empty_on(at), nbytes) for index, (at, nbytes) in enumerate(sizes)]


def can_reserve(rehearsal: Rehearsal) -> bool:
    held: dict[int, torch.Tensor | None] = {}
    try:
        for block, empty, nbytes in rehearsal:
            held[block] = empty.new_empty(nbytes) if nbytes else None
    except RuntimeError as error:
        if classify(error) != "out_of_memory":
            raise
        return False
    return True


def can_rely_on(rehearsal: Rehearsal, read_cache: Callable[[], object]) -> bool:
    """A cache that has had to change will serve the same blocks in another way next time."""
    if not rehearsal:
        return True
    after = read_cache()
    for _ in range(_MAX_REHEARSALS):
        if not can_reserve(rehearsal):
            return False
        before, after = after, read_cache()
        if after == before:
            return True
    return False


def _list_events(temporaries: Sequence[Temporary]) -> list[tuple[int, Temporary, bool]]:
    events = [(each.taken, each, True) for each in temporaries]
    return sorted(events + [(each.freed, each, False) for each in temporaries], key=lambda e: e[0])


def _join_small(temporaries: Sequence[Temporary]) -> list[int]:
    """Into a few blocks, since each costs time in every step."""
    held = peak = 0
    for _, each, is_taken in _list_events([t for t in temporaries if t.nbytes <= _SMALL_BYTES]):
        held += each.nbytes if is_taken else -each.nbytes
        peak = max(peak, held)
    whole, rest = divmod(peak + _SCALAR_SLACK_BYTES, _SMALL_BYTES)
    return [*[_SMALL_BYTES] * whole, rest] if temporaries else []


def _is_warming_up(optimizer: torch.optim.Optimizer) -> bool:
    return (
        isinstance(unwrap(optimizer), torch.optim.RAdam)
        and not all(map(has_many_tensor_step, optimizer.param_groups))
        and any(each["step"] <= _RADAM_WARM_UP_STEPS for each in optimizer.state.values() if each)
    )


def _guess_unseen(watched: Temporaries, inventory: Inventory, sizes: list[int]) -> list[int]:
    """Tensor by tensor, RAdam takes three more temporaries once it adapts its rate."""
    if watched.has_missed_some:
        return [*sizes, *sizes, *[max(sizes)] * 2]
    return [max(sizes)] * 3 * any(map(_is_warming_up, inventory.optimizers))


def _plan(watched: Temporaries, inventory: Inventory, stepped: list[torch.Tensor]) -> Rehearsal:
    held: list[tuple[torch.device, int]] = []
    replayed: Rehearsal = []
    for device in dict.fromkeys(parameter.device for parameter in stepped):
        own, empty = [each for each in watched.found if each.device == device], _empty_on(device)
        unseen = _guess_unseen(
            watched, inventory, [local_of(p).nbytes for p in stepped if p.device == device]
        )
        held += [(device, nbytes) for nbytes in (*_join_small(own), *unseen)]
        large = _list_events([each for each in own if each.nbytes > _SMALL_BYTES])
        replayed += [(each.taken, empty, each.nbytes * is_taken) for _, each, is_taken in large]
    return holding(held) + replayed


def _list_stepped(inventory: Inventory) -> list[torch.Tensor]:
    return [parameter for parameter in inventory.optimized if parameter.grad is not None]


def _list_sizes(stepped: list[torch.Tensor]) -> list[int]:
    return sorted((local_of(parameter).nbytes for parameter in stepped), reverse=True)


def _list_sparse(stepped: list[torch.Tensor]) -> list[torch.Tensor]:
    return [p.grad for p in stepped if p.grad is not None and p.grad.is_sparse]


class Need(NamedTuple):
    rehearsal: Rehearsal
    sizes: list[int]
    """Of the parameters that took part, largest first."""
    sparse_rows: int
    """The different rows that its sparse gradients had."""

    def covers(self, sizes: list[int]) -> bool:
        return len(sizes) <= len(self.sizes) and all(map(le, sizes, self.sizes))

    def scaled(self, inventory: Inventory) -> Rehearsal:
        """Every entry of a sparse gradient may be for another row."""
        if not self.sparse_rows:
            return self.rehearsal
        entries = sum(grad._nnz() for grad in _list_sparse(_list_stepped(inventory)))
        factor = max(entries / self.sparse_rows, 1)
        return [(block, empty, int(nbytes * factor)) for block, empty, nbytes in self.rehearsal]


def measure(watched: Temporaries, inventory: Inventory) -> Need:
    """Once the update is over. It takes no memory of a device."""
    watched.stop()
    stepped = _list_stepped(inventory)
    rows = sum(
        len({*zip(*grad._indices().tolist(), strict=True)}) for grad in _list_sparse(stepped)
    )
    return Need(_plan(watched, inventory, stepped), _list_sizes(stepped), rows)


class Needs:
    """Those of the updates so far, by the remedies and settings that they depend on."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[Need]] = {}

    @staticmethod
    def kind_of(inventory: Inventory, levels: tuple[int, ...]) -> Hashable:
        groups = (group for optimizer in inventory.optimizers for group in optimizer.param_groups)
        return levels, *[tuple(map(bool, map(group.get, _SETTINGS))) for group in groups]

    def find(self, kind: Hashable, inventory: Inventory, updated: int) -> Need | None:
        """`updated` counts the parameters that have ever had an update. Some may now be idle."""
        known = self._known.get(kind)
        if not known or (len(known) == 1 and len(known[0].sizes) >= updated):
            return known[0] if known else None
        sizes = _list_sizes(_list_stepped(inventory))
        return next((need for need in known if need.covers(sizes)), None)

    def add(self, kind: Hashable, need: Need) -> None:
        others = [each for each in self._known.get(kind, []) if each.sizes != need.sizes]
        self._known[kind] = sorted([*others, need], key=lambda each: sum(each.sizes))[-_MAX_NEEDS:]
