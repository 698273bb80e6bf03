"""Checking that a second forward gave what the first did.

A block may read something that cannot be found, such as a global variable, and that has changed by
the time of backward. PyTorch compares only shapes. So a few values of the block's last activations,
which depend on nearly all before them, are kept and compared.
"""

import torch

ACTIVATIONS_PER_BLOCK = 3

_VALUES = 64
# On an accelerator, sums made with atomic additions differ from one run to the next.
_ROUNDINGS = 64


def take_sample(tensor: torch.Tensor) -> torch.Tensor:
    per_side = max(int(_VALUES ** (1 / max(tensor.dim(), 1))), 2)
    steps = tuple(slice(None, None, max(-(-side // per_side), 1)) for side in tensor.shape)
    return tensor.detach()[steps].clone(memory_format=torch.contiguous_format).view(-1)


def _agree(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.is_cpu or first.dtype.itemsize < 4:
        return torch.equal(first.view(torch.uint8), second.view(torch.uint8))
    largest = first.abs().nan_to_num(posinf=0).max().item()
    tolerance = _ROUNDINGS * torch.finfo(first.dtype).eps * largest
    return torch.allclose(first, second, rtol=0, atol=tolerance, equal_nan=True)


class SpotCheck:
    """Compares at the end of a slice, since each comparison waits for the device."""

    def __init__(self) -> None:
        self._pairs: dict[object, list[tuple[torch.Tensor, torch.Tensor]]] = {}

    def add(self, sample: torch.Tensor, recomputed: torch.Tensor) -> None:
        pairs = self._pairs.setdefault((sample.device, sample.dtype), [])
        pairs.append((sample, take_sample(recomputed)))

    def passes(self) -> bool:
        groups, self._pairs = self._pairs.values(), {}
        return all(_agree(*map(torch.cat, zip(*pairs, strict=True))) for pairs in groups)
