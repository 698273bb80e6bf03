"""The step for a loss that compares samples, after Gao et al. 2021, "Scaling Deep Contrastive
Learning Batch Size under Memory Limited Setup"."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any

import torch

from .._data.embeddings import map_tensors, tensors_of
from .._data.loss import NO_GRAPH, unpack
from .._errors import BatchError
from .._rollback.randomness import Restore
from .gradients import GradientJob
from .jobs import UNCHANGED


class CoupledJob(GradientJob):
    """The first slice's turn also embeds every slice without a graph, and differentiates the loss.
    Each turn then runs its own slice again, and sends that gradient back through it."""

    def use(
        self,
        embed_fn: Callable[[Any], Any],
        loss_fn: Callable[[Any, Any], Any],
        for_loss: Callable[[Any], Any] | None,
        counts: Callable[[], tuple[int, ...]],
    ) -> None:
        """`counts` gives those of all slices of the running attempt."""
        self._embed_fn = embed_fn
        self._loss_fn = loss_fn
        self._for_loss = for_loss or (lambda data: data)
        self._counts = counts
        self._has_graph = False
        self._random_states: list[list[Restore]] = []
        # For each tensor of the embeddings, the gradient of each slice's rows.
        self._gradients: list[tuple[torch.Tensor, ...] | None] = []

    def open_slice(self) -> None:
        self.begin_gradients()

    def around_slice(self) -> AbstractContextManager[object]:
        """The first turn runs every slice, so BatchNorm ages inside it."""
        return UNCHANGED

    def run_slice(self) -> None:
        first, count, index, slices = self.first, self.count, self.index, self.slices
        if slices == 1:
            embeddings = self._embed_fn(self.batch.cut(first, count))
            tensors_of(embeddings, count)
            objective = self._take_loss(embeddings)
            del embeddings
            self.backward(objective)
            return
        if index == 0:
            self._differentiate_loss()
        with self.aging.by_slice(self.inventory.batch_norms, index, slices):
            self._replay(first, count, index)
        if index == slices - 1:
            self._restore_random(slices)
            self._gradients = []
            if not self._has_graph:
                raise BatchError(NO_GRAPH)

    def _take_loss(self, embeddings: Any) -> torch.Tensor | None:
        embeddings, data, samples, share = self.sharing.join(embeddings, self.batch, self._for_loss)
        terms, outputs = unpack(self._loss_fn(embeddings, data))
        self.keep_outputs(outputs, samples, 0, 1)
        return self.loss.add(terms, {}, share)

    def _save_random(self) -> None:
        self._random_states.append(self.rollback.save_random())

    def _restore_random(self, index: int) -> None:
        for restore in self._random_states[index]:
            restore()

    def _embed_all(self) -> tuple[Any, list[list[torch.Tensor]]]:
        """Gives one slice's embeddings, for their structure, and every slice's tensors."""
        counts = self._counts()
        parts = []
        with torch.no_grad():
            for index, (end, count) in enumerate(zip(accumulate(counts), counts, strict=True)):
                self._save_random()
                with self.aging.by_slice(self.inventory.batch_norms, index, len(counts)):
                    embeddings = self._embed_fn(self.batch.cut(end - count, count))
                # A view, such as one token's row, would keep the whole activation alive.
                embeddings = map_tensors(embeddings, torch.clone)
                parts.append(tensors_of(embeddings, count))
        # Autocast would reuse the weights that it has just cast without a graph.
        torch.clear_autocast_cache()
        self.batch.refuse_edited()
        self.rollback.restore_all_but_random()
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
        self.backward(self._take_loss(map_tensors(like, lambda _: next(remaining).clone())))
        self._has_graph = any(p.grad is not None for p in self.inventory.parameters)
        self.batch.refuse_edited()
        self._save_random()
        counts = self._counts()
        self._gradients = [
            None if each.grad is None else each.grad.split(counts) for each in joined
        ]

    def _replay(self, first: int, count: int, index: int) -> None:
        self._restore_random(index)
        tensors = tensors_of(self._embed_fn(self.batch.cut(first, count)), count)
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
