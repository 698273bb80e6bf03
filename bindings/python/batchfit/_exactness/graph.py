"""What autograd's graph says about the formula that a loss is of its totals."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch

from .watch import Key

_LINEAR = frozenset(
    (
        *("Add", "Mean", "Neg", "Rsub", "Sub", "Sum"),
        *("Alias", "Clone", "CopyBackwards", "CopySlices", "ToCopy"),
        *("Cat", "Expand", "Select", "Slice", "Squeeze", "Stack", "Unsqueeze"),
        *("ReshapeAlias", "UnsafeView", "View"),
    )
)


class Formula(NamedTuple):
    used: set[Key]
    """The totals that the loss depends on."""
    is_linear: bool
    has_bypass: bool
    """Whether the loss depends on a weight other than through a total, as a penalty does."""
    nested: set[Key]
    """The totals that depend on another."""
    has_nested_sums: bool = False
    """Not only through a maximum, which may do no more than keep an exponential in range."""


class Graph:
    """A copy of its shape, in which every node comes after those that it is computed from.

    Attributes:
        leaves: The tensors that would get a gradient.
        has_older_nodes: Whether part of it was there before the pass.
    """

    def __init__(self, loss: torch.Tensor, edges: Mapping[Key, Any], first_number: int) -> None:
        self._names: list[str] = []
        self._inputs: list[list[int | None]] = []
        self.leaves: list[torch.Tensor] = []
        self.has_older_nodes = False
        places: dict[Any, int] = {}
        pending = [torch.autograd.graph.get_gradient_edge(loss).node]
        while pending:
            node = pending[-1]
            inputs = [each for each, _ in node.next_functions]
            if unplaced := [each for each in inputs if each is not None and each not in places]:
                pending += unplaced
            elif pending.pop() not in places:
                places[node] = len(self._names)
                self._add(node, [places.get(each) for each in inputs], first_number)
        self._places = {key: places[e.node] for key, e in edges.items() if e.node in places}

    def _add(self, node: Any, inputs: list[int | None], first_number: int) -> None:
        name = type(node).__name__
        self._names.append(name.partition("Backward")[0] if name != "CopyBackwards" else name)
        self._inputs.append(inputs)
        if name == "AccumulateGrad":
            self.leaves.append(node.variable)
        elif node._sequence_nr() < first_number:
            self.has_older_nodes = True

    def _is_linear_in(self, place: int, depends: list[bool]) -> bool:
        name = self._names[place]
        if name == "Mul":
            return sum(depends) == 1
        return not any(depends[1:]) if name == "Div" else name in _LINEAR

    def read_formula(self, totals: Collection[Key]) -> Formula:
        at = {place: key for key, place in self._places.items() if key in totals}
        after_total: list[bool] = []
        after_leaf: list[bool] = []
        is_linear, nested = True, set()
        for place, inputs in enumerate(self._inputs):
            depends = [each is not None and after_total[each] for each in inputs]
            if any(depends) and place in at:
                nested.add(at[place])
            elif any(depends):
                is_linear = is_linear and self._is_linear_in(place, depends)
            after_total.append(place in at or any(depends))
            is_reached = any(each is not None and after_leaf[each] for each in inputs)
            after_leaf.append(place not in at and (is_reached or not inputs))
        return Formula(set(at.values()), is_linear and not nested, after_leaf[-1], nested)
