"""Measuring δ from a `Replay`."""

import functools

import numpy as np
import pytest
from helpers import approx, rare

import jaxdrift as jd
from jaxdrift._tuning.stream_fit import after_lag, observe_blocks

TRUTH = jd.SCM(eta=0.5, K=1, M=1, activation="linear", delta=0.02, noise_std=0.3)
GUESS = TRUTH.replace(delta=0.1)


@functools.cache
def stream():
    found = jd.sample(TRUTH, N=100, examples=40_000)
    return np.asarray(found.inputs), np.asarray(found.targets)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"delay": 200}, rare({"scale": False})], ids=str)
def test_the_interval_holds_the_true_drift(options):
    found = jd.fit(GUESS, jd.replay(GUESS, *stream(), **options))
    low, high = found.interval(0.99)["delta"]
    assert low < 0.02 < high < 1.3 * low


@pytest.mark.slow
@pytest.mark.rare
def test_targets_in_another_unit_need_the_teachers_size():
    (X, y), guess = stream(), GUESS.replace(teacher_readout=[2], noise_std=0.6)
    low, high = jd.fit(guess, found := jd.replay(guess, X, 2 * y), "delta").interval(0.99)["delta"]
    assert low < 0.02 < high < 1.3 * low
    with pytest.raises(ValueError, match="would pass for drift"):
        jd.fit(guess.replace(teacher_readout=[1]), found, ("delta", "noise_std"))


@pytest.mark.slow
@pytest.mark.parametrize("spectrum", [None, rare(jd.Spectrum([1.5, 0.5]))], ids=["white", "bands"])
def test_a_lag_is_a_spell_without_learning(spectrum):
    model = TRUTH.replace(spectrum=spectrum)
    curve = jd.integrate(model, [1, 5])
    rested = jd.integrate(model.replace(eta=0), [6, 7], start=curve)
    assert after_lag(curve, np.float64(2)).loss[-1] == approx(rested.loss[-1], rel=1e-7)


def with_changes(rows=None, columns=100, X=None, y=None, **options):
    inputs, targets = stream()
    inputs, targets = (X or np.asarray)(inputs), (y or np.asarray)(targets)
    return jd.replay(GUESS, inputs[:rows, :columns], targets[:rows], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": lambda y: y + 0.3}, r"targets have the mean 0\.[23].*pass for drift"),
        ({"y": lambda y: 2 * y}, r"standard deviation 2\.\d+, and the model's have .* 1\.04"),
        ({"y": np.cumsum}, "its baseline wins: the previous value"),
        ({"X": lambda X: 0.9 * X, "scale": False}, "mean square 0.8"),
        ({"X": lambda X: X * np.resize([0.7, 1.23], 100), "scale": False}, "differ in their var"),
        ({"X": lambda X: (X + np.roll(X, 1, axis=1)) / 2**0.5}, r"correlated .* is 1\.[45]"),
        ({"X": lambda X: np.where(abs(X) < 0.02, np.nan, X)}, "it has gaps"),
        ({"columns": 9}, "it has 9 columns"),
        ({"rows": 1500}, "needs 2,300 or more rows"),
        ({"epochs": 2}, "several passes"),
        ({"start": np.zeros((1, 100))}, "a start of yours"),
        ({"keep_rows": False}, "kept no losses"),
    ],
)
def test_a_stream_that_the_theory_does_not_describe_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        jd.fit(GUESS, with_changes(**changes))


@pytest.mark.slow
def test_a_second_pass_by_hand_is_refused():
    with pytest.raises(ValueError, match="several passes"):
        jd.fit(GUESS, with_changes(start=with_changes()))


@pytest.mark.slow
def test_the_spread_of_the_inputs_is_that_of_their_spectrum_within_its_standard_error():
    rng, variances = np.random.default_rng(0), np.repeat([1.9, 0.1], 50)
    scores = []
    for _ in range(40):
        turn = np.linalg.qr(rng.normal(size=(100, 100)))[0]
        X = rng.normal(size=(4000, 100)) * variances**0.5 @ turn
        spread, stderr = jd.replay(GUESS, X, rng.normal(size=4000), scale=False).input_spread
        scores.append((spread - np.mean(variances**2)) / stderr)
    assert abs(np.mean(scores)) < 4 / 40**0.5 and 0.5 < np.std(scores) < 1.3


@pytest.mark.slow
def test_the_model_must_be_the_one_that_learnt_and_know_the_delay():
    with pytest.raises(ValueError, match=r"it was learnt by SCM\(eta=0.5"):
        jd.fit(GUESS.replace(eta=0.4), with_changes())
    with pytest.raises(ValueError, match="only a constant world with random drift"):
        jd.fit(GUESS.replace(drift=jd.Anchored(0.5)), with_changes(delay=200))


@pytest.mark.slow
def test_earlier_pieces_and_functions_must_have_learnt_as_the_model_does(tmp_path):
    X, y = stream()

    def in_pieces(first, second):
        jd.save(jd.replay(first, X[:10_000], y[:10_000]), tmp_path / "x.nc")
        return jd.replay(second, X[10_000:], y[10_000:], start=jd.load(tmp_path / "x.nc"))

    with pytest.raises(ValueError, match=r"earlier rows were learnt by .* SCM\(eta=0.001"):
        jd.fit(GUESS, in_pieces(GUESS.replace(eta=0.001), GUESS))
    ours, theirs = GUESS.replace(eta=lambda alpha: 0.5), GUESS.replace(eta=lambda alpha: 0.4)
    with pytest.raises(ValueError, match="it was learnt by"):
        jd.fit(ours, jd.replay(theirs, X, y))
    for first, second in (TRUTH, GUESS), (ours, ours):
        found = in_pieces(first, second)
        assert observe_blocks(second.replace(delta=1), found, ["delta"]).alphas[0] > 100
    again = GUESS.replace(eta=lambda alpha: 1 / 2)
    assert observe_blocks(again, found, ["delta"]).alphas[0] > 100
