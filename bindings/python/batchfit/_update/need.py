"""How much memory an optimizer's update takes, beyond its state."""

from collections.abc import Mapping, Sequence

import torch

from .._classify import classify
from .._remedies.remedies import Remedies
from .._remedies.streaming import has_many_tensor_step

# Bytes, beside an empty tensor on their device: the quickest way to ask for them.
Needs = list[tuple[torch.Tensor, int]]

_SCALAR_SLACK_BYTES = 4096


def needs_of(nbytes: Mapping[torch.device, int]) -> Needs:
    return [(torch.empty(0, dtype=torch.uint8, device=at), need) for at, need in nbytes.items()]


def estimate_need(optimizers: Sequence[torch.optim.Optimizer], remedies: Remedies) -> Needs:
    """The temporaries of an update. Too high an estimate only costs a snapshot."""
    needs: dict[torch.device, int] = {}
    for optimizer in optimizers:
        streams = remedies.streams(optimizer)
        for device, fetched in remedies.fetched_bytes(optimizer).items():
            needs[device] = needs.get(device, 0) + fetched
        for group in optimizer.param_groups:
            copies_gradient = bool(group.get("maximize")) or (
                bool(group.get("weight_decay")) and not group.get("decoupled_weight_decay")
            )
            is_sgd = type(optimizer) is torch.optim.SGD
            if group.get("fused") or (is_sgd and not copies_gradient and not group["nesterov"]):
                continue
            copies = copies_gradient + (
                1 if is_sgd or isinstance(optimizer, torch.optim.Adam) else 2
            )
            at_once = not streams and ("foreach" not in group or has_many_tensor_step(group))
            sizes: dict[torch.device, list[int]] = {}
            for parameter in group["params"]:
                if parameter.requires_grad:
                    sizes.setdefault(parameter.device, []).append(parameter.nbytes)
            for device, each in sizes.items():
                # One tensor's temporaries live on while the next one's are made.
                need = max(copies * sum(each) * at_once, (copies + 2) * max(each))
                needs[device] = needs.get(device, 0) + need + _SCALAR_SLACK_BYTES
    return needs_of(needs)


def can_reserve(needs: Needs) -> bool:
    try:
        for empty, need in needs:
            empty.new_empty(need)
    except RuntimeError as error:
        if classify(error) != "out_of_memory":
            raise
        return False
    return True
