"""What a tuner keeps from call to call."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import _core
from .._devices.memory import Devices
from .._errors import OneWarning
from .._inventory import Inventory, Signature
from .._rollback.gradients import SavedGradients
from .._rollback.state import StepState
from .._update.updater import Updater
from . import batch_norm
from .float32_accumulation import Float32Accumulation

if TYPE_CHECKING:
    from .._parallel.peers import Peers


class Context:
    def __init__(
        self,
        machine: _core.Machine,
        messages: list[tuple[int, str]],
        updater: Updater,
        tracked: Sequence[Any],
        on_roll_back: Callable[[], object] | None,
        on_give_up: Callable[..., object] | None,
    ) -> None:
        self.machine = machine
        self.messages = messages
        self.updater = updater
        self.on_roll_back = on_roll_back
        self.on_give_up = on_give_up
        self.state = StepState(tracked)
        self.saved_gradients = SavedGradients()
        self.float32_accumulation = Float32Accumulation()
        self.devices = Devices([])
        self.watches_peak = machine.settings()["watches_peak"]
        self.signature: Signature | None = None
        self.wrappers: list[DistributedDataParallel] = []
        self.may_meet_wrappers = dist.is_available() and dist.is_initialized()
        self.peers: Peers | None = None
        self.fingerprint = 0
        self.is_running = False
        self.is_interrupted = False
        self.copies_slices = False
        self.warn_of_batch_norm = OneWarning(batch_norm.WARNING)

    def notice_changes(self, inventory: Inventory) -> None:
        if self.signature is not None and inventory.matches(self.signature):
            return
        if self.peers is not None:
            self.peers.adopt(inventory, self.wrappers)
        if self.signature is not None:
            self.machine.forget()
        self.signature = inventory.sign()
        self.updater.forget()
        self.devices = Devices(inventory.accelerators())
        self.fingerprint = inventory.fingerprint()
        self.machine.identify(self.fingerprint, self.devices.capacity_bytes())
