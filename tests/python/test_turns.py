"""Nothing wedges a tuner: not Ctrl-C, a second thread, a call from inside a step, or a fork."""

import os
import warnings
from concurrent.futures import ThreadPoolExecutor

import batchfit
import interrupts
import pytest
from support import assert_same_weights, classifier, make_batch, mlp, plain_twin, tuner_for


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("guard", ["auto", "snapshot"])
@pytest.mark.parametrize("kind", interrupts.KINDS)
def test_an_interrupt_at_any_line_leaves_a_tuner_that_works(kind, guard, tmp_path):
    assert interrupts.interrupt_often(kind, guard, 12, tmp_path)["interrupted"] > 6


def in_another_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@pytest.mark.parametrize(
    ("where", "words"), [(in_another_thread, "another thread"), (lambda call: call(), "middle of")]
)
def test_a_second_call_is_refused_and_the_first_goes_on(where, words):
    model, batch = mlp(), make_batch(8)
    plain, tuner = plain_twin(model, classifier, batch), tuner_for(model)
    state = tuner.state_dict()
    calls = [
        lambda: tuner.step(classifier(model), batch),
        lambda: tuner.map(model, batch[0]),
        lambda: tuner.attempts(batch),
        lambda: tuner.load_state_dict(state),
        tuner.update,
    ]

    def loss_fn(part):
        for call in calls:
            with pytest.raises(batchfit.Error, match=words):
                where(call)
        return classifier(model)(part)

    assert tuner.step(loss_fn, batch).updated
    assert_same_weights(model, plain)


def test_threads_may_take_turns():
    model, batch = mlp(), make_batch(8)
    plain = plain_twin(plain_twin(model, classifier, batch), classifier, batch)
    tuner = tuner_for(model)
    in_another_thread(lambda: tuner.step(classifier(model), batch))
    tuner.step(classifier(model), batch)
    assert_same_weights(model, plain)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_is_refused_and_leaves_the_journal_alone(tmp_path):
    model, batch, journal = mlp(), make_batch(8), tmp_path / "run.jsonl"
    tuner = tuner_for(model, journal=journal)
    tuner.step(classifier(model), batch)
    before = journal.read_bytes()
    if (child := os.fork()) == 0:
        status = 1
        try:
            tuner.step(classifier(model), batch)
        except batchfit.Error as error:
            status = 0 if "before a fork" in str(error) else 1
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert journal.read_bytes() == before
    assert tuner.step(classifier(model), batch).updated


def test_a_tuner_on_another_thread_may_update_during_a_check():
    models, batch = [mlp(), mlp()], make_batch(8)
    expected = [plain_twin(model, classifier, batch) for model in models]
    checking, other = (tuner_for(model, max_slice=4) for model in models)
    filters, results = list(warnings.filters), []
    for part in checking.attempts(batch):
        with part:
            if part.is_trial and not results:
                results.append(in_another_thread(lambda: other.step(classifier(models[1]), batch)))
            part.backward(classifier(models[0])(part.batch))
    assert results[0].exact and warnings.filters == filters
    for model, plain in zip(models, expected, strict=True):
        assert_same_weights(model, plain)
