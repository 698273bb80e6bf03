"""The loss scaler's part in an update.

Whether the gradients have overflowed is known only on the device. The plain loop waits for that,
unless its optimizer is a fused one, which takes the flag and passes over the update by itself. Here
it is the same, so the flag and the count of overflows may stay tensors until someone reads them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from .._errors import logger
from .._inventory import parameters_of
from .._remedies.streaming import unwrap
from .._replace import replacing


def _takes_flag(optimizer: Optimizer) -> bool:
    """A wrapper or a subclass may do more in its step, which an overflow must hold back too."""
    is_stock = type(unwrap(optimizer)).__module__.startswith("torch.optim.")
    is_fused = all(group.get("fused") for group in optimizer.param_groups)
    return is_stock and is_fused and getattr(optimizer, "_step_supports_amp_scaling", False)


class Scaling:
    """Without a scaler, every method is cheap."""

    def __init__(self, scaler: Any) -> None:
        self.scaler = scaler
        self.overflows: int | torch.Tensor = 0
        self._scaled: list[Optimizer] = []
        self._has_overflowed: bool | torch.Tensor = False
        self._overflows_after: int | torch.Tensor = 0

    @property
    def state(self) -> list[torch.Tensor | None]:
        return [getattr(self.scaler, name, None) for name in ("_scale", "_growth_tracker")]

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def unscale(self, optimizers: Sequence[Optimizer]) -> None:
        self._scaled, self._has_overflowed = [], False
        if self.scaler is not None and self.scaler.is_enabled():
            for optimizer in optimizers:
                if any(p.grad is not None for p in parameters_of([optimizer])):
                    self.scaler.unscale_(optimizer)
                    self._scaled.append(optimizer)

    def judge(self, optimizers: Sequence[Optimizer], may_defer: bool) -> bool | torch.Tensor:
        """Whether there is an update."""
        if not self._scaled:
            return True
        flags = [f for o in self._scaled for f in self.scaler._found_inf_per_device(o).values()]
        if not (may_defer and all(map(_takes_flag, optimizers))):
            self._has_overflowed = any(flag.item() for flag in flags)
            return not self._has_overflowed
        found = torch.stack([flag.to(flags[0].device, non_blocking=True) for flag in flags]).any()
        self._has_overflowed, self._overflows_after = found.float(), self.overflows + found.long()
        return ~found

    def step(self, optimizer: Optimizer) -> None:
        if isinstance(self._has_overflowed, bool):
            optimizer.step()
            return
        with replacing(unwrap(optimizer), grad_scale=None, found_inf=self._has_overflowed):
            optimizer.step()

    def update(self) -> None:
        if self._scaled:
            self.scaler.update()

    def commit(self) -> bool:
        """False if it is known that there was no update."""
        if self._has_overflowed is True:
            self.overflows = count = int(self.overflows) + 1
            logger.info("the loss scale overflowed, so there was no update (%d so far)", count)
        elif self._has_overflowed is not False:
            self.overflows = self._overflows_after
        return self._has_overflowed is not True

    def roll_back(self) -> None:
        if self.scaler is not None and self.scaler.is_enabled():
            # Left as unscaled, the scaler would pass the retry's scaled gradients on as they are.
            self.scaler._per_optimizer_states.clear()
            if self.scaler._growth_tracker is None:
                self.scaler._scale = None
