"""Ranks in lockstep have each checked their own samples, and must slice in the same way."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import _core
from .._data.batch import Batch
from .._exactness.check import Check
from .._exactness.finding import Doubt
from .._exactness.passes import Work
from .._exactness.pieces import Pieces
from .._exactness.weights import GIVEN
from .._exactness.windows import Room
from .._parallel.one_process import Alone

_ONE_PASS, _PIECES, _OBSTACLE, _INEXACT, _IMPOSSIBLE = 0, 10, 11, 12, 13
_UNEQUAL = "the loss sends gradients to other ranks, whose slices have other weights"


class _Way(NamedTuple):
    cost: int
    """Ways of the same cost make the same passes. Between the first two, it counts rounds."""
    detail: str
    """The modules that are sliced, or why slices are not exact."""


def _find_way(check: Check) -> _Way:
    finding = check.finding
    if not finding.is_exact:
        is_impossible = finding.slicing == _core.SLICING_IMPOSSIBLE
        return _Way(_IMPOSSIBLE if is_impossible else _INEXACT, finding.cause or "")
    if check.obstacle is not None:
        return _Way(_OBSTACLE, check.obstacle)
    if isinstance(finding.method, Pieces):
        modules = check.program.inventory.modules
        return _Way(_PIECES, repr(list(map(modules.index, finding.method.modules))))
    return _Way(getattr(finding.method, "rounds", _ONE_PASS), "")


def _refuse(check: Check, way: _Way) -> None:
    if way.cost == _OBSTACLE:
        check.obstacle = way.detail
    else:
        kind = _core.SLICING_IMPOSSIBLE if way.cost == _IMPOSSIBLE else _core.SLICING_INEXACT
        check.finding.slicing, check.finding.cause = kind, way.detail


def agree(
    ranks: Alone, check: Check, batches: Sequence[Batch], room_for: Callable[[Batch], Room]
) -> Work[None]:
    """A rank whose way is cheaper than another's looks for the next, until all have the same."""
    batch = max(batches, key=lambda each: each.samples)
    if ranks.obstacle is not None:
        _refuse(check, _Way(_IMPOSSIBLE, f"in slices, {ranks.obstacle}"))
    while True:
        own, sizes = _find_way(check), tuple(each.samples for each in batches)
        pooled = ranks.pool((*own, sizes, ranks.shares_gradients, check.finding.method is GIVEN))
        ways = {_Way(cost, detail) for cost, detail, *_ in pooled}
        dearest = max(ways)
        if dearest.cost > _PIECES:
            return _refuse(check, dearest) if own.cost < dearest.cost else None
        if all(way.cost == dearest.cost for way in ways):
            break
        if own.cost < dearest.cost:
            check.note(Doubt("another rank needs another way", rejects_method=True))
            yield from check.run(batch, room_for(batch))
    _, _, all_sizes, share_gradients, are_given = zip(*pooled, strict=True)
    if len(ways) > 1:
        check.obstacle = "the ranks would slice different modules"
    elif own.cost < _PIECES and any(share_gradients) and (any(are_given) or len({*all_sizes}) > 1):
        check.obstacle = _UNEQUAL
    return None
