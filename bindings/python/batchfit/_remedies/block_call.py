"""One call of a block under PyTorch's checkpointing.

The first forward runs on the real arguments, so the graph is the plain loop's, node for node. Only
what the nodes save is dropped. When backward asks for it, the second forward runs on what the first
one saw: the arguments, the modules' state and the random state. Then all of that is put back, so
that state advances once.

What the first forward saves is dropped only at its end. If it turns out to have done something
that cannot be done again, such as editing a weight, the block keeps its activations instead.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from .._classify import classify
from .._errors import Error
from .arguments import Arguments
from .block_state import BlockState
from .failure import RemedyFailed
from .forward_hooks import HookLog
from .saved_tensors import KEEPING_HOOKS, EditWatch, Hooks, Kept, hooks_in_force, is_plain
from .spot_check import ACTIVATIONS_PER_BLOCK, SpotCheck, take_sample

NAME = "recompute"


def reach_of(tensor: torch.Tensor) -> int:
    """The number of values from its first to its last, with the gaps."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def copy_with_strides(tensor: torch.Tensor) -> torch.Tensor:
    """Other strides could select other kernels, which give other bits."""
    return (
        tensor.as_strided([reach_of(tensor)], [1]).clone().as_strided(tensor.shape, tensor.stride())
    )


@contextmanager
def _sealing_graph(name: str) -> Iterator[None]:
    """A second forward may leave a result where nobody can take it back, such as in a global list
    of extra losses. That must neither hold activations nor add to a later gradient."""
    checkpoints = hooks_in_force()
    assert checkpoints is not None
    saved: list[Any] = []

    def pack(tensor: torch.Tensor) -> int:
        saved.append(checkpoints[0](tensor))
        return len(saved) - 1

    def unpack(index: int) -> torch.Tensor:
        if not saved:
            raise Error(
                f"the loss uses a tensor that {name} stored outside the model while it was being "
                "recomputed; clear that store at the start of your function, or leave recompute "
                "out of the option remedies"
            )
        return checkpoints[1](saved[index])

    try:
        with saved_tensors_hooks(pack, unpack):
            yield
    finally:
        saved.clear()


class _Saved:
    """One tensor that the block has saved. It is either `kept`, or recomputed by its `handle`."""

    __slots__ = ("handle", "is_activation", "kept", "may_be_unwritten", "sample", "unpack_kept")

    def __init__(self, tensor: torch.Tensor, handle: Any) -> None:
        self.handle = handle
        self.kept: Any = Kept(tensor)
        self.unpack_kept: Callable[[Any], torch.Tensor] | None = Kept.unpack
        self.is_activation = tensor.grad_fn is not None
        is_weight = isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)
        self.may_be_unwritten = not (tensor.requires_grad or is_weight)
        self.sample: torch.Tensor | None = None


class BlockCall:
    """Nothing here may refer to what the block saved once forward is over: that would be a cycle
    through PyTorch's record of the checkpoint, and the inputs would outlive backward."""

    def __init__(
        self,
        function: Callable[..., Any],
        members: Sequence[nn.Module],
        arguments: Arguments,
        devices: Sequence[torch.device],
        note_edits: Callable[[bool], None],
    ) -> None:
        self._function = function
        self._name = type(members[0]).__name__
        self._arguments = arguments
        self._note_edits = note_edits
        self._state = BlockState([*members, *arguments.others], devices)
        self._hooks = HookLog(self._state)
        self._needs_grad = [tensor.requires_grad for tensor in arguments.tensors]
        self._watches = [EditWatch(t) if is_plain(t) else None for t in arguments.tensors]
        self._is_copied: list[bool] = []
        self._first: Callable[[], Any] | None = None
        self._runs_to_end = False
        self.is_recomputed = False

    def run(self, call: Callable[[], Any], held: list[torch.Tensor], check: SpotCheck) -> Any:
        """`held` has each of the arguments' tensors, or a copy that no edit can reach."""
        if self._state.is_lazy:
            return call()
        self._is_copied = [a is not b for a, b in zip(held, self._arguments.tensors, strict=True)]
        outer = hooks_in_force() or KEEPING_HOOKS
        saved: list[_Saved] = []
        self._first = lambda: self._run_first(call, saved, outer, check)
        try:
            output = checkpoint(self._run, *held, use_reentrant=False, preserve_rng_state=False)
            self._settle(saved, outer)
        finally:
            self._first = None
            saved.clear()
            self._arguments.let_go()
        return output

    def _run(self, *tensors: torch.Tensor) -> Any:
        first, self._first = self._first, None
        return self._run_again(tensors) if first is None else first()

    def _run_first(
        self, call: Callable[[], Any], saved: list[_Saved], outer: Hooks, check: SpotCheck
    ) -> Any:
        checkpoints = hooks_in_force()
        assert checkpoints is not None
        drop, recompute = checkpoints

        def pack(tensor: torch.Tensor) -> _Saved:
            saved.append(_Saved(tensor, drop(tensor)))
            return saved[-1]

        def unpack(entry: _Saved) -> torch.Tensor:
            if entry.unpack_kept is not None:
                return entry.unpack_kept(entry.kept)
            try:
                tensor = recompute(entry.handle)
            except Exception as error:
                if isinstance(error, RemedyFailed) or classify(error) != "other":
                    raise
                # The first forward went through, so the program is not at fault.
                problem = f"{type(error).__name__}: {error}".partition("\n")[0]
                raise RemedyFailed(NAME, f"{self._name} failed to run again ({problem})") from error
            if entry.sample is not None:
                check.add(entry.sample, tensor)
            return tensor

        with saved_tensors_hooks(pack, unpack), self._hooks.recording((pack, unpack), outer):
            output = call()
        self._runs_to_end = any(entry.may_be_unwritten for entry in saved[-2:])
        self._mark_end()
        return output

    def _mark_end(self) -> None:
        """PyTorch stops a second forward at the last tensor that is saved, and an operation saves
        its inputs before it runs. Where one may be filled only then, as RReLU's noise is, one more
        tensor is saved at the very end."""
        if self._runs_to_end and (checkpoints := hooks_in_force()) is not None:
            checkpoints[0](torch.empty(0, device="cpu"))

    def _find_edits(self) -> list[bool]:
        return [watch is not None and watch.has_seen_edit() for watch in self._watches]

    def _can_run_again(self) -> bool:
        edits = zip(self._find_edits(), self._is_copied, strict=True)
        is_lost = any(is_edited and not is_copied for is_edited, is_copied in edits)
        return not is_lost and self._state.can_return() and self._arguments.is_cache_intact()

    def _settle(self, saved: list[_Saved], outer: Hooks) -> None:
        """Drops what the first forward saved, or hands it to the hooks that were in force."""
        self._state.compare_weights()
        if not self._can_run_again():
            self._note_edits(any(self._find_edits()))
            for entry in saved:
                if outer is not KEEPING_HOOKS:
                    entry.kept, entry.unpack_kept = outer[0](entry.kept.tensor), outer[1]
            return
        self.is_recomputed = bool(saved)
        samples_left = ACTIVATIONS_PER_BLOCK
        for entry in reversed(saved):
            tensor = entry.kept.tensor
            if samples_left and entry.is_activation and is_plain(tensor) and tensor.numel():
                entry.sample = take_sample(tensor)
                samples_left -= 1
            entry.kept = entry.unpack_kept = None
        self._state.drop_needless_copies()

    def _run_again(self, held: Sequence[torch.Tensor]) -> None:
        edits = self._find_edits()
        self._note_edits(any(edits))
        if not self._can_run_again():
            raise RemedyFailed(NAME, f"a tensor that {self._name} read was later edited in place")
        tensors = []
        for tensor, needs_grad, is_edited in zip(held, self._needs_grad, edits, strict=True):
            # Cut from the graph, where a hook that the block adds to its input would fire twice.
            tensor = tensor.detach().requires_grad_(needs_grad)
            if needs_grad and is_plain(tensor):
                # Autocast would keep its cast of a leaf, as it does a weight's, but not of a view.
                tensor = tensor[...]
            tensors.append(copy_with_strides(tensor) if is_edited else tensor)
        args, kwargs = self._arguments.rebuild(tensors)
        with _sealing_graph(self._name), self._state.returned_to(), self._hooks.replaying():
            self._function(*args, **kwargs)
        self._mark_end()
