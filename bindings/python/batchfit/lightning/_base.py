"""Lightning ships under two names. A callback made with either works in both trainers."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

__all__ = ["Callback"]


def _import_callback() -> Any:
    for name in sorted(
        ("lightning.pytorch", "pytorch_lightning"), key=lambda n: n not in sys.modules
    ):
        try:
            return import_module(name).Callback
        except ModuleNotFoundError as error:
            if error.name not in (name, name.partition(".")[0]):
                raise
    raise ImportError("batchfit.lightning needs Lightning: pip install 'batchfit[lightning]'")


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = _import_callback()
