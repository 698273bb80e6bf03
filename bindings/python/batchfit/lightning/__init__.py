"""Lightning steps that survive running out of memory: `Trainer(callbacks=[BatchFit()])`."""

from ._callback import BatchFit

__all__ = ["BatchFit"]
