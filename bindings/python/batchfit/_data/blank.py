"""A zero through which backward still runs."""

from typing import Any

import torch
from torch import Tensor


class _Blank(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad)


def _scrub(grads: tuple[Tensor | None, ...], _given: object) -> tuple[Tensor | None, ...]:
    return tuple(None if grad is None else grad.masked_fill(grad.isnan(), 0) for grad in grads)


def blank(value: Tensor) -> Tensor:
    """`value` may be a mean over nothing, whose division turns a gradient of 0 into NaN."""
    seen, nodes = set(), [value.grad_fn]
    while nodes:
        node: Any = nodes.pop()
        if node is None or node in seen or not node.next_functions:
            continue
        seen.add(node)
        if len(seen) == 1 or all(not each.shape for each in node._input_metadata):
            node.register_hook(_scrub)
            nodes += [earlier for earlier, _ in node.next_functions]
    zero: Tensor = _Blank.apply(value)  # type: ignore[no-untyped-call]
    return zero
