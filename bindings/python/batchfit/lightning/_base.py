"""Lightning ships under two names. A callback made with either works in both trainers."""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = ["Callback", "is_kind"]


def is_kind(callback: object, name: str) -> bool:
    """By name, since either package may have the class, and older versions may have none."""
    return any(kind.__name__ == name for kind in type(callback).__mro__)


def _import_callbacks() -> tuple[type, ...]:
    """Older trainers take only their own package's."""
    found = []
    for name in ("lightning.pytorch", "pytorch_lightning"):
        try:
            found.append(import_module(name).Callback)
        except ModuleNotFoundError as error:
            if error.name not in (name, name.partition(".")[0]):
                raise
    if not found:
        raise ImportError("batchfit.lightning needs Lightning: pip install 'batchfit[lightning]'")
    return tuple(found)


if TYPE_CHECKING:
    from lightning.pytorch import Callback
else:
    Callback = type("Callback", _import_callbacks(), {})
