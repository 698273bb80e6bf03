"""DistributedDataParallel names the ranks and has made their weights equal. The rest of its work
runs inside forward and backward, where a fault can strike, and so it is bypassed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .._errors import OptionError
from .._replace import replacing, replacing_in_class

_REFUSED_SETTINGS = {
    "_comm_hooks": "a communication hook",
    "buffer_hook": "a buffer hook",
    "mixed_precision": "mixed_precision",
    "parameters_to_ignore": "parameters that it ignores or reduces later",
}


def find_wrappers(models: Sequence[nn.Module]) -> list[DistributedDataParallel]:
    modules = [module for model in models for module in model.modules()]
    wrappers = [module for module in modules if isinstance(module, DistributedDataParallel)]
    for wrapper in wrappers:
        refused = [text for name, text in _REFUSED_SETTINGS.items() if getattr(wrapper, name, None)]
        if "forward" in vars(wrapper):
            refused.append("a forward that has been replaced")
        if refused:
            raise OptionError(
                f"DistributedDataParallel with {refused[0]} is not supported: batchfit runs the "
                "module and sums the gradients itself, and would leave that out"
            )
    return wrappers


def find_group(wrappers: Sequence[DistributedDataParallel], given: Any) -> Any:
    if given is not None and not (dist.is_available() and isinstance(given, dist.ProcessGroup)):
        raise OptionError(
            "process_group must be a group that this process is in, such as "
            f"torch.distributed.group.WORLD, not a {type(given).__name__}"
        )
    groups = [wrapper.process_group for wrapper in wrappers] + ([] if given is None else [given])
    if len({tuple(dist.get_process_group_ranks(group)) for group in groups}) > 1:
        raise OptionError("the models and process_group must all span the same ranks")
    return groups[-1] if groups else None


def shares_buffers(wrapper: DistributedDataParallel) -> bool:
    name = (
        "forward_sync_buffers" if hasattr(wrapper, "forward_sync_buffers") else "broadcast_buffers"
    )
    return bool(getattr(wrapper, name))


def _run_module(wrapper: DistributedDataParallel, *inputs: Any, **keywords: Any) -> Any:
    if wrapper.device_ids and (inputs or keywords):
        (inputs,), (keywords,) = wrapper.to_kwargs(inputs, keywords, wrapper.device_ids[0])
    return wrapper.module(*inputs, **keywords)


def _refuse_unlisted(wrapper: DistributedDataParallel, *inputs: Any, **keywords: Any) -> Any:
    if torch.is_grad_enabled() or next(wrapper.buffers(), None) is not None:
        raise OptionError(
            "the function runs a DistributedDataParallel that the tuner was not given, whose "
            "collectives would hang after a retry; list it among the tuner's models"
        )
    return _run_module(wrapper, *inputs, **keywords)


@contextmanager
def bypassing(wrappers: Sequence[DistributedDataParallel], runs_backward: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(
            replacing_in_class(DistributedDataParallel, "forward", _refuse_unlisted)
        )
        for wrapper in wrappers:
            # A forward pass outside the tuner has armed it to reduce in the next backward.
            if runs_backward:
                wrapper.reducer._reset_state()
            stack.enter_context(replacing(wrapper, forward=partial(_run_module, wrapper)))
        yield
