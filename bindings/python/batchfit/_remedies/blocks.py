"""Finding the blocks of a model: the parts that are recomputed one at a time.

While backward is inside a recomputed block, all of that block's activations are there again, and
every other block holds only its input. So a block should be neither a single layer, whose input is
all that it holds anyway, nor most of the model. The search goes down from the top:

- A module with siblings of its own class is a block, unless it is a stage of further blocks.
- Any other module is searched in turn, and is a block itself if that finds fewer than two.
- A run of single layers in a Sequential is cut into segments, about as many as each is long.
"""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import nn

from .._local import gathers_weights, is_fsdp_unit, within_fsdp


class Block(NamedTuple):
    module: nn.Module
    layers: range | None = None
    """For a segment, which of the Sequential's layers it has."""


def _children_of(module: nn.Module) -> list[nn.Module]:
    """A module that is listed twice comes twice."""
    found = module._modules.items()
    return [
        within_fsdp(child)
        for name, child in found
        if child is not None and name != "parametrizations"
    ]


def is_plain_sequential(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward and "forward" not in vars(module)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))


def _can_run_again(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward and not gathers_weights(module)


def _is_layer(module: nn.Module, parent: nn.Module) -> bool:
    """Whether it is one operation. A list's member of the user's own class may well be several."""
    if _children_of(module):
        return False
    is_stock = type(module).forward.__module__.startswith("torch.")
    return is_stock or not (_is_list(parent) and _has_matrix(module))


def _has_matrix(module: nn.Module) -> bool:
    return any(nn.parameter.is_lazy(p) or p.dim() > 1 for p in module.parameters())


def _count_classes(module: nn.Module) -> Counter[type]:
    return Counter(type(child) for child in _children_of(module) if not _is_layer(child, module))


def _longest_run(module: nn.Module) -> int:
    """The most members of one class in any list within. Experts stand side by side, in no run."""
    own = max(_count_classes(module).values(), default=0) if _is_list(module) else 0
    inner = [_longest_run(child) for name, child in module.named_children() if "expert" not in name]
    return max([own, *inner])


def _find_stage_classes(module: nn.Module, counts: Counter[type]) -> set[type]:
    """Of the children's classes that repeat, those that have more blocks inside than siblings."""
    return {
        type(child)
        for child in _children_of(module)
        if counts[type(child)] > 1
        and _longest_run(child) >= (2 if type(child) is nn.Sequential else counts[type(child)])
    }


def _cut(sequential: nn.Module, run: list[int]) -> list[Block]:
    """A segment starts at a layer with a matrix, not at an activation that may work in place."""
    layers = _children_of(sequential)
    starts = [index for index in run if _has_matrix(layers[index])] or run
    starts = [run[0], *starts[:: math.ceil(math.sqrt(len(starts)))][1:]]
    ranges = map(range, starts, [*starts[1:], run[-1] + 1])
    units = {
        index
        for index, each in enumerate(sequential._modules.values())
        if each is not None and is_fsdp_unit(each)
    }
    return [Block(sequential, each) for each in ranges if len(each) > 1 and units.isdisjoint(each)]


def _search(module: nn.Module) -> list[Block]:
    # DataParallel runs copies of the modules, which would call the originals' forward.
    if isinstance(module, (nn.DataParallel, torch.jit.ScriptModule)):
        return []
    children, counts = _children_of(module), _count_classes(module)
    stages = _find_stage_classes(module, counts)
    found: list[Block] = []
    run: list[int] = []
    for index, child in enumerate(children):
        if _is_layer(child, module):
            run += [index] if is_plain_sequential(module) else []
            continue
        if run:
            found, run = found + _cut(module, run), []
        is_repeated = counts[type(child)] > 1 and type(child) not in stages
        if is_repeated and _can_run_again(child):
            found.append(Block(child))
            continue
        inner = _search(child)
        # The one block of a list may be called many times. An only child is the model, wrapped.
        loops = any(isinstance(each, nn.ModuleList) for each in child.children())
        is_wrapped = len(children) == 1 and not isinstance(module, nn.ModuleList)
        is_whole = len(inner) < (1 if loops else 2) and not is_wrapped and _can_run_again(child)
        found += [Block(child)] if is_whole else inner
    return found + (_cut(module, run) if run else [])


def members_of(block: Block) -> list[nn.Module]:
    if block.layers is None:
        return [block.module]
    return _children_of(block.module)[block.layers.start : block.layers.stop]


def _has_hidden_state(module: nn.Module) -> bool:
    """State that a second forward could not be given again. cuDNN keeps an RNN's dropout's."""
    if isinstance(module, nn.RNNBase):
        return module.dropout > 0 and not all(p.is_cpu for p in module.parameters())
    return isinstance(module, (nn.DataParallel, torch.jit.ScriptModule))


def find_blocks(modules: Iterable[nn.Module]) -> list[Block]:
    """`modules` are all those of the models, at any depth."""
    modules = list(modules)
    inner = {id(child) for module in modules for child in module._modules.values()}
    found = [
        block for root in modules if id(root) not in inner for block in _search(within_fsdp(root))
    ]
    distinct = {(id(block.module), block.layers): block for block in found}
    return [
        block
        for block in distinct.values()
        if not any(_has_hidden_state(m) for member in members_of(block) for m in member.modules())
    ]
