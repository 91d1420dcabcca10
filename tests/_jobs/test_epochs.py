"""Several passes of a replay, a start from rows of the table, and the second baseline."""

import collections

import jax
import numpy as np
import pytest
from helpers import approx, difference, slow

import jaxdrift as jd
from jaxdrift._results.baselines import first_totals, running_errors

ROWS, N = 60, 6
RNG = np.random.default_rng(0)
X, X_TEST = RNG.normal(size=(2, ROWS, N)) * np.arange(1, N + 1) + 3
Y, Y_TEST = (x[:, 0] - x[:, 1] / 2 + RNG.normal(size=ROWS) for x in (X, X_TEST))
LMS = jd.SCM(0.2, K=1, M=1, activation="linear", gamma=0.01, threshold_eta=0.1)


@pytest.mark.parametrize("delay", [0, slow(70)])
def test_epochs_are_the_rows_repeated_with_the_errors_after_each_pass(delay):
    rows, options = np.arange(ROWS)[::-2], {"test": (X_TEST, Y_TEST), "delay": delay}
    found = jd.replay(LMS, X, Y, rows=rows, epochs=4, **options)
    for passes in 1, 4:
        expected = jd.replay(LMS, X, Y, rows=np.tile(rows, passes), **options)
        training = np.mean((expected.predict(X[rows]) - Y[rows]) ** 2) / 2
        assert found.training_errors[passes - 1] == approx(training, rel=1e-12)
        assert found.test_errors[passes - 1] == approx(expected.test_error, rel=1e-12)
    np.testing.assert_allclose(found.losses, expected.losses, rtol=1e-12)
    for name in "error", "loss", "test_error", "baseline", "running_baseline":
        assert getattr(found, name) == approx(getattr(expected, name), rel=1e-12)


def test_the_errors_after_each_pass_are_saved_and_drawn(tmp_path):
    jd.save(found := jd.replay(LMS, X, Y, epochs=3, test=(X_TEST, Y_TEST)), tmp_path / "x.nc")
    training, test = jd.plot.curves(jd.load(tmp_path / "x.nc")).lines
    np.testing.assert_array_equal(training.get_data(), [[10, 20, 30], found.training_errors])
    np.testing.assert_array_equal(test.get_ydata(), found.test_errors)
    assert test.get_label() == "test rows"


@pytest.mark.slow
def test_epochs_have_derivatives_and_are_swept():
    def last_test_error(model):
        return jd.replay(model, X, Y, epochs=5, delay=2, test=(X_TEST, Y_TEST)).test_errors[-1]

    value, gradient = jax.jit(jax.value_and_grad(last_test_error))(LMS)
    assert value == approx(last_test_error(LMS), rel=1e-10)
    assert gradient.eta == approx(difference(last_test_error, LMS, "eta"), rel=1e-6)
    grid = jd.sweep(jd.replay, LMS, {"eta": [0.2, 500]}, X=X, y=Y, epochs=3)
    np.testing.assert_allclose(grid.losses[0], jd.replay(LMS, X, Y, epochs=3).losses, atol=1e-12)
    assert grid.status.values.tolist() == [0, jd.Status.diverged]


@pytest.mark.parametrize("seed", range(20))
def test_the_running_baseline_knows_only_the_targets_that_were_learnt(seed):
    rng = np.random.default_rng(seed)
    delay, labels = int(rng.integers(5)), [None, (0, 1), (0, 1, 2, 3)][seed % 3]
    y = rng.integers(len(labels or "number"), size=30).astype(float)

    def error(t):
        known = y[: max(t - delay, 0)].tolist()
        if not known:
            return np.nan
        if labels is None:
            return (np.mean(known) - y[t]) ** 2 / 2
        return collections.Counter(sorted(known)).most_common(1)[0][0] != y[t]

    found = running_errors(first_totals(labels), np.full(1, np.nan), y, delay, labels)
    np.testing.assert_allclose(found, list(map(error, range(30))), atol=1e-12)


def test_a_score_covers_the_later_rows_alone():
    found = jd.replay(LMS, X, Y)
    means = np.cumsum(Y) / np.arange(1, ROWS + 1)
    assert found.running_baseline == approx(np.mean((Y[1:] - means[:-1]) ** 2) / 2)
    error, loss, latest, running = found.score(20)
    assert error == loss == approx(np.mean((found.predictions - Y)[20:] ** 2) / 2)
    assert latest == approx(np.mean(np.diff(Y)[19:] ** 2) / 2)
    assert running == approx(np.mean((Y[20:] - means[19:-1]) ** 2) / 2)


@pytest.mark.slow
def test_prototypes_begin_on_the_first_rows_with_their_labels_once_those_are_learnt():
    model, labels = jd.Prototypes(0, labels=(1, 0, 0)), np.array([0, 0, 0, 0, 0, 0, 1, 1, 0, 1] * 6)
    found = jd.replay(model, X, labels, start="rows", delay=2)
    head = X[:9]
    np.testing.assert_allclose(found.W, (X[[6, 0, 1]] - head.mean(0)) / head.std(0), atol=1e-12)
    plain = jd.replay(model, X, labels, delay=2)
    np.testing.assert_array_equal(found.predictions[:9], plain.predictions[:9])
    assert found.error == approx(np.mean(found.predictions != labels))
