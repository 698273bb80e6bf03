"""Weighing each slice's loss, so that the slices add up to the whole batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .._errors import BatchError, OptionError

WeightFn = Callable[[Any], Any]
Weight = WeightFn | Mapping[str, WeightFn] | None

# A loss with no terms is one term of this name, and a single weight function is filed under it.
UNNAMED = ""
_ONLY_UNNAMED = {UNNAMED}

NO_GRAPH = (
    "the loss has no graph, so there is no gradient; look for torch.no_grad(), .item() or "
    ".detach(), or use tuner.map to evaluate"
)


def unpack(returned: Any) -> tuple[Mapping[str, Any], Any]:
    """The terms and the outputs in what a function returned."""
    if isinstance(returned, torch.Tensor):
        return {UNNAMED: returned}, None
    outputs = None
    if isinstance(returned, (tuple, list)) and len(returned) == 2:
        returned, outputs = returned
    return terms_of(returned), outputs


def terms_of(loss: Any) -> Mapping[str, Any]:
    # Hugging Face's outputs are mappings too, but not of terms.
    if hasattr(loss, "to_tuple"):
        loss = getattr(loss, "loss", None)
    return loss if isinstance(loss, Mapping) else {UNNAMED: loss}


def _check_term(name: str, term: Any) -> torch.Tensor:
    if type(term) is torch.Tensor and term.ndim == 0:
        return term
    label = f"the loss term {name!r}" if name != UNNAMED else "the loss"
    if isinstance(term, (int, float)):
        return torch.tensor(float(term))
    if not isinstance(term, torch.Tensor):
        raise BatchError(
            f"{label} is a {type(term).__name__}; return a scalar tensor or a dict of them, alone "
            "or as (loss, outputs)"
        )
    if term.numel() != 1:
        raise BatchError(
            f"{label} has shape {tuple(term.shape)}, but must be a scalar; take its .mean()"
        )
    return term.reshape(())


def _measure(name: str, weigh: WeightFn, data: Any) -> float:
    label = f"the weight of {name!r}" if name != UNNAMED else "the weight"
    given = weigh(data)
    if math.prod(getattr(given, "shape", ())) != 1 or not hasattr(given, "__float__"):
        raise BatchError(f"{label} must be one number for the whole slice; take its .sum()")
    weight = float(given.detach() if isinstance(given, torch.Tensor) else given)
    if not 0 <= weight < math.inf:
        raise BatchError(f"{label} is {weight}, but must be finite and not negative")
    return weight


class BatchLoss:
    """One attempt's loss, gathered slice by slice."""

    def __init__(self, weight: Weight, reduction: str) -> None:
        if reduction not in ("mean", "sum"):
            raise OptionError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
        if weight is not None and reduction == "sum":
            raise OptionError("a sum needs no weight=; leave one of the two out")
        self._is_sum = reduction == "sum"
        self._weighers: Mapping[str, WeightFn] = (
            {} if weight is None else weight if isinstance(weight, Mapping) else {UNNAMED: weight}
        )
        if weight is not None and not all(map(callable, self._weighers.values())):
            raise OptionError("weight must be a function of a slice, or a dict of such functions")
        self._totals: dict[str, float] | None = None
        self._own_totals: dict[str, float] | None = None
        self.restart()

    def measure(self, whole: Callable[[], Any] | None) -> dict[str, float]:
        """Each weight of the batch that `whole` gives, or of an empty one."""
        if whole is None or not self._weighers:
            return dict.fromkeys(self._weighers, 0.0)
        batch = whole()
        return {name: _measure(name, weigh, batch) for name, weigh in self._weighers.items()}

    def widen(self, own_totals: dict[str, float], totals: dict[str, float]) -> None:
        """Makes the batch a part of a larger one."""
        self._own_totals, self._totals = own_totals, totals

    def restart(self) -> None:
        self.terms: dict[str, torch.Tensor] = {}
        self._shares_seen: dict[str, float] = {}
        self._has_graph = False
        self._has_weight = False
        self._may_lack_terms = False

    def shares_of(self, data: Any, whole: Callable[[], Any] | None) -> dict[str, float]:
        """This slice's part of each weight. `whole` gives the batch, if that is more."""
        if not self._weighers:
            return {}
        weights = {name: _measure(name, weigh, data) for name, weigh in self._weighers.items()}
        if self._totals is None:
            self._totals = weights if whole is None else self.measure(whole)
        shares = {name: weight / (self._totals[name] or 1) for name, weight in weights.items()}
        for name, share in shares.items():
            self._shares_seen[name] = self._shares_seen.get(name, 0) + share
        return shares

    def share_of(self, name: str, shares: dict[str, float], sample_share: float) -> float:
        return 1.0 if self._is_sum else shares.get(name, shares.get(UNNAMED, sample_share))

    def add(
        self, terms: Mapping[str, Any], shares: dict[str, float], sample_share: float
    ) -> torch.Tensor | None:
        """Gives what to differentiate, or None if nothing of weight has a graph."""
        for name, share in shares.items():
            if (
                name != UNNAMED
                and name not in terms
                and share > 0
                and (terms or not self._may_lack_terms)
            ):
                raise BatchError(
                    f"weight names {name!r}, but the loss has no such term; return it in a dict"
                )
        objective = None
        for name, given in terms.items():
            term = _check_term(name, given)
            share = self.share_of(name, shares, sample_share)
            # Its mean is 0 / 0, which a factor of 0 would not cancel.
            if share == 0:
                self.terms.setdefault(name, term.new_zeros(()))
                continue
            self._has_weight = True
            if sample_share < 1 and term.element_size() < 4:
                term = term.float()
            if share != 1:
                term = term * share
            value = term.detach()
            self.terms[name] = self.terms[name] + value if name in self.terms else value
            if term.requires_grad:
                objective = term if objective is None else objective + term
        self._has_graph = self._has_graph or objective is not None
        return objective

    def note_own_backward(self, has_loss: bool) -> None:
        """The caller has differentiated this slice itself, or has no loss for it."""
        self._may_lack_terms = True
        self._has_graph = self._has_graph or has_loss

    def check(self) -> None:
        """After the last slice."""
        if not (self.terms or self._may_lack_terms) or (self._has_weight and not self._has_graph):
            raise BatchError(NO_GRAPH)
        if not self._totals:
            return
        for name, total in self._totals.items():
            own = (self._own_totals or self._totals)[name] / (total or 1)
            if abs(self._shares_seen[name] - own) > 1e-3 * (own or 1):
                times = self._shares_seen[name] / (own or 1)
                raise BatchError(
                    f"the slices' weights add up to {times:.4g} times the whole batch's; weight "
                    "must be a count or a sum over samples, not a mean"
                )

    def total(self) -> tuple[torch.Tensor | None, dict[str, torch.Tensor]]:
        """The loss, if any was given, and its terms, if they have names."""
        if self.terms.keys() <= _ONLY_UNNAMED:
            return self.terms.get(UNNAMED), {}
        first, *others = self.terms.values()
        return sum(others, first), {} if UNNAMED in self.terms else self.terms
