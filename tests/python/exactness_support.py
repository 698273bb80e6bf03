"""Running a program under faults beside the plain loop."""

import copy

import torch
from support import limited, plain_step, sgd, tuner_for


def count_rows(batch):
    first = next(iter(batch.values())) if isinstance(batch, dict) else batch
    return len(first[0] if isinstance(first, tuple) else first)


def assert_same_state(model, plain, tolerance=1e-10):
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=tolerance)


def run_beside_plain(model, loss, batches, most=5, count=count_rows, step=None, **options):
    """The first batch fits whole, and the others only in slices of `most`. Gives the results."""
    plain, tuner, results = copy.deepcopy(model), tuner_for(model, **options), []
    tolerance = 1e-10 if next(model.parameters()).dtype == torch.float64 else 2e-5
    function = limited(lambda batch: loss(model, batch), 1 << 30, count)
    for batch in batches:
        results.append(result := tuner.step(function, batch, **(step or {})))
        function.most = most
        expected = plain_step(sgd(plain), lambda whole: loss(plain, whole), batch)
        assert result.exact is True
        torch.testing.assert_close(result.loss, expected, rtol=tolerance, atol=tolerance)
        assert_same_state(model, plain, tolerance)
    return results


def assert_sliced_exactly(model, loss, batch, **keywords):
    results = run_beside_plain(model, loss, [batch] * 3, **keywords)
    assert all(len(result.slices) > 1 for result in results[1:])
    return results


def square(model, inputs):
    return model(inputs).square().mean()
