"""TRL, PEFT and sentence-transformers, protected, against their stock runs with enough memory."""

from functools import partial

import batchfit
import pytest
from batchfit.transformers import protect
from fine_tuning_support import TRAINERS, dpo, sft
from support import logged
from transformers_support import assert_same, fail_once, outcome, trained

EXACT = {"exact": "require", "max_wait_seconds": 0}
TOLERANCE = 2e-4


def assert_recovered(ours, expected):
    assert_same(outcome(ours), expected, TOLERANCE)
    assert any(job["faults"] for job in ours.tuner.state_dict()["jobs"].values())


@pytest.mark.parametrize("name", TRAINERS)
@pytest.mark.slow
def test_a_trainer_gives_its_stock_run_under_a_cap_and_after_one_fault(tmp_path, memory, name):
    make = partial(TRAINERS[name], tmp_path)
    room = 0.7 * memory.need((stock := make()).train)
    with pytest.raises(RuntimeError) as death:
        trained(make(), memory.room(room))
    assert batchfit.classify(death.value) == "out_of_memory"
    del death
    assert_recovered(trained(protect(make(), **EXACT), memory.room(room)), outcome(stock))

    ours = protect(make(), **EXACT)
    layers = [
        each for name, each in ours.model.named_modules() if name.endswith(("o_proj", "dense"))
    ]
    fail_once(layers[-1], 2)
    assert_recovered(trained(ours), outcome(stock))


def test_a_share_that_counts_tokens_twice_is_noticed(tmp_path, caplog):
    """SFT divides by the whole update's tokens already."""
    ours = protect(sft(tmp_path), max_slice=3, **EXACT)
    ours.slice_share = lambda part, whole: (
        (part["labels"] >= 0).sum() / (whole["labels"] >= 0).sum()
    )
    assert_same(outcome(trained(ours)), outcome(trained(sft(tmp_path))), TOLERANCE)
    assert logged(caplog, "weights that were given are wrong")


def capped_and_resumed(memory, folder, kind, is_capped):
    settings = {"num_train_epochs": 2, "save_strategy": "epoch", "eval_strategy": "epoch"}
    settings["per_device_eval_batch_size"] = 4
    make = partial(kind, **settings, per_device_train_batch_size=4, gradient_accumulation_steps=2)
    room = 0.7 * memory.need((stock := make(folder / "stock")).train)
    ours = trained(
        protect(make(folder / "ours"), **EXACT), memory.room(room) if is_capped else None
    )
    assert_same(outcome(ours), outcome(stock), TOLERANCE)
    assert ("batchfit/slices" in ours.state.log_history[0]) == is_capped
    step = f"checkpoint-{stock.state.global_step // 2}"
    stock = trained(make(folder / "stock"), resume=str(folder / "stock" / step))
    ours = protect(make(folder / "ours"), max_slice=3 if is_capped else 4, **EXACT)
    trained(ours, resume=str(folder / "ours" / step))
    assert_same(outcome(ours), outcome(stock), TOLERANCE)
    return outcome(ours)["weights"]


def on_each_rank(rank, memory, folder):
    kinds = {"sft": partial(sft, columns=("prompt", "completion")), "dpo": dpo}
    kinds["flat"] = partial(sft, padding_free=True, max_length=None)
    return [capped_and_resumed(memory, folder / n, kind, rank == 1) for n, kind in kinds.items()]


@pytest.mark.slow
def test_sft_and_dpo_give_their_stock_runs_on_two_ranks_and_after_resuming(run_ranks, tmp_path):
    assert_same(*run_ranks(2, on_each_rank, tmp_path), tolerance=0)
