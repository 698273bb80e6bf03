"""A step that is driven from outside keeps every promise of `step`, however it is misused."""

import copy
from contextlib import suppress
from functools import partial

import batchfit
import pytest
import torch
import torch.nn.functional as F
from ddp_support import assert_identical, pair, share_out
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    limited,
    logged,
    make_batch,
    mlp,
    out_of_memory,
    plain_step,
    plain_twin,
    random_bits,
    seed_all,
    sgd,
    tuner_for,
)
from torch import nn


def drive(tuner, loss_fn, batch, **keywords):
    attempts = tuner.attempts(batch, **keywords)
    for part in attempts:
        with part:
            part.backward(loss_fn(part.batch))
    return attempts.result


def noisy_model():
    return mlp(nn.BatchNorm1d(16), nn.Dropout(0.3))


@pytest.mark.parametrize("most", [20, 7, 1])
def test_the_loop_makes_the_plain_update(most):
    model, batch = mlp(), make_batch(20)
    twin, logits = plain_twin(model, classifier, batch), model(batch[0]).detach()
    loss_fn = limited(lambda rows: (classifier(model)(rows), model(rows[0])), most)
    result = drive(tuner_for(model), loss_fn, batch)
    assert_same_weights(model, twin)
    assert result.updated and sum(result.slices) == 20 and max(result.slices) <= most
    torch.testing.assert_close(result.outputs, logits)
    torch.testing.assert_close(result.loss, F.cross_entropy(logits, batch[1]))


def test_parts_say_where_they_are():
    model, batch, seen = mlp(), make_batch(10), []
    for part in tuner_for(model, max_slice=4).attempts(batch):
        with part:
            assert torch.equal(part.batch[0], batch[0][part.first : part.first + part.count])
            part.backward(classifier(model)(part.batch))
        seen += [] if part.is_trial else [(part.first, part.count, part.index, part.slices)]
    assert seen == [(0, 4, 0, 3), (4, 3, 1, 3), (7, 3, 2, 3)]


def test_a_framework_runs_backward_itself():
    model, batch = mlp(), make_batch(12)
    batch[1][:5] = -100
    twin, expected = plain_twin(model, classifier, batch), classifier(model)(batch).detach()
    loss_fn = limited(classifier(model), 4)
    attempts = tuner_for(model).attempts(batch)
    for part in attempts:
        with part:
            if (objective := part.weigh(loss_fn(part.batch))) is not None:
                objective.backward()
    assert_same_weights(model, twin)
    torch.testing.assert_close(attempts.result.loss, expected)


def test_a_slice_without_a_loss_does_not_hide_a_loss_without_a_graph():
    model = mlp()
    with pytest.raises(batchfit.BatchError, match="no graph"):
        for part in tuner_for(model, max_slice=2, exact="off").attempts(make_batch(4)):
            with part:
                if part.index == 0:
                    part.report()
                else:
                    part.backward(classifier(model)(part.batch).detach())


def test_it_accumulates_without_updating():
    model, batches = mlp(), [make_batch(9), make_batch(9)]
    twin = plain_twin(model, lambda m: lambda all: sum(map(classifier(m), all)), batches)
    tuner = tuner_for(model)
    for batch, most in zip(batches, (9, 2), strict=True):
        assert not drive(tuner, limited(classifier(model), most), batch, mode="backward").updated
    with pytest.raises(batchfit.Error, match="pending"):
        tuner.attempts(batches[0])
    tuner.update()
    assert_same_weights(model, twin)


def test_it_evaluates_and_keeps_the_slices_that_ran():
    model, batch, firsts = mlp(), make_batch(12), []
    batch[1][:5] = -100
    attempts = tuner_for(model, max_slice=4).attempts(batch, mode="map")
    for part in attempts:
        with part:
            firsts += [] if part.is_trial else [part.first]
            logits = model(part.batch[0])
            assert not logits.requires_grad
            part.report(F.cross_entropy(logits, part.batch[1]), logits)
            if part.first == 8 and part.count > 2:
                raise out_of_memory()
        assert torch.is_grad_enabled()
    assert firsts == [0, 4, 8, 8, 10] and attempts.result.slices == (4, 4, 2, 2)
    torch.testing.assert_close(attempts.result.outputs, model(batch[0]))
    torch.testing.assert_close(attempts.result.loss, classifier(model)(batch))


def test_each_allocation_fails_in_turn_and_leaves_no_trace(memory):
    start, batch = noisy_model(), make_batch(8)

    def run(call, nth, most):
        model = copy.deepcopy(start)
        tuner = tuner_for(model, max_slice=most)
        seed_all()
        refusals = memory.refusals
        with memory.failing(nth):
            result = call(tuner, classifier(model), batch)
        return max(result.slices), [as_bits(model), random_bits()], memory.refusals > refusals

    clean = {most: run(batchfit.Tuner.step, 1 << 40, most)[1] for most in (2, 4)}
    for nth in range(1, 1000):
        most, bits, has_failed = run(drive, nth, 4)
        assert bits == clean[most], nth
        if not has_failed:
            break
    assert 40 < nth < 999


def test_the_loops_variables_do_not_hold_a_failed_graph(memory):
    body = nn.Sequential(*[nn.Tanh() if i % 2 else nn.Linear(32, 32) for i in range(40)])
    rows, older = torch.randn(2048, 32), torch.ones(3, requires_grad=True)
    unrelated, held = older.exp().sum(), []
    before = memory.live_bytes
    for part in tuner_for(body).attempts(rows):
        held.append(memory.live_bytes - before)
        with part:
            outputs = {"hidden": body(part.batch)}
            if part.slices == 1:
                raise out_of_memory()
            part.backward(outputs["hidden"].mean())
    assert held[1] < 1.1 * rows.nbytes
    unrelated.backward()
    torch.testing.assert_close(older.grad, older.detach().exp())


def run_part(part, loss_fn):
    with part:
        part.backward(loss_fn(part.batch))


def breaks_at(index, attempts, loss_fn):
    for part in attempts():
        run_part(part, loss_fn)
        if part.index == index:
            break


def returns_from_the_block(attempts, loss_fn):
    for part in attempts():
        with part:
            return part.backward(loss_fn(part.batch))
    return None


def never_starts(attempts, loss_fn):
    attempts()


def raises_in_the_block(attempts, loss_fn):
    for part in attempts():
        with part:
            part.backward(loss_fn(part.batch))
            raise ValueError("bad label")


def raises_in_the_loop(attempts, loss_fn):
    for part in attempts():
        run_part(part, loss_fn)
        raise ValueError("bad label")


def swallows_an_error(attempts, loss_fn):
    for part in attempts():
        with suppress(ValueError), part:
            part.backward(loss_fn(part.batch))
            raise ValueError("bad label")


def skips_a_part(attempts, loss_fn):
    for part in attempts():
        if part.index == 0:
            run_part(part, loss_fn)


def enters_twice(attempts, loss_fn):
    for part in attempts():
        run_part(part, loss_fn)
        run_part(part, loss_fn)


def forgets_backward(attempts, loss_fn):
    for part in attempts():
        with part:
            loss_fn(part.batch).backward()


def differentiates_twice(attempts, loss_fn):
    for part in attempts():
        with part, suppress(batchfit.Error):
            part.backward(loss_fn(part.batch))
            part.backward(loss_fn(part.batch))


def forgets_the_block(attempts, loss_fn):
    for part in attempts():
        part.backward(loss_fn(part.batch))


MISUSES = {
    "break": (partial(breaks_at, 0), None),
    "break at the end": (partial(breaks_at, 1), None),
    "return": (returns_from_the_block, None),
    "never started": (never_starts, None),
    "error in the block": (raises_in_the_block, "bad label"),
    "error in the loop": (raises_in_the_loop, "bad label"),
    "swallowed error": (swallows_an_error, "has been rolled back"),
    "never entered": (skips_a_part, "not entered"),
    "entered twice": (enters_twice, "only once"),
    "no backward": (forgets_backward, "without part.backward"),
    "two backwards": (differentiates_twice, "one backward"),
    "no block": (forgets_the_block, "inside `with part:`"),
}


def commit_misuse(name, attempts, loss_fn):
    misuse, words = MISUSES[name]
    if words is None:
        return misuse(attempts, loss_fn)
    with pytest.raises((batchfit.Error, ValueError), match=words):
        misuse(attempts, loss_fn)
    return None


@pytest.mark.parametrize("mode", ["step", "backward"])
@pytest.mark.parametrize("name", MISUSES)
def test_misuse_rolls_back_at_once(name, mode, caplog):
    model, batch = noisy_model(), make_batch(8)
    tuner = tuner_for(model, max_slice=4)
    if mode == "backward":
        tuner.backward(classifier(model), batch)

    def state():
        return as_bits([model, [p.grad for p in model.parameters()]]), random_bits()

    before = state()
    commit_misuse(name, partial(tuner.attempts, batch, mode=mode), classifier(model))
    assert state() == before
    assert MISUSES[name][1] or logged(caplog, "left before its end")
    assert drive(tuner, classifier(model), batch, mode=mode).slices == (4, 4)


def test_the_next_call_rolls_back_a_loop_that_is_still_held():
    model, batch = mlp(), make_batch(8)
    twin, tuner = plain_twin(model, classifier, batch), tuner_for(model, max_slice=4)
    attempts = tuner.attempts(batch, mode="backward")
    parts = iter(attempts)
    run_part(next(parts), classifier(model))
    stale = next(parts)
    tuner.backward(classifier(model), batch)
    for use in (partial(run_part, stale, classifier(model)), partial(next, parts)):
        with pytest.raises(batchfit.Error, match="has been rolled back"):
            use()
    with pytest.raises(batchfit.Error, match="only once"):
        list(attempts)
    with pytest.raises(batchfit.Error, match="no result"):
        _ = attempts.result
    tuner.update()
    assert_same_weights(model, twin)


def test_a_fault_in_backward_counts_even_if_the_block_swallows_it():
    model, batch = mlp(), make_batch(8)
    twin, faults = plain_twin(model, classifier, batch), [out_of_memory()]

    def fail_once(_):
        if faults:
            raise faults.pop()

    model[0].weight.register_hook(fail_once)
    for part in tuner_for(model).attempts(batch):
        with part, suppress(RuntimeError):
            part.backward(classifier(model)(part.batch))
    assert not faults
    assert_same_weights(model, twin)


def test_it_gives_up_skips_and_refuses_as_step_does():
    model, batch = mlp(), make_batch(4)
    before, nothing_fits = as_bits(model), limited(classifier(model), 0)
    with pytest.raises(batchfit.GaveUp):
        drive(tuner_for(model), nothing_fits, batch)
    assert drive(tuner_for(model, on_exhausted="skip"), nothing_fits, batch).skipped
    tuner = batchfit.Tuner(model, sgd(model))
    with pytest.raises(batchfit.OptionError, match="mode must be"):
        tuner.attempts(batch, mode="train")
    with pytest.raises(batchfit.Error, match="computes no gradients"):
        drive(tuner, classifier(model), batch, mode="map")
    with pytest.raises(batchfit.Error, match="middle of a step"):
        drive(tuner, lambda rows: tuner.map(model, rows[0]), batch)
    assert as_bits(model) == before


def on_ranks(rank, memory):
    model, tuner, plain, optimizer = pair(mlp(), max_slice=48)
    batch, joined = share_out(rank)
    for name in MISUSES:
        if rank == 1:
            commit_misuse(name, partial(tuner.attempts, batch), classifier(model))
        else:
            with pytest.raises(batchfit.Error, match="rank 1"):
                drive(tuner, classifier(model), batch)
    drive(tuner, limited(classifier(model), 10 if rank else 48), batch)
    plain_step(optimizer, classifier(plain), joined)
    drive(tuner, classifier(model), [column[: 64 * (rank == 0)] for column in batch])
    plain_step(optimizer, classifier(plain), [column[:64] for column in joined])
    assert_same_weights(model.module, plain)
    return as_bits(model)


def test_ranks_agree_and_no_misuse_on_one_hangs_another(run_ranks):
    assert_identical(run_ranks(2, on_ranks))
