"""The manual's accelerate loop, against a plain loop."""

import os

import batchfit
import pytest
import torch
from accelerate import Accelerator
from support import examples
from transformers_support import assert_same, forward_sizes, llama, texts

RANK_BATCH = 12


def make_run(batch_size):
    torch.manual_seed(0)
    model = llama().double()
    optimizer = torch.optim.Adam(model.parameters(), 0.02, eps=1e-3)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    loader = torch.utils.data.DataLoader(texts(48), batch_size)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}


def plain_loop(model, optimizer, scheduler, loader):
    for batch in loader:
        columns = (column.split(RANK_BATCH) for column in batch.values())
        ranks = [dict(zip(batch, own, strict=True)) for own in zip(*columns, strict=True)]
        loss = sum(model(**own).loss for own in ranks) / len(ranks)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model.state_dict(), float(loss.detach())


def recipe(rank, memory):
    os.environ["ACCELERATE_USE_CPU"] = "true"
    names, doomed, free = (make_run(RANK_BATCH) for _ in range(3))
    model, sizes = names["model"], forward_sizes(names["model"])
    room = 0.6 * memory.need(lambda: plain_loop(**free)) if rank == 0 else 2**40
    with memory.room(room):
        exec(examples("docs/transformers.md")[-1], names)
        if rank == 0:
            with pytest.raises(RuntimeError, match="allocate"):
                plain_loop(**doomed)
    return (model.state_dict(), float(names["result"].loss)), min(sizes)


def test_the_recipe_survives_a_cap_that_kills_the_plain_loop(memory, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert_same(recipe(0, memory)[0], plain_loop(**make_run(RANK_BATCH)))


def test_the_recipe_on_two_ranks_takes_the_mean_of_their_losses(run_ranks):
    (first, smallest), (second, whole) = run_ranks(2, recipe)
    assert_same(first, second, tolerance=0)
    assert_same(first, plain_loop(**make_run(2 * RANK_BATCH)))
    assert smallest < whole == RANK_BATCH


def test_a_leftover_accumulate_is_refused_in_the_first_step():
    run, accelerator = make_run(RANK_BATCH), Accelerator(cpu=True, gradient_accumulation_steps=2)
    model, optimizer = accelerator.prepare(run["model"], run["optimizer"])
    with accelerator.accumulate(model), pytest.raises(batchfit.Error, match="accumulate"):
        batchfit.Tuner(model, optimizer).step(lambda b: model(**b).loss, next(iter(run["loader"])))
    accelerator.state._reset_state(reset_partial_state=True)
    accelerator.gradient_state._reset_state()
