"""What the models and optimizers hold at the start of a call."""

import inspect
import zlib
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter, eq
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from ._data.nest import as_list
from ._errors import OptionError, logger
from ._local import is_a

_REFUSED_MODULES = {
    "DeepSpeedEngine": "it makes the update itself, and has no way back from a failed pass",
    "PipelineModule": "its stages are at different places, and cannot unwind together",
}

_describe = attrgetter("requires_grad", "dtype", "shape", "device")

Signature = tuple[list[int], list[Any] | None]
"""Each parameter's identity and description. There are none of the latter while one is lazy."""


def check_models(given: Any) -> list[nn.Module]:
    models = as_list(given)
    for model in models:
        if not isinstance(model, nn.Module):
            raise OptionError(f"a model must be a torch.nn.Module, not a {type(model).__name__}")
        for name, reason in _REFUSED_MODULES.items():
            if any(is_a(module, name) for module in model.modules()):
                raise OptionError(f"{name} is not supported: {reason}")
    return models


def warn_of_updates_in_backward(models: Sequence[nn.Module]) -> None:
    if any(p._post_accumulate_grad_hooks for model in models for p in model.parameters()):
        logger.warning(
            "parameters have hooks that run when their gradient is ready. If those step an "
            "optimizer, the batch is never cut, and a fault in backward cannot be rolled back; "
            "give that optimizer to the tuner instead"
        )


def check_optimizers(given: Any) -> list[torch.optim.Optimizer]:
    optimizers = [] if given is None else as_list(given)
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        if not all(hasattr(optimizer, name) for name in ("param_groups", "state", "step")):
            raise OptionError(f"an optimizer must be a torch.optim.Optimizer, not a {kind}")
        if is_a(optimizer, "PostLocalSGDOptimizer"):
            raise OptionError(f"{kind} is not supported: batchfit sums every step's gradients")
        if getattr(optimizer, "_overlap_with_ddp", False):
            raise OptionError("overlap_with_ddp is not supported: it updates during backward")
        closure = inspect.signature(type(optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise OptionError(
                f"{kind} needs a closure, so its update cannot be rolled back; give the tuner no "
                "optimizer, and call tuner.backward inside your closure"
            )
    return optimizers


def parameters_of(optimizers: Iterable[torch.optim.Optimizer]) -> list[torch.Tensor]:
    parameters: list[torch.Tensor] = []
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            parameters += group["params"]
    return parameters


class Inventory:
    """Taken anew for each call, since pruning and unfreezing change a model in place."""

    def __init__(
        self,
        models: Sequence[nn.Module],
        optimizers: Sequence[torch.optim.Optimizer],
        devices: Sequence[torch.device] = (),
        muting: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`devices` compute, although no weight may be on them now. Within `muting`, the loss can
        be differentiated without FSDP taking that for the model's backward."""
        self.muting = muting
        self._devices = devices
        self.models = models
        self.optimizers = optimizers
        self.batch_norms: list[_BatchNorm] = []
        self.buffered: list[nn.Module] = []
        found: dict[int, torch.Tensor] = {}
        seen: dict[int, nn.Module] = {}
        self._walk(models, seen, found)
        self.modules = list(seen.values())
        self.optimized = parameters_of(optimizers)
        for parameter in self.optimized:
            found[id(parameter)] = parameter
        self.parameters = list(found.values())
        self._ids = list(found)

    def _walk(
        self,
        modules: Iterable[nn.Module | None],
        seen: dict[int, nn.Module],
        found: dict[int, torch.Tensor],
    ) -> None:
        """In the order of `parameters()`, at a fraction of its cost."""
        for module in modules:
            if module is None or (key := id(module)) in seen:
                continue
            seen[key] = module
            for parameter in module._parameters.values():
                if parameter is not None:
                    found[id(parameter)] = parameter
            if module._buffers:
                self.buffered.append(module)
                if isinstance(module, _BatchNorm) and (
                    module.training or module.running_mean is None
                ):
                    self.batch_norms.append(module)
            if module._modules:
                self._walk(module._modules.values(), seen, found)

    @property
    def has_sync_batch_norm(self) -> bool:
        return any(isinstance(module, nn.SyncBatchNorm) for module in self.modules)

    @property
    def has_collective_optimizer(self) -> bool:
        return any(is_a(each, "ZeroRedundancyOptimizer") for each in self.optimizers)

    def sign(self) -> Signature:
        try:
            return self._ids, list(map(_describe, self.parameters))
        except RuntimeError:  # A lazy parameter has no shape yet.
            return self._ids, None

    def matches(self, signature: Signature) -> bool:
        """It holds one description at a time: thousands would set off the cycle collector."""
        ids, descriptions = signature
        if descriptions is None:
            return self.sign() == signature
        try:
            return ids == self._ids and all(map(eq, map(_describe, self.parameters), descriptions))
        except RuntimeError:
            return False

    def accelerators(self) -> list[torch.device]:
        devices = {parameter.device for parameter in self.parameters}.union(self._devices)
        for module in self.modules:
            if isinstance(module, nn.DataParallel):
                devices.update(
                    torch.device("cuda", i) for i in module.device_ids if isinstance(i, int)
                )
        return sorted((device for device in devices if device.type not in ("cpu", "meta")), key=str)

    def fingerprint(self) -> int:
        """The same in another process that builds the same model and optimizers."""
        lazy = torch.nn.parameter.is_lazy
        kinds = [type(optimizer).__name__ for optimizer in self.optimizers]
        layout = [(p.requires_grad, p.dtype, lazy(p) or tuple(p.shape)) for p in self.parameters]
        return zlib.crc32(repr((kinds, layout)).encode())

    def clipped_parameters(self) -> list[torch.Tensor]:
        """The optimizers' own, in the model's order, on which the norm's last bits depend."""
        owned = set(map(id, self.optimized))
        return [p for p in self.parameters if not owned or id(p) in owned]

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None
