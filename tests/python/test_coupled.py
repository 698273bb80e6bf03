"""The coupled step, and the check that tells when it is needed."""

import copy
import itertools

import batchfit
import pytest
import torch
import torch.nn.functional as F
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    limited,
    make_batch,
    mlp,
    plain_twin,
    random_bits,
    sgd,
    tuner_for,
)
from torch import nn


def info_nce(embeddings, _batch=None):
    left, right = embeddings
    return F.cross_entropy(left @ right.T, torch.arange(len(left)))


def two_views(model):
    return lambda batch: (model(batch[0]), model(batch[0].flip(1)))


def contrastive(model):
    return lambda batch: info_nce(two_views(model)(batch))


@pytest.mark.parametrize(("most", "calls"), [(16, [16] * 8), (64, [64])])
def test_the_coupled_step_is_the_whole_batchs(most, calls):
    model, batch, seen = mlp(), make_batch(64), []
    expected = plain_twin(model, contrastive, batch)
    embed = limited(lambda b: seen.append(len(b[0])) or two_views(model)(b), most)
    result = tuner_for(model).step_coupled(embed, lambda e, b: (info_nce(e), e[0]), batch)
    assert_same_weights(model, expected)
    assert (seen[-8:], result.outputs.shape, result.exact) == (calls, (64, 3), True)


def test_the_replay_has_the_same_dropout_and_buffers_advance_once():
    model, batch = mlp(nn.BatchNorm1d(16), nn.Dropout(0.5)), make_batch(16)
    plain = copy.deepcopy(model)
    plain[1].momentum = 1 - 0.9 ** (1 / 4)
    torch.manual_seed(1)
    embeddings = torch.cat([plain(part) for part in batch[0].split(4)])
    info_nce((embeddings, F.dropout(embeddings))).backward()
    sgd(plain).step()
    expected_random = random_bits()

    torch.manual_seed(1)
    tuner_for(model).step_coupled(
        limited(lambda b: model(b[0]), 4), lambda e, _: info_nce((e, F.dropout(e))), batch
    )
    assert_same_weights(model, plain)
    assert as_bits(model[1].running_var) == as_bits(plain[1].running_var)
    assert (model[1].num_batches_tracked, random_bits()) == (1, expected_random)


def test_the_coupled_step_has_gradients_under_an_outer_autocast():
    model, batch = mlp(dtype=torch.float32), make_batch(8, torch.float32)
    expected = plain_twin(model, contrastive, batch)
    with torch.autocast("cpu"):
        tuner_for(model, max_slice=4, scaler=torch.amp.GradScaler("cpu")).step_coupled(
            two_views(model), info_nce, batch
        )
    assert_same_weights(model, expected, 2e-3)


@pytest.mark.slow
def test_the_coupled_step_survives_each_failed_allocation(memory):
    for nth in itertools.count(1):
        torch.manual_seed(0)
        model, batch = mlp(), make_batch(4)
        expected, refusals = plain_twin(model, contrastive, batch), memory.refusals
        with memory.failing(nth):
            tuner_for(model, max_slice=2).step_coupled(two_views(model), info_nce, batch)
        assert_same_weights(model, expected)
        if memory.refusals == refusals:
            break
    assert nth > 50


def test_embeddings_without_a_graph_are_refused_at_any_slice():
    model = mlp()
    for max_slice in (8, 4):
        with pytest.raises(batchfit.BatchError, match="no graph"):
            tuner_for(model, max_slice=max_slice).step_coupled(
                torch.no_grad()(two_views(model)), info_nce, make_batch(8)
            )


def masked(model):
    return lambda b: F.cross_entropy(model(b[0]), b[1], ignore_index=0)


@pytest.mark.parametrize(
    ("layers", "make_loss", "arguments", "cause"),
    [
        ([], classifier, {}, None),
        ([nn.Dropout()], classifier, {}, None),
        ([], masked, {"weight": lambda b: b[1].count_nonzero()}, None),
        ([], masked, {}, None),
        ([], masked, {"weight": lambda b: b[1].sum()}, "weight= is wrong"),
        ([], lambda net: lambda b: classifier(net)(b) * len(b[0]), {}, None),
        ([], contrastive, {}, None),
        ([nn.BatchNorm1d(16)], classifier, {}, "BatchNorm"),
        ([nn.RReLU()], classifier, {}, None),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("most", [64, 16])
def test_verify_names_the_cause_and_changes_nothing(
    layers, make_loss, arguments, cause, dtype, most
):
    model, batch = mlp(*layers, dtype=dtype), make_batch(64, dtype)
    model[0].bias.grad = torch.ones_like(model[0].bias)

    def state():
        return as_bits(
            [model, [p.grad for p in model.parameters()], [m.training for m in model]]
        ), random_bits()

    before = state()
    verdict = tuner_for(model).verify(limited(make_loss(model), most), batch, **arguments)
    assert verdict.exact == (cause is None) == (verdict.error < 1e-5)
    assert cause is None or cause in verdict.cause
    assert state() == before


def test_without_checks_verify_judges_the_weights_as_given():
    model, batch = mlp(), make_batch(64)
    verify = tuner_for(model, exact="off").verify
    assert not verify(masked(model), batch).exact
    assert verify(masked(model), batch, weight=lambda b: b[1].count_nonzero()).exact


def test_verify_allows_for_autocast():
    model = mlp(dtype=torch.float32)
    assert (
        tuner_for(model)
        .verify(torch.autocast("cpu")(classifier(model)), make_batch(64, torch.float32))
        .exact
    )


def test_an_embedding_without_a_row_for_each_sample_is_refused_before_any_fault():
    model = mlp()
    with pytest.raises(batchfit.BatchError, match=r"8 samples has shape \(16, 3\)"):
        tuner_for(model).step_coupled(
            lambda b: torch.cat(two_views(model)(b)), info_nce, make_batch(8)
        )
