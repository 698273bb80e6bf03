"""Steps that slicing cannot save, under a real cap, with remedies that the machine chooses."""

import copy
import json
import logging
import resource
import subprocess
import sys
import time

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
    sgd,
    tuner_for,
)
from torch import nn


@pytest.fixture(autouse=True)
def _no_wait(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waited"))


def small_llama():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=8,
        num_attention_heads=2,
        max_position_embeddings=512,
    )
    return transformers.LlamaForCausalLM(config).double()


def tokens(*lengths):
    return batchfit.PerSample([torch.randint(64, (1, length)) for length in lengths])


def llama_loss(model):
    def loss_fn(samples):
        return sum(model(input_ids=each, labels=each).loss for each in samples) / len(samples)

    return loss_fn


def test_a_llama_gets_through_one_long_sample_and_drops_the_remedy(memory, tmp_path):
    model = small_llama()
    plain = copy.deepcopy(model)
    batches = [tokens(16, 16, 24 * 16 if step == 3 else 16, 16) for step in range(6)]
    optimizer = sgd(plain)
    need = memory.need(lambda: [plain_step(optimizer, llama_loss(plain), b.items) for b in batches])
    tuner = batchfit.Tuner(model, sgd(model), journal=tmp_path / "run.jsonl")
    with memory.room(0.3 * need):
        results = [tuner.step(llama_loss(model), batch) for batch in batches]
    assert [result.remedies for result in results] == [(), (), (), ("recompute",), (), ()]
    assert results[-1].slices == (4,)
    # The model takes its loss in float32.
    assert_same_weights(model, plain, 1e-7)
    replay = [sys.executable, "-m", "batchfit", "replay", tmp_path / "run.jsonl"]
    assert subprocess.run(replay, capture_output=True).returncode == 0


def wide_adamw(**settings):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(128, 128), nn.Tanh()) for _ in range(32)))
    return model, torch.optim.AdamW(model.parameters(), **settings)


def squared(model):
    return lambda rows: model(rows).square().mean()


@pytest.mark.parametrize("foreach", [None, True])
def test_adamw_trains_in_little_more_than_half_of_its_peak(memory, foreach):
    batches = [torch.randn(4, 128) for _ in range(24)]

    def run_plain():
        model, optimizer = wide_adamw(foreach=foreach)
        for batch in batches:
            plain_step(optimizer, squared(model), batch)
        expected.append(as_bits([model, optimizer]))

    expected = []
    peak = memory.need(run_plain)
    with memory.room(0.55 * peak):
        model, optimizer = wide_adamw(foreach=foreach)
        tuner = batchfit.Tuner(model, optimizer)
        results = [tuner.step(squared(model), batch) for batch in batches]
    assert all("offload_optimizer" in result.remedies for result in results)
    assert {result.slices for result in results} == {(4,)}
    assert sum(result.attempts for result in results[8:]) <= 16 + 2
    assert as_bits([model, optimizer]) == expected[0]


def test_a_remedy_for_the_update_is_in_the_log_the_journal_and_the_result(memory, caplog, tmp_path):
    caplog.set_level(logging.INFO, "batchfit")
    model, optimizer = wide_adamw(foreach=True)
    tuner = batchfit.Tuner(model, optimizer, journal=tmp_path / "run.jsonl")
    batch, weight_bytes = torch.randn(4, 128), sum(p.nbytes for p in model.parameters())
    tuner.step(squared(model), batch)
    with memory.room(1.3 * weight_bytes):
        assert tuner.step(squared(model), batch).remedies == ("single_tensor_update",)
    assert logged(caplog, "step 2: ran as 1 x 4 with single_tensor_update")
    lines = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines())
    ends = [line.get("remedies") for line in lines if line["event"] == "end"]
    assert ends == [None, {"single_tensor_update": 1}]
    assert [tuner.step(squared(model), batch).remedies for _ in range(17)][-1] == ()


def deep_mlp():
    blocks = [nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 8)) for _ in range(12)]
    return nn.Sequential(*blocks).double()


def recording(length):
    return torch.randn(2, length, 8, dtype=torch.float64)


def test_a_resumed_run_starts_with_the_remedy_that_fit(memory):
    model, batch = deep_mlp(), recording(500)
    first, resumed = tuner_for(model), tuner_for(model)
    with memory.room(2_000_000):
        for _ in range(8):
            first.step(squared(model), batch)
        state = json.loads(json.dumps(first.state_dict()))
        resumed.load_state_dict(state)
        assert resumed.state_dict() == state
        results = [tuner.step(squared(model), batch) for tuner in (first, resumed)]
    assert state["version"] == 2
    assert results[0].attempts == results[1].attempts <= 2
    assert results[0].remedies == results[1].remedies == ("recompute",)


# Written with another order of remedies, and one that this release does not have.
STATE_VERSION_2 = """{"version": 2, "overflows": 0, "copies_slices": false, "jobs": {"train": {
    "waited_seconds": 0, "remedies": ["offload", "unheard_of"], "room_came_back": 0,
    "steps_begun": 2, "skips_in_a_row": 0, "last_slices": 4, "steps": 2, "samples": 8,
    "attempts": 7, "faults": 5, "faults_recovered": 5, "skips": 0, "samples_skipped": 0,
    "give_ups": 0, "search_step": 2, "changed_at": 0, "probe_failed_at": 2, "whole_failed_at": 1,
    "drops_in_a_row": 0, "patience": 0, "strained_in_a_row": 0, "drop_step": 0, "drop_slice": 0,
    "withdrawals": 0, "withdrawn_at": 0, "room_at_fault": 0,
    "fits": [[56, 1, 1, 0, 0, 2], [56, 4, 0, 0, 0, 0, 1]],
    "failures": [[56, 1, 0, 1, -1, 1], [56, 2, 0, 1, -1, 2]], "too_large": []}}}"""


def test_a_stored_state_finds_its_remedies_by_name():
    model = mlp()
    tuner = tuner_for(model, exact="off")
    tuner.load_state_dict(json.loads(STATE_VERSION_2))
    result = tuner.step(classifier(model), make_batch(4))
    assert (result.slices, result.remedies, result.attempts) == ((1, 1, 1, 1), ("offload",), 1)


def test_a_full_disk_leads_to_the_next_remedy(memory, caplog):
    model, batch = deep_mlp(), recording(500)
    plain = copy.deepcopy(model)
    plain_step(sgd(plain), squared(plain), batch)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    tuner = tuner_for(model, remedies=["offload"])
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with memory.room(2_000_000), pytest.raises(batchfit.GaveUp, match=r"\(offload failed\)"):
            tuner.step(squared(model), batch)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    (warning,) = logged(caplog, "going on without offload, which failed: no room")
    assert warning.levelno == logging.WARNING
    with memory.room(2_000_000):
        assert tuner.step(squared(model), batch).remedies == ("offload",)
    assert_same_weights(model, plain)


@pytest.mark.parametrize("good_steps", [0, 3])
def test_a_sample_beyond_every_remedy_is_named_and_not_waited_for(memory, good_steps):
    model, batch = deep_mlp(), recording(20_000)
    optimizer = torch.optim.Adam(model.parameters())
    # Without a step to compare with, the CPU's readings cannot tell that waiting is futile.
    tuner = batchfit.Tuner(model, optimizer, max_wait_seconds=300 if good_steps else 0)
    for _ in range(good_steps):
        tuner.step(squared(model), recording(10))
    before = as_bits([model, optimizer])
    with memory.room(1_000_000), pytest.raises(batchfit.GaveUp) as raised:
        tuner.step(squared(model), batch)
    message = str(raised.value)
    assert "remedies tried: recompute, offload, offload_optimizer" in message
    assert "weights 102.8 KiB, gradients 102.8 KiB" in message
    assert ("optimizer state 205" in message) == bool(good_steps)
    assert "activations took the rest" in message
    assert ("an outlier input" if good_steps else "a sample is too large") in message
    assert "truncate or filter the largest samples" in message
    assert as_bits([model, optimizer]) == before


@pytest.mark.parametrize(
    ("given", "expected"),
    [([], None), ("None", None), (("Offload",), "offload"), ("offload, recompute", "recompute")],
)
def test_the_option_limits_the_remedies(memory, given, expected):
    model, batch = deep_mlp(), recording(500)
    tuner = tuner_for(model, remedies=given, on_exhausted="skip")
    with memory.room(2_000_000):
        result = tuner.step(squared(model), batch)
    assert (result.skipped, result.remedies) == ((False, (expected,)) if expected else (True, ()))


def test_an_unknown_remedy_is_refused_with_the_nearest(monkeypatch):
    with pytest.raises(batchfit.OptionError, match="'recomptue'; did you mean 'recompute'"):
        tuner_for(mlp(), remedies=["offload", "recomptue"])
    monkeypatch.setenv("BATCHFIT_REMEDIES", "offload_optimiser")
    with pytest.raises(batchfit.OptionError, match=r"BATCHFIT_REMEDIES.*'offload_optimizer'"):
        tuner_for(mlp())


def test_another_optimizer_brings_its_own_remedies():
    model = mlp()
    tuner = tuner_for(model)
    tuner.step(classifier(model), make_batch(4))
    tuner.optimizer = torch.optim.Adam(model.parameters())
    with pytest.raises(batchfit.GaveUp, match="offload_optimizer"):
        tuner.step(limited(classifier(model), 0), make_batch(4))
