"""PyTorch training steps that survive running out of memory, at the same batch size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._classify import classify
from ._core import VERSION as __version__
from ._errors import (
    BatchError,
    Error,
    GaveUp,
    Interrupted,
    OptionError,
    PolicyError,
    Stopped,
    TornUpdate,
)
from ._markers import MicroBatches, PerSample, Whole
from ._results import DrillReport, Result, Verdict

if TYPE_CHECKING:
    from ._step.attempts import Attempts, Part
    from ._tuner import Tuner

__all__ = [
    "Attempts",
    "BatchError",
    "DrillReport",
    "Error",
    "GaveUp",
    "Interrupted",
    "MicroBatches",
    "OptionError",
    "Part",
    "PerSample",
    "PolicyError",
    "Result",
    "Stopped",
    "TornUpdate",
    "Tuner",
    "Verdict",
    "Whole",
    "__version__",
    "classify",
]


# Only these need PyTorch, which takes seconds to import.
_HOMES = {"Attempts": "._step.attempts", "Part": "._step.attempts", "Tuner": "._tuner"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module 'batchfit' has no attribute {name!r}")
