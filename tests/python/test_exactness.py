"""What the check finds about a loss, and what it says when slices are not exact."""

import copy
import json
import subprocess
from pathlib import Path

import batchfit
import pytest
import torch
import torch.nn.functional as F
import transformers
from exactness_support import assert_same_state, assert_sliced_exactly, run_beside_plain, square
from programs import ADDITIVE_TERMS, OTHER_TERMS, check_program
from support import (
    as_bits,
    classifier,
    limited,
    logged,
    make_batch,
    mlp,
    plain_step,
    random_bits,
    sgd,
    tuner_for,
)
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import detection

COMMAND = Path(batchfit.__file__).parent / "bin" / "batchfit"


@pytest.mark.parametrize("first", range(0, 80, 10))
def test_no_random_program_claims_to_be_exact_and_is_not(first):
    endings = [ending for seed in range(first, first + 10) for ending in check_program(seed)]
    assert "exact, in slices" in endings


def padded(samples=16, pads=True):
    labels = torch.randint(3, (samples, 5))
    if pads:
        labels[torch.arange(5) >= torch.randint(1, 6, (samples, 1))] = -100
    return torch.randn(samples, 5, 6, dtype=torch.float64), labels


def token_loss(model, batch):
    return F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())


class Headed(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Linear(6, 8), nn.Linear(8, 4)

    def forward(self, x):
        return self.head(self.stem(x).tanh())


@pytest.mark.parametrize("name", [*ADDITIVE_TERMS, "root", "smoothed", "dice", "balance"])
def test_each_kind_of_term_is_sliced_exactly(name):
    term, (inputs, labels) = (ADDITIVE_TERMS | OTHER_TERMS)[name], padded()
    batch = {"x": inputs, "labels": labels, "classes": torch.randint(4, (16,))}
    assert_sliced_exactly(Headed().double(), lambda m, b: term(m(b["x"]), b, m), batch)


def test_terms_with_different_counts_are_sliced_exactly():
    def loss(model, batch):
        return token_loss(model, batch) + F.cross_entropy(model(batch[0][:, 0]), batch[1][:, 0])

    assert_sliced_exactly(mlp(), loss, padded())


def test_padding_that_first_appears_late_is_weighed():
    batches = [padded(pads=step > 20) for step in range(24)]
    results = run_beside_plain(mlp(), token_loss, batches)
    assert len(results[-1].slices) > 1


def test_a_term_that_starts_late_is_checked():
    def loss(model, batch):
        outputs = model(batch["x"])
        extra = outputs.mean(0).square().sum() if batch["epoch"] else 0
        return outputs.square().mean() + extra

    inputs = torch.randn(16, 6).double()
    run_beside_plain(mlp(), loss, [{"x": inputs, "epoch": step // 7} for step in range(9)])


def flagged(step=9, start=0):
    flags = torch.zeros(16, dtype=torch.bool)
    flags[[5, 13]] = step >= start
    return {"x": torch.randn(16, 6).double(), "flags": flags}


def over_positives(model, batch):
    return model(batch["x"]).square().sum() / max(1, batch["flags"].sum().item()) / 9


def over_at_least_ten(model, batch):
    return model(batch["x"]).square().sum() / (~batch["flags"]).sum().clamp(min=10)


def two_means_on_one_line(model, batch):
    z, flags = model(batch["x"]).square(), batch["flags"]
    return z.mean() + (z[flags].mean() if flags.any() else 0)


def adversarial(model, batch):
    inputs = batch["x"].clone().requires_grad_()
    square(model, inputs).backward()
    model.zero_grad()
    return square(model, batch["x"] + 0.1 * inputs.grad.sign())


def in_pairs(model, batch):
    return model(batch["x"]).view(-1, 2, 3).var(1).mean()


@pytest.mark.parametrize(
    "loss", [over_positives, over_at_least_ten, two_means_on_one_line, adversarial, in_pairs]
)
def test_a_loss_that_few_samples_say_little_about_is_sliced_exactly(loss):
    assert_sliced_exactly(mlp(), loss, flagged())


def weighed_in_numpy(model, batch):
    weights = 1 + 5 * batch["flags"].numpy()
    return (model(batch["x"])[:, 0] * torch.from_numpy(weights / weights.mean())).mean()


def mixed_if_flagged(model, batch):
    inputs = batch["x"]
    return square(model, torch.where(batch["flags"][:, None], inputs.roll(1, 0), inputs))


def padded_within(model, batch):
    rows = [x.expand(1 + int(flag), 6) for x, flag in zip(*batch.values(), strict=True)]
    return square(model, nn.utils.rnn.pad_sequence(rows, batch_first=True))


@pytest.mark.parametrize("loss", [weighed_in_numpy, mixed_if_flagged, padded_within])
def test_samples_that_start_to_meet_late_are_reported(loss):
    model = mlp()
    tuner, function = tuner_for(model), limited(lambda b: loss(model, b), 5, lambda b: len(b["x"]))
    assert not [tuner.step(function, flagged(step, 6)).exact for step in range(7)][-1]


@pytest.mark.parametrize("seed", [82, 167, 841, 953, 1030, 3590, 4186, 4510])
def test_programs_that_few_seeds_bring(seed):
    """Checks that undo each other, state that is only rounding, clamped counts, a hidden shift."""
    assert "exact, in slices" in check_program(seed)


def test_a_weight_of_zero_does_not_drop_a_loss():
    def loss(model, batch):
        return square(model, batch["x"])

    batches = [{**flagged(), "flags": torch.arange(16) >= step // 3 * 4} for step in range(5)]
    run_beside_plain(mlp(), loss, batches, step={"weight": lambda b: b["flags"].sum()})


def test_a_wrong_weight_is_noticed_and_put_right(caplog):
    def shifted(model, batch):
        return token_loss(model, (batch[0][:, :-1], batch[1][:, 1:]))

    weight = {"weight": lambda batch: (batch[1] != -100).sum()}
    assert_sliced_exactly(mlp(), shifted, padded(), step=weight)
    assert len(logged(caplog, "weights that were given are wrong")) == 1


def test_a_right_weight_is_accepted_in_silence(caplog):
    weight = {"weight": lambda batch: (batch[1] != -100).sum()}
    assert_sliced_exactly(mlp(), token_loss, padded(), step=weight)
    assert not logged(caplog, "weights")


def test_a_function_may_close_over_a_tensor_with_a_graph():
    model, inputs = mlp(), torch.randn(16, 6).double()
    plain, tuner = copy.deepcopy(model), tuner_for(model)
    for _ in range(2):
        scale, plain_scale = (each[0].weight.square().mean() for each in (model, plain))
        result = tuner.step(limited(lambda x, s=scale: square(model, x) * s, 5, len), inputs)
        plain_step(sgd(plain), lambda x, s=plain_scale: square(plain, x) * s, inputs)
    assert result.exact
    assert_same_state(model, plain)


def test_a_gradient_penalty_is_sliced_exactly():
    def loss(model, inputs):
        inputs = inputs.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(inputs).sum(), inputs, create_graph=True)
        return (slope.norm(dim=1) - 1).square().mean()

    assert_sliced_exactly(mlp(), loss, torch.randn(16, 6).double())


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointed_dropout_does_not_stop_slicing(is_reentrant):
    model = mlp(nn.Dropout(0.5))

    def loss(batch):
        hidden = checkpoint(model[1:], model[0](batch[0]), use_reentrant=is_reentrant)
        return F.cross_entropy(hidden.flatten(0, 1), batch[1].flatten())

    assert tuner_for(model).step(limited(loss, 5), padded()).exact is True


def test_nothing_is_checked_before_the_first_fault():
    model, calls = mlp(), []

    def loss(batch):
        calls.append((len(batch[0]), torch._C._len_torch_function_stack()))
        return token_loss(model, batch)

    tuner = tuner_for(model)
    assert all(tuner.step(loss, padded()).exact is True for _ in range(5))
    assert calls == [(16, 0)] * 5


def test_the_check_leaves_the_bits_of_unchecked_slices():
    def run(**options):
        torch.manual_seed(1)
        model, batch = mlp(nn.Dropout(0.5)), make_batch(16)
        tuner = tuner_for(model, max_slice=4, **options)
        results = [tuner.step(classifier(model), batch).exact for _ in range(5)]
        return results, as_bits(model), as_bits(torch.get_rng_state())

    (checked, *bits), (unchecked, *expected) = run(), run(exact="off")
    assert (checked, unchecked) == ([True] * 5, [None] * 5)
    assert bits == expected


class Mixup(nn.Module):
    def forward(self, x):
        return 0.7 * x + 0.3 * x.roll(1, 0)


def above_median(model, batch):
    scores = model(batch[0]).sum(1)
    return F.relu(scores - scores.median()).mean()


def classify(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


MEETINGS = {
    "batch norm": (lambda: mlp(nn.BatchNorm1d(16)), classify, "model.1 (BatchNorm1d)"),
    "mixup": (lambda: mlp(Mixup()), classify, "model.1 (Mixup)"),
    "median": (lambda: nn.Linear(6, 3).double(), above_median, "test_exactness.py"),
}


@pytest.mark.parametrize("name", MEETINGS)
def test_inexact_slices_come_last_and_name_their_cause_once(name, caplog):
    make_model, loss, place = MEETINGS[name]
    model = make_model()
    tuner, function = tuner_for(model), limited(lambda b: loss(model, b), 4)
    assert [tuner.step(function, make_batch(16)).exact for _ in range(6)] == [False] * 6
    (warning,) = logged(caplog, "slices that are not exact")
    assert place in warning.getMessage()
    function.most = 16
    assert [tuner.step(function, make_batch(16)).exact for _ in range(40)][-1] is True


@pytest.mark.parametrize("name", MEETINGS)
def test_require_gives_up_with_nothing_changed(name):
    make_model, loss, place = MEETINGS[name]
    model, batch = make_model(), make_batch(16)
    before = as_bits(model), random_bits()
    with pytest.raises(batchfit.GaveUp) as caught:
        tuner_for(model, exact="require").step(limited(lambda b: loss(model, b), 4), batch)
    assert place in str(caught.value)
    assert (as_bits(model), random_bits()) == before


def test_a_chosen_size_is_honoured_and_reported():
    model = mlp(nn.BatchNorm1d(16))
    result = tuner_for(model, max_slice=4).step(classifier(model), make_batch(16))
    assert (result.slices, result.exact) == ((4, 4, 4, 4), False)


def test_batch_norm_in_eval_mode_is_sliced():
    assert_sliced_exactly(mlp(nn.BatchNorm1d(16)).eval(), classify, make_batch(16))


def test_slices_of_one_that_cannot_be_checked_say_so(caplog):
    model = mlp()
    assert tuner_for(model).step(limited(classifier(model), 1), make_batch(8)).exact is None
    assert logged(caplog, "could not be checked")


def test_the_journal_replays_and_the_report_names_the_cause(tmp_path):
    journal = tmp_path / "run.jsonl"
    model = mlp(nn.BatchNorm1d(16))
    tuner = tuner_for(model, journal=journal)
    for step in range(20):
        tuner.step(limited(classifier(model), 4), make_batch(16))
        tuner.step(limited(lambda b: square(model[0], b[0]), 4), padded(pads=step > 5), name="b")
    del tuner
    subprocess.run([COMMAND, "replay", journal], check=True, capture_output=True)
    report = subprocess.run([COMMAND, "report", journal], check=True, capture_output=True)
    assert b"BatchNorm1d" in report.stdout
    assert "verdict" in {json.loads(line).get("event") for line in journal.read_text().splitlines()}


def test_what_was_learned_resumes_with_the_same_result():
    model = mlp()
    tuner, function = tuner_for(model), limited(lambda b: token_loss(model, b), 5)
    for _ in range(3):
        tuner.step(function, padded())
    resumed, plain, batch = tuner_for(model), copy.deepcopy(model), padded()
    resumed.load_state_dict(json.loads(json.dumps(tuner.state_dict())))
    assert resumed.step(function, batch).exact is True
    plain_step(sgd(plain), lambda b: token_loss(plain, b), batch)
    assert_same_state(model, plain)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_verify_gives_a_verdict_on_stock_models_with_dropout(kind):
    sizes = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    auto = (
        transformers.AutoModelForCausalLM if kind == "gpt2" else transformers.AutoModelForMaskedLM
    )
    model = auto.from_config(transformers.AutoConfig.for_model(kind, **sizes)).train()
    ids = torch.randint(50, (8, 10))
    batch = {"input_ids": ids, "labels": ids.where(torch.rand(8, 10) < 0.6, -100)}
    verdict = tuner_for(model).verify(lambda b: model(**b).loss, batch)
    assert (verdict.exact, verdict.cause) == (True, None)


@pytest.mark.parametrize("kind", ["fcos", "faster r-cnn"])
def test_a_detector_on_images_of_mixed_sizes_is_right_or_reported(kind):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU())
    backbone.out_channels = 8
    anchors = detection.anchor_utils.AnchorGenerator(((16,),), ((1.0,),))
    sizes = {"num_classes": 3, "min_size": 32, "max_size": 64}
    if kind == "fcos":
        head = detection.fcos.FCOSHead(8, 1, 3, num_convs=0)
        model = detection.FCOS(backbone, anchor_generator=anchors, head=head, **sizes)
    else:
        model = detection.FasterRCNN(backbone, rpn_anchor_generator=anchors, **sizes)
    images = [torch.rand(3, 32, 32 + 4 * index) for index in range(8)]
    boxes = torch.tensor([[2.0, 2, 20, 20], [10, 8, 30, 28]])
    targets = [
        {"boxes": boxes[: 1 + index % 2], "labels": torch.ones(1 + index % 2).long()}
        for index in range(8)
    ]
    plain = copy.deepcopy(model)
    result = tuner_for(model).step(limited(lambda b: model(*b), 4), (images, targets))
    plain_step(sgd(plain), lambda b: sum(plain(*b).values()), (images, targets))
    assert result.exact is not None
    assert len(result.slices) > 1
    if result.exact:
        assert_same_state(model, plain, 1e-5)


def test_updates_in_backward_hooks_are_named_before_the_first_step(caplog):
    model = mlp()
    for weight in model.parameters():
        own = torch.optim.SGD([weight], 0.1)
        weight.register_post_accumulate_grad_hook(lambda _, own=own: own.step())
    batchfit.Tuner(model)
    assert logged(caplog, "hook")


@pytest.fixture
def compiled_graphs():
    torch._dynamo.reset()
    graphs = []
    yield graphs, lambda graph, _: graphs.append(graph) or graph.forward
    torch._dynamo.reset()


def test_a_full_graph_with_batch_norm_is_not_compiled_for_each_slice_count(compiled_graphs):
    graphs, backend = compiled_graphs
    model = mlp(nn.BatchNorm1d(16))
    function = limited(classifier(torch.compile(model, fullgraph=True, backend=backend)), 64)
    tuner, counts = tuner_for(model), set()
    for function.most in range(64, 2, -2):
        counts.add(len(tuner.step(function, make_batch(64)).slices))
    assert len(counts) > 5
    assert len(graphs) <= 2


@pytest.mark.parametrize("what", ["model", "loss", "broken loss"])
def test_a_compiled_token_mean_is_sliced_exactly(what, compiled_graphs):
    def broken(model, batch):
        logits = model(batch[0])
        torch._dynamo.graph_break()
        return F.cross_entropy(logits.flatten(0, 1), batch[1].flatten())

    model = mlp()
    plain, tuner, backend = copy.deepcopy(model), tuner_for(model), compiled_graphs[1]
    forward = torch.compile(model, backend=backend) if what == "model" else model
    loss = broken if what == "broken loss" else token_loss
    loss = loss if what == "model" else torch.compile(loss, backend=backend)
    for step in range(6):
        batch = padded(pads=step > 2)
        assert tuner.step(limited(lambda b: loss(forward, b), 5), batch).exact is True
        plain_step(sgd(plain), lambda b: token_loss(plain, b), batch)
    assert_same_state(model, plain)
