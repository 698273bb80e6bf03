"""Padded batches are sorted and trimmed where padding does not count, and only there."""

import copy
import itertools

import batchfit
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from batchfit._step import trimming
from support import assert_same_weights, limited, out_of_memory, plain_step, sgd, tuner_for
from torch import nn

WIDTH = 48
LENGTHS = [5, 48, 9, 3, 20, 4, 7, 30, 6, 3, 11, 8]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.out = nn.Embedding(9, 6), nn.Linear(6, 6), nn.Linear(6, 9)
        self.double()

    def forward(self, batch):
        mask, x = batch["attention_mask"], self.embed(batch["ids"])
        scores = (self.mix(x) @ x.mT).masked_fill(~mask[:, None], -1e9)
        return self.out(x + scores.softmax(-1) @ x)


def make_batch(step=0, is_left=False, lengths=LENGTHS):
    mask = torch.arange(WIDTH) < torch.tensor(lengths).roll(step)[:, None]
    mask = mask.flip(1) if is_left else mask
    ids = torch.randint(1, 9, mask.shape) * mask
    return {"ids": ids, "attention_mask": mask, "labels": ids.roll(1, 0).where(mask, -100)}


def tokens(model, batch):
    return F.cross_entropy(model(batch).mT, batch["labels"])


def pool(model, batch):
    mask = batch["attention_mask"][..., None]
    return (model(batch) * mask).sum(1) / mask.sum(1)


def pooled(model, batch):
    return pool(model, batch).square().mean()


class Watched:
    """A loss function that notes the positions in each call."""

    def __init__(self, loss, model):
        self._loss, self._model, self.areas = loss, model, []

    def __call__(self, batch):
        self.areas.append(batch["ids"].numel())
        return self._loss(self._model, batch)

    def share_of(self, result):
        """Of the batch's positions that the last step's slices had."""
        return sum(self.areas[-len(result.slices) :]) / (sum(result.slices) * WIDTH)


@pytest.fixture(autouse=True)
def _steady_clock(monkeypatch):
    """Where a test does not set the time, nothing is measured, and the first guess stands."""
    monkeypatch.setattr(trimming, "perf_counter", lambda: 0.0)


def train(loss, batches, model=None, step=None, **options):
    """Beside the plain loop. Gives the share of the positions that each step has run."""
    model = model or Tagger()
    plain, tuner = copy.deepcopy(model), tuner_for(model, **options or {"optimize": "speed"})
    function, shares = Watched(loss, model), []
    for batch in batches:
        result = tuner.step(function, batch, **step or {})
        expected = plain_step(sgd(plain), lambda b: first_of(loss(plain, b)), batch)
        torch.testing.assert_close(result.loss, expected, rtol=0, atol=1e-9)
        assert_same_weights(model, plain, 1e-9)
        assert result.exact
        shares.append(function.share_of(result))
    return shares


def first_of(returned):
    return returned[0] if isinstance(returned, tuple) else returned


def two_terms(model, batch):
    return tokens(model, batch) + pooled(model, batch)


@pytest.mark.parametrize("options", [{"optimize": "speed"}, {"max_slice": 4}])
@pytest.mark.parametrize("is_left", [False, True])
@pytest.mark.parametrize("loss", [tokens, pooled, two_terms])
def test_padding_on_either_side_is_left_out(loss, is_left, options):
    shares = train(loss, [make_batch(step, is_left) for step in range(4)], **options)
    assert max(shares) < 0.6


def test_a_batch_that_fits_runs_whole_by_default_and_one_without_padding_always():
    assert train(tokens, [make_batch()], exact="prefer") == [1]
    model = Tagger()
    function = Watched(tokens, model)
    tuner_for(model, optimize="speed").step(function, make_batch(lengths=[WIDTH] * 12))
    assert function.areas == [12 * WIDTH]


def mean_over_all(model, batch):
    return (model(batch).square().sum(-1) * batch["attention_mask"]).mean()


def fixed_position(model, batch):
    return model(batch)[:, -3].square().mean()


def faint_term(model, batch):
    return tokens(model, batch) + 1e-12 * model(batch).square().mean()


def by_width(model, batch):
    return pooled(model, batch) * batch["ids"].size(1) / WIDTH


def fixed_width(model, batch):
    if batch["ids"].size(1) != WIDTH:
        raise ValueError("another width")
    return tokens(model, batch)


def with_logits(model, batch):
    return tokens(model, batch), model(batch)


def with_ragged_outputs(model, batch):
    return tokens(model, batch), batchfit.PerSample(model(batch)[batch["attention_mask"]])


def strided(model, batch):
    """It reads up to three positions past a sample's end."""
    rows = model.embed(batch["ids"]).unfold(1, min(4, batch["ids"].size(1)), 4).sum((2, 3))
    return (rows * batch["attention_mask"][:, ::4][:, : rows.size(1)]).sum(1).square().mean()


def with_token_mean(model, batch):
    return pooled(model, batch), tokens(model, batch).detach()


def with_own_width(model, batch):
    return tokens(model, batch), model(batch)[:, : int(batch["attention_mask"].sum(1).max())]


def only_whole(model, batch):
    if len(batch["ids"]) != 12:
        raise ValueError("another batch size")
    return tokens(model, batch)


def contrastive(model, batch):
    rows = pool(model, batch)
    return F.cross_entropy(rows @ rows.roll(1, 1).T, torch.arange(len(rows)))


@pytest.mark.parametrize(
    "loss",
    [
        mean_over_all,
        fixed_position,
        faint_term,
        by_width,
        fixed_width,
        with_logits,
        with_ragged_outputs,
        strided,
        with_token_mean,
        with_own_width,
        only_whole,
        contrastive,
    ],
)
def test_a_program_that_reads_its_padding_keeps_it(loss):
    assert train(loss, [make_batch(step) for step in range(3)]) == [1, 1, 1]


def test_labels_that_reach_into_the_padding_of_one_sample_are_kept():
    batches = [make_batch(step) for step in range(4)]
    batches[2]["labels"][6, 40] = 1
    shares = train(tokens, batches)
    assert [share < 1 for share in shares] == [True, True, False, True]


def test_noise_under_the_mask_does_not_stop_trimming():
    batch = make_batch()
    assert train(tokens, [{**batch, "ids": torch.randint(9, (12, WIDTH))}])[0] < 0.6


@pytest.mark.parametrize("later", [mean_over_all, with_logits])
def test_a_program_that_starts_to_read_its_padding_is_noticed(later):
    def loss(model, batch):
        return (later if batch["is_late"] else tokens)(model, batch)

    shares = train(loss, [{**make_batch(step), "is_late": step == 2} for step in range(3)])
    assert shares[1] < shares[2] == 1


def test_a_bias_of_zero_does_not_hide_the_padding():
    model = nn.Sequential(nn.Embedding(9, 6, padding_idx=0), nn.Linear(6, 6), nn.ReLU()).double()
    nn.init.zeros_(model[1].bias)
    batches = [make_batch(step) for step in range(3)]
    assert (
        train(lambda net, b: net(b["ids"]).sum(1).square().mean() / 99, batches, model) == [1] * 3
    )


def test_a_shorter_sample_or_a_wider_batch_is_tried_before_it_is_trimmed():
    def scaled(model, batch):
        return pool(model, batch) * (2 if batch["ids"].size(1) > 32 else 1)

    def third(model, batch):
        return pool(model, batch) + model.embed(batch["ids"][:, 2]).sum(1, keepdim=True)

    narrow = {name: part[:, :30] for name, part in make_batch().items()}
    short = make_batch(lengths=[1, *LENGTHS[1:]])
    for function, later in ((scaled, make_batch()), (third, short)):
        model = Tagger()
        tuner, watched = tuner_for(model, optimize="speed"), Watched(function, model)
        tuner.map(watched, narrow if function is scaled else make_batch())
        assert watched.areas[-1] < 12 * 30
        torch.testing.assert_close(tuner.map(watched, later), function(model, later))


def test_a_tracked_list_gets_the_samples_in_order():
    seen = []

    def loss(model, batch):
        seen.extend(batch["attention_mask"].sum(1).tolist())
        return tokens(model, batch)

    train(loss, [make_batch()], optimize="speed", track=[seen])
    assert seen[:12] == LENGTHS


def test_pairs_stay_together():
    def loss(model, batch):
        rows = pool(model, batch).view(-1, 2, 9)
        return (rows[:, 0] - 2 * rows[:, 1]).square().mean()

    assert train(loss, [make_batch(step) for step in range(3)])[-1] < 0.7


class Listing(Tagger):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, batch):
        self.seen.extend(batch["attention_mask"].sum(1).tolist())
        return super().forward(batch)


def test_a_model_that_lists_its_samples_gets_them_in_order():
    model = Listing()
    train(tokens, [make_batch()], model)
    assert model.seen == LENGTHS


def describe(model, batch):
    rows = pool(model, batch)
    return {"rows": rows, "names": list(batch["names"]), "numbers": batch["numbers"] + 1}


def named_batch():
    return {**make_batch(), "names": list("abcdefghijkl"), "numbers": np.arange(12)}


def assert_described(found, expected):
    torch.testing.assert_close(found["rows"], expected["rows"])
    assert found["names"] == expected["names"]
    assert found["numbers"].tolist() == expected["numbers"].tolist()


@pytest.mark.parametrize("most", [12, 3])
def test_outputs_keep_the_callers_order(most):
    model, batch = Tagger(), named_batch()
    expected, tuner = describe(model, batch), tuner_for(model, optimize="speed")
    function = Watched(describe, model)
    found = tuner.map(limited(function, most, lambda b: len(b["ids"])), batch)
    assert_described(found, expected)
    assert function.areas[-1] < 3 * WIDTH
    function = Watched(lambda *both: (tokens(*both), describe(*both)), model)
    result = tuner.step(limited(function, most, lambda b: len(b["ids"])), batch)
    assert_described(result.outputs, expected)
    assert function.share_of(result) < 0.6 and max(result.slices) <= most


def test_a_map_whose_outputs_have_positions_gives_them_all():
    model, batch = Tagger(), make_batch()
    found = tuner_for(model, optimize="speed").map(model, batch, pad_value=0)
    torch.testing.assert_close(found, model(batch))


@pytest.mark.parametrize("is_left", [False, True])
@pytest.mark.parametrize("lengths", [LENGTHS, lambda batch: (batch["ids"] > 0).sum(1)])
def test_lengths_serve_where_there_is_no_mask(lengths, is_left):
    def loss(model, batch):
        return tokens(model, {**batch, "attention_mask": batch["ids"] > 0})

    batch = make_batch(0, is_left)
    del batch["attention_mask"]
    assert train(loss, [batch] * 2, step={"lengths": lengths})[-1] < 0.6
    assert train(loss, [batch], step={"lengths": [2] * 12}) == [1]


@pytest.mark.parametrize("lengths", [[1, 2], [-1] * 12, [1.5] * 12, 4, "abc"])
def test_bad_lengths_are_refused_at_once(lengths):
    model = Tagger()
    with pytest.raises(batchfit.BatchError, match="lengths must be"):
        tuner_for(model).step(Watched(tokens, model), make_batch(), lengths=lengths)


def test_short_samples_share_a_slice_where_memory_goes_with_the_positions():
    model, batch = Tagger(), make_batch()
    function = limited(Watched(tokens, model), 2 * WIDTH, lambda b: b["ids"].numel())
    tuner = tuner_for(model)
    results = [tuner.step(function, batch) for _ in range(3)]
    assert len(results[-1].slices) < 6 and max(results[-1].slices) > 2


def test_a_loop_of_the_callers_keeps_its_order_unless_it_allows_another():
    model, batch = Tagger(), {**make_batch(), "place": torch.arange(12)}

    def places(**arguments):
        found = []
        for part in tuner_for(model, optimize="speed").attempts(batch, **arguments):
            with part:
                found += [] if part.is_trial else part.batch["place"].tolist()
                part.backward(tokens(model, part.batch))
        return found[-12:]

    assert places() == list(range(12))
    assert places(reorders=True)[:3] == [1, 7, 4]


@pytest.mark.parametrize(("overhead", "is_cut"), [(5, True), (5000, False)])
def test_batches_are_cut_only_while_that_is_measured_to_be_faster(overhead, is_cut, monkeypatch):
    model = Tagger()
    function, tuner = Watched(tokens, model), tuner_for(model, optimize="speed")
    monkeypatch.setattr(
        trimming, "perf_counter", lambda: sum(function.areas) + overhead * len(function.areas)
    )
    cuts = [len(tuner.step(function, make_batch(step)).slices) > 1 for step in range(30)]
    assert cuts[20:] == [is_cut] * 10


def test_a_fault_in_any_call_leaves_the_plain_result():
    for nth in range(1, 40, 2):
        calls = itertools.count(1)

        def loss(model, batch, nth=nth, calls=calls):
            if model is ours and next(calls) == nth:
                raise out_of_memory()
            return tokens(model, batch)

        train(loss, [make_batch(step) for step in range(2)], ours := Tagger())
