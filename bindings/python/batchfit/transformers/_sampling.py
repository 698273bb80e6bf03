"""Generating in slices, with the random numbers that the whole batch would have drawn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..integration import SavedRandomness, replacing


class WholeDraws:
    """Each slice starts from the same state, draws for all samples, and keeps its own rows."""

    def __init__(self, samples: int, device: torch.device) -> None:
        self._samples, self._devices = samples, [device]
        self._start, self._end = SavedRandomness(), SavedRandomness()
        self._start.save(self._devices)
        self._most_draws = 0

    def run(self, rows: Tensor, generate: Callable[[], Any]) -> Any:
        """`rows` are the slice's places in the batch."""
        stock, draws = torch.multinomial, 0

        def multinomial(input: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
            nonlocal draws
            draws += 1
            if input.shape[:-1] != rows.shape or len(rows) == self._samples:
                return stock(input, *arguments, **keywords)
            whole = input.new_ones(self._samples, input.size(1))
            whole[rows] = input
            return stock(whole, *arguments, **keywords)[rows]

        self._start.restore()
        with replacing(torch, multinomial=multinomial):
            generated = generate()
        # The whole batch would have gone on for as long as its longest slice.
        if draws >= self._most_draws:
            self._most_draws = draws
            self._end.save(self._devices)
        return generated

    def finish(self) -> None:
        self._end.restore()
