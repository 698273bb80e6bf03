"""Makes BatchNorm's running statistics age by one step, however many slices it has."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch.nn.modules.batchnorm import _BatchNorm

from .._remedies.eager import running_eagerly

# A slice of one has no variance, and PyTorch refuses it.
MIN_SLICE = 2


def aging_by_slice(
    layers: Sequence[_BatchNorm], index: int, slices: int
) -> AbstractContextManager[None]:
    """Goes around backward too, where checkpointing runs the forward pass again."""
    return _aging_by_slice(layers, index, slices) if slices > 1 and layers else nullcontext()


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
        # A compiled model would be compiled again for each momentum.
        with running_eagerly():
            yield
    finally:
        for layer, momentum, counter in counted:
            layer.momentum = momentum
            layer.num_batches_tracked = counter
