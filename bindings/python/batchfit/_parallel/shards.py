"""The parts of a model that FSDP manages, in either of its versions."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import nn

from .._devices.memory import flush_autograd
from .._errors import OptionError
from .._exactness.places import frames_of_sharding
from .._exactness.stage import entering
from .._local import is_a, is_distributed, is_fsdp_unit
from .._replace import replacing
from . import fsdp1, fsdp2

# FSDP has no public way back from a failed pass, so fsdp1.py and fsdp2.py know its internals.
KNOWN_VERSIONS = ("2.11", "2.12", "2.13", "2.14", "2.15", "2.16")
_VERSIONS: dict[str, Any] = {
    "torch.distributed.fsdp._runtime_utils": fsdp1,
    "torch.distributed.fsdp._fully_shard._fsdp_state": fsdp2,
}


def is_sharded(model: nn.Module) -> bool:
    has_wrapper = any(map(is_fsdp_unit, model.modules()))
    return has_wrapper or any(map(is_distributed, model.parameters()))


def _check_version() -> None:
    version = ".".join(torch.__version__.split(".")[:2])
    if version not in KNOWN_VERSIONS:
        raise OptionError(
            f"FSDP is not supported with PyTorch {version}: batchfit resets its inner state "
            f"after a fault, and knows that of {KNOWN_VERSIONS[0]} to {KNOWN_VERSIONS[-1]}"
        )


class Shards:
    """Between passes, every weight is sharded and FSDP is idle, however the last pass has ended."""

    def __init__(self) -> None:
        self.units: list[Any] = []

    def use_models(self, models: Sequence[nn.Module]) -> None:
        modules = list(dict.fromkeys(module for model in models for module in model.modules()))
        older = [module for module in modules if is_a(module, "FullyShardedDataParallel")]
        newer = [module for module in modules if is_a(module, "FSDPModule")]
        if older or newer:
            _check_version()
        self.units = [*fsdp1.find_units(older), *fsdp2.find_units(newer)]

    @property
    def devices(self) -> list[torch.device]:
        """Those that compute. With CPU offload, no weight is on one between passes."""
        return list(dict.fromkeys(unit.device for unit in self.units))

    def settle(self, has_failed: bool = False) -> None:
        for unit in self.units:
            unit.settle(has_failed)

    def _host(self, root: Any, list_units: Callable[[], list[Any]]) -> None:
        if not any(unit.state is root for unit in self.units):
            _check_version()
            self.units = self.units + list_units()

    @contextmanager
    def around_pass(self) -> Iterator[None]:
        """Gradients are reduced after every slice, so that none is kept unsharded. A model that
        the tuner was not given, such as a teacher, joins the units for a pass that runs it."""
        contexts = [context for unit in self.units for context in unit.reducing()]
        for name, version in _VERSIONS.items():
            if name in sys.modules:
                contexts.append(version.noticing_roots(sys.modules[name], self._host))
        with entering([replacing(self, units=self.units), *contexts]):
            try:
                yield
            except BaseException:
                if self.units:
                    flush_autograd()
                self.settle(has_failed=True)
                raise
            self.settle()

    def muting(self) -> AbstractContextManager[None]:
        """A loss that the model returns has the root's hook for the start of backward."""
        return entering([context for unit in self.units for context in unit.muting()])

    def name_subject(self, frame: FrameType) -> str:
        """Whose weights the collective moves. Two layers of one size would else pass for equal."""
        for each in frames_of_sharding(frame) if self.units else ():
            if (name := fsdp2.name_subject(each) or fsdp1.name_subject(each)) is not None:
                return f" for {name}"
        return ""
