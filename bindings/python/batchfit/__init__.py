"""PyTorch training steps that survive running out of memory, at the same batch size."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ._classify import classify
from ._core import VERSION as __version__
from ._errors import BatchError, Error, GaveUp, Interrupted, OptionError, PolicyError, TornUpdate
from ._markers import PerSample, Whole
from ._results import DrillReport, Result, Verdict

if TYPE_CHECKING:
    from ._tuner import Tuner

__all__ = [
    "BatchError",
    "DrillReport",
    "Error",
    "GaveUp",
    "Interrupted",
    "OptionError",
    "PerSample",
    "PolicyError",
    "Result",
    "TornUpdate",
    "Tuner",
    "Verdict",
    "Whole",
    "__version__",
    "classify",
]


def __getattr__(name: str) -> Any:
    # Only the tuner needs PyTorch, which takes seconds to import.
    if name == "Tuner":
        return import_module("._tuner", __name__).Tuner
    raise AttributeError(f"module 'batchfit' has no attribute {name!r}")
