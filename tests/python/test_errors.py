"""Which errors a smaller slice can cure, and what becomes of the others."""

import time

import pytest
from batchfit._devices.memory import Devices
from support import (
    classifier,
    limited,
    make_batch,
    mlp,
    out_of_memory,
    tuner_for,
)


@pytest.mark.parametrize(
    ("message", "calls"),
    [
        ("CUDA error: out of memory", [8, 4, 4]),
        ("CUDA driver error: device not ready", [8, 4, 4]),
        ("x INTERNAL ASSERT FAILED at CUDACachingAllocator.cpp:1", [8, 4, 4]),
        ("input tensor must fit into 32-bit index math", [8, 4, 4]),
        ("CUDA error: an illegal memory access was encountered", [8]),
        ("size mismatch", [8]),
    ],
)
def test_only_what_a_smaller_slice_can_cure_is_retried(message, calls):
    model, seen, error = mlp(), [], RuntimeError(message)

    def loss_fn(batch):
        seen.append(len(batch[0]))
        if seen[-1] > 4:
            raise error
        return classifier(model)(batch)

    if len(calls) > 1:
        tuner_for(model, exact="off").step(loss_fn, make_batch(8))
    else:
        with pytest.raises(RuntimeError) as raised:
            tuner_for(model).step(loss_fn, make_batch(8))
        assert raised.value is error
        assert raised.traceback[-1].name == "loss_fn"
    assert seen == calls


@pytest.mark.parametrize(("remedies", "rungs"), [("none", 0), ("offload", 4)])
def test_a_suspect_error_that_stays_comes_back_without_waiting(monkeypatch, remedies, rungs):
    monkeypatch.setattr(time, "sleep", pytest.fail)
    error, calls = RuntimeError("CUDA driver error: device not ready"), []

    def loss_fn(batch):
        calls.append(batch)
        raise error

    tuner = tuner_for(
        mlp(), max_wait_seconds=300, on_exhausted="skip", remedies=remedies, exact="off"
    )
    with pytest.raises(RuntimeError) as raised:
        tuner.step(loss_fn, make_batch(8))
    assert raised.value is error
    assert [len(batch[0]) for batch in calls] == [8, 4, 2, 1, *[1] * rungs, 8]


@pytest.mark.parametrize(
    "error", [RuntimeError("CUDA driver error: device not ready"), KeyError("own"), StopIteration()]
)
def test_an_error_in_a_check_comes_back_as_it_is(monkeypatch, error):
    monkeypatch.setattr(time, "sleep", pytest.fail)

    def loss_fn(batch):
        raise out_of_memory() if len(batch[0]) == 8 and type(error) is not RuntimeError else error

    with pytest.raises(type(error)) as raised:
        tuner_for(mlp(), max_wait_seconds=300).step(loss_fn, make_batch(8))
    assert raised.value is error


def test_a_fault_on_a_dead_device_is_not_retried(monkeypatch):
    def synchronise(_):
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(Devices, "synchronise", synchronise)
    model = mlp()
    with pytest.raises(RuntimeError, match="illegal memory access"):
        tuner_for(model, on_give_up=pytest.fail).step(limited(classifier(model), 4), make_batch(8))
