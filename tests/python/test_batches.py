"""Cutting batches, joining outputs, and bad input."""

import dataclasses
import subprocess
import sys
import types
from collections import OrderedDict, UserDict, namedtuple

import batchfit
import numpy as np
import pytest
import torch
from batchfit import PerSample, Whole
from interrupts import run_traced
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    limited,
    make_batch,
    mlp,
    out_of_memory,
    plain_twin,
    tuner_for,
)
from torch import nn

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    values: torch.Tensor
    note: str


def nest(first, count, mark=lambda marker, value: value):
    rows = torch.arange(12).reshape(6, 2)[first : first + count]
    return {
        "pair": Pair(rows, rows.numpy()),
        "kinds": [OrderedDict(a=rows), UserDict(a=rows), types.MappingProxyType({"a": rows})],
        "record": Record(rows, "note"),
        "names": list("abcdef")[first : first + count],
        "numbers": tuple(range(first, first + count)),
        "sparse": rows.to_sparse(),
        "scalars": {
            "none": None,
            "text": "abcdef",
            "number": 3,
            "tensor": torch.tensor(2.0),
            "empty": [],
        },
        "whole": mark(Whole, torch.arange(5)),
        "ragged": mark(PerSample, [torch.zeros(i) for i in range(first, first + count)]),
    }


@pytest.mark.parametrize("count", [6, 2])
def test_every_kind_of_leaf_is_cut_as_documented(count):
    seen = []
    tuner_for(mlp(), max_slice=count).map(
        seen.append, nest(0, 6, lambda marker, value: marker(value))
    )
    assert repr(seen) == repr([nest(first, count) for first in range(0, 6, count)])


@pytest.mark.parametrize("most", [6, 4, 2, 1])
def test_outputs_are_joined_alike_at_any_slice(most):
    def describe(rows):
        return {
            "pair": Pair(rows * 2, rows.numpy()),
            "layers": [rows, rows + 1],
            "record": Record(rows, "note"),
            "labels": rows[:, 0].tolist(),
            "found": [{"boxes": torch.zeros(int(row[0]), 4)} for row in rows],
            "marked": PerSample(list(rows)),
            "flat": PerSample(rows.flatten()),
            "two": (0.5, None),
            "mixed": [rows, torch.tensor(0.5)],
            "fixed": Whole(7),
            "mean": rows.double().mean(),
            "nothing": None,
        }

    rows = torch.arange(12).reshape(6, 2)
    expected = {**describe(rows), "marked": list(rows), "flat": rows.flatten(), "fixed": 7}
    assert repr(tuner_for(mlp(), max_slice=most).map(describe, rows)) == repr(expected)


def test_map_keeps_finished_slices_and_leaves_mode_and_gradients():
    model, seen = mlp(), []
    model[0].bias.grad = gradient = torch.ones(16).double()

    def function(rows):
        assert model.training and not torch.is_grad_enabled()
        seen.append(rows.tolist())
        if 5 in rows and len(rows) > 2:
            raise out_of_memory()
        return rows

    assert tuner_for(model, max_slice=4).map(function, torch.arange(8)).tolist() == list(range(8))
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7], [4, 5], [6, 7]]
    assert model[0].bias.grad is gradient


def test_map_does_not_keep_the_activations_behind_a_view(memory):
    data = torch.ones(64, 1)
    with memory.room(600_000):
        result = tuner_for(mlp()).map(lambda rows: rows.repeat(1, 10_000)[:, 0], data)
    assert result.shape == (64,)


@pytest.mark.parametrize("output", [torch.tensor(3), torch.ones(1, 4, 5), [0.5, 0.5], object()])
def test_an_output_that_cannot_be_joined_is_refused_before_any_fault(output):
    with pytest.raises(batchfit.BatchError, match=r"outputs\['odd'\].*one row for each sample"):
        tuner_for(mlp()).map(lambda b: {"odd": output}, make_batch(4))


def editing(model):
    def loss_fn(batch):
        labels = batch.pop("labels")
        return classifier(model)((batch["inputs"].mul_(2), labels))

    return loss_fn


def test_a_function_that_edits_its_slice_gets_copies_from_then_on():
    def batch():
        torch.manual_seed(1)
        return dict(zip(["inputs", "labels"], make_batch(8), strict=True))

    model = mlp()
    tuner = tuner_for(model)
    expected = plain_twin(plain_twin(model, editing, batch()), editing, batch())
    tuner.step(editing(model), batch())
    tuner.step(limited(editing(model), 4, lambda b: len(b["inputs"])), batch())
    assert_same_weights(model, expected)

    with pytest.raises(batchfit.BatchError, match=r"edited batch\['inputs'\] in place"):
        tuner_for(model).step(limited(editing(model), 4, lambda b: len(b["inputs"])), batch())
    assert_same_weights(model, expected)


def test_edits_of_what_has_no_version_or_is_shared_do_no_silent_harm():
    double = limited(lambda b: torch.from_numpy(b[0]).mul_(2), 2)
    assert tuner_for(mlp()).map(double, [np.ones(4)]).tolist() == [2] * 4
    with torch.inference_mode():
        assert (
            tuner_for(mlp()).map(limited(lambda b: b[0].mul_(2), 2), [torch.ones(4)]).tolist()
            == [2] * 4
        )
    with pytest.raises(batchfit.BatchError, match="in place"):
        tuner_for(mlp(), max_slice=2).map(
            lambda b: b[0] * b[1]["a"].add_(1), (torch.ones(4), Whole({"a": torch.ones(1)}))
        )


def cyclic():
    batch = [torch.ones(4, 6)]
    batch.append(batch)
    return batch


def nested(depth, width=1):
    batch = torch.ones(4, 6)
    for _ in range(depth):
        batch = [batch] * width
    return batch


X, Y = torch.ones(4, 6).double(), torch.zeros(4).long()


@pytest.mark.parametrize(
    ("batch", "arguments", "change", "message"),
    [
        ((X[:0], Y[:0]), {}, None, "empty"),
        ({}, {}, None, "empty"),
        ((X, Y[:3]), {}, None, r"batch\[0\] has 4 but batch\[1\] has 3.*Whole.*split="),
        ((X, Y, ["a", "b"]), {}, None, r"batch\[2\] has 2"),
        ((X, Y), {"samples": 5}, None, "samples= is 5"),
        ((X, Y, object()), {}, None, r"batch\[2\], a object.*Whole"),
        ((X.clone().requires_grad_() * 2, Y), {}, None, r"batch\[0\] carries a graph"),
        (cyclic(), {}, None, "holds itself"),
        (nested(5000), {}, None, "deeper than 32"),
        (nested(30, width=2), {}, None, "parts"),
        ((X, Y), {}, lambda loss: loss.expand(4), r"shape \(4,\).*\.mean\(\)"),
        ((X, Y), {}, lambda loss: loss.detach(), "no graph"),
        ((X, Y), {}, lambda loss: loss.item(), "no graph"),
        ((X, Y), {}, lambda loss: None, "NoneType"),
        ((X, Y), {}, lambda loss: {}, "no graph"),
        ((X, Y), {"weight": lambda b: -1}, None, "not negative"),
        ((X, Y), {"weight": lambda b: torch.nan}, None, "finite"),
        ((X, Y), {"weight": lambda b: b[1] == 0}, None, r"one number.*\.sum\(\)"),
        ((X, Y), {"weight": lambda b: b[0].mean()}, None, "not a mean"),
        ((X, Y), {"weight": {"box": len}}, None, "no such term"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_batch_or_loss_is_named_and_the_model_untouched(batch, arguments, change, message):
    model = mlp(nn.BatchNorm1d(16))
    before, tuner = as_bits(model), tuner_for(model, max_slice=2)
    with pytest.raises(batchfit.BatchError, match=message):
        tuner.step(lambda b: (change or torch.clone)(classifier(model)(b)), batch, **arguments)
    assert as_bits(model) == before
    assert all(p.grad is None for p in model.parameters())
    assert tuner.step(classifier(model), make_batch(4)).updated


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda m: batchfit.Tuner(m, torch.optim.LBFGS(m.parameters())), "LBFGS needs a closure"),
        (lambda m: batchfit.Tuner(m.parameters()), "torch.nn.Module, not a generator"),
        (lambda m: batchfit.Tuner(m, torch.optim.SGD), "must be a torch.optim.Optimizer"),
        (lambda m: batchfit.Tuner(type("DeepSpeedEngine", (nn.Module,), {})()), "DeepSpeed"),
        (lambda m: batchfit.Tuner(m, min_slise=2), "did you mean 'min_slice'"),
        (lambda m: batchfit.Tuner(m, max_slice=0), "max_slice must be"),
        (lambda m: batchfit.Tuner(m, max_grad_norm=-1), "above 0"),
        (lambda m: batchfit.Tuner(m, track=[3]), "cannot track a int"),
        (lambda m: batchfit.Tuner(m, process_group=object()), "must be a group"),
        (lambda m: tuner_for(m).step(classifier(m), (X, Y), reduction="none"), "'mean' or 'sum'"),
        (lambda m: tuner_for(m).step(classifier(m), (X, Y), size=-1), "size must be 0 or more"),
        (lambda m: tuner_for(m).step(classifier(m), (X, Y), name="x" * 200), "longer than 127"),
    ],
)
def test_a_bad_argument_is_named(create, message):
    with pytest.raises(batchfit.OptionError, match=message):
        create(mlp())


def test_a_step_inside_a_step_is_refused():
    model = mlp()
    tuner = tuner_for(model)
    with pytest.raises(batchfit.Error, match="middle of a step"):
        tuner.step(lambda b: tuner.map(classifier(model), b), (X, Y))


def test_policies_advise_and_skips_are_logged(tmp_path, caplog):
    path = tmp_path / "règle de nuit.lua"
    path.write_text("return { on_oom = function(step) return 'skip' end }", encoding="utf-8-sig")
    model = mlp()
    result = tuner_for(model, policy=path).step(limited(classifier(model), 2), (X, Y))
    assert (result.skipped, result.updated, result.loss) == (True, False, None)
    assert "skipped a batch of 4" in caplog.text
    assert tuner_for(model, policy="powers_of_two", max_slice=3).step(
        classifier(model), (X, Y)
    ).slices == (2, 2)
    path.write_text("\nreturn {")
    with pytest.raises(batchfit.PolicyError, match=r"règle de nuit\.lua:2:"):
        tuner_for(model, policy=path)


def test_importing_batchfit_does_not_import_torch():
    program = (
        "import batchfit, sys; batchfit.classify(MemoryError()); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "make", [lambda n: ["a"] * n, lambda n: PerSample(torch.ones(n, 1).unbind())]
)
def test_the_work_of_cutting_a_list_grows_in_proportion_to_it(make):
    def count_lines(samples):
        tuner, batch = tuner_for(mlp(), max_slice=2), make(samples)
        return run_traced(lambda: tuner.map(lambda rows: torch.ones(len(rows)), batch), -1)

    assert count_lines(800) < 4.2 * count_lines(200)
