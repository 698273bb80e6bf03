"""Policies that skip, stop and change during a run, against the plain loop."""

import copy

import batchfit
import pytest
import torch
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    limited,
    logged,
    make_batch,
    mlp,
    plain_step,
    plain_twin,
    sgd,
    tuner_for,
)
from torch import nn


@pytest.fixture
def policy(tmp_path):
    def write(entries):
        path = tmp_path / "mine.lua"
        path.write_text(f"return {{ {entries} }}")
        return path

    return write


@pytest.mark.parametrize("hook", ["plan", "on_oom", "on_commit"])
def test_a_stop_leaves_the_last_committed_step_and_a_last_evaluation_runs(policy, hook):
    model, batch, saved = mlp(nn.BatchNorm1d(16)), make_batch(8), []
    twin, loss_fn = copy.deepcopy(model), limited(classifier(model), 8)
    path = policy(f"{hook} = function(s) return s.totals.steps >= 2 and 'stop', 'late' end")
    tuner = tuner_for(model, policy=path, on_give_up=lambda error: saved.append(error))
    for _ in range(2):
        tuner.step(loss_fn, batch)
        plain_step(sgd(twin), classifier(twin), batch)
    loss_fn.most = 0
    assert not tuner.has_stopped
    with pytest.raises(batchfit.Stopped, match=r"step 3: stopped, as the policy asks \(late\)"):
        tuner.step(loss_fn, batch)
    assert [type(error) for error in saved] == [batchfit.Stopped] and tuner.has_stopped
    assert as_bits(model) == as_bits(twin)
    for _ in range(2):
        assert torch.equal(tuner.map(model.eval(), batch[0]), twin.eval()(batch[0]))


def test_a_skip_from_plan_runs_nothing_and_keeps_pending_gradients(policy, caplog):
    model, batch = mlp(), make_batch(8)
    twin = plain_twin(model, classifier, batch)
    path = policy("plan = function(s) return s.samples == 5 and 'skip' end")
    tuner = tuner_for(model, policy=path, log="quiet")
    assert tuner.step(pytest.fail, make_batch(5)).skipped
    tuner.backward(classifier(model), batch)
    assert tuner.backward(pytest.fail, make_batch(5)).skipped
    assert tuner.map(pytest.fail, make_batch(5)) is None
    tuner.update()
    assert_same_weights(model, twin)
    assert len(logged(caplog, "skipped a batch of 5")) == 3
    assert not logged(caplog, "memory") and not logged(caplog, "fault")


def test_plan_cannot_skip_an_update_and_can_tell_one(policy, caplog):
    model, batch = mlp(), make_batch(8)
    twin = plain_twin(model, classifier, batch)
    path = policy("plan = function(s) return (s.samples < 2 or s.only_updates) and 'skip' end")
    tuner = tuner_for(model, policy=path)
    tuner.backward(classifier(model), batch)
    assert tuner.update().updated
    assert_same_weights(model, twin)
    assert len(logged(caplog, "whose batches have run")) == 1
    policy("plan = function(s) return s.only_updates and 'stop' end")
    tuner.reload_policy()
    tuner.backward(classifier(model), batch)
    with pytest.raises(batchfit.Stopped):
        tuner.update()


def test_an_evaluation_that_must_finish_recovers_but_does_not_wait(policy):
    model, batch = mlp(), make_batch(8)
    path = policy("on_oom = function() return 'stop' end")
    tuner = tuner_for(model, policy=path, max_wait_seconds=600)
    tuner.finish_evaluations()
    assert len(tuner.map(limited(lambda part: model(part[0]), 4), batch)) == 8
    with pytest.raises(batchfit.Stopped):
        tuner.step(pytest.fail, batch)
    with pytest.raises(batchfit.GaveUp):
        tuner.map(limited(lambda part: model(part[0]), 0), batch)


def test_a_stop_after_a_check_leaves_no_trace_of_it(policy):
    model, batch = mlp(nn.BatchNorm1d(16), nn.Dropout()), make_batch(8)
    path = policy("plan = function(s) return s.exact == false and 'stop' or 4 end")
    tuner, before = tuner_for(model, policy=path), as_bits([model, torch.get_rng_state()])
    with pytest.raises(batchfit.Stopped):
        tuner.step(classifier(model), batch)
    assert as_bits([model, torch.get_rng_state()]) == before
    assert all(p.grad is None for p in model.parameters())


def test_a_changed_file_is_found_after_a_change_of_folder_and_through_a_link(tmp_path, monkeypatch):
    model, batch, link = mlp(), make_batch(8), tmp_path / "current.lua"
    for size in (4, 2):
        (tmp_path / f"{size}.lua").write_text(f"return {{ max_slice = {size} }}")
    link.symlink_to("4.lua")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BATCHFIT_RELOAD_SECONDS", "0")
    tuner = tuner_for(model, policy=link.name)
    monkeypatch.chdir(tmp_path.parent)
    assert tuner.step(classifier(model), batch).slices == (4, 4)
    link.unlink()
    link.symlink_to("2.lua")
    assert tuner.step(classifier(model), batch).slices == (2, 2, 2, 2)


def test_a_reload_reaches_the_options_that_python_acts_on(policy):
    model, batch = mlp(), make_batch(8)
    tuner = tuner_for(model, policy=policy("max_slice = 4, exact = 'off'"))
    assert tuner.step(classifier(model), batch).exact is None
    policy("max_slice = 4")
    tuner.reload_policy()
    assert tuner.step(classifier(model), batch).exact is True
    policy("max_slice = 4, exact = 'off'")
    tuner.reload_policy()
    policy("max_slice = 2, max_slise = 1")
    with pytest.raises(batchfit.PolicyError, match="max_slise"):
        tuner.reload_policy()
    result = tuner.step(classifier(model), batch)
    assert (result.slices, result.exact) == ((4, 4), None)
