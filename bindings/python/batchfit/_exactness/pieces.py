"""Slicing a loss over a model's outputs, such as a contrastive one.

The function runs once, on the whole batch, so its loss may do anything. What is sliced are the
modules in which samples do not meet: each runs a slice at a time under checkpointing, and the
outputs are joined. Backward then runs one slice's forward again at a time. This is the method of
Gao et al. 2021, "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup", with the
encoder found by trial.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_flatten, tree_unflatten

from .._data.nest import is_scalar
from .._local import gathers_weights, within_fsdp
from .._remedies.recompute import Forward, SliceRecompute
from .._replace import replacing, unwinding
from .finding import Doubt
from .passes import Work
from .stage import Stage


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.ndim > 0 and value.layout == torch.strided


def _normalises_batch(module: nn.Module) -> bool:
    return any(isinstance(each, _BatchNorm) and each.training for each in module.modules())


def find_candidates(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """They, or the outermost modules within them that could be sliced with any gain."""
    found: dict[nn.Module, None] = {}
    for module in map(within_fsdp, modules):
        is_layer = not module._modules and type(module).__module__.startswith("torch.")
        if is_layer or next(module.parameters(), None) is None:
            continue
        can_stand_in = not isinstance(module, torch.jit.ScriptModule) and (
            type(module).forward is not nn.Module.forward
        )
        if can_stand_in and not (_normalises_batch(module) or gathers_weights(module)):
            found[module] = None
        else:
            found.update(dict.fromkeys(find_candidates(module.children())))
    return list(found)


class Pieces:
    """A method.

    Attributes:
        called: The modules that a pass has come to.
        refused: One whose outputs have no row for each sample.
    """

    runs_in_one_pass = True

    def __init__(self, modules: list[nn.Module]) -> None:
        self.modules = modules
        self.called: set[nn.Module] = set()
        self.refused: nn.Module | None = None
        # Which arguments of a call the trial has cut. Later, others may match by chance.
        self._cut: dict[tuple[nn.Module, str], list[bool]] = {}
        self._has_edited: dict[Any, bool] = {}
        self._is_inside = False

    def _reject(self, module: nn.Module) -> Doubt:
        self.refused = module
        return Doubt(f"{type(module).__name__} cannot run in slices", rejects_method=True)

    def _join(self, module: nn.Module, values: tuple[Any, ...], counts: list[int]) -> Any:
        first = values[0]
        if all(map(_has_rows, values)):
            ratios = {len(value) / count for value, count in zip(values, counts, strict=True)}
            if len(ratios) == len({value.shape[1:] for value in values}) == 1:
                return torch.cat(values)
        elif type(first).__name__.endswith("Cache"):
            return None
        elif is_scalar(first) and all(value == first for value in values):
            return first
        raise self._reject(module)

    def _run_piece(
        self, stage: Stage, index: int, forward: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        was_inside, self._is_inside = self._is_inside, True
        stage.begin_piece(index)
        try:
            return forward(*args, **kwargs)
        finally:
            self._is_inside = was_inside
            stage.begin_piece(-1)

    def _forward(
        self,
        stage: Stage,
        run: SliceRecompute,
        module: nn.Module,
        forward: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        leaves, nest = tree_flatten((args, kwargs))
        rows = next((len(leaf) for leaf in leaves if _has_rows(leaf)), 0)
        if self._is_inside or rows < stage.samples:
            return forward(*args, **kwargs)
        self.called.add(module)
        cut = [_has_rows(leaf) and len(leaf) == rows for leaf in leaves]
        if stage.is_trial:
            self._cut.setdefault((module, str(nest)), cut)
        known = self._cut.get((module, str(nest)))
        if known is None or any(wanted and not can for wanted, can in zip(known, cut, strict=True)):
            raise self._reject(module)
        starts = [(first - stage.spans[0][0]) * rows // stage.samples for first, _ in stage.spans]
        counts = [end - start for start, end in zip(starts, [*starts[1:], rows], strict=True)]
        columns = [
            leaf.split(counts) if is_cut else [leaf] * len(counts)
            for leaf, is_cut in zip(leaves, known, strict=True)
        ]
        outputs = []
        for index, piece in enumerate(zip(*columns, strict=True)):
            args, kwargs = tree_unflatten(piece, nest)
            function = partial(self._run_piece, stage, index, forward)
            outputs.append(
                tree_flatten(run.call((id(module), None), [module], function, *args, **kwargs))
            )
        if any(each != outputs[0][1] for _, each in outputs):
            raise self._reject(module)
        by_leaf = zip(*(values for values, _ in outputs), strict=True)
        return tree_unflatten(
            [self._join(module, values, counts) for values in by_leaf], outputs[0][1]
        )

    @contextmanager
    def applied(self, stage: Stage) -> Iterator[None]:
        accelerators = stage.program.inventory.accelerators()
        run = SliceRecompute(len(self.modules), accelerators, self._has_edited)
        with ExitStack() as stack:
            for module in self.modules:
                forward = Forward(self._forward, stage, run, module, module.forward)
                update_wrapper(forward, module.forward, updated=())
                stack.enter_context(replacing(module, forward=forward))
            stack.enter_context(unwinding())
            yield
        if not run.check.passes():
            raise Doubt("a module gave other values when it ran again", rejects_method=True)

    def run(self, stage: Stage) -> Work[None]:
        yield from stage.run(None, stage.whole_shares(), around=self.applied(stage))
