"""Trainers that make their own inputs, as GRPO's generates completions for a list of prompts.

That happens in `_prepare_inputs`, goes by counters of the trainer's, and must happen once. So
such a trainer's own step runs first, up to its loss. What it has made is the micro-batch."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
import transformers

from .. import GaveUp, Tuner
from ..integration import Cutter, replacing
from ._micro_batch import MicroBatch
from ._sampling import WholeDraws


def makes_its_inputs(trainer: Any, inputs: Any) -> bool:
    is_own = type(trainer)._prepare_inputs is not transformers.Trainer._prepare_inputs
    return is_own and isinstance(inputs, list)


def _generating_in_slices(trainer: Any, tuner: Tuner) -> AbstractContextManager[None]:
    model = trainer.accelerator.unwrap_model(trainer.model_wrapped)
    stock = getattr(model, "generate", None)

    def generate(*arguments: Any, **keywords: Any) -> Any:
        assert stock is not None
        config = keywords.get("generation_config") or model.generation_config
        batch = MicroBatch({name: v for name, v in keywords.items() if torch.is_tensor(v)})
        if arguments or config.return_dict_in_generate or (config.num_return_sequences or 1) > 1:
            return stock(*arguments, **keywords)
        samples = Cutter(batch.marked).samples
        draws = WholeDraws(samples, trainer.args.device)
        generated = tuner.map(
            lambda part: draws.run(
                part[1], partial(stock, **{**keywords, **batch.unmark(part[0])})
            ),
            (batch.marked, torch.arange(samples)),
            name="generate",
            output_device=None,
            pad_value=config.pad_token_id,
        )
        if generated is None:
            raise GaveUp("the policy skipped a batch, but every prompt needs its completion")
        draws.finish()
        return generated

    return replacing(model, **({} if stock is None else {"generate": generate}))


def make_inputs(trainer: Any, tuner: Tuner, step: Callable[[], object]) -> Any:
    """Gives what `step` hands to `compute_loss`."""
    made = []

    def compute_loss(_model: Any, inputs: Any, *_: Any, **__: Any) -> torch.Tensor:
        made.append(inputs)
        return torch.zeros((), device=trainer.args.device)

    with (
        replacing(trainer, compute_loss=compute_loss),
        replacing(trainer.accelerator, backward=lambda *_, **__: None),
        _generating_in_slices(trainer, tuner),
    ):
        step()
    (inputs,) = made
    return inputs


def taking_inputs_as_they_are(trainer: Any) -> AbstractContextManager[None]:
    return replacing(trainer, _prepare_inputs=lambda inputs: inputs)
