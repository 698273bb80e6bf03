"""Gradients that autograd puts in the same memory, against one plain backward."""

import pytest
import torch
from batchfit._aliases import separate_gradients
from support import (
    SumOfViews,
    assert_same_weights,
    classifier,
    limited,
    make_batch,
    mlp,
    plain_twin,
    tuner_for,
)


def after_a_fault(model, batch):
    assert tuner_for(model).step(limited(classifier(model), 2), batch).exact


def in_two_calls(model, batch):
    tuner = tuner_for(model)
    for half in zip(*(each.chunk(2) for each in batch), strict=True):
        tuner.backward(lambda part: classifier(model)(part) / 2, half)
    tuner.update()


def coupled(model, batch):
    tuner_for(model, max_slice=2).step_coupled(
        lambda part: model(part[0]),
        lambda logits, whole: torch.nn.functional.cross_entropy(logits, whole[1]),
        batch,
    )


@pytest.mark.parametrize("train", [after_a_fault, in_two_calls, coupled])
def test_what_is_added_to_a_gradient_counts_once(train):
    model, batch = mlp(SumOfViews()), make_batch(8)
    reference = plain_twin(model, classifier, batch)
    train(model, batch)
    assert_same_weights(model, reference)


def test_gradients_side_by_side_in_a_buffer_stay_there():
    buffer, leaves = torch.arange(8.0), [torch.zeros(4) for _ in range(3)]
    for leaf, first in zip(leaves, (0, 2, 4), strict=True):
        leaf.grad = buffer[first : first + 4]
    separate_gradients(leaves * 2)
    buffer.zero_()
    assert [leaf.grad.sum() for leaf in leaves] == [0, 2 + 3 + 4 + 5, 0]
