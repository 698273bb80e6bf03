"""The step for a loss that compares samples, after Gao et al. 2021, "Scaling Deep Contrastive
Learning Batch Size under Memory Limited Setup"."""

from collections.abc import Callable
from typing import Any

import torch

from .._aliases import separate_gradients
from .._data.embeddings import map_tensors, tensors_of
from .._data.loss import NO_GRAPH, UNNAMED, Shares, unpack
from .._errors import BatchError
from .._exactness.finding import Doubt, Program
from .._exactness.passes import Pass, Work
from .._exactness.state import Merger
from .._rollback.attributes import name_cell
from .._rollback.randomness import Restore
from .batch_norm import aging_by_slice
from .gradients import GradientJob
from .jobs import UNCHANGED
from .slices import spans_of


def _stand_in_loss(embeddings: Any, count: int) -> torch.Tensor:
    """A mean over samples that depends on every value, for checking the embeddings alone."""
    floats = [each for each in tensors_of(embeddings, count) if each.is_floating_point()]
    means = [
        each.to(torch.promote_types(each.dtype, torch.float32)).add(1).sin().mean()
        for each in floats
    ]
    return sum(means, torch.zeros(()))


class CoupledJob(GradientJob):
    """The first slice's turn also embeds every slice without a graph, and differentiates the loss.
    Each turn then runs its own slice again, and sends that gradient back through it."""

    def use(
        self,
        embed_fn: Callable[[Any], Any],
        loss_fn: Callable[[Any, Any], Any],
        for_loss: Callable[[Any], Any] | None,
    ) -> None:
        self.function = self._embed_fn = embed_fn
        self._loss_fn = loss_fn
        self._for_loss = for_loss or (lambda data: data)
        self._counts = self.slicing.machine.counts
        self.slicing.trims = False
        self._has_graph = False
        self._random_states: list[list[Restore]] = []
        # For each tensor of the embeddings, the gradient of each slice's rows.
        self._gradients: list[tuple[torch.Tensor, ...] | None] = []

    def describe(self) -> Program:
        return super().describe()._replace(is_compared_as_given=True)

    def work(self) -> Work[None]:
        if self.index == 0:
            self.begin_gradients()
        self.batch.refuse_edited(shared_only=True)
        yield Pass(
            None, self.first, self.count, self.index, self.slices, lambda *_: None, UNCHANGED
        )
        is_last = self.index == self.slices - 1
        if self.slices > 1:
            self._accumulation.add_slice(is_last)
        if is_last:
            self._merge_state()
            self.result.outputs = self.join_outputs()
            self.end_gradients()

    def _merge_state(self) -> None:
        finding = self.slicing.finding
        if self.slices == 1 or finding is None:
            return
        if (cell := self._merger.merge(finding.rules, finding.tolerance)) is not None:
            reason = f"its slices disagree on {name_cell(cell, self.inventory.models)}"
            raise Doubt(reason, [(0, self._counts()[0]), (self.first, 0)])

    def run_pass(self, current: Pass) -> None:
        if current.is_trial:
            loss = _stand_in_loss(self._embed_fn(current.take_data()), current.count)
            self.backward(current.take({UNNAMED: loss}, None), current)
            return
        first, count, index, slices = self.first, self.count, self.index, self.slices
        if slices == 1:
            embeddings = self._embed_fn(self.batch.cut(first, count))
            tensors_of(embeddings, count)
            objective = self._take_loss(embeddings)
            del embeddings
            self.backward(objective, current)
            return
        if index == 0:
            self._differentiate_loss(current)
        with aging_by_slice(self.inventory.batch_norms, index, slices):
            self._replay(first, count, index)
        self._merger.end_slice()
        if index == slices - 1:
            self._restore_random(slices)
            self._gradients = []
            if not self._has_graph:
                raise BatchError(NO_GRAPH)

    def _take_loss(self, embeddings: Any) -> torch.Tensor | None:
        embeddings, data, samples, share = self.sharing.join(embeddings, self.batch, self._for_loss)
        terms, outputs = unpack(self._loss_fn(embeddings, data))
        self.keep_outputs(outputs, samples, 0, 1)
        return self.loss.add(terms, Shares({}, share), share < 1)

    def _save_random(self) -> None:
        self._random_states.append(self.rollback.save_random())

    def _restore_random(self, index: int) -> None:
        for restore in self._random_states[index]:
            restore()

    def _make_merger(self) -> Merger:
        finding = self.slicing.finding
        cells = finding.merged_cells() if self.is_exact and finding is not None else []
        return Merger(cells, [count / self.batch.samples for count in self._counts()])

    def _embed_all(self) -> tuple[Any, list[list[torch.Tensor]]]:
        """Gives one slice's embeddings, for their structure, and every slice's tensors."""
        counts = self._counts()
        parts = []
        with torch.no_grad():
            merger = self._make_merger()
            for index, span in enumerate(spans_of(counts)):
                self._save_random()
                with aging_by_slice(self.inventory.batch_norms, index, len(counts)):
                    embeddings = self._embed_fn(self.batch.cut(*span))
                merger.end_slice()
                # A view, such as one token's row, would keep the whole activation alive.
                embeddings = map_tensors(embeddings, torch.clone)
                parts.append(tensors_of(embeddings, span[1]))
        # Autocast would reuse the weights that it has just cast without a graph.
        torch.clear_autocast_cache()
        self.batch.refuse_edited()
        self.rollback.restore_all_but_random()
        return embeddings, parts

    def _differentiate_loss(self, current: Pass) -> None:
        self._random_states = []
        like, parts = self._embed_all()
        columns = list(zip(*parts, strict=True))
        joined = [
            torch.cat(column).requires_grad_(column[0].is_floating_point()) for column in columns
        ]
        del parts, columns
        remaining = iter(joined)
        # A leaf could not be edited in place, as the embeddings of a whole batch can.
        self.backward(
            self._take_loss(map_tensors(like, lambda _: next(remaining).clone())), current
        )
        self._has_graph = any(p.grad is not None for p in self.inventory.parameters)
        self.batch.refuse_edited()
        self._save_random()
        self._merger = self._make_merger()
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
            separate_gradients(self._leaves)

    def drop_attempt(self) -> None:
        self._gradients = []
        super().drop_attempt()
