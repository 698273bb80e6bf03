"""batchfit over PyTorch's own CUDA allocator. card_support.py says what stands in for the card."""

import copy
import gc
import inspect
import json
from functools import partial

import batchfit
import neighbour
import pytest
import torch
from batchfit._rollback.snapshot import Snapshot
from card_support import MIB, needs_card, run_on_card
from support import assert_same_weights, classifier, make_batch, mlp, plain_step, sgd
from torch import nn

pytestmark = needs_card

ALLOCATORS = ["", "expandable_segments:True", "backend:cudaMallocAsync"]


def tuner_for(model, optimizer=None, **options):
    return batchfit.Tuner(model, optimizer or sgd(model), max_wait_seconds=0, **options)


def hungry(model, mib_per_sample):
    def loss_fn(rows):
        torch.empty(len(rows) * mib_per_sample * MIB, dtype=torch.uint8)
        return model(rows).mean()

    return loss_fn, torch.ones(64, 1)


def refuse_statistics(*_):
    raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")


def train_through_a_squeeze(card, has_statistics):
    if not has_statistics:
        names = ("memory_stats_as_nested_dict", "reset_peak_memory_stats")
        vars(torch.cuda).update(dict.fromkeys(names, refuse_statistics))
    model, batch = mlp(width=4096), make_batch(1024)
    plain, tuner, results = copy.deepcopy(model), tuner_for(model), []
    for own_mib in (1024, 64, 64, 1024, 1024):
        torch.cuda.empty_cache()
        card.leave(own_mib * MIB)
        results.append(tuner.step(classifier(model), batch))
    card.leave(1024 * MIB)
    for _ in results:
        plain_step(sgd(plain), classifier(plain), batch)
    assert_same_weights(model, plain, 1e-9)
    assert all(result.exact for result in results)
    return [(result.attempts > 1, len(result.slices) > 1) for result in results]


@pytest.mark.parametrize(
    ("settings", "has_statistics"), [*((each, True) for each in ALLOCATORS), ("", False)]
)
def test_each_allocators_faults_are_survived_and_readings_end_the_slices(settings, has_statistics):
    steps = run_on_card(train_through_a_squeeze, has_statistics, settings=settings)
    assert (steps[0], steps[1], steps[4]) == ((False, False), (True, True), (False, False))


def read_in_a_policy(card, policy):
    model = nn.Linear(1, 1)
    kept = torch.empty(100 * MIB, dtype=torch.uint8)
    tuner, work = tuner_for(model, policy=policy), hungry(model, 2)
    readings = []
    for fraction, neighbour_mib in ((1, 0), (1, 300), (0.5, 300)):
        torch.cuda.set_per_process_memory_fraction(fraction)
        card.budget.neighbour_bytes = neighbour_mib * MIB
        tuner.step(*work)
        readings.append([round(int(n) / MIB) for n in card.said("read")[-1].split()[-3:]])
    del kept
    return readings


def test_readings_count_the_cache_as_free_within_the_fraction(tmp_path):
    policy = tmp_path / "show.lua"
    policy.write_text(
        "return { on_commit = function(s)"
        " print('read', s.free_bytes, s.total_bytes, s.peak_bytes) end }"
    )
    found = run_on_card(read_in_a_policy, policy)
    assert found == [[924, 1024, 128], [624, 1024, 128], [412, 512, 128]]


def thrash(card):
    model = nn.Linear(1, 1)

    def loss_fn(rows):
        # A segment serves neither a much smaller block nor a larger one, and both do not fit.
        for mib in (len(rows) * 40, len(rows) * 50):
            torch.empty(mib * MIB, dtype=torch.uint8)
        return model(rows).mean()

    tuner = tuner_for(model)
    results = [tuner.step(loss_fn, torch.ones(8, 1)) for _ in range(6)]
    flushes = card.statistics.flushes
    tuner.step(loss_fn, torch.ones(8, 1))
    return [(r.attempts, r.slices) for r in results], card.statistics.flushes - flushes


def test_steps_that_pass_only_by_flushing_the_cache_are_sliced():
    steps, later_flushes = run_on_card(thrash, total_mib=600, settings="max_split_size_mb:64")
    assert steps[:4] == [(1, (8,))] * 3 + [(1, (4, 4))]
    assert later_flushes == 0


def blocks(*sizes_mib):
    return [torch.empty(mib * MIB, dtype=torch.uint8) for mib in sizes_mib]


def leak(card, tuner, work):
    leaked = []
    while tuner.step(*work).attempts == 1:
        leaked += blocks(20)
    assert card.said("rising by 20 MiB a step")


def other_process(card, tuner, work):
    torch.cuda.empty_cache()
    card.leave(200 * MIB)
    tuner.step(*work)


def lower_limit(_card, tuner, work):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.2)
    tuner.step(*work)


def fragmentation(_card, tuner, work):
    torch.cuda.empty_cache()
    blocks(960)
    kept = blocks(*(118, 2) * 8)[1::2]
    tuner.step(*work)
    del kept


def outlier_input(_card, tuner, work):
    tuner.step(*hungry(tuner.model, 32), size=32)


def large_slice(_card, tuner, work):
    tuner.step(work[0], torch.ones(512, 1))


def give_up(model, loss_fn, batch, optimizer=None, **options):
    with pytest.raises(batchfit.GaveUp):
        tuner_for(model, optimizer, remedies="none", **options).step(loss_fn, batch)


def sample_too_large(_card, tuner, _work):
    give_up(tuner.model, *hungry(tuner.model, 2048), journal=tuner.journal)


def model_too_large(_card, tuner, _work):
    model = nn.Linear(1 << 14, 10_000, bias=False)
    give_up(model, lambda x: model(x).mean(), torch.ones(2, 1 << 14), journal=tuner.journal)


def optimizer_state(_card, tuner, _work):
    model = nn.Linear(1 << 13, 10_000, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    batch = torch.ones(2, 1 << 13)
    give_up(model, lambda x: model(x).mean(), batch, optimizer, journal=tuner.journal)


def whole_batch(_card, tuner, _work):
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    loss_fn, _ = hungry(model, 32)
    give_up(model, loss_fn, torch.randn(64, 1), exact="require", journal=tuner.journal)


def diagnose(card, scenario, journal):
    model = nn.Linear(1, 1)
    tuner, work = tuner_for(model, journal=journal), hungry(model, 4)
    for _ in range(3):
        assert tuner.step(*work).attempts == 1
    tuner.journal = journal.with_name("second.jsonl")
    scenario(card, tuner, work)


@pytest.mark.parametrize(
    "scenario",
    [
        leak,
        other_process,
        lower_limit,
        fragmentation,
        outlier_input,
        large_slice,
        sample_too_large,
        model_too_large,
        optimizer_state,
        whole_batch,
    ],
)
def test_each_cause_is_named(scenario, tmp_path):
    run_on_card(diagnose, scenario, tmp_path / "first.jsonl")
    lines = [line for path in sorted(tmp_path.iterdir()) for line in path.read_text().splitlines()]
    causes = [record["cause"] for record in map(json.loads, lines) if "cause" in record]
    assert causes[-1] == scenario.__name__, causes


def deep(width, dtype=torch.float32):
    layers = [nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Tanh()) for _ in range(8)]
    return nn.Sequential(*layers).to(dtype)


def train_with_remedy(card, name, width, shape, settings, share):
    def train(step):
        torch.manual_seed(0)
        model, batch = deep(width), torch.randn(*shape, width)
        optimizer = torch.optim.AdamW(model.parameters(), **settings)
        take_step = step(model, optimizer)
        results = [take_step(lambda x: model(x).square().mean(), batch) for _ in range(3)]
        return results[-1], [p.detach().numpy().tobytes() for p in model.parameters()]

    _, expected = train(lambda _, optimizer: partial(plain_step, optimizer))
    peak_bytes = card.statistics.peak_bytes
    gc.collect()
    torch.cuda.empty_cache()
    card.budget.total_bytes = int(peak_bytes * share)
    result, found = train(lambda *both: tuner_for(*both, remedies=name).step)
    return result.remedies, found == expected


@pytest.mark.parametrize(
    ("name", "width", "shape", "settings", "share"),
    [
        ("recompute", 16, (1, 1 << 18), {}, 0.8),
        ("offload", 16, (1, 1 << 18), {}, 0.6),
        ("single_tensor_update", 2048, (1,), {"foreach": True}, 0.95),
        ("offload_optimizer", 2048, (1,), {"foreach": True}, 0.6),
    ],
)
def test_each_remedy_saves_a_step_with_the_plain_bits(name, width, shape, settings, share):
    assert run_on_card(train_with_remedy, name, width, shape, settings, share) == ((name,), True)


def sum_off_the_card(card):
    model, batch = deep(2048, torch.bfloat16), torch.randn(32, 2048).bfloat16()
    tuner = tuner_for(model, max_slice=1, exact="off")
    card.budget.total_bytes = card.statistics.allocated_bytes * 3
    return tuner.step(lambda x: model(x).square().mean(), batch).remedies


def test_float32_sums_leave_a_card_that_has_no_room_for_them():
    assert run_on_card(sum_off_the_card) == ("offload_accumulation",)


class EightBit(torch.optim.Optimizer):
    """Like bitsandbytes' optimizers: a byte of state for a weight, and few temporaries."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            if not state:
                state["signs"] = torch.zeros_like(weight, dtype=torch.int8)
            for part, grad, signs in zip(
                *(t.chunk(16) for t in (weight, weight.grad, state["signs"])), strict=True
            ):
                part.sub_(signs.copy_(grad.sign()), alpha=self.defaults["lr"])


def list_optimizers():
    """LBFGS needs a closure, and is refused."""
    stock = [kind for kind in vars(torch.optim).values() if inspect.isclass(kind)]
    for kind in [*stock, EightBit]:
        if kind not in (torch.optim.Optimizer, torch.optim.LBFGS):
            ways = {"foreach", "fused"} & inspect.signature(kind).parameters.keys()
            yield from (
                (kind, settings) for settings in [{}, *({way: True} for way in sorted(ways))]
            )


def run_every_optimizer(card):
    snapshots, save = [], Snapshot.save
    Snapshot.save = lambda *both, **named: (snapshots.append(1), save(*both, **named))

    def train(kind, settings, step):
        gc.collect()
        torch.cuda.empty_cache()
        torch.manual_seed(0)
        if kind is torch.optim.SparseAdam:
            model, batch = nn.Embedding(4096, 256, sparse=True), torch.arange(2048)
        else:
            shapes = [(64, 16384), (16384, 64), (64, 6000), (6000, 32)]
            model = nn.Sequential(*(nn.Linear(*shape, bias=False) for shape in shapes))
            batch = torch.randn(4, 64)
        take_step = step(model, kind(model.parameters(), lr=1e-4, **settings))
        seen = []
        for _ in range(8):
            result = take_step(lambda x: model(x).square().mean(), batch)
            seen.append((card.statistics.flushes, len(snapshots), getattr(result, "slices", None)))
        return seen, card.budget.used_bytes, len(batch)

    costly = {}
    for kind, settings in list_optimizers():
        card.budget.total_bytes = 1024 * MIB
        _, used_bytes, _ = train(
            kind, settings, lambda _, optimizer: partial(plain_step, optimizer)
        )
        card.budget.total_bytes = used_bytes + 2 * MIB
        seen, _, samples = train(kind, settings, lambda *both: tuner_for(*both).step)
        if set(seen) != {(*seen[0][:2], (samples,))}:
            costly[f"{kind.__name__} {settings}"] = seen
    return costly, len(snapshots)


@pytest.mark.parametrize("settings", ALLOCATORS[:2])
@pytest.mark.slow
def test_on_a_card_that_just_holds_the_plain_loop_no_optimizer_pays_anything(settings):
    costly, snapshots = run_on_card(run_every_optimizer, settings=settings)
    assert costly == {}
    assert snapshots >= len(list(list_optimizers())) > 25


@pytest.mark.parametrize("make", [neighbour.resnet, neighbour.llama])
def test_training_beside_a_restless_neighbour_gives_the_plain_weights(make):
    neighbour.check(make, 30)


def update_beside_a_neighbour(card):
    """Gives how the second step ends in each room. The blocks differ, so their order matters."""
    endings = []
    for own_mib in (0, *range(70, 110, 4)):
        card.leave(1024 * MIB)
        model = nn.ParameterList(torch.ones(rows, 256) for rows in (1500, 12000))
        tuner = tuner_for(model, torch.optim.Adam(model.parameters()), remedies="none")
        step = partial(tuner.step, lambda x, net=model: x.sum() * sum(w.sum() for w in net))
        step(torch.ones(1))
        if own_mib:
            torch.cuda.empty_cache()
        card.leave(own_mib * MIB)
        try:
            endings.append(step(torch.ones(1)).updated)
        except batchfit.GaveUp:
            endings.append(False)
        del model, tuner, step
        gc.collect()
        torch.cuda.empty_cache()
    return endings


def test_an_update_whose_blocks_were_reserved_never_tears():
    assert set(run_on_card(update_beside_a_neighbour)) == {False, True}


def take_turns(card):
    experts = nn.ModuleList(nn.Linear(1024, 1024, bias=False) for _ in range(8))
    tuner = tuner_for(experts, torch.optim.Adam(experts.parameters()))
    for turn in range(24):
        if turn == 8:
            card.leave(card.budget.used_bytes + 2 * MIB)
        tuner.step(lambda x, net=experts[turn % 8]: net(x).sum(), torch.ones(1, 1024))
    return card.statistics.flushes


def test_idle_parameters_are_not_reserved_for():
    assert run_on_card(take_turns) == 0


def train_where_the_driver_spills(card, spill):
    card.budget.may_spill = True
    model = nn.Linear(1, 1)
    tuner, work = tuner_for(model, spill=spill), hungry(model, 8)
    torch.cuda.set_per_process_memory_fraction(0.75)
    largest = []
    for neighbour_mib in (0, 600, 600, 0):
        card.budget.neighbour_bytes = neighbour_mib * MIB
        if spill == "allow":
            torch.cuda.empty_cache()
        largest.append(max(tuner.step(*work).slices))
        assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(0.75)
    return largest, card.budget.spills


@pytest.mark.parametrize("settings", ALLOCATORS)
def test_memory_that_would_spill_is_a_fault(settings):
    (roomy, *squeezed, roomy_again), spills = run_on_card(
        train_where_the_driver_spills, "fault", settings=settings
    )
    assert (roomy, roomy_again, spills) == (64, 64, 0) and max(squeezed) <= 37


def overlap_two_steps(card):
    models = [nn.Linear(1, 1), nn.Linear(1, 1)]
    tuners = [tuner_for(model, spill="fault") for model in models]
    loops = [iter(tuner.attempts(torch.ones(4, 1))) for tuner in tuners]
    parts = [next(loop) for loop in loops]
    fractions = []
    for model, loop, part in zip(models, loops, parts, strict=True):
        with part:
            part.backward(model(part.batch).mean())
        assert next(loop, None) is None
        fractions.append(torch.cuda.get_per_process_memory_fraction())
    return fractions


def test_the_cap_ends_with_the_last_of_two_steps_that_overlap():
    between, after = run_on_card(overlap_two_steps)
    assert between < after == 1


def test_spilling_can_be_allowed():
    largest, spills = run_on_card(train_where_the_driver_spills, "allow")
    assert largest == [64] * 4 and spills > 0
