"""Runs the Python examples of the README and the manual."""

import copy
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time

import batchfit
import batchfit.integration
import torch
import torch.nn.functional as F
from support import (
    ROOT,
    as_bits,
    assert_same_weights,
    classifier,
    examples,
    make_batch,
    mlp,
    plain_twin,
    sgd,
)


def names_for(model, loader):
    optimizer = sgd(model)
    return {
        "F": F,
        "batchfit": batchfit,
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1),
        "loader": loader,
        "token_loss": lambda b: F.cross_entropy(model(b[0]), b[1]),
        "two_terms": lambda b: {
            "class": F.cross_entropy(model(b[0]), b[1]),
            "size": model(b[0]).mean(),
        },
        "summed_loss": lambda b: model(b[0]).sum(),
        "contrastive_loss": lambda embeddings, _: (embeddings @ embeddings.T).logsumexp(1).mean(),
    }


def test_the_readmes_two_loops_give_the_same_bits():
    models, loader = [mlp()], [make_batch(8) for _ in range(3)]
    models.append(copy.deepcopy(models[0]))
    before = as_bits(models[0])
    plain, tuned = examples("README.md")
    for code, model in zip((plain, tuned), models, strict=True):
        exec(code, names_for(model, loader))
    assert as_bits(models[0]) == as_bits(models[1]) != before
    assert len(set(tuned.splitlines()) - set(plain.splitlines())) <= 3


def test_the_manuals_examples_run():
    names = names_for(mlp(), [make_batch(8)])
    for page in ("pytorch", "exactness", "diagnosis"):
        for code in examples(f"docs/{page}.md"):
            exec(code, names)
    assert names["logits"].shape == (8, 3)
    for code in examples("docs/speed.md"):
        exec(code, {"torch": torch, "batchfit": batchfit})


def test_each_loop_that_drives_a_step_makes_the_plain_update():
    start, batch = mlp(), make_batch(8)
    expected = plain_twin(start, classifier, batch)
    *steps, evaluation, cutting = examples("docs/driving.md")
    for code in steps:
        names = names_for(copy.deepcopy(start), [batch]) | {"batch": batch}
        names["tuner"] = batchfit.Tuner(names["model"], names["optimizer"], max_slice=3)
        exec(code, names)
        assert_same_weights(names["model"], expected)
    exec(evaluation + cutting, names)
    torch.testing.assert_close(names["logits"], expected(batch[0]))
    assert len(steps) == 2 and torch.equal(names["inputs"], batch[0][2:5])


def test_the_recipe_survives_sigterm_with_the_weights_of_an_unbroken_run(tmp_path):
    (recipe,) = examples("docs/recipes.md")
    command = [sys.executable, "-c", f"import torch; torch.manual_seed(0)\n{recipe}"]
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    for folder in (broken, unbroken):
        folder.mkdir()
    with (
        subprocess.Popen(command, cwd=unbroken),
        subprocess.Popen(command, cwd=broken, start_new_session=True) as run,
    ):
        journal = broken / "run.jsonl"
        while run.poll() is None and not (journal.exists() and "summary" in journal.read_text()):
            time.sleep(0.005)
        os.killpg(run.pid, signal.SIGTERM)
        assert run.wait() == 75
    assert 0 < torch.load(broken / "checkpoint.pt")[0] < 2000
    subprocess.run(command, cwd=broken, check=True)
    ends = [torch.load(folder / "checkpoint.pt") for folder in (broken, unbroken)]
    assert as_bits([ends[0][0], ends[0][1][:2]]) == as_bits([2000, ends[1][1][:2]])


def run_on_two_ranks(page, tmp_path):
    (script,) = examples(page)
    (tmp_path / "train.py").write_text(script)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    printed = subprocess.check_output(
        [*launcher, "--nproc-per-node=2", "train.py"], cwd=tmp_path, text=True, timeout=120
    )
    first, second = re.findall(r"loss (\d+\.\d{6})", printed)
    assert first == second


def test_the_script_for_a_sharded_model_runs_under_torchrun(tmp_path):
    run_on_two_ranks("docs/sharding.md", tmp_path)


def test_the_script_for_several_ranks_runs_under_torchrun(tmp_path):
    run_on_two_ranks("docs/ranks.md", tmp_path)
    command = shutil.which("batchfit", path=sysconfig.get_path("scripts"))
    journals = sorted(tmp_path.glob("run.rank*.jsonl"))
    report = json.loads(subprocess.check_output([command, "report", "--json", *journals]))
    assert (report["steps"], len(report["ranks"]), report["healthy"]) == (10, 2, True)


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/reference.md").read_text()))
    headers = "".join(path.read_text() for path in (ROOT / "runtime/include").rglob("*.h"))
    functions = re.findall(r"^BF_API[^;(]*\b(bf_\w+)\(", headers, re.MULTILINE)
    kinds = (batchfit.Tuner, batchfit.Attempts, batchfit.Part)
    methods = [name for kind in kinds for name in vars(kind) if not name.startswith("_")]
    assert len(functions) > 30
    assert {
        *functions,
        *methods,
        *batchfit.__all__,
        *batchfit.integration.__all__,
    } - listed == set()


def test_every_link_in_the_manual_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text(), flags=re.DOTALL)
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert not anchor or anchor in slugs, f"{page.name}: {path}#{anchor}"
