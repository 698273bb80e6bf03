"""The ordinary loop behind a tuner's calls. --plain puts it in the place of batchfit.Tuner."""

from collections.abc import Callable
from typing import Any

import batchfit
import torch


def _unwrap(batch: Any) -> Any:
    return batch.items if isinstance(batch, batchfit.PerSample) else batch


class PlainLoop:
    """Runs every batch whole, so it ignores the arguments that say how to slice one."""

    def __init__(
        self,
        model: Any,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None = None,
        before_update: Callable[[], object] = lambda: None,
        **_: Any,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.max_grad_norm, self.before_update = max_grad_norm, before_update

    def backward(self, loss_fn: Callable[[Any], Any], batch: Any, **_: Any) -> batchfit.Result:
        loss = loss_fn(_unwrap(batch))
        terms = loss if isinstance(loss, dict) else {}
        total: Any = sum(terms.values()) if terms else loss
        total.backward()
        return batchfit.Result(total.detach(), {name: t.detach() for name, t in terms.items()})

    def step(self, loss_fn: Callable[[Any], Any], batch: Any, **_: Any) -> batchfit.Result:
        self.optimizer.zero_grad()
        result = self.backward(loss_fn, batch)
        self.before_update()
        if self.max_grad_norm is not None:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.max_grad_norm)
        self.optimizer.step()
        result.updated = True
        return result

    def map(self, fn: Callable[[Any], Any], batch: Any, **_: Any) -> Any:
        with torch.no_grad():
            return fn(_unwrap(batch)).cpu()

    def state_dict(self) -> dict[str, Any]:
        return {"jobs": {}}
