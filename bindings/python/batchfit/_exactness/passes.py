"""One run of the user's function, as those who plan runs hand it to those who make them."""

from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from .._data.loss import Terms

Returned = TypeVar("Returned")


@dataclass(slots=True)
class Pass:
    data: Any
    first: int
    count: int
    index: int
    slices: int
    take: Callable[[Terms, Any], torch.Tensor | None]
    """Takes the loss's terms and the outputs. Gives what to differentiate, if anything."""
    around: AbstractContextManager[object]
    """Goes around forward and backward."""
    micro_batch: int = 0
    is_trial: bool = False
    """Its results are thrown away, and whatever it changes is undone."""
    retains_graph: bool = False
    is_weighed: bool = False
    """Whether its loss must go through `take` before it is differentiated."""
    notes: list[Any] | None = None
    """Gains what else the pass has computed, where a trial compares that."""
    is_recap: bool = False
    """A trial after the last slice, in which every total is the whole batch's."""
    wants_recap: bool = False
    offers_recap: bool = False
    has_own_totals: bool = False
    """Whether it is the one run of a slice that has its own totals. Trials of the check are not."""

    def take_data(self) -> Any:
        """The pass lets go of it, so that a copy is freed as soon as it has been used."""
        data, self.data = self.data, None
        return data


Work = Generator[Pass | None, None, Returned]
"""Yields each pass that it wants, and goes on when that has run. An error in the pass is raised at
the yield. It yields None where one of the machine's slices ends."""
