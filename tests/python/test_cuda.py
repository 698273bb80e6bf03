"""Real faults on a GPU, and the arithmetic of its readings on a mock."""

import copy
import os
import subprocess
import sys
from contextlib import ExitStack

import batchfit
import pytest
import torch
from batchfit._devices.memory import Devices
from support import (
    as_bits,
    assert_same_weights,
    classifier,
    gpu_room,
    limited,
    logged,
    make_batch,
    mlp,
    plain_step,
    sgd,
    tuner_for,
)
from torch import nn

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

MIB = 1 << 20


def test_readings_count_the_cache_as_free_and_respect_the_fraction(monkeypatch):
    stats = {
        "num_alloc_retries": 0,
        "allocated_bytes": {"all": {"current": 100, "peak": 100}},
        "reserved_bytes": {"all": {"current": 300}},
    }
    mocks = {
        "memory_stats_as_nested_dict": lambda _: stats,
        "mem_get_info": lambda _: (600, 1000),
        "get_per_process_memory_fraction": lambda _: 1.0,
        "reset_peak_memory_stats": lambda _: None,
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock, raising=False)
    devices = Devices([torch.device("cuda", 0)])
    assert devices.read() == (800, 1000, -1, 100)
    devices.watch_peak()
    stats["allocated_bytes"]["all"]["peak"] = 250
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 0.5)
    assert devices.read() == (400, 500, 150, 100)
    stats["num_alloc_retries"] = 1
    assert [devices.have_flushed(), devices.have_flushed()] == [True, False]


def test_other_accelerators_are_read_through_the_common_interface(monkeypatch):
    names = (
        "allocated_bytes.all.current",
        "allocated_bytes.all.peak",
        "reserved_bytes.all.current",
    )
    figures = dict(zip(names, (100, 100, 300), strict=True))
    monkeypatch.setattr(torch.accelerator, "memory_stats", lambda _: figures)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda _: (600, 1000))
    monkeypatch.setattr(torch.xpu, "get_per_process_memory_fraction", lambda _: 1.0)
    assert Devices([torch.device("xpu", 0)]).read() == (800, 1000, -1, 100)


def test_slices_run_eagerly_where_cuda_graphs_are_replayed(monkeypatch):
    monkeypatch.setattr(Devices, "replay_graphs", lambda _: True)
    model, runs = mlp(), []

    def compiler(graph, _inputs):
        return lambda *inputs: (runs.append(1), graph(*inputs))[1]

    loss_fn = classifier(torch.compile(model, backend=compiler))
    tuner_for(model, max_slice=4, exact="off").step(loss_fn, make_batch(8))
    assert not runs
    tuner_for(model).step(loss_fn, make_batch(8))
    assert runs == [1]


@pytest.fixture
def allow():
    with ExitStack() as rooms:
        yield lambda extra_bytes: rooms.enter_context(gpu_room(extra_bytes))


def wide_model():
    """Each activation of the whole batch takes 256 MiB. One step comes first, for cuBLAS's sake."""
    model = mlp(nn.BatchNorm1d(8192), nn.Dropout(0.1), dtype=torch.float32, width=8192).cuda()
    batch = [tensor.cuda() for tensor in make_batch(8192, torch.float32)]
    plain_step(sgd(model), classifier(model), batch)
    return model, batch


@needs_gpu
def test_a_real_fault_leaves_no_trace_and_readings_bring_growth(allow):
    model, batch = wide_model()
    clean = copy.deepcopy(model)
    tuner = batchfit.Tuner(model, torch.optim.Adam(model.parameters()), max_wait_seconds=0)
    torch.manual_seed(1)
    allow(400 * MIB)
    result = tuner.step(classifier(model), batch)
    random_state = torch.cuda.get_rng_state()
    assert result.attempts > 1

    allow(1 << 50)
    torch.manual_seed(1)
    batchfit.Tuner(clean, torch.optim.Adam(clean.parameters()), max_slice=result.slices[0]).step(
        classifier(clean), batch
    )
    assert as_bits([model, random_state]) == as_bits([clean, torch.cuda.get_rng_state()])
    assert tuner.step(classifier(model), batch).slices == (8192,)


@needs_gpu
def test_the_policy_sees_the_allocators_readings(allow, tmp_path, caplog):
    caplog.set_level("INFO", "batchfit")
    policy = tmp_path / "show.lua"
    policy.write_text("return { on_commit = function(s) print(s.free_bytes, s.peak_bytes) end }")
    model, batch = wide_model()
    allow(4096 * MIB)
    tuner_for(model, policy=policy).step(classifier(model), batch)
    free_bytes, peak_bytes = map(int, caplog.messages[-1].split()[-2:])
    assert 256 * MIB < peak_bytes < free_bytes < 5000 * MIB


@needs_gpu
def test_real_thrashing_lowers_the_next_steps_slice(allow):
    model = nn.Linear(1, 1).cuda()

    def loss_fn(rows):
        # Neither block can reuse the other's segment, and at 8 samples both do not fit at once.
        for mib, stream in (
            (len(rows) * 40, torch.cuda.current_stream()),
            (len(rows) * 50, other_stream),
        ):
            with torch.cuda.stream(stream):
                torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")
        return model(rows).mean()

    rows, other_stream = torch.ones(8, 1).cuda(), torch.cuda.Stream()
    model(rows).mean().backward()
    allow(600 * MIB)
    tuner = tuner_for(model)
    results = [tuner.step(loss_fn, rows) for _ in range(4)]
    assert [(r.attempts, r.slices) for r in results] == [(1, (8,))] * 3 + [(1, (4, 4))]


@needs_gpu
def test_a_step_without_a_fault_does_not_synchronise():
    model, batch = wide_model()
    tuner = batchfit.Tuner(model, torch.optim.Adam(model.parameters()), max_grad_norm=1.0)
    for _ in range(2):
        tuner.step(classifier(model), batch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert tuner.step(classifier(model), batch).attempts == 1
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_every_devices_random_state_is_restored():
    model, draws = nn.Linear(1, 1).cuda(), []

    def loss_fn(rows):
        draws.append(
            [float(torch.rand((), device=f"cuda:{i}")) for i in range(torch.cuda.device_count())]
        )
        torch.empty(2**50 if len(draws) == 1 else 1, device="cuda")
        return model(rows).mean()

    tuner_for(model).step(loss_fn, torch.ones(2, 1).cuda())
    assert draws[0] == draws[1] != draws[2]


def hungry(model, bytes_per_sample):
    def loss_fn(rows):
        torch.empty(len(rows) * bytes_per_sample, dtype=torch.uint8, device="cuda")
        return model(rows).mean()

    return loss_fn, torch.ones(64, 1).cuda()


@needs_gpu
def test_a_real_leak_is_told_before_any_fault(allow, caplog):
    model, leaked = nn.Linear(1, 1).cuda(), []
    tuner, work = tuner_for(model), hungry(model, MIB)
    tuner.step(*work)
    allow(2048 * MIB)
    while not logged(caplog, "rising by 20 MiB a step"):
        assert tuner.step(*work).attempts == 1
        leaked.append(torch.empty(20 * MIB, dtype=torch.uint8, device="cuda"))
    assert len(leaked) < 20


@needs_gpu
def test_real_fragmentation_is_named(allow, caplog):
    caplog.set_level("INFO", "batchfit")
    model = nn.Linear(1, 1).cuda()
    tuner, work = tuner_for(model), hungry(model, 4 * MIB)
    tuner.step(*work)
    allow(1100 * MIB)
    torch.empty(1024 * MIB, dtype=torch.uint8, device="cuda")
    blocks = [torch.empty(n * MIB, dtype=torch.uint8, device="cuda") for n in (126, 2) * 8]
    del blocks[::2]
    assert tuner.step(*work).attempts > 1
    assert logged(caplog, "likely cause: fragmentation")


NEIGHBOUR = """
import torch
block = torch.empty(int(torch.cuda.mem_get_info()[0] * 0.8), dtype=torch.uint8, device="cuda")
print(flush=True)
input()
"""


@needs_gpu
def test_a_real_second_process_is_named(caplog):
    caplog.set_level("INFO", "batchfit")
    model = nn.Linear(1, 1).cuda()
    tuner, work = tuner_for(model), hungry(model, torch.cuda.mem_get_info()[0] // 128)
    for _ in range(3):
        tuner.step(*work)
    torch.cuda.empty_cache()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], **pipes) as neighbour:
        neighbour.stdout.readline()
        assert tuner.step(*work).attempts > 1
        neighbour.communicate(b"\n")
    assert logged(caplog, "likely cause: another process")
    assert tuner.step(*work).slices == (64,)
    torch.cuda.empty_cache()


@needs_gpu
def test_slices_of_a_model_with_cuda_graphs_give_the_plain_weights():
    model = mlp(dtype=torch.float32).cuda()
    plain, batch = copy.deepcopy(model), [t.cuda() for t in make_batch(8, torch.float32)]
    loss_fn = limited(classifier(torch.compile(model, mode="reduce-overhead")), 8)
    tuner = tuner_for(model)
    for loss_fn.most in (8, 8, 8, 4, 4, 2):
        tuner.step(loss_fn, batch)
        plain_step(sgd(plain), classifier(plain), batch)
    assert_same_weights(model, plain, 1e-4)


ASYNC = """
import batchfit, torch
model = torch.nn.Linear(1, 1).cuda()
tuner = batchfit.Tuner(model, torch.optim.Adam(model.parameters()), max_wait_seconds=0)
def loss_fn(rows):
    torch.empty(len(rows) * torch.cuda.mem_get_info()[1] // 6, dtype=torch.uint8, device="cuda")
    return model(rows).mean()
assert tuner.step(loss_fn, torch.ones(8, 1).cuda()).slices == (4, 4)
"""


@needs_gpu
@pytest.mark.parametrize("settings", ["backend:cudaMallocAsync", "expandable_segments:True"])
def test_other_allocators_real_faults_are_survived(settings):
    torch.cuda.empty_cache()
    environment = {**os.environ, "PYTORCH_CUDA_ALLOC_CONF": settings}
    subprocess.run([sys.executable, "-c", ASYNC], env=environment, check=True)


@needs_gpu
def test_a_large_snapshot_pins_no_memory():
    model = nn.Linear(8192, 8192).cuda()
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    tuner_for(model).step(lambda rows: model(rows).mean(), torch.ones(2, 8192).cuda())
    assert torch.cuda.host_memory_stats().get("allocated_bytes.current", 0) - before < 16 * MIB
