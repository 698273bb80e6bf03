"""Makes BatchNorm's running statistics age by one step, however many slices it has."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch.nn.modules.batchnorm import _BatchNorm

from .._errors import OneWarning

# A slice of one has no variance, and PyTorch refuses it.
MIN_SLICE = 2

_WARNING = (
    "BatchNorm now normalises over slices of the batch, not over all of it, so training differs "
    "from a run with enough memory; raise min_slice, or freeze BatchNorm, to limit that"
)


class Aging:
    """One for each tuner, which warns once."""

    def __init__(self) -> None:
        self._warn = OneWarning(_WARNING)

    def by_slice(
        self, layers: Sequence[_BatchNorm], index: int, slices: int
    ) -> AbstractContextManager[None]:
        """Goes around backward too, where checkpointing runs the forward pass again."""
        if slices == 1 or not layers:
            return nullcontext()
        self._warn()
        return _aging_by_slice(layers, index, slices)


@contextmanager
def _aging_by_slice(layers: Sequence[_BatchNorm], index: int, slices: int) -> Iterator[None]:
    """The first slice advances the counters, and the later ones leave them."""
    counted = [
        (layer, layer.momentum, layer.num_batches_tracked)
        for layer in layers
        if layer.training and layer.num_batches_tracked is not None
    ]
    try:
        for layer, momentum, counter in counted:
            # Without a momentum the statistics are a plain mean over steps.
            rate = 1 / max(int(counter) + (index == 0), 1) if momentum is None else momentum
            layer.momentum = 1 - (1 - rate) ** (1 / slices)
            if index > 0:
                layer.num_batches_tracked = counter.clone()
        yield
    finally:
        for layer, momentum, counter in counted:
            layer.momentum = momentum
            layer.num_batches_tracked = counter
