"""Weighing each slice's loss, so that the slices add up to the whole batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from .._errors import BatchError, OptionError
from .._local import is_distributed
from .blank import blank

WeightFn = Callable[[Any], Any]
Weight = WeightFn | Mapping[str, WeightFn] | None
ShareFn = Callable[[Any, Any], float | None]
Terms = Mapping[str, Any]

# A loss with no terms is one term of this name, and a single weight function is filed under it.
UNNAMED = ""
_ONLY_UNNAMED = {UNNAMED}

NO_GRAPH = (
    "the loss has no graph, so there is no gradient; look for torch.no_grad(), .item() or "
    ".detach(), or use tuner.map to evaluate"
)


def unpack(returned: Any) -> tuple[Mapping[str, Any], Any]:
    """The terms and the outputs in what a function returned."""
    if type(returned) is torch.Tensor:
        return {UNNAMED: returned}, None
    outputs = None
    if isinstance(returned, (tuple, list)) and len(returned) == 2:
        returned, outputs = returned
    return terms_of(returned), outputs


def terms_of(loss: Any) -> Mapping[str, Any]:
    # Hugging Face's outputs are mappings too, but not of terms.
    if hasattr(loss, "to_tuple"):
        loss = getattr(loss, "loss", None)
    terms = loss if isinstance(loss, Mapping) else {UNNAMED: loss}
    return {name: t.full_tensor() if is_distributed(t) else t for name, t in terms.items()}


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


class Hints(NamedTuple):
    """What the caller says about its loss."""

    weight: Weight = None
    reduction: str = "mean"
    share: ShareFn | None = None


NO_HINTS = Hints()


class Shares(NamedTuple):
    """The factors on a slice's terms."""

    named: dict[str, float]
    others: float

    def of(self, name: str) -> float:
        return self.named.get(name, self.named.get(UNNAMED, self.others))

    def times(self, factor: float) -> "Shares":
        return Shares({name: s * factor for name, s in self.named.items()}, self.others * factor)


WHOLLY = Shares({}, 1.0)


def weigh(terms: Terms, shares: Shares, is_part: bool) -> dict[str, torch.Tensor]:
    weighed = {}
    for name, given in terms.items():
        term, share = _check_term(name, given), shares.of(name)
        if share == 0:
            # Its mean is 0 / 0, which a factor of 0 would not cancel.
            term = term.new_zeros(())
        elif is_part and term.element_size() < 4:
            term = term.float()
        weighed[name] = term if share in (0, 1) else term * share
    return weighed


def objective_of(terms: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
    objective = None
    for term in terms.values():
        if term.requires_grad:
            objective = term if objective is None else objective + term
    return objective


class BatchLoss:
    """One attempt's loss, gathered slice by slice.

    Attributes:
        always_differentiates: Whether a slice without weight runs backward too, for other ranks.
    """

    always_differentiates = False

    def __init__(self, hints: Hints = NO_HINTS) -> None:
        weight, reduction, self._share = self.hints = hints
        if reduction not in ("mean", "sum"):
            raise OptionError(f"reduction must be 'mean' or 'sum', not {reduction!r}")
        if weight is not None and reduction == "sum":
            raise OptionError("a sum needs no weight=; leave one of the two out")
        self.is_sum = reduction == "sum"
        self._weighers: Mapping[str, WeightFn] = (
            {} if weight is None else weight if isinstance(weight, Mapping) else {UNNAMED: weight}
        )
        if weight is not None and not all(map(callable, self._weighers.values())):
            raise OptionError("weight must be a function of a slice, or a dict of such functions")
        self.has_hints = weight is not None or self._share is not None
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

    def shares_of(self, data: Any, whole: Callable[[], Any] | None, sample_share: float) -> Shares:
        """As the hints have them. `whole` gives the batch, if that is more than this slice."""
        others = 1.0 if self.is_sum else sample_share
        if whole is not None and self._share is not None:
            given = self._share(data, whole())
            others = others if given is None else float(given)
        if not self._weighers:
            return WHOLLY if others == 1 else Shares({}, others)
        weights = {name: _measure(name, weigh, data) for name, weigh in self._weighers.items()}
        if self._totals is None:
            self._totals = weights if whole is None else self.measure(whole)
        shares = {name: weight / (self._totals[name] or 1) for name, weight in weights.items()}
        for name, share in shares.items():
            self._shares_seen[name] = self._shares_seen.get(name, 0) + share
        return Shares(shares, others)

    def add(self, terms: Terms, shares: Shares, is_part: bool) -> torch.Tensor | None:
        """Gives what to differentiate, or None if nothing of weight has a graph."""
        for name, share in shares.named.items():
            if (
                name != UNNAMED
                and name not in terms
                and share > 0
                and (terms or not self._may_lack_terms)
            ):
                raise BatchError(
                    f"weight names {name!r}, but the loss has no such term; return it in a dict"
                )
        weighed = weigh(terms, shares, is_part)
        for name, term in weighed.items():
            self._has_weight = self._has_weight or shares.of(name) != 0
            value = term.detach()
            self.terms[name] = self.terms[name] + value if name in self.terms else value
        objective = objective_of(weighed)
        self._has_graph = self._has_graph or objective is not None
        if objective is None and self.always_differentiates:
            unweighed = objective_of(weigh(terms, WHOLLY, False))
            return None if unweighed is None else blank(unweighed)
        return objective

    def take_in(self, other: "BatchLoss") -> None:
        """One that has been checked."""
        self.excuse()
        for name, term in other.terms.items():
            self.terms[name] = self.terms[name] + term if name in self.terms else term

    def rescale(self, factor: float) -> None:
        self.terms = {name: term * factor for name, term in self.terms.items()}

    def excuse(self, has_loss: bool = True) -> None:
        """For a slice that has no loss, or whose caller has differentiated it."""
        self._may_lack_terms = True
        self._has_graph = self._has_graph or has_loss

    def check(self) -> None:
        """After the last slice."""
        if not (self.terms or self._may_lack_terms) or (self._has_weight and not self._has_graph):
            raise BatchError(NO_GRAPH)
        if not self._totals or not self._shares_seen:
            return
        for name, total in self._totals.items():
            own = (self._own_totals or self._totals)[name] / (total or 1)
            if abs(self._shares_seen[name] - own) > 1e-3 * (own or 1):
                times = self._shares_seen[name] / (own or 1)
                raise BatchError(
                    f"the slices' weights add up to {times:.4g} times the whole batch's; weight "
                    "must be a count or a sum over samples, not a mean"
                )

    def own(self, sample_share: float) -> torch.Tensor | None:
        """The loss as if there were no other ranks."""
        totals, own = self._totals or {}, self._own_totals or {}
        named = {name: weight / (totals[name] or 1) for name, weight in own.items()}
        shares = Shares(named, 1.0 if self.is_sum else sample_share)
        terms = [term / (shares.of(name) or 1) for name, term in self.terms.items()]
        return sum(terms[1:], terms[0]) if terms else None

    def total(self) -> tuple[torch.Tensor | None, dict[str, torch.Tensor]]:
        """The loss, if any was given, and its terms, if they have names."""
        if self.terms.keys() <= _ONLY_UNNAMED:
            return self.terms.get(UNNAMED), {}
        first, *others = self.terms.values()
        return sum(others, first), {} if UNNAMED in self.terms else self.terms
