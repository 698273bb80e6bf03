"""Float32 sums of 16-bit gradients are the same on the device and off it."""

import pytest
import torch
from batchfit._remedies.remedies import Remedies, RemedyFailed
from batchfit._step.float32_accumulation import Float32Accumulation
from remedy_support import count_levels, file_size_limit
from torch import nn

SLICES = 20


def begin(parameters, is_offloaded):
    remedies = Remedies()
    remedies.begin_attempt({"offload_accumulation": int(is_offloaded)}, updates=False)
    accumulation = Float32Accumulation(remedies)
    accumulation.begin(parameters, SLICES)
    return accumulation


def make_parameters():
    shapes = [(300, 1000), (2, 3, 70_000), (), (0,)]
    parameters = [nn.Parameter(torch.zeros(shape, dtype=torch.bfloat16)) for shape in shapes]
    turned = torch.zeros(64, 64, 5, 5, dtype=torch.float16).to(memory_format=torch.channels_last)
    return [*parameters, nn.Parameter(turned)]


@pytest.mark.parametrize("is_offloaded", [False, True])
def test_the_sum_is_rounded_once(is_offloaded):
    parameters, unused = make_parameters(), nn.Parameter(torch.zeros(3, dtype=torch.bfloat16))
    totals = [torch.zeros_like(p, dtype=torch.float32) for p in parameters]
    accumulation = begin([*parameters, unused], is_offloaded)
    for index in range(SLICES):
        # The first parameter gets nothing from the last slice.
        for parameter, total in list(zip(parameters, totals, strict=True))[index == SLICES - 1 :]:
            parameter.grad = torch.rand_like(parameter)
            total += parameter.grad
        accumulation.add_slice(is_last=index == SLICES - 1)
    for parameter, total in zip(parameters, totals, strict=True):
        assert torch.equal(parameter.grad, total.to(parameter.dtype))
        assert parameter.grad.stride() == parameter.stride()
    assert unused.grad is None


def test_offloaded_sums_need_one_gradient_and_a_chunk(memory):
    parameter = nn.Parameter(torch.zeros(2000, 1000, dtype=torch.bfloat16))

    def accumulate(is_offloaded):
        accumulation = begin([parameter], is_offloaded)
        for index in range(SLICES):
            parameter.grad = torch.ones_like(parameter)
            accumulation.add_slice(is_last=index == SLICES - 1)

    with memory.room(1.1 * parameter.nbytes):
        with pytest.raises(RuntimeError, match="allocate"):
            accumulate(is_offloaded=False)
        accumulate(is_offloaded=True)
    assert parameter.grad.eq(SLICES).all()


def test_a_full_disk():
    with file_size_limit(4096), pytest.raises(RemedyFailed, match="offload_accumulation"):
        begin(make_parameters(), is_offloaded=True)


def test_it_is_offered_only_for_16_bit_weights_that_are_trained():
    models = [nn.Linear(2, 2), nn.Linear(2, 2).half(), nn.Linear(2, 2).half().requires_grad_(False)]
    assert [count_levels(model)["offload_accumulation"] for model in models] == [0, 1, 0]
