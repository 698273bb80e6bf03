"""Telling the machine which remedies there are, and how many levels each has in a call."""

from .. import _core
from .._inventory import Inventory
from .._remedies.remedies import OFFERS, Remedies
from .float32_accumulation import MAX_NARROW_SLICES
from .jobs import Job


def describe_offers() -> list[tuple[str, float, int, str]]:
    return [
        (
            offer.name,
            offer.cost,
            _core.HELPS_SLICES * offer.helps_slices
            | _core.HELPS_UPDATE * offer.helps_update
            | _core.HELPS_EVALUATION * offer.helps_evaluation,
            offer.unit,
        )
        for offer in OFFERS
    ]


class Levels:
    """They are counted when the model changes, so that a step only picks the right ones."""

    def __init__(self, remedies: Remedies) -> None:
        self._remedies = remedies
        self._of_all = self._of_few_samples = self._of_update = b""

    def count(self, inventory: Inventory) -> None:
        levels = self._remedies.count_levels(inventory)
        self._of_all = bytes(levels[offer.name] for offer in OFFERS)
        self._of_update = bytes(levels[offer.name] * offer.helps_update for offer in OFFERS)
        levels["offload_accumulation"] = 0
        self._of_few_samples = bytes(levels[offer.name] for offer in OFFERS)

    def of(self, job: Job) -> bytes:
        if not job.has_samples:
            return self._of_update
        return self._of_all if job.batch.samples > MAX_NARROW_SLICES else self._of_few_samples
