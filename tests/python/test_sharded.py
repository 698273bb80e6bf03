"""Ranks that wait for each other inside a step, against the plain loop on their joined batches."""

import logging
import subprocess
import sys
from contextlib import nullcontext
from functools import partial
from logging.handlers import BufferingHandler

import batchfit
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from sharded import (
    MAX_NORM,
    WAYS,
    Net,
    Run,
    SumOverRanks,
    adamw,
    classify,
    contrast,
    fail_each_allocation,
    fsdp2,
    mesh,
    ranks_for,
    whole_weights,
)
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.tensor.parallel import ColwiseParallel, loss_parallel, parallelize_module

FSDP = ["FSDP2", "FSDP1", "FSDP1, original parameters"]
MAIN_WAYS = [*FSDP, "tensor parallelism"]
MANY = 512


def on_rank_1(**options):
    return options if dist.get_rank() == 1 else {}


def sweep(rank, memory, way, stride):
    return [fail_each_allocation(rank, memory, way, steps, stride) for steps in (0, 2)]


@pytest.mark.parametrize(("way", "count"), [*((way, ranks_for(way)) for way in WAYS), ("FSDP2", 3)])
@pytest.mark.slow
def test_a_failed_allocation_gives_a_clean_step_or_tears_it_on_all_ranks(run_ranks, way, count):
    (first, third), *others = run_ranks(count, sweep, way, 43 if count == 2 else 97)
    assert all(each == [first, third] for each in others)
    assert "torn" not in first and "in slices" in first and len(third) > 1


def without_a_fault(rank, memory, way):
    ours, stock = Run(way), Run(way)
    for _ in range(3):
        own, joined = ours.draw()
        result, loss = ours.tuner.step(ours.loss, own), ours.step_plainly(joined)
        assert abs(result.loss - loss) < 1e-6 and result.attempts == 1
        stock.loss(own).backward()
        clip = partial(nn.utils.clip_grad_norm_, stock.model.parameters())
        getattr(stock.model, "clip_grad_norm_", clip)(MAX_NORM)
        stock.optimizer.step()
        stock.optimizer.zero_grad()
    assert torch.equal(whole_weights(ours.model), whole_weights(stock.model))


def each(rank, memory, case, ways, *arguments):
    logging.disable(logging.INFO)
    for way in ways:
        try:
            case(rank, memory, way, *arguments)
        except Exception as error:
            raise AssertionError(f"with {way}") from error


@pytest.mark.parametrize("count", [2, 3])
def test_without_a_fault_the_weights_are_stock_fsdps_bit_for_bit(run_ranks, count):
    run_ranks(count, each, without_a_fault, FSDP)


def under_a_cap(rank, memory, way):
    run = Run(way, partial(Net, depth=6), exact="require")
    run.step(2)
    own, joined = run.draw(MANY)
    run.step_plainly(joined)
    room = 0.3 * memory.need(lambda: run.tuner.step(run.loss, own))
    for _ in range(2):
        own, joined = run.draw(MANY)
        run.step_plainly(joined)
        with memory.room(room) if rank == 1 else nullcontext():
            result = run.tuner.step(run.loss, own)
        assert result.exact and len(result.slices) > 1
    run.assert_plain_weights()
    assert any(len(run.step(MANY).slices) == 1 for _ in range(80))


@pytest.mark.slow
def test_a_cap_on_one_rank_slices_all_until_memory_is_back(run_ranks):
    run_ranks(2, each, under_a_cap, MAIN_WAYS)


def short_in_turn(rank, memory):
    """Each rank's probes are of no use while the other does not probe too."""
    run, limit = Run("FSDP2", exact="off"), [8]

    def loss(batch):
        if len(batch[0]) > limit[0]:
            raise MemoryError
        return run.loss(batch)

    def count_slices(steps):
        return [len(run.tuner.step(loss, run.draw()[0]).slices) for _ in range(steps)]

    limit[0] = (8, 4)[rank]
    assert count_slices(3)[-1] == 2
    limit[0] = (2, 4)[rank]
    assert count_slices(7)[-1] == 4
    limit[0] = 8
    assert count_slices(60)[-1] == 1


def test_slices_grow_back_after_each_rank_has_had_its_own_shortage(run_ranks):
    run_ranks(2, short_in_turn)


def contrastive(rank, memory, way):
    run = Run(way, loss=lambda model, batch: contrast(model(batch[0])), **on_rank_1(max_slice=3))
    if "FSDP" in way:
        run.plain_loss = lambda batch: sum(contrast(run.plain(x)) / 2 for x in batch[0].chunk(2))
    for _ in range(2):
        result = run.step()
        assert result.exact and result.slices == (3, 3, 2)
    run.assert_plain_weights()


def test_a_loss_that_compares_samples_is_sliced_exactly(run_ranks):
    run_ranks(2, each, contrastive, [*MAIN_WAYS, "a loss that gathers"])


def with_remedies(rank, memory, way, folder):
    for name in ("recompute", "offload", "offload_optimizer"):
        policy = folder / f"{name}{rank}.lua"
        policy.write_text(
            f'return {{ plan = function() return {{ remedies = {{ "{name}" }} }} end }}'
        )
        run = Run(way, **on_rank_1(policy=policy), **({"max_slice": 4} if rank == 0 else {}))
        for _ in range(3):
            result = run.step()
            assert (result.remedies, result.slices, result.exact) == ((name,), (4, 4), True)
        run.assert_plain_weights()


def test_one_ranks_remedy_and_anothers_slices_are_taken_by_all(run_ranks, tmp_path):
    run_ranks(2, each, with_remedies, MAIN_WAYS, tmp_path)


def labelled(batch):
    return (batch[1] >= 0).sum()


def masked_mean(model, batch):
    losses = F.cross_entropy(model(batch[0]), batch[1], reduction="none")
    return losses.sum() / labelled(batch)


def over_all_ranks_tokens(model, batch):
    count = labelled(batch)
    dist.all_reduce(count)
    return 2 * F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / count


def token_means(rank, memory, way):
    cases = [(classify, labelled), (masked_mean, labelled), (classify, None), (masked_mean, None)]
    for loss, weight in [*cases, (over_all_ranks_tokens, None)]:
        run = Run(way, loss=loss, exact="require", **on_rank_1(max_slice=2))
        run.plain_loss = partial(classify, run.plain)
        if loss is not over_all_ranks_tokens and weight is None:
            run.plain_loss = lambda batch, plain=run.plain: sum(
                classify(plain, part) / 2 for part in zip(*(c.chunk(2) for c in batch), strict=True)
            )
        for unlabelled in [[], [1], [0, 1, 2, 9], *[range(8)] * (weight is not None)]:
            own, joined = run.draw()
            joined[1][list(unlabelled)] = -100
            expected, result = (
                run.step_plainly(joined),
                run.tuner.step(run.loss, own, weight=weight),
            )
            assert result.exact and len(result.slices) == 4
            assert abs(result.loss - expected) < 1e-5, (loss, weight, unlabelled)
        run.assert_plain_weights()


@pytest.mark.slow
def test_means_over_tokens_are_exact_also_where_a_slice_or_a_rank_has_none(run_ranks):
    run_ranks(2, each, token_means, FSDP[:2])


def over_all_ranks_samples(model, batch):
    count = torch.tensor(len(batch[0]))
    dist.all_reduce(count)
    return 2 * F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / count


def uneven(rank, memory, way):
    run = Run(way, **({"max_slice": 2} if rank == 0 else {}))
    run.plain_loss = lambda batch: sum(
        classify(run.plain, part) / 2
        for part in zip(*(column.tensor_split([8]) for column in batch), strict=True)
    )
    assert run.step((8, 3)).slices == [(3, 3, 2), (1, 1, 1)][rank]
    assert len(run.step((8, 1)).slices) == 1
    run.assert_plain_weights()
    with pytest.raises(batchfit.Error, match="every rank needs a sample"):
        run.tuner.step(run.loss, run.draw((8, 0))[0])
    run.step()
    run.assert_plain_weights()


def uneven_with_its_own_count(rank, memory, way):
    for limit in (None, 4):
        run = Run(way, loss=over_all_ranks_samples, max_slice=limit)
        run.plain_loss = partial(classify, run.plain)
        assert all(run.step((11, 5)).exact for _ in range(2))
        run.assert_plain_weights()
    logging.getLogger("batchfit").addHandler(kept := BufferingHandler(10))
    for _ in range(2):
        run.tuner.step(run.loss, run.draw()[0], weight=labelled)
    assert sum("weighted twice" in record.getMessage() for record in kept.buffer) == 1


def uneven_with_shared_gradients(rank, memory, way):
    run = Run(way, **on_rank_1(max_slice=3))
    run.loss = lambda batch: SumOverRanks.apply(run.model(batch[0]).square().sum()).sqrt()
    run.plain_loss = lambda batch: run.plain(batch[0]).square().sum().sqrt()
    assert run.step((8, 8)).exact
    run.assert_plain_weights()
    assert run.step((7, 8)).exact is False


def test_batches_of_different_sizes_get_as_many_slices(run_ranks):
    run_ranks(2, each, uneven, FSDP[:2])
    run_ranks(2, each, uneven_with_its_own_count, ["FSDP2", "ZeRO"])
    run_ranks(2, each, uneven_with_shared_gradients, ["FSDP2", "ZeRO"])


def failing_once(function, nth):
    calls = []

    def run(batch):
        value = function(batch)
        calls.append(None)
        if len(calls) == nth and dist.get_rank() == 1:
            raise MemoryError
        return value

    return run


def with_a_teacher(rank, memory, way, teachers_way):
    """The tuner is not told of it. Its second block has a fault, in trials and in real slices."""
    run = Run(way, exact="require", **on_rank_1(max_slice=4))
    teacher, plain = (
        (torch.manual_seed(1), Net().to(run.dtype).requires_grad_(False))[1] for _ in range(2)
    )
    calls = []

    def fail_at_times(*_):
        calls.append(None)
        if rank == 1 and len(calls) == failing_call:
            raise MemoryError

    teacher.blocks[1].up.register_forward_hook(fail_at_times)
    teacher = WAYS[teachers_way](teacher)
    run.loss = lambda batch: F.mse_loss(run.model(batch[0]), teacher(batch[0]))
    run.plain_loss = lambda batch: F.mse_loss(run.plain(batch[0]), plain(batch[0]))
    for failing_call in (0, 1, 2):
        calls.clear()
        result = run.step()
        assert result.exact and (result.attempts > 1 or not failing_call)
    run.assert_plain_weights()


def test_a_sharded_teacher_that_the_tuner_was_not_given(run_ranks):
    run_ranks(2, each, with_a_teacher, ["FSDP2", "ZeRO"], "FSDP2")
    run_ranks(2, each, with_a_teacher, ["FSDP1"], "FSDP1")


def with_a_distributed_loss(rank, memory):
    run = Run("tensor parallelism", **on_rank_1(max_slice=3))
    parallelize_module(run.model.head, mesh(), ColwiseParallel(use_local_output=False))
    run.tuner.model, run.tuner.optimizer = run.model, adamw(run.model.parameters())
    with loss_parallel():
        assert run.step().exact
    run.assert_plain_weights()


def test_a_loss_that_is_a_dtensor(run_ranks):
    run_ranks(2, with_a_distributed_loss)


def other_calls(rank, memory, way):
    run = Run(way)
    (first, first_joined), (second, second_joined) = run.draw(), run.draw()
    with torch.no_grad():
        outputs = run.tuner.map(failing_once(lambda batch: run.model(batch[0]), 1), first)
        torch.testing.assert_close(outputs, run.plain(first[0]))
    if rank == 0:
        assert run.tuner.verify(run.loss, first).exact
        assert run.tuner.drill(run.loss, first).passed
    run.plain_loss(first_joined).backward()
    run.step_plainly(second_joined)
    with getattr(run.model, "no_sync", nullcontext)():
        run.tuner.backward(run.loss, first)
    assert run.tuner.backward(failing_once(run.loss, 1), second).attempts > 1
    run.tuner.update()
    run.assert_plain_weights()

    run.plain_loss(first_joined).backward()
    run.step_plainly(second_joined)
    run.tuner.step(failing_once(run.loss, 2), batchfit.MicroBatches([first, second]))
    run.assert_plain_weights()


def test_evaluating_verifying_and_accumulating(run_ranks):
    run_ranks(2, each, other_calls, MAIN_WAYS)


def keeps_no_whole_gradients(rank, memory):
    run = Run("FSDP2", partial(Net, width=64, depth=24), max_slice=2)
    run.step()
    whole_bytes, own = sum(p.nbytes for p in run.plain.parameters()), run.draw()[0]
    run.model.set_requires_gradient_sync(False)
    assert memory.need(lambda: run.tuner.step(run.loss, own)) < 0.8 * whole_bytes


def test_slices_keep_no_unsharded_gradients(run_ranks):
    run_ranks(2, keeps_no_whole_gradients)


class Experts(Net):
    """Each block takes the rows of one sign, and is left out if there are none."""

    def forward(self, rows):
        hidden = torch.zeros_like(rows)
        for block, chosen in zip(self.blocks, (rows[:, 0] > 0, rows[:, 0] <= 0), strict=True):
            if chosen.any():
                hidden = hidden.index_put((chosen,), block(rows[chosen]))
        return self.head(hidden).clone()


def experts(rank, memory, way):
    run = Run(way, Experts, **on_rank_1(max_slice=4))
    own, joined = run.draw()
    joined[0][:, 0] = torch.tensor([1, -1, -1, 1]).repeat_interleave(4)
    run.step_plainly(joined)
    result = run.tuner.step(run.loss, own)
    assert result.exact and result.slices == (8,)


def test_slices_that_would_gather_different_layers_are_not_run(run_ranks):
    run_ranks(2, each, experts, ["FSDP2"])


def checkpointed(rank, memory, folder):
    def state_of(run):
        weights, moments = get_state_dict(run.model, run.optimizer)
        return {"weights": weights, "moments": moments}

    run = Run("FSDP2", **on_rank_1(max_slice=3))
    run.step()
    saving = dcp.async_save(
        state_of(run), checkpoint_id=folder, process_group=dist.new_group(backend="gloo")
    )
    own, _ = run.draw()
    run.tuner.step(run.loss, own)
    saving.result()

    resumed = Run("FSDP2", **on_rank_1(max_slice=3))
    dcp.load(state := state_of(resumed), checkpoint_id=folder)
    set_state_dict(
        resumed.model,
        resumed.optimizer,
        model_state_dict=state["weights"],
        optim_state_dict=state["moments"],
    )
    resumed.tuner.load_state_dict(run.tuner.state_dict())
    resumed.tuner.step(resumed.loss, own)
    assert torch.equal(whole_weights(resumed.model), whole_weights(run.model))


def test_a_distributed_checkpoint_is_written_beside_a_step_and_resumes_it(run_ranks, tmp_path):
    run_ranks(2, checkpointed, tmp_path)


def scaled(rank, memory):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
    run = Run("FSDP2", scaler=scaler)
    own, joined = run.draw()
    assert not run.tuner.step(lambda b: run.loss(b) * (torch.inf if rank else 1), own).updated
    run.step_plainly(joined)
    assert run.tuner.step(failing_once(run.loss, 1), own).updated
    assert scaler.get_scale() == 2.0**9
    run.assert_plain_weights()


def test_an_overflow_on_one_rank_holds_back_the_update_on_all(run_ranks):
    run_ranks(2, scaled)


def journaled(rank, memory, folder):
    run = Run("FSDP2", journal=folder / "run.jsonl")
    run.tuner.step(failing_once(run.loss, 1), run.draw()[0])


def test_a_report_reads_the_ranks_journals_and_a_replay_leaves_their_steps_out(run_ranks, tmp_path):
    run_ranks(2, journaled, tmp_path)
    command = [sys.executable, "-m", "batchfit"]
    journals = sorted(tmp_path.glob("run.rank*.jsonl"))
    assert "1 fault" in subprocess.check_output([*command, "report", *journals], text=True)
    replay = subprocess.run([*command, "replay", journals[1]], capture_output=True, text=True)
    assert "0 of 0 decisions came out the same; 1 step could not be followed" in replay.stdout


def sharded_late(rank, memory):
    model = Net()
    alone, together = batchfit.Tuner(model), batchfit.Tuner(model, process_group=dist.group.WORLD)
    fsdp2(model)
    batch = torch.ones(4, 12), torch.ones(4).long()
    with pytest.raises(batchfit.OptionError, match="sharded since the tuner was made"):
        alone.backward(partial(classify, model), batch)
    together.model, together.optimizer = model, adamw(model.parameters())
    assert together.is_sharded and together.step(partial(classify, model), batch).updated


def test_a_model_that_is_sharded_later_must_be_given_again(run_ranks):
    run_ranks(2, sharded_late)
