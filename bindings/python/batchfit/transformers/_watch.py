"""Seeing what each cross-entropy in a forward pass is a mean over."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_TOLERANCE = 1e-5


def weigh_targets(
    targets: torch.Tensor, class_weights: torch.Tensor | None, ignored: int = -100
) -> torch.Tensor:
    """What each target adds to the divisor of a mean, on the host."""
    targets = targets.cpu()
    counts = targets != ignored
    if class_weights is None:
        return counts.double()
    return class_weights[targets.long().clamp(0, len(class_weights) - 1)] * counts


def fit_divisors(shares: Sequence[float], divisors: Sequence[Sequence[float]]) -> bool:
    """Whether the slices' shares are those of every mean, given each slice's divisors."""
    if len(set(map(len, divisors))) > 1:
        return False
    return all(
        abs(share - divisor / sum(term)) <= _TOLERANCE
        for term in zip(*divisors, strict=True)
        if sum(term) > 0
        for share, divisor in zip(shares, term, strict=True)
    )


class Watch(TorchFunctionMode):
    def __init__(self, stops_dropout: bool = False) -> None:
        super().__init__()
        self._stops_dropout = stops_dropout
        self.divisors: list[float] = []
        self.class_weights: torch.Tensor | None = None

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is functional.dropout and self._stops_dropout:
            return args[0]
        result = func(*args, **(kwargs or {}))
        is_loss = func is functional.cross_entropy or func is functional.nll_loss
        # One without a graph is a metric.
        if is_loss and kwargs and (result.requires_grad or not torch.is_grad_enabled()):
            self._note(args[1], kwargs)
        return result

    def _note(self, targets: torch.Tensor, settings: dict[str, Any]) -> None:
        if settings["reduction"] != "mean" or targets.is_floating_point():
            return
        weights = settings["weight"]
        if weights is not None:
            self.class_weights = weights = weights.detach().cpu().double()
        self.divisors.append(float(weigh_targets(targets, weights, settings["ignore_index"]).sum()))
