"""Runs the README's loops on an installed package, on any system, through real allocation failures.

Usage: train.py README FOLDER first|again
It keeps a policy, a journal and a profile in the folder. "again" is a restart, perhaps on another
system, which must know from the profile what fits.
"""

import copy
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import batchfit
import torch
import torch.nn.functional as F
from torch import nn

readme, folder, is_restart = Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3] == "again"
records = folder / "données 実験 Ж"
refused = []


class Greedy(nn.Module):
    """Above `room` samples it asks PyTorch's allocator for more than any machine has."""

    room = 64

    def forward(self, features):
        if len(features) > Greedy.room:
            refused.append(len(features))
            torch.empty(1 << 60, dtype=torch.uint8)
        return features


def blocks(language):
    text = readme.read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def train(loop, room):
    Greedy.room = room
    refused.clear()
    model = copy.deepcopy(start)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    names = {"F": F, "model": model, "optimizer": optimizer, "loader": loader}
    exec(loop, names)
    return names


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def assert_plain_weights(names):
    torch.testing.assert_close(weights(names["model"]), expected, rtol=0, atol=1e-10)


def use_policy(text):
    """As Notepad saves it."""
    path = records / "règles 🙂.lua"
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    os.environ["BATCHFIT_POLICY"] = str(path)


def check_faults():
    use_policy(blocks("lua")[0])
    os.environ["BATCHFIT_JOURNAL"] = str(records / "run.jsonl")
    os.environ["BATCHFIT_PROFILE"] = str(records / "run.profile")
    os.environ["BATCHFIT_GROW"] = "false"
    assert_plain_weights(train(tuned, room=10))
    # The policy quarters a slice, where the built-in one would halve it.
    assert refused[:2] == ([] if is_restart else [64, 16]), refused
    for name in ("JOURNAL", "PROFILE", "GROW"):
        del os.environ[f"BATCHFIT_{name}"]


def check_remedies():
    remedies = '{ "recompute", "offload", "offload_optimizer" }'
    use_policy(f"return {{ plan = function() return {{ remedies = {remedies} }} end }}")
    names = train(tuned, room=64)
    assert_plain_weights(names)
    result = names["tuner"].step(lambda b: names["model"](b[0]).mean(), loader[0])
    assert len(result.remedies) == 3, result.remedies


def check_ctrl_c():
    use_policy('return { on_oom = function() return "wait" end }')
    signal.signal(signal.SIGINT, signal.default_int_handler)
    model, Greedy.room = copy.deepcopy(start), 0
    tuner = batchfit.Tuner(model, torch.optim.SGD(model.parameters(), 0.1))
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    try:
        tuner.step(lambda b: F.cross_entropy(model(b[0]), b[1]), loader[0])
    except KeyboardInterrupt:
        assert torch.equal(weights(model), weights(start))
    else:
        raise AssertionError("the step cannot have fit")


def check_command():
    command = [sys.executable, "-m", "batchfit"]
    run = subprocess.run([*command, "report", records / "run.jsonl"], capture_output=True)
    assert f"{len(loader) * (1 + is_restart)} committed" in run.stdout.decode(), run
    run = subprocess.run([*command, "replay", records / "run.jsonl"], capture_output=True)
    assert run.returncode == 0, run
    run = subprocess.run([*command, "report", records / "missing"], capture_output=True)
    assert run.returncode == 1 and records.name in run.stderr.decode(), run


torch.set_num_threads(1)
torch.manual_seed(0)
layers = [nn.Sequential(nn.Linear(64, 64), nn.Tanh()) for _ in range(3)]
start = nn.Sequential(Greedy(), *layers, nn.Linear(64, 3)).double()
loader = [(torch.randn(64, 64).double(), torch.randint(3, (64,))) for _ in range(5)]
plain, tuned = blocks("python")[:2]
expected = weights(train(plain, room=64)["model"])
assert not torch.equal(expected, weights(start))
records.mkdir(parents=True, exist_ok=True)
check_faults()
check_remedies()
check_ctrl_c()
if os.environ.get("EMULATED") is None:
    check_command()
print(f"the plain loop's weights on {sys.platform}, with PyTorch {torch.__version__}")
