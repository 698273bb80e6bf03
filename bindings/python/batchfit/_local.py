"""Telling what ranks share, and finding this rank's part of it."""

from torch import Tensor, nn


def is_distributed(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class is slow."""
    return type(tensor) is not Tensor and hasattr(type(tensor), "to_local")


def local_of(tensor: Tensor) -> Tensor:
    """It shares the memory, and working on it involves no other rank."""
    if not is_distributed(tensor):
        return tensor
    local: Tensor = tensor._local_tensor  # type: ignore[attr-defined]
    return local


def is_a(value: object, name: str) -> bool:
    """By its class's name, for classes that are slow to import."""
    return any(base.__name__ == name for base in type(value).__mro__)


def is_fsdp_unit(module: nn.Module) -> bool:
    return is_a(module, "FSDPModule") or is_a(module, "FullyShardedDataParallel")


def within_fsdp(module: nn.Module) -> nn.Module:
    """The module whose forward runs while the weights are whole."""
    return dict(module.named_children()).get("_fsdp_wrapped_module", module)


def gathers_weights(module: nn.Module) -> bool:
    """Whether its forward does. Run again in backward, it would hold all of them at once."""
    return any(is_fsdp_unit(each) for each in module.modules() if each is not module)
