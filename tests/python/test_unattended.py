"""The journal, the profile and diagnosis, as a PyTorch program meets them."""

import gc
import json
import os
import random
import signal
import subprocess
import sys
import threading

import batchfit
import jsonschema
import pytest
import torch
from batchfit._devices.memory import read_refusal
from support import ROOT, as_bits, classifier, limited, logged, make_batch, mlp, tuner_for
from torch import nn

SCHEMA = json.loads((ROOT / "docs/journal.schema.json").read_text())
MIB = 1 << 20


def read_journal(path):
    """Unlike a reader, it takes a field that the schema lacks for a mistake."""
    validator = jsonschema.Draft202012Validator({**SCHEMA, "additionalProperties": False})
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    for line in lines:
        validator.validate(line)
    return lines


def causes_in(path):
    return {line["cause"] for line in read_journal(path) if line.get("probe") is False}


@pytest.fixture
def journal(tmp_path):
    return tmp_path / "run.jsonl"


def test_the_journal_follows_its_schema_and_tells_how_each_step_ended(journal):
    model, batch = mlp(), make_batch(8)
    tuner = tuner_for(model, journal=journal, max_wait_seconds=0.01)
    tuner.step(limited(classifier(model), 3), batch, name='<é> "\n')
    tuner.map(lambda b: model(b[0]), batch)
    with pytest.raises(batchfit.GaveUp):
        tuner.step(limited(classifier(model), 0), batch)
    with pytest.raises(ZeroDivisionError):
        tuner.step(lambda b: 1 / 0, batch)
    del tuner
    gc.collect()
    lines = read_journal(journal)
    ends = [line for line in lines if line["event"] == "end"]
    assert [(end["name"], end["status"]) for end in ends] == [
        ('<é> "\n', "ok"),
        ("eval", "ok"),
        ("train", "gave_up"),
        ("train", "failed"),
    ]
    assert "ZeroDivisionError: division by zero" in ends[-1]["message"]
    assert (lines[0]["host"], lines[-1]["event"], lines[-1]["steps"]) == ("pytorch", "stop", 2)


@pytest.mark.parametrize("name", ["version_1", "remedies"])
def test_stored_journals_follow_the_schema(name):
    lines = read_journal(ROOT / f"tests/fuzz/seeds/journal/{name}.jsonl")
    assert any("next_remedies" in line for line in lines) == (name == "remedies")


@pytest.mark.parametrize("option", ["journal", "profile"])
def test_a_wrong_path_is_refused_at_the_start(tmp_path, option):
    with pytest.raises(batchfit.OptionError, match=f"{option} .*No such file"):
        tuner_for(mlp(), **{option: tmp_path / "missing" / "file"})


KILLED_ABOVE_40 = """
import os, torch, batchfit
model = torch.nn.Linear(2, 1)
tuner = batchfit.Tuner(model, torch.optim.SGD(model.parameters(), 0.1))
def loss_fn(rows):
    if len(rows) > 40:
        os.kill(os.getpid(), 9)
    return model(rows).square().mean()
for _ in range(3000):
    result = tuner.step(loss_fn, torch.randn(256, 2))
print(max(result.slices))
"""


@pytest.mark.slow
def test_a_job_that_large_slices_kill_finishes_within_eight_starts(tmp_path, journal):
    settings = {"BATCHFIT_PROFILE": str(tmp_path / "sizes"), "BATCHFIT_JOURNAL": str(journal)}
    for _ in range(8):
        done = subprocess.run(
            [sys.executable, "-c", KILLED_ABOVE_40], env=os.environ | settings, capture_output=True
        )
        if done.returncode != -signal.SIGKILL:
            break
    assert (done.returncode, done.stdout) == (0, b"37\n")
    lines = read_journal(journal)
    assert [line["slice"] for line in lines if line["event"] == "kill"] == [256, 128, 64, 43]
    assert (lines[-1]["event"], lines[-1]["steps"]) == ("stop", 3000)


def test_a_profile_serves_the_same_model_and_not_another(tmp_path, caplog):
    def attempts(model):
        tuner = tuner_for(model, profile=tmp_path / "sizes")
        return tuner.step(limited(classifier(model), 4), make_batch(8)).attempts

    assert [attempts(mlp()), attempts(mlp())] == [2, 1]
    assert not logged(caplog, "another device or model")
    assert [attempts(mlp(width=8)), attempts(mlp())] == [2, 1]
    assert len(logged(caplog, "another device or model")) == 1


def test_an_older_checkpoint_does_not_undo_what_the_profile_learned_since(tmp_path):
    def loss_fn(batch):
        if len(batch[0]) > 4:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return classifier(model)(batch)

    model = mlp()
    tuner = tuner_for(model, profile=tmp_path / "sizes")
    tuner.step(loss_fn, make_batch(2))
    checkpoint = tuner.state_dict()
    with pytest.raises(RuntimeError, match="illegal"):
        tuner.step(loss_fn, make_batch(8))
    restarted = tuner_for(model, profile=tmp_path / "sizes")
    restarted.load_state_dict(checkpoint)
    assert restarted.step(loss_fn, make_batch(8)).slices == (4, 4)
    without_profile = tuner_for(model)
    without_profile.load_state_dict(restarted.state_dict())
    assert without_profile.step(classifier(model), make_batch(8)).slices == (8,)


def test_a_step_that_is_left_between_two_actions_is_no_kill(tmp_path, journal):
    def interrupt():
        raise KeyboardInterrupt

    model, batch = mlp(), make_batch(8)
    tuner = tuner_for(model, profile=tmp_path / "sizes", journal=journal, on_roll_back=interrupt)
    with pytest.raises(KeyboardInterrupt):
        tuner.step(limited(classifier(model), 4), batch)
    assert "note" not in (tmp_path / "sizes").read_text()
    assert read_journal(journal)[-1]["status"] == "interrupted"


@pytest.mark.parametrize("most", [4, 0], ids=["between slices", "in a wait"])
def test_an_interruption_rolls_back_and_the_tuner_goes_on(most):
    model, batch = mlp(nn.BatchNorm1d(16)), make_batch(8)
    tuner, before = tuner_for(model, max_wait_seconds=600, max_slice=4), as_bits(model)

    def loss_fn(rows):
        if most > 0:
            tuner.interrupt()
        return classifier(model)(rows)

    if most == 0:
        threading.Timer(1, tuner.interrupt).start()
    with pytest.raises(batchfit.Interrupted):
        tuner.step(limited(loss_fn, most), batch)
    assert as_bits(model) == before
    assert tuner.step(classifier(model), batch).updated


def test_the_classic_leak_is_named_with_its_rate_before_it_ends_the_run(memory, journal, caplog):
    model, batch = mlp(width=1024), make_batch(128)
    tuner, total_loss = tuner_for(model, journal=journal), 0
    with memory.room(40 * MIB):
        while not logged(caplog, "total_loss += loss"):
            tuner.step(classifier(model), batch)
            # Its graph holds an activation of 256 KiB.
            total_loss += classifier(model)([part[:32] for part in batch])
    leak = next(line for line in read_journal(journal) if line["event"] == "leak")
    assert leak["bytes_per_step"] == pytest.approx(MIB / 4, rel=0.1)
    with memory.room(1024), pytest.raises(batchfit.GaveUp, match="likely cause: a leak"):
        tuner.step(classifier(model), batch)


def test_an_outlier_input_is_named(memory, journal):
    model = nn.Sequential(nn.Linear(1, 256), nn.Tanh())
    tuner = tuner_for(model, journal=journal)
    with memory.room(8 * MIB):
        for length in [16] * 5 + [1024]:
            tuner.step(lambda b: model(b).mean(), torch.randn(16, length, 1))
    assert causes_in(journal) == {"outlier_input"}


def test_optimizer_state_is_named(memory, journal):
    model = nn.Sequential(*[nn.Linear(512, 512) for _ in range(8)])
    tuner = batchfit.Tuner(model, torch.optim.Adam(model.parameters()), journal=journal)
    rows = torch.randn(2048, 512)
    need = memory.need(lambda: model(rows).mean().backward())
    model.zero_grad()
    with memory.room(need + MIB):
        assert tuner.step(lambda b: model(b).mean(), rows).attempts == 1
        assert tuner.step(lambda b: model(b).mean(), rows).attempts > 1
    assert causes_in(journal) == {"optimizer_state"}


def test_a_model_that_does_not_fit_is_named(memory):
    model, batch = mlp(width=4096), make_batch(8)
    with memory.room(1024), pytest.raises(batchfit.GaveUp, match="does not fit at all"):
        tuner_for(model).step(classifier(model), batch)


def test_the_refused_and_the_stranded_bytes_are_read_from_cudas_message():
    text = "Tried to allocate 1.50 GiB. ... and 512.00 MiB is reserved by PyTorch but unallocated."
    assert read_refusal(RuntimeError(text)) == (1536 * MIB, 512 * MIB)
    assert read_refusal(RuntimeError("out of memory")) == (-1, -1)


def test_ten_thousand_heavy_tailed_steps_lose_no_sample_and_memory_stays_flat(
    memory, journal, tmp_path, caplog
):
    """One parameter counts the samples, since each adds exactly one to its gradient."""
    model, lengths = nn.Sequential(nn.Linear(1, 64), nn.Tanh()), random.Random(1)
    count = nn.Parameter(torch.zeros((), dtype=torch.float64))
    optimizer = torch.optim.SGD([{"params": model.parameters(), "lr": 0}, {"params": [count]}], 1)
    tuner = batchfit.Tuner(model, optimizer, journal=journal, profile=tmp_path / "sizes")
    live = []
    with memory.room(MIB):
        for step in range(10_000):
            length = min(int(16 * lengths.paretovariate(2)), 800)
            result = tuner.step(
                lambda b: model(b).sum() - count * len(b),
                torch.ones(16, length, 1),
                reduction="sum",
            )
            assert length > 30 or result.slices == (16,)
            del result
            if step % 1000 == 999:
                live.append(memory.live_bytes)
    assert count.item() == 160_000
    assert tuner.state_dict()["jobs"]["train"]["faults"] > 10
    assert len(set(live)) == 1
    lines = [json.loads(line) for line in journal.read_text().splitlines()]
    held = [line["memory"].get("held_bytes") for line in lines if line["event"] == "summary"]
    held = [value for value in held[len(held) // 2 :] if value]
    assert held[-1] - held[0] < 2 * MIB
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
