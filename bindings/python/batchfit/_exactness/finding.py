"""What is known about slicing one program, and what may put that in doubt."""

import copy
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from .. import _core
from .._data.batch import Layout
from .._data.loss import Hints
from .._data.outputs import Form
from .._errors import Error
from .._inventory import Inventory
from .._rollback.attributes import Cell
from .._rollback.randomness import Restore
from .._rollback.rollback import Rollback
from .graph import Formula
from .places import Path
from .state import FLOWS, CellId, Rules, id_of
from .survey import NO_FORMULA
from .watch import Key, Sites

# A program is tried again in its 4th, 16th, 64th and 256th step, and then at this interval.
MAX_INTERVAL = 256
_GROWTH = 4


class Program(NamedTuple):
    """One call, as the check sees it."""

    inventory: Inventory
    rollback: Rollback
    hints: Hints
    leaves: Sequence[torch.Tensor]
    """Whose gradients the call computes. An evaluation has none."""
    evaluates: bool
    can_rescale: bool
    """Whether the gradients hold nothing but one batch's slices."""
    pad_value: float | None = None
    function: Callable[..., Any] | None = None
    is_compared_as_given: bool = False
    """Only the caller's weights are tried."""
    in_lockstep: bool = False
    """Whether other ranks wait for each of this one's forwards and backwards."""


@dataclass
class Finding:
    slicing: int = _core.SLICING_UNKNOWN
    cause: str | None = None
    """Why slices are not exact."""
    hints_miss: str | None = None
    """What is wrong with the caller's weights, where others have been found."""
    error: float = 0.0
    """Of the gradient, in the latest trial."""
    tolerance: float = 0.0

    # How to slice.
    method: Any = None
    layout: Layout | None = None
    multiple: int = 0
    sites: Sites = field(default_factory=Sites)
    formula: Formula = NO_FORMULA
    cells: dict[CellId, Cell] = field(default_factory=dict)
    rules: dict[CellId, Rules] = field(default_factory=dict)
    needs_activations: bool = False
    """Its forward differentiates, as for a gradient penalty."""
    clears_gradients: bool = False
    """Its forward does, as in adversarial training. Earlier slices' are then kept out of sight."""
    drifting: list[Cell] = field(default_factory=list)
    """Attributes that forward does not read, and that slices leave with another value."""
    retains_graph: bool = False
    runs_eagerly: bool = False
    is_plain_mean: bool = False
    is_nearer_a_sum: bool = False
    """Than a mean, for slices that are not exact."""
    strangers: list[torch.Tensor] = field(default_factory=list)
    """Weights that get a gradient, and that the tuner was not given."""
    generators: list[Any] | None = None

    # What the trials have covered.
    paths: set[Path] = field(default_factory=set)
    constant_paths: set[Path] | None = None
    compiled_paths: set[Path] = field(default_factory=set)
    spreads: dict[tuple[Key, str], float] = field(default_factory=dict)
    signs_of_life: set[tuple[Key, str]] = field(default_factory=set)
    shapes: set[str] = field(default_factory=set)
    traits: set[str] = field(default_factory=set)
    ragged_paths: set[Path] = field(default_factory=set)
    is_escalated: bool = False
    may_try_whole: bool = False
    """Whether the whole batch has run out of memory, and the process has lived."""
    least_effort: int = 0
    """Of the methods that the latest trial on the whole batch has not ruled out."""

    # Which kinds of padding count.
    blank_paddings: dict[Hashable, Form] = field(default_factory=dict)
    """Those that do not, each with the outputs that its trial has seen."""
    refused_paddings: set[Hashable] = field(default_factory=set)
    tried_extents: dict[Hashable, tuple[int, int]] = field(default_factory=dict)
    """The shortest sample and the widest batch that each kind's trials have had."""
    trims_from_step: int = 0
    may_overfill: bool = True
    """Whether memory has gone with the positions, so that short samples can share a slice."""

    steps: int = 1
    due_step: int = 0

    @property
    def is_exact(self) -> bool:
        return self.slicing in (_core.SLICING_EXACT, _core.SLICING_EXACT_WITH_BATCH)

    @property
    def is_due(self) -> bool:
        return self.steps >= self.due_step

    def postpone(self) -> None:
        if self.is_due:
            self.due_step = min(self.steps * _GROWTH, self.steps + MAX_INTERVAL)

    def pause_trimming(self) -> None:
        """What has been found on trimmed batches goes with it."""
        fresh = Finding(steps=self.steps, trims_from_step=self.steps + MAX_INTERVAL)
        vars(self).update(vars(fresh), may_try_whole=self.may_try_whole)

    def draft(self, layout: Layout, multiple: int) -> "Finding":
        """A copy that trials may change."""
        copies: dict[str, Any] = {
            name: copy.copy(value)
            for name, value in vars(self).items()
            if isinstance(value, (set, dict, list))
        }
        sites = Sites({path: dict(roles) for path, roles in self.sites.roles.items()})
        return replace(self, **copies, sites=sites, layout=layout, multiple=multiple)

    def merged_cells(self) -> list[Cell]:
        return [cell for cell in self.cells.values() if self.rules.get(id_of(cell)) != FLOWS]


@dataclass(eq=False)
class Doubt(Error):
    """Slices have met something that no trial has covered. No caller sees it.

    Attributes:
        spans: The samples to try, each as a first and a count.
        rejects_method: Whether the way of slicing does not serve this batch, whatever a trial says.
        accept: Notes that it has been looked into.
    """

    reason: str
    spans: Sequence[tuple[int, int]] = ()
    rejects_method: bool = False
    accept: Callable[[], None] | None = None
    error: BaseException | None = None
    random_state: Sequence[Restore] = ()
    micro_batch: int = 0
