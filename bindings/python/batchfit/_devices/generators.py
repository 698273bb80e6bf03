"""The accelerators' own random generators."""

from collections.abc import Sequence

import torch


def cuda_generators() -> Sequence[torch.Generator]:
    """There are none until CUDA is in use, and reading one opens no device."""
    return torch.cuda.default_generators
