"""Gradients that share their memory.

An addition hands one tensor to both of its inputs, and autograd keeps a view of that as a gradient
without a copy. The plain loop only reads it. Whatever is added to it here would count twice."""

from collections.abc import Iterable

import torch

from ._local import local_of


def separate_gradients(leaves: Iterable[torch.Tensor]) -> None:
    """Views that lie side by side in one buffer stay where they are."""
    places = {}
    with torch._C.DisableTorchFunction():
        for leaf in leaves:
            if (grad := leaf.grad) is not None:
                local = local_of(grad)
                if type(local) is torch.Tensor and local.layout == torch.strided:
                    places[id(leaf)] = local.data_ptr(), local.nbytes, leaf, grad
        taken_until = 0
        for start, size, leaf, grad in sorted(places.values(), key=lambda place: place[0]):
            if size and start < taken_until:
                leaf.grad = grad.clone()
            else:
                taken_until = max(taken_until, start + size)


def has_storage_to_itself(tensor: torch.Tensor) -> bool:
    storage = tensor.untyped_storage()
    # The other user is `storage`.
    return torch._C._storage_Use_Count(storage._cdata) <= 2
