"""The tuner's state in a checkpoint."""

import io
import json
import subprocess
import sys
from pathlib import Path

import batchfit
import pytest
import torch
from support import (
    as_bits,
    classifier,
    limited,
    make_batch,
    mlp,
    tuner_for,
)


def train_from(checkpoint, steps, most):
    torch.manual_seed(0)
    model, batches = mlp(), [make_batch(32) for _ in range(40)]
    tuner, done = tuner_for(model), 0
    if checkpoint:
        saved = torch.load(io.BytesIO(checkpoint), weights_only=True)
        model.load_state_dict(saved["model"])
        tuner.load_state_dict(saved["tuner"])
        done = saved["tuner"]["jobs"]["train"]["steps"]
    attempts = [
        tuner.step(limited(classifier(model), most), b).attempts for b in batches[done:steps]
    ]
    file = io.BytesIO()
    torch.save(
        {"model": model.state_dict(), "tuner": tuner.state_dict(), "attempts": attempts}, file
    )
    return file.getvalue()


@pytest.mark.parametrize("most_after", [12, 5])
def test_a_new_process_resumes_where_the_last_stopped(most_after):
    program = (
        "import sys, test_state_dict as t;"
        f"sys.stdout.buffer.write(t.train_from(sys.stdin.buffer.read(), 40, {most_after}))"
    )
    child = subprocess.run(
        [sys.executable, "-c", program],
        input=train_from(None, 20, 12),
        cwd=Path(__file__).parent,
        stdout=subprocess.PIPE,
        check=True,
    )
    resumed, unbroken = (
        torch.load(io.BytesIO(data)) for data in (child.stdout, train_from(None, 40, 12))
    )
    assert resumed["tuner"]["jobs"]["train"]["steps"] == 40
    torch.testing.assert_close(resumed["model"], unbroken["model"], rtol=0, atol=1e-12)
    if most_after == 12:
        assert resumed["attempts"] == unbroken["attempts"][20:]
        assert as_bits(resumed["model"]) == as_bits(unbroken["model"])


def test_a_restart_begins_below_the_size_that_killed_the_device():
    model, seen = mlp(), []

    def loss_fn(batch):
        seen.append(len(batch[0]))
        if seen[-1] > 64:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return classifier(model)(batch)

    first, restarted = tuner_for(model), tuner_for(model)
    with pytest.raises(RuntimeError, match="illegal"):
        first.step(loss_fn, make_batch(128))
    restarted.load_state_dict(first.state_dict())
    restarted.step(loss_fn, make_batch(128))
    assert seen[0] == 128 and max(seen[1:]) == 64


STATE_VERSION_1 = """{"version": 1, "overflows": 3, "copies_slices": true, "jobs": {"train": {
    "waited_seconds": 0.5, "room_came_back": 0, "steps_begun": 2, "skips_in_a_row": 0,
    "last_slices": 2, "steps": 2, "samples": 8, "attempts": 3, "faults": 1, "faults_recovered": 1,
    "skips": 0, "samples_skipped": 0, "give_ups": 0, "search_step": 2, "changed_at": 0,
    "probe_failed_at": 0, "whole_failed_at": 1, "drops_in_a_row": 0, "patience": 0,
    "strained_in_a_row": 0, "drop_step": 0, "drop_slice": 0, "fits": [[56, 2, 1, 0, 0]],
    "failures": [[56, 4, 0, 1, -1]], "too_large": []}}}"""


def test_a_stored_state_opens_whole():
    model = mlp()
    tuner = tuner_for(model)
    tuner.load_state_dict(json.loads(STATE_VERSION_1))
    assert tuner.state_dict() == json.loads(STATE_VERSION_1)
    assert tuner.step(classifier(model), make_batch(4)).slices == (2, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "later batchfit"),
        ('"steps": 2', '"steps": -1', "'steps'"),
        ('"patience": 0', '"patience": 99999999999999999999999', "'patience'"),
        ("[56, 2, 1, 0, 0]", "[56, 0, 1, 0, 0]", "'fits'"),
        ('"jobs"', '"jbos"', "'jobs'"),
    ],
)
def test_a_damaged_state_changes_nothing(old, new, message):
    tuner = tuner_for(mlp())
    before = tuner.state_dict()
    with pytest.raises(batchfit.OptionError, match=message):
        tuner.load_state_dict(json.loads(STATE_VERSION_1.replace(old, new)))
    assert tuner.state_dict() == before
