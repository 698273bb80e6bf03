"""Finding the factor on each slice's loss that makes the slices add up to their micro-batch.

A model's signature does not tell: many take `num_items_in_batch` and ignore it. So each likely rule
is tried against measurements, which are made only once a micro-batch has to be cut.

A measurement runs inside a slice, and a fault in it is that slice's: the tuner rolls back, and
chooses the next attempt. The slice also sets how many samples are measured. In training that is
twice its own, and at least four, since a measurement keeps no activations. Where memory is short
even for that, it is the slice's own number, and more only if those cannot tell the rules apart.
"""

import logging
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import NamedTuple, NoReturn

import torch

from .. import BatchError, classify
from ._micro_batch import MicroBatch
from ._probe import Reading, measure_error
from ._watch import fit_divisors, weigh_targets

# Each rule for a mean, with what each sample adds to its divisor.
Counts = dict[str, torch.Tensor]
Read = Callable[[int, int], Reading]

_SUM = "a sum"
_SAMPLES = "a mean over samples"
_MAX_ROUNDS = 4
_NO_SPREAD = 1e-9
_NO_ROOM = (
    "no room to measure the loss on two samples, so no micro-batch can be cut; override "
    "slice_share to give the weights instead"
)
_WAYS_OUT = (
    "override slice_share if you know the weights, or lower the batch size per device, which "
    "changes such a loss"
)


class _Trial(NamedTuple):
    """Compares `size` samples from `first` on with their `head` and the rest."""

    spread: float
    first: int
    head: int
    size: int


def refuse_to_slice(reason: str) -> NoReturn:
    raise BatchError(f"a micro-batch has to be cut, but {reason}; {_WAYS_OUT}")


def _count(batch: MicroBatch, class_weights: torch.Tensor | None) -> Counts:
    def integers(name: str) -> torch.Tensor | None:
        value = batch.inputs.get(name) if isinstance(batch.inputs, Mapping) else None
        is_usable = isinstance(value, torch.Tensor) and not value.is_floating_point()
        return value if is_usable and value is not None and value.ndim > 0 else None

    found = {_SAMPLES: torch.ones(batch.samples)}
    if (labels := integers("labels")) is not None:
        found["a mean over labels"] = weigh_targets(labels, None)
        if labels.ndim > 1:
            found["a mean over shifted labels"] = weigh_targets(labels[..., 1:], None)
        if class_weights is not None:
            found["a mean with class weights"] = weigh_targets(labels, class_weights)
    if (shifted := integers("shift_labels")) is not None:
        found["a mean over shift_labels"] = weigh_targets(shifted, None)
    if (mask := integers("attention_mask")) is not None:
        found["a mean over attended tokens"] = weigh_targets(mask, None, ignored=0)
    return {rule: each.double().unsqueeze(-1).flatten(1).sum(1) for rule, each in found.items()}


def share_of(counts: torch.Tensor | None, first: int, count: int) -> float:
    """None stands for a sum. Where nothing counts, the slices fare as the whole would."""
    if counts is None:
        return 1.0
    total = float(counts.sum())
    return float(counts[first : first + count].sum()) / total if total else count / len(counts)


def _choose_trial(counts: Counts, size: int, least: int, needs_both: bool) -> _Trial:
    """The one on which the rules disagree most. With `needs_both`, both parts should count."""
    sums = torch.nn.functional.pad(torch.stack(list(counts.values())).cumsum(1), (1, 0))
    totals = sums[:, size:] - sums[:, :-size]
    least = min(least, size // 2)
    trials = []
    for head in range(least, size - least + 1):
        shares = (sums[:, head : head + totals.shape[1]] - sums[:, :-size]) / totals
        spreads = (shares.amax(0) - shares.amin(0)).nan_to_num(-2)
        if needs_both:
            spreads -= ((shares == 0) | (shares == 1)).any(0).double()
        trials.append(_Trial(float(spreads.max()), int(spreads.argmax()), head, size))
    return max(trials, key=lambda trial: (trial.spread, -abs(2 * trial.head - size)))


class Rules:
    """What is known of one loss.

    Args:
        is_memory_short: Whether a measurement needs as much for a sample as the slice does, as in
            an evaluation. A fault in a measurement shows the same.

    Attributes:
        has_steady_terms: Whether the loss has the same cross-entropies for any number of samples.
    """

    def __init__(self, is_memory_short: bool) -> None:
        self._is_memory_short = is_memory_short
        self.has_steady_terms = False
        self._errors: dict[str, float] = {}
        self._refuted: set[str] = set()
        self._class_weights: torch.Tensor | None = None
        self._spread_tried = 0.0
        self._cuts = 0
        self._warn_of_no_room = cache(partial(logging.getLogger("batchfit").warning, _NO_ROOM))

    def settle(self, batch: MicroBatch, count: int, read: Read) -> torch.Tensor | None:
        """What each sample counts for, or None for a sum, given a slice of `count` samples."""
        self._cuts += 1
        # A loss can change during a run, so it is measured at the 1st, 2nd, 4th, 8th... cut.
        is_due = not self._errors or self._cuts & (self._cuts - 1) == 0
        sizes = [count, 2 * count] if self._is_memory_short else []
        for size in dict.fromkeys(min(n, batch.samples) for n in [*sizes, max(4, 2 * count)]):
            try:
                if size == 1:
                    is_clear = self._measure_one(batch, read)
                else:
                    is_clear = self._measure(batch, size, min(count, 2), read, is_due)
                    is_due = not self._errors
            except Exception as error:
                if classify(error) != "other":
                    if self._is_memory_short and (count, size) == (1, 2):
                        self._warn_of_no_room()
                    self._is_memory_short = True
                raise
            if is_clear and self._find_rule(batch) is not None:
                break
        if (rule := self._find_rule(batch)) is None:
            refuse_to_slice(
                "the samples that fit together do not show what its loss is a mean over"
            )
        return torch.ones(batch.samples) if rule == _SAMPLES else self._count(batch).get(rule)

    def _measure(self, batch: MicroBatch, size: int, least: int, read: Read, is_due: bool) -> bool:
        """False if several means are left, which so few samples cannot tell apart."""
        for _ in range(_MAX_ROUNDS):
            counts = self._count(batch)
            is_due = is_due or self._is_torn(counts)
            if not is_due and len(counts) < 2:
                break
            trial = self._choose(batch, size, least)
            if not is_due and trial.spread <= 1.25 * self._spread_tried + _NO_SPREAD:
                break
            before, is_due = set(self._errors), False
            self._try(batch, trial, read)
            # Rules that agree on the samples tried so far may part on others.
            is_same = before == self._errors.keys()
            self._spread_tried = max(self._spread_tried, trial.spread) if is_same else 0.0
        counts = self._count(batch)
        if len(counts) < 2 or self._is_torn(counts):
            return True
        return self._choose(batch, size, least).spread > _NO_SPREAD

    def _measure_one(self, batch: MicroBatch, read: Read) -> bool:
        """Tells whether one rule is left. One sample shows a sum over `num_items_in_batch`."""
        if len(self._errors) != 1:
            counts = _count(batch, None)
            if read(int(torch.stack(list(counts.values())).prod(0).argmax()), 1).is_over_items:
                self._errors = {_SUM: 0.0}
                self._refuted.update(counts)
        return len(self._errors) == 1

    def _count(self, batch: MicroBatch) -> Counts:
        counts = _count(batch, self._class_weights)
        return {rule: each for rule, each in counts.items() if rule not in self._refuted}

    def _is_torn(self, counts: Counts) -> bool:
        """Where only one part counts, a sum and a mean look alike."""
        return _SUM in self._errors and bool(counts)

    def _choose(self, batch: MicroBatch, size: int, least: int) -> _Trial:
        counts = self._count(batch)
        every = counts or _count(batch, self._class_weights)
        return _choose_trial(every, size, least, needs_both=_SUM in self._errors)

    def _try(self, batch: MicroBatch, trial: _Trial, read: Read) -> None:
        _, first, head, size = trial
        whole = read(first, size)
        if not whole.is_telling:
            return
        parts = [read(first, head), read(first + head, size - head)]
        if whole.items_power and not whole.is_over_items:
            refuse_to_slice("only a part of its loss is divided by num_items_in_batch")
        self._class_weights = whole.watch.class_weights
        divisors = [part.watch.divisors for part in parts]
        self.has_steady_terms = all(len(each) == len(whole.watch.divisors) for each in divisors)
        rules: dict[str, torch.Tensor | None] = {} if _SUM in self._refuted else {_SUM: None}
        rules.update({rule: c[first : first + size] for rule, c in self._count(batch).items()})
        errors = {}
        for rule, counts in rules.items():
            shares = [share_of(counts, 0, head), share_of(counts, head, size - head)]
            error = measure_error(whole, parts, [head, size - head], shares)
            fits = not self.has_steady_terms or fit_divisors(shares, divisors)
            if fits and error <= whole.tolerance:
                errors[rule] = self._errors.get(rule, 0) + error
        if not errors:
            refuse_to_slice(
                "its loss is neither a sum nor a mean over samples, labels or tokens: it may "
                "compare samples, have terms with different counts, or be random"
            )
        self._errors = errors
        self._refuted.update(rules.keys() - errors.keys())

    def _find_rule(self, batch: MicroBatch) -> str | None:
        counts = self._count(batch)
        counting = min((int(each.count_nonzero()) for each in counts.values()), default=0)
        rules = [rule for rule in self._errors if rule == _SUM or rule in counts]
        if not rules and counts and counting == 0:
            return _SAMPLES
        if not rules or (self._is_torn(counts) and counting > 1):
            return None
        return min(rules, key=self._errors.__getitem__)
