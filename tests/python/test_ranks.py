"""Real processes and real allocation failures, against one plain process on the joined batch."""

import copy
import json
from contextlib import nullcontext

import batchfit
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from batchfit._parallel import buckets
from ddp_support import SAMPLES, adam, assert_identical, pair, share_out
from support import as_bits, assert_same_weights, classifier, limited, make_batch, mlp, plain_step
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


def each_allocation_fails_in_turn(rank, memory):
    """Forward, backward, the exchange with the others and the update, in steps 1 and 2."""
    start, seen = mlp(), []
    batch, joined = share_out(rank)
    for failing_step in (0, 1):
        for nth in range(1, 1000):
            model, tuner, plain, optimizer = pair(
                copy.deepcopy(start), update_guard="snapshot", max_grad_norm=1e9
            )
            before = memory.refusals
            for step in range(2):
                strikes = step == failing_step and rank == dist.get_world_size() - 1
                with memory.failing(nth) if strikes else nullcontext():
                    result = tuner.step(classifier(model), batch)
                torch.testing.assert_close(
                    result.loss, plain_step(optimizer, classifier(plain), joined)
                )
            assert_same_weights(model.module, plain)
            seen.append(as_bits(model))
            struck = torch.tensor(memory.refusals - before)
            dist.all_reduce(struck)
            if not struck:
                break
        assert nth > 30
    return seen


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.slow
def test_any_allocation_may_fail_on_one_rank(run_ranks, count):
    assert_identical(run_ranks(count, each_allocation_fails_in_turn))


def capped_rank(rank, memory, journal):
    buckets.MAX_BUCKET_BYTES = 4096
    layers = [nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 2), nn.Linear(2, 256)]
    model, tuner, plain, optimizer = pair(mlp(*layers, width=256), journal=journal)
    slices = []
    for step in range(4):
        batch, joined = share_out(rank, lambda samples: make_batch(16 * samples))
        with memory.room(5 << 20) if rank == 1 and step != 1 else nullcontext():
            slices.append(len(tuner.step(classifier(model), batch).slices))
        plain_step(optimizer, classifier(plain), joined)
    assert_same_weights(model.module, plain)
    return as_bits(model), slices


@pytest.mark.parametrize("count", [2, 3])
def test_a_rank_under_a_cap_has_its_own_slices_and_journal(run_ranks, tmp_path, count):
    weights, slices = zip(*run_ranks(count, capped_rank, tmp_path / "run.jsonl"), strict=True)
    assert_identical(weights)
    assert slices[0] == [1] * 4 and min(slices[1]) > 1
    for rank in range(count):
        lines = list(map(json.loads, (tmp_path / f"run.rank{rank}.jsonl").read_text().splitlines()))
        assert lines[0]["rank"] == rank
        assert any(line["event"] == "fault" for line in lines) == (rank == 1)


def tight_update(rank, memory, accumulates):
    """The update's need cannot be reserved on rank 1, so every rank must take a snapshot."""
    model, tuner, plain, optimizer = pair(mlp(nn.Linear(512, 512), width=512), max_wait_seconds=5)
    hoard, attempts = [], []
    tuner._rollback.on_roll_back = hoard.clear
    for step in range(3):
        batch, joined = share_out(rank, lambda _: make_batch(2))
        with memory.room(16 << 20):
            if rank == 1 and step != 1:
                hoard.append(torch.empty(13 << 20, dtype=torch.uint8))
            if accumulates:
                tuner.backward(classifier(model), batch)
            result = tuner.update() if accumulates else tuner.step(classifier(model), batch)
        attempts.append(result.attempts)
        plain_step(optimizer, classifier(plain), joined)
    assert attempts == [2, 1, 2]
    assert_same_weights(model.module, plain)
    return as_bits([model, tuner.optimizer])


@pytest.mark.parametrize("accumulates", [False, True])
def test_an_update_that_does_not_fit_on_one_rank_is_redone_on_all(run_ranks, accumulates):
    assert_identical(run_ranks(2, tight_update, accumulates))


def squeezed(rank, loss_fn):
    return limited(loss_fn, 20 if rank == 1 else 1000)


def weighted_terms(rank, memory):
    def with_gaps(samples):
        rows, labels = make_batch(samples)
        return rows, labels.masked_fill(
            torch.rand(samples) < {64: 1, 96: 0.7, 40: 0}[samples], -100
        )

    def terms(net):
        return lambda b: {"class": classifier(net)(b), "size": net(b[0]).square().mean()}

    def tokens(b):
        return (b[1] != -100).sum()

    model, tuner, plain, optimizer = pair(mlp())
    batch, joined = share_out(rank, with_gaps)
    tuner.step(squeezed(rank, classifier(model)), batch, weight=tokens)
    plain_step(optimizer, classifier(plain), joined)

    expected = terms(plain)(joined)
    result = tuner.step(squeezed(rank, terms(model)), batch, weight={"class": tokens})
    torch.testing.assert_close(result.losses, expected)
    plain_step(optimizer, lambda b: sum(terms(plain)(b).values()), joined)

    tuner.step(squeezed(rank, lambda b: model(b[0]).sum()), batch, reduction="sum")
    plain_step(optimizer, lambda b: plain(b[0]).sum(), joined)

    other, other_joined = share_out(rank)
    for part, whole in ((batch, joined), (other, other_joined)):
        tuner.backward(squeezed(rank, classifier(model)), part, weight=tokens)
        classifier(plain)(whole).backward()
    tuner.update()
    optimizer.step()

    lone = [column[: 5 * (rank == 1)] for column in other_joined]
    result = tuner.step(classifier(model), lone)
    loss = plain_step(optimizer, classifier(plain), [column[:5] for column in other_joined])
    torch.testing.assert_close(result.loss, loss)
    assert_same_weights(model.module, plain)
    return as_bits(model)


def test_tokens_terms_sums_accumulation_and_empty_batches_are_weighted_over_all_ranks(run_ranks):
    assert_identical(run_ranks(3, weighted_terms))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 3).double() for _ in range(3))

    def forward(self, rows, choices):
        outputs = rows.new_zeros(len(rows), 3)
        for choice in choices.unique():
            outputs[choices == choice] = self.experts[choice](rows[choices == choice])
        return outputs


def unused_parameters(rank, memory, settings):
    def loss_of(net):
        return lambda b: F.cross_entropy(net(b[0], choices=b[2]), b[1])

    model, tuner, plain, optimizer = pair(Experts(), lambda net: DDP(net, **settings))
    for _ in range(3):
        batch, joined = share_out(rank, lambda n: (*make_batch(n), torch.full((n,), int(n > 64))))
        tuner.step(squeezed(rank, loss_of(model)), batch)
        plain_step(optimizer, loss_of(plain), joined)
    assert_same_weights(model.module, plain)
    assert len(tuner.optimizer.state) == 4
    return as_bits(model)


@pytest.mark.parametrize(
    "settings",
    [{"find_unused_parameters": True}, {"static_graph": True, "gradient_as_bucket_view": True}],
)
def test_a_parameter_may_be_unused_on_one_rank_or_on_all(run_ranks, settings):
    assert_identical(run_ranks(2, unused_parameters, settings))


def scaler_and_clipping(rank, memory):
    scaler = torch.amp.GradScaler("cpu", growth_interval=1)
    model, tuner, plain, optimizer = pair(
        mlp(dtype=torch.float32), scaler=scaler, max_grad_norm=0.01, update_guard="snapshot"
    )
    batch, joined = share_out(rank, lambda samples: make_batch(samples, torch.float32))
    factor = float("inf") if rank == 1 else 1
    assert not tuner.step(lambda b: classifier(model)(b) * factor, batch).updated
    assert scaler.get_scale() == 32768

    def fail_once(*_):
        hook.remove()
        torch.empty(1 << 60, dtype=torch.uint8)

    if rank == 1:
        hook = tuner.optimizer.register_step_post_hook(fail_once)
    result = tuner.step(squeezed(rank, classifier(model)), batch)
    assert (result.updated, scaler.get_scale()) == (True, 65536)
    classifier(plain)(joined).backward()
    torch.testing.assert_close(result.grad_norm, nn.utils.clip_grad_norm_(plain.parameters(), 0.01))
    optimizer.step()
    assert_same_weights(model.module, plain, 1e-6)
    return as_bits(model)


def test_an_overflow_and_clipping_are_the_same_on_all_ranks(run_ranks):
    assert_identical(run_ranks(2, scaler_and_clipping))


def buffers_and_evaluation(rank, memory, shares):
    net = mlp(nn.BatchNorm1d(16))
    model = DDP(net, broadcast_buffers=shares)
    batch, _ = share_out(rank)
    # A stock step leaves the wrapper with buckets to rebuild, which is a collective.
    plain_step(adam(net), classifier(model), batch)
    tuner, plain = batchfit.Tuner(model, adam(net)), copy.deepcopy(net)
    tuner.step(squeezed(rank, classifier(model)), batch)
    plain(batch[0])
    assert rank == 1 or as_bits(net[1].running_mean) == as_bits(plain[1].running_mean)
    if rank == 1:
        outputs = tuner.map(squeezed(rank, lambda b: model.eval()(b[0])), batch)
        torch.testing.assert_close(outputs, net(batch[0]).detach())
    return as_bits(list(net.buffers()))


@pytest.mark.parametrize("shares", [True, False])
def test_buffers_follow_the_first_rank_and_one_rank_may_evaluate_alone(run_ranks, shares):
    first, second = run_ranks(2, buffers_and_evaluation, shares)
    assert (first == second) == shares


def without_a_wrapper(rank, memory):
    buckets.MAX_BUCKET_BYTES = 256
    dist.new_group([0, 1])
    group = dist.new_group([1, 2])
    if rank == 0:
        return None
    images = [torch.randn(8, 3, 5, 5, dtype=torch.float64) for _ in range(3)]
    nets = [nn.Conv2d(3, 4, 3).double().to(memory_format=torch.channels_last) for _ in range(3)]
    nets[rank].register_buffer("codes", torch.full((2, 3), rank).t())
    tuner = batchfit.Tuner(nets[rank], process_group=group)
    assert nets[rank].codes.eq(1).all()
    nets = [nn.Conv2d(3, 4, 3).double().to(memory_format=torch.channels_last) for _ in range(3)]
    model, plain = nets[rank], copy.deepcopy(nets[1])
    tuner.model, tuner.optimizer = model, adam(model)
    tuner.step(lambda b: model(b).tanh().mean(), images[rank])
    plain_step(adam(plain), lambda b: plain(b).tanh().mean(), torch.cat(images[1:]))
    assert_same_weights(model, plain)
    return as_bits(model)


def test_a_plain_model_in_a_subgroup_starts_from_the_first_ranks_weights(run_ranks):
    assert_identical(run_ranks(3, without_a_wrapper)[1:])


def beside_the_tuner(rank, memory):
    model, tuner, plain, optimizer = pair(mlp())
    batch, joined = share_out(rank)
    failures = iter([True, False, True] * rank)

    def fail_in_a_second_slice(rows):
        torch.empty(1 << 60 if next(failures, False) else 0, dtype=torch.uint8)
        return classifier(model)(rows)

    model(batch[0])
    tuner.step(fail_in_a_second_slice, batch)
    plain_step(optimizer, classifier(plain), joined)

    tuner.optimizer = tuner.optimizer
    assert len(tuner.optimizer._optimizer_step_pre_hooks) == 1
    tuner.backward(classifier(model), batch)
    with pytest.raises(batchfit.Error, match="only this rank's gradients"):
        tuner.optimizer.step()
    model.zero_grad()
    own, tuner.optimizer = tuner.optimizer, None
    assert not own._optimizer_step_pre_hooks
    for _ in range(2):
        tuner.backward(squeezed(rank, classifier(model)), batch)
        classifier(plain)(joined).backward()
    own.step()
    optimizer.step()
    assert_same_weights(model.module, plain)

    model.zero_grad()
    critic = DDP(nn.Linear(3, 1).double())
    with pytest.raises(batchfit.OptionError if rank else batchfit.Error, match="list it among"):
        tuner.step(lambda b: critic(model(b[0])).mean(), batch)
    critic(model.module(batch[0])).mean().backward()
    return as_bits([model, critic.module.weight.grad])


def test_a_forward_an_optimizer_or_a_wrapper_beside_the_tuner_is_never_silently_wrong(run_ranks):
    assert_identical(run_ranks(2, beside_the_tuner))


class Encoder(nn.Module):
    """Its noise depends on how the batch is cut, as dropout's does."""

    def __init__(self):
        super().__init__()
        self.net, self.temperature = mlp(), nn.Parameter(torch.tensor(2.0, dtype=torch.float64))

    def forward(self, rows, noise):
        return self.net(rows) * noise * self.temperature


def coupled(rank, memory, picks):
    def contrast(net, embeddings, labels):
        similarity = embeddings @ embeddings.T / net.temperature
        return -(similarity.log_softmax(1) * (labels[:, None] == labels)).mean()

    def embed(b):
        noise[b[2]] = torch.rand(len(b[2]), 1, dtype=torch.float64) + len(b[2]) / 100
        embeddings = model(b[0], noise[b[2]])
        if rank == 1 and len(b[2]) > 30 and embeddings.requires_grad:
            embeddings.register_hook(lambda _: torch.empty(1 << 60, dtype=torch.uint8))
        return embeddings

    def loss_fn(embeddings, b):
        return contrast(model.module, embeddings, b if picks else b[1])

    model, tuner, plain, optimizer = pair(Encoder())
    batch, joined = share_out(rank)
    first = sum(SAMPLES[:rank])
    batch = (*batch, torch.arange(first, first + SAMPLES[rank]))
    for _ in range(3):
        noise = torch.zeros(len(joined[0]), 1, dtype=torch.float64)
        result = tuner.step_coupled(
            embed, loss_fn, batch, for_loss=(lambda b: b[1]) if picks else None
        )
        dist.all_reduce(noise)
        loss = plain_step(
            optimizer, lambda b, n=noise: contrast(plain, plain(b[0], n), b[1]), joined
        )
        torch.testing.assert_close(result.loss, loss)
        assert (len(result.slices) > 1) == (rank == 1)
    assert_same_weights(model.module, plain)
    return as_bits(model)


@pytest.mark.parametrize(("count", "picks"), [(2, False), (3, True)])
def test_the_coupled_step_takes_the_loss_over_all_ranks_embeddings(run_ranks, count, picks):
    assert_identical(run_ranks(count, coupled, picks))


def note_collectives(_rank, _memory):
    sizes, all_reduce = [], torch.distributed.all_reduce
    torch.distributed.all_reduce = lambda flat, **settings: (
        sizes.append(flat.nbytes),
        all_reduce(flat, **settings),
    )[1]
    model = torch.nn.Linear(3000, 3000)
    group = torch.distributed.group.WORLD
    tuner = batchfit.Tuner(model, torch.optim.SGD(model.parameters(), 1), process_group=group)
    warmed, before = sizes[:], model.weight.detach().clone()
    tuner.step(lambda rows: model(rows).sum(), torch.ones(1, 3000))
    return warmed, sizes[len(warmed) :], torch.allclose(model.weight, before - 1)


def test_no_sum_is_larger_than_those_of_the_warm_up(run_ranks):
    for warmed, later, is_right in run_ranks(2, note_collectives):
        assert is_right and sum(later) > 2 * max(warmed)
        assert all(any(size <= each <= 2 * size for each in warmed) for size in later)
