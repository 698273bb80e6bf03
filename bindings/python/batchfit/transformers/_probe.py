"""Measuring how much each sample counts in a loss, at about the memory of an evaluation.

The graph is cut after every layer, so backward ends at the layers that the loss reads. The size of
a sample's gradient there, alone and in company, shows its weight.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from ..integration import SavedRandomness
from ._watch import Watch

# Takes inputs and `num_items_in_batch`.
LossFn = Callable[[Any, Any], torch.Tensor]

# Keeps float16 gradients from underflowing.
_LOSS_SCALE = 64.0


def _tolerance_of(output: torch.Tensor) -> float:
    # A GPU may round float32 products to 10 bits.
    return 5e-2 if output.element_size() < 4 else 1e-3 if output.is_cpu else 1e-2


@contextmanager
def _steadied(model: nn.Module, heads: Sequence[nn.Module]) -> Iterator[None]:
    """Layers stop drawing random numbers. The heads keep their mode: it may choose the loss."""
    training = [m for m in model.modules() if m.training and m not in heads]
    randomness = SavedRandomness()
    randomness.save({parameter.device for parameter in model.parameters()})
    try:
        for module in training:
            module.training = False
        with torch.enable_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module in training:
            module.training = True
        randomness.restore()


class Reading:
    """One pass over some samples.

    Attributes:
        squares: For each output that the loss reads, the squared gradient norm of each row.
        items_power: -1 if the loss is divided by `num_items_in_batch`, and None if it is not used.
    """

    def __init__(
        self, model: nn.Module, heads: Sequence[nn.Module], loss_fn: LossFn, inputs: Any, items: Any
    ) -> None:
        self.squares: dict[tuple[int, int], torch.Tensor] = {}
        self.tolerance = 0.0
        self.watch = Watch(stops_dropout=True)
        self._anchor = torch.zeros((), requires_grad=True)
        if items is not None:
            items = torch.as_tensor(items).detach().float().requires_grad_()
        with _steadied(model, heads), ExitStack() as hooks:
            for layer in model.modules():
                if layer._parameters and not layer._modules:
                    hooks.enter_context(layer.register_forward_hook(self._cut, prepend=True))
            with self.watch:
                loss = loss_fn(inputs, items).mean()
            self.loss = float(loss.detach())
            self.items_power = self._differentiate(loss, items) if loss.requires_grad else None
        self.is_telling = math.isfinite(self.loss) and self.loss != 0 and bool(self.squares)
        self.tolerance = max(self.tolerance, _tolerance_of(loss))
        self._power_tolerance = 4 * max(torch.finfo(loss.dtype).eps, 1e-6)

    @property
    def is_over_items(self) -> bool:
        return self.items_power is not None and abs(self.items_power + 1) <= self._power_tolerance

    def _differentiate(self, loss: torch.Tensor, items: torch.Tensor | None) -> float | None:
        leaves = [self._anchor] if items is None else [self._anchor, items]
        slope = torch.autograd.grad(loss * _LOSS_SCALE, leaves, allow_unused=True)[-1]
        if items is None or slope is None or self.loss == 0:
            return None
        return float(slope * items.detach()) / (self.loss * _LOSS_SCALE)

    def _cut(self, layer: nn.Module, _inputs: object, output: Any) -> Any:
        if type(output) is tuple:
            return tuple(self._tap((id(layer), i), each) for i, each in enumerate(output))
        return self._tap((id(layer), 0), output)

    def _tap(self, key: tuple[int, int], output: Any) -> Any:
        if not isinstance(output, torch.Tensor) or not output.is_floating_point():
            return output
        # A layer such as a CRF gives the loss itself.
        if output.ndim == 0:
            return output
        self.tolerance = max(self.tolerance, _tolerance_of(output))
        # Any outputs serve to test a loss. Where real ones fit well, rounding rules the gradient.
        output = output.detach().tanh().add_(self._anchor)
        if output.requires_grad:
            output.register_hook(partial(_note_squares, self.squares, key))
        return output


def _note_squares(squares: dict[Any, torch.Tensor], key: object, grad: torch.Tensor | None) -> None:
    if grad is None or grad.numel() == 0:
        return
    rows = grad.reshape(len(grad), -1)
    wide = torch.promote_types(grad.dtype, torch.float32)
    found = torch.linalg.vector_norm(rows, dim=1, dtype=wide).cpu().double().square()
    squares[key] = torch.cat([squares[key], found]) if key in squares else found


def measure_error(
    whole: Reading, parts: Sequence[Reading], counts: Sequence[int], shares: Sequence[float]
) -> float:
    """How far the parts, at these shares, are from the whole: the worst relative difference."""
    # A part that has no share may be 0 / 0.
    counted = [(part, share) for part, share in zip(parts, shares, strict=True) if share > 0]
    losses = [part.loss * share for part, share in counted]
    errors = [abs(sum(losses) - whole.loss) / max(abs(whole.loss), sum(map(abs, losses)))]
    for key, expected in whole.squares.items():
        pieces = [
            part.squares[key] * share**2 if share > 0 and key in part.squares else torch.zeros(n)
            for part, share, n in zip(parts, shares, counts, strict=True)
        ]
        found = torch.cat(pieces)
        if not len(found) == len(expected) == sum(counts):
            found, expected = found.sum(), expected.sum()
        if scale := float(torch.maximum(found, expected).sum().sqrt()):
            errors.append(float(torch.dist(found.sqrt(), expected.sqrt())) / scale)
    return max(errors) if all(map(math.isfinite, errors)) else math.inf
