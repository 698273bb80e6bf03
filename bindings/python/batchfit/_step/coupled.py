"""The step for a loss that compares samples, after Gao et al. 2021, "Scaling Deep Contrastive
Learning Batch Size under Memory Limited Setup"."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from .._data.batch import Batch
from .._data.loss import NO_GRAPH, BatchLoss, unpack
from .._data.nest import MAX_DEPTH, entries_of, rebuild
from .._errors import BatchError
from .._inventory import Inventory
from .._rollback.randomness import Restore
from .context import Context
from .jobs import GradientJob

_WAY_OUT = (
    "return only tensors with one row for each sample, one for each view, and compute the rest in "
    "the loss function"
)


def map_tensors(value: Any, change: Callable[[torch.Tensor], Any], depth: int = 0) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    entries = entries_of(value)
    if entries is not None and depth < MAX_DEPTH:
        return rebuild(value, [map_tensors(child, change, depth + 1) for _, child in entries])
    if value is None:
        return None
    raise BatchError(f"the embeddings hold a {type(value).__name__}; {_WAY_OUT}")


def _tensors_of(embeddings: Any, count: int) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []

    def check(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (count,):
            shape = tuple(tensor.shape)
            raise BatchError(f"an embedding of {count} samples has shape {shape}; {_WAY_OUT}")
        found.append(tensor)
        return tensor

    map_tensors(embeddings, check)
    return found


class CoupledJob(GradientJob):
    """The first slice's turn also embeds every slice without a graph, and differentiates the loss.
    Each turn then runs its own slice again, and sends that gradient back through it."""

    def __init__(
        self,
        context: Context,
        inventory: Inventory,
        batch: Batch,
        embed_fn: Callable[[Any], Any],
        loss_fn: Callable[[Any, Any], Any],
        for_loss: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__(context, inventory, batch, loss_fn, BatchLoss(None, "mean"), updates=True)
        self._embed_fn = embed_fn
        self.for_loss = for_loss
        self._has_graph = False
        self._random_states: list[list[Restore]] = []
        # For each tensor of the embeddings, the gradient of each slice's rows.
        self._gradients: list[tuple[torch.Tensor, ...] | None] = []

    def differentiate(self, first: int, count: int, index: int, slices: int) -> None:
        if slices == 1:
            embeddings = self._embed_fn(self.batch.cut(first, count))
            _tensors_of(embeddings, count)
            objective = self.weigh(embeddings)
            del embeddings
            self.backward(objective)
            return
        if index == 0:
            self._differentiate_loss()
        with self.aging(index, slices):
            self._replay(first, count, index)
        if index == slices - 1:
            self._restore_random(slices)
            self._gradients = []
            if not self._has_graph:
                raise BatchError(NO_GRAPH)

    def weigh(self, embeddings: Any) -> torch.Tensor | None:
        data = self.batch.cut(0, self.batch.samples)
        terms, outputs = unpack(
            self.loss_fn(embeddings, data if self.for_loss is None else self.for_loss(data))
        )
        self.keep_outputs(outputs, self.batch.samples, 0, 1)
        return self.loss.add(terms, {}, 1)

    def _save_random(self) -> None:
        self._random_states.append(
            self.context.state.save_random(self.context.devices.accelerators)
        )

    def _restore_random(self, index: int) -> None:
        for restore in self._random_states[index]:
            restore()

    def _embed_all(self) -> tuple[Any, list[list[torch.Tensor]]]:
        """Gives one slice's embeddings, for their structure, and every slice's tensors."""
        counts = self.context.machine.counts()
        parts = []
        with torch.no_grad():
            for index, (end, count) in enumerate(zip(accumulate(counts), counts, strict=True)):
                self._save_random()
                with self.aging(index, len(counts)):
                    embeddings = self._embed_fn(self.batch.cut(end - count, count))
                # A view, such as one token's row, would keep the whole activation alive.
                embeddings = map_tensors(embeddings, torch.clone)
                parts.append(_tensors_of(embeddings, count))
        # Autocast would reuse the weights that it has just cast without a graph.
        torch.clear_autocast_cache()
        self.batch.refuse_edited()
        self.context.devices.synchronise()
        self.context.state.restore_all_but_random()
        return embeddings, parts

    def _differentiate_loss(self) -> None:
        self._random_states = []
        like, parts = self._embed_all()
        columns = list(zip(*parts, strict=True))
        joined = [
            torch.cat(column).requires_grad_(column[0].is_floating_point()) for column in columns
        ]
        del parts, columns
        remaining = iter(joined)
        # A leaf could not be edited in place, as the embeddings of a whole batch can.
        self.backward(self.weigh(map_tensors(like, lambda _: next(remaining).clone())))
        self._has_graph = any(p.grad is not None for p in self.inventory.parameters)
        self.batch.refuse_edited()
        self._save_random()
        counts = self.context.machine.counts()
        self._gradients = [
            None if each.grad is None else each.grad.split(counts) for each in joined
        ]

    def _replay(self, first: int, count: int, index: int) -> None:
        self._restore_random(index)
        tensors = _tensors_of(self._embed_fn(self.batch.cut(first, count)), count)
        pairs = [
            (tensor, gradient[index])
            for tensor, gradient in zip(tensors, self._gradients, strict=True)
            if gradient is not None and tensor.requires_grad
        ]
        if pairs:
            self._has_graph = True
            torch.autograd.backward(
                [tensor for tensor, _ in pairs], [gradient for _, gradient in pairs]
            )

    def drop_attempt(self) -> None:
        self._gradients = []
        super().drop_attempt()
