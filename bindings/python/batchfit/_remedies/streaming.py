"""An optimizer's step, taken a few parameters at a time.

The optimizer's own step function runs once for each run of parameters, with the group's settings.
So the kernels, and with them the bits, are those of the whole step, while the temporaries are those
of one run. That is right only if the step treats each parameter on its own, as PyTorch's do.

The runs take place in a last pre-hook of an ordinary `optimizer.step()`, whose body then finds no
parameters. Whatever wraps or hooks the step therefore sees it once, and sees all parameters.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import _default_to_fused_or_foreach

from .._replace import undoing

Group = dict[str, Any]

# PyTorch numbers its own from 0.
_HOOK_KEY = -1


def unwrap(optimizer: Optimizer) -> Optimizer:
    """By name, since accelerate need not be installed."""
    while type(optimizer).__name__ == "AcceleratedOptimizer":
        optimizer = vars(optimizer)["optimizer"]
    return optimizer


def has_many_tensor_step(group: Group) -> bool:
    """Whether the step makes its temporaries for all of the group's parameters at once."""
    if "foreach" not in group or group.get("fused"):
        return False
    if group["foreach"] is None:
        return not all(p.is_cpu for p in group["params"])
    return bool(group["foreach"])


def _is_stock(function: Any) -> bool:
    return str(inspect.unwrap(function).__module__).startswith("torch.optim.")


def can_stream(optimizer: Optimizer) -> bool:
    optimizer = unwrap(optimizer)
    kind = type(optimizer)
    bare_step = getattr(kind.step, "__wrapped__", None)
    return (
        hasattr(kind.step, "hooked")
        and bare_step is not None
        and not hasattr(bare_step, "hooked")
        and _is_stock(bare_step)
        and _is_stock(getattr(kind, "_init_group", bare_step))
        and not isinstance(optimizer, torch.optim.LBFGS)
        and not hasattr(optimizer.step, "_torchdynamo_orig_callable")
        and not any(group.get("differentiable") for group in optimizer.param_groups)
    )


def cut_into_runs(optimizer: Optimizer, group: Group) -> Iterator[list[torch.Tensor]]:
    """No run is larger than the optimizer's largest parameter."""
    stepped = [p for p in group["params"] if p.grad is not None]
    if has_many_tensor_step(group) and any(
        p.grad.is_sparse or (not p.is_cpu and p.grad.stride() != p.stride()) for p in stepped
    ):
        # One such gradient selects other kernels for all that are stepped with it.
        yield stepped
        return
    everything = [p for each in optimizer.param_groups for p in each["params"] if p.requires_grad]
    most_bytes = max([p.nbytes for p in everything], default=0)
    run: list[torch.Tensor] = []
    run_bytes = 0
    # A tied weight may be listed twice. A many-tensor step then mixes its two updates.
    for parameter, count in Counter(stepped).items():
        if run and run_bytes + parameter.nbytes > most_bytes:
            yield run
            run, run_bytes = [], 0
        run += [parameter] * count
        run_bytes += parameter.nbytes
    if run:
        yield run


def _settings_of(group: Group) -> Group:
    """Where the whole group would be stepped tensor by tensor, so must each part of it be."""
    if group.get("foreach", False) is None and not group.get("fused"):
        stepped = [p for p in group["params"] if p.grad is not None]
        if not _default_to_fused_or_foreach(stepped, differentiable=False)[1]:
            return {**group, "foreach": False}
    return group


def step_in_runs(
    optimizer: Optimizer, around_run: Callable[[list[torch.Tensor]], AbstractContextManager[None]]
) -> None:
    inner = unwrap(optimizer)
    bare_step = vars(type(inner).step)["__wrapped__"]
    groups = inner.param_groups

    def take_runs(*_: object) -> None:
        runs = [
            {**settings, "params": run}
            for settings in map(_settings_of, groups)
            for run in cut_into_runs(inner, settings)
        ]
        for run in runs:
            inner.param_groups = [run]
            with around_run(run["params"]):
                bare_step(inner)
        inner.param_groups = []

    def show_groups(*_: object) -> None:
        inner.param_groups = groups

    pre_hooks: Any = inner._optimizer_step_pre_hooks
    post_hooks: Any = inner._optimizer_step_post_hooks

    def unhook() -> None:
        pre_hooks.pop(_HOOK_KEY, None)
        post_hooks.pop(_HOOK_KEY, None)
        show_groups()

    with undoing(unhook):
        pre_hooks[_HOOK_KEY], post_hooks[_HOOK_KEY] = take_runs, show_groups
        post_hooks.move_to_end(_HOOK_KEY, last=False)
        optimizer.step()
