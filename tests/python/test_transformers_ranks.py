"""Two real processes, against the stock Trainer on the same two. Starting them is slow, so one
launch runs every case."""

from contextlib import nullcontext
from functools import partial

import batchfit
import pytest
import torch
import torch.distributed as dist
from batchfit._parallel import buckets
from support import examples, out_of_memory
from transformers_support import (
    ARGUMENTS,
    Starve,
    assert_same,
    bert,
    build,
    fail_once,
    forward_sizes,
    llama,
    outcome,
    texts,
    trained,
    transformers,
)

LOSSES = {
    "tokens of all ranks": {},
    "tokens of each rank": {"average_tokens_across_devices": False},
    "means of micro-batches": {"make_model": partial(bert, "MaskedLM")},
}


def one_rank_is_capped(rank, memory, folder, settings):
    make = partial(build, folder, eval_strategy="epoch", **settings)
    stock, ours = make(), make(batchfit={})
    room, sizes = 0.6 * memory.need(stock.train), forward_sizes(ours.model)
    trained(ours, memory.room(room) if rank == 1 else nullcontext())
    assert_same(outcome(ours), outcome(stock))
    assert (min(sizes) < 8) == (rank == 1)
    assert type(stock.model_wrapped).__name__ == "DistributedDataParallel"
    return outcome(ours)["weights"]


class FailInUpdate(transformers.TrainerCallback):
    """Fails an allocation in the midst of the first update."""

    def __init__(self, memory):
        self.memory, self.is_armed = memory, True

    def on_pre_optimizer_step(self, *_, **__):
        if self.is_armed:
            self.memory.fails_at, self.is_armed = self.memory.allocations + 120, False


def one_ranks_first_update_fails(rank, memory, folder):
    buckets.MAX_BUCKET_BYTES = 8192  # So that later steps sum during backward.
    callbacks, before = [FailInUpdate(memory)] if rank == 1 else [], memory.refusals
    ours = trained(build(folder, batchfit={}, trainer={"callbacks": callbacks}))
    assert memory.refusals - before == rank
    assert ours.tuner.state_dict()["jobs"]["train"]["attempts"] > ours.state.global_step
    assert_same(outcome(ours), outcome(trained(build(folder))))
    return outcome(ours)["weights"]


def one_rank_gives_up(rank, folder):
    model = partial(llama, attention_dropout=0.2)
    make = partial(build, make_model=model, save_strategy="steps")
    stock = trained(make(folder / "stock"))
    ours = make(folder / "ours", batchfit={})
    Starve(ours, [1] if rank == 1 else [])
    with pytest.raises(batchfit.GaveUp):
        ours.train()
    dist.barrier()
    resumed = trained(make(folder / "ours", batchfit={}), resume=True)
    assert_same(outcome(resumed)["weights"], outcome(stock)["weights"])
    assert resumed.tuner.state_dict()["jobs"]["train"]["faults"] >= rank
    return outcome(resumed)["weights"]


def one_rank_stops(rank, folder):
    policy, index = folder / f"{rank}.lua", 1 if rank == 1 else 99
    policy.write_text(
        f"return {{ on_commit = function(s) return s.index == {index} and 'stop' end }}"
    )
    make = partial(build, folder / "stopped", save_strategy="steps")
    assert make(batchfit={"policy": policy}).train().global_step == 1
    dist.barrier()
    resumed = trained(make(batchfit={}), resume=True)
    assert_same(outcome(resumed)["weights"], outcome(trained(build(folder)))["weights"])


def one_rank_gives_up_on_an_evaluation(rank, folder):
    ours = build(folder, batchfit={})
    Starve(ours, [0] if rank == 1 else [])
    with pytest.raises(batchfit.GaveUp, match="gave up on a batch"):
        ours.evaluate()


class Gathering(transformers.Trainer):
    """It logs figures of all ranks, and may divide its loss by one."""

    divides = False

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        ranks, mask = self.accelerator, inputs["attention_mask"]
        lengths = ranks.gather_for_metrics({"lengths": mask.sum(1)})["lengths"]
        figures = {
            "samples": ranks.reduce(torch.tensor(len(mask))),
            "longest": ranks.gather(mask.sum(1).max()).sum(),
            "median": lengths.median(),
            "logit": ranks.reduce(outputs.logits.detach().mean(), "mean"),
        }
        self.lengths = [*getattr(self, "lengths", []), *lengths.tolist()]
        self.log({name: value.item() for name, value in figures.items()})
        loss = loss * 20 / lengths.sum().item() ** 0.5 if self.divides else loss
        return (loss, outputs) if return_outputs else loss


def a_loss_gathers(rank, folder, divides):
    make = partial(build, folder, base=Gathering, eval_strategy="epoch", num_train_epochs=1)
    stock, ours = make(), make(batchfit={"exact": "require"})
    stock.divides = ours.divides = divides
    sizes = forward_sizes(ours.model)
    if rank == 1:
        fail_once(ours.model, 2)
        ours.model.register_forward_hook(lambda *_: None if divides or sizes[-1] <= 5 else fail())
    assert_same(outcome(trained(ours)), outcome(trained(stock)))
    assert ours.lengths == stock.lengths, (ours.lengths, stock.lengths)
    assert (min(sizes) < 6) == (rank == 1)


def fail():
    raise out_of_memory()


def run_the_manual(folder):
    arguments = transformers.TrainingArguments(str(folder), **ARGUMENTS)
    model = bert("MaskedLM")
    names = {"model": model, "args": arguments, "data": texts(), "transformers": transformers}
    for code in examples("docs/transformers.md")[:-1]:
        exec(code, names)
    own = names["PerAnswer"](model, arguments, batchfit={"max_slice": 3})
    assert_same(own.evaluate(texts())["eval_loss"], names["metrics"]["eval_loss"])


def every_case(rank, memory, folder):
    weights = [one_rank_is_capped(rank, memory, folder, settings) for settings in LOSSES.values()]
    weights += [one_ranks_first_update_fails(rank, memory, folder), one_rank_gives_up(rank, folder)]
    for divides in (False, True):
        a_loss_gathers(rank, folder, divides)
    one_rank_gives_up_on_an_evaluation(rank, folder)
    one_rank_stops(rank, folder)
    run_the_manual(folder)
    return weights


@pytest.mark.slow
def test_two_ranks_match_the_stock_trainer_and_each_other(run_ranks, tmp_path):
    first, second = run_ranks(2, every_case, tmp_path)
    assert_same(first, second, tolerance=0)


def test_the_manuals_examples_run_in_one_process(tmp_path):
    run_the_manual(tmp_path)
