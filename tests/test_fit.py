import numpy as np
import pytest
from helpers import approx

import jaxdrift as jd

TRUTH, GUESS = jd.LVQ(1, delta=0.2), jd.LVQ(1)
ALPHAS = np.linspace(0.5, 8, 16)


@pytest.fixture(scope="module")
def errors():
    return np.asarray(jd.simulate(TRUTH, ALPHAS, N=500, runs=1200, seed=3).error)


@pytest.mark.filterwarnings("ignore:the best curve misses")  # now and then, among four runs
def test_intervals_cover_the_truth_as_often_as_they_claim(errors):
    fits = [jd.fit(GUESS, ALPHAS, group, scan=False) for group in errors.reshape(300, 4, -1)]
    for level in 0.68, 0.95:
        covered = [low < 0.2 < high for low, high in (f.interval(level)["delta"] for f in fits)]
        assert np.mean(covered) == pytest.approx(level, abs=3 * (level * (1 - level) / 300) ** 0.5)


def test_a_single_run_gets_its_error_from_runs_at_its_n(errors):
    fits = [jd.fit(GUESS, ALPHAS, run, N=500, runs=64, scan=False) for run in errors[:100]]
    z = [(fit.params["delta"] - 0.2) / fit.stderr["delta"] for fit in fits]
    assert np.std(z) == pytest.approx(1, abs=3.5 / 200**0.5)
    with pytest.warns(UserWarning, match="pass its N"):
        assert np.isnan(jd.fit(GUESS, ALPHAS, errors[0]).stderr["delta"])


def test_given_n_the_bias_of_the_flow_is_removed():
    errors = jd.simulate(TRUTH, ALPHAS, N=12, runs=4096).error
    with pytest.warns(UserWarning, match="misses the data"):
        plain = jd.fit(GUESS, ALPHAS, errors)
    corrected = jd.fit(GUESS, ALPHAS, errors, N=12)
    assert abs(plain.params["delta"] - 0.2) > 6 * plain.stderr["delta"]
    assert abs(corrected.params["delta"] - 0.2) < 3.5 * corrected.stderr["delta"]


def test_fields_that_act_only_together_are_undetermined():
    """Without learning the error depends on the offset and the drift, and not on the decay."""
    model, start = jd.LVQ(0, delta=0.2), jd.State(0.5 * np.eye(2), np.eye(2))
    exact = jd.integrate(model, ALPHAS, start=start).error + np.array([[1e-6], [-1e-6]])
    with pytest.warns(UserWarning, match="cannot determine gamma"):
        fit = jd.fit(model.replace(delta=1), ALPHAS, exact, ("delta", "gamma"), start=start)
    assert fit.undetermined == ("gamma",)
    assert fit.params["delta"] == approx(0.2, rel=1e-5)


def test_fit_and_optimize_tune_a_learner_to_an_unknown_drift(errors):
    tuned = jd.optimize(jd.fit(GUESS, ALPHAS, errors, N=500).model, "eta")
    assert tuned.params["eta"] == approx(jd.optimize(TRUTH, "eta").params["eta"], rel=0.02)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ([[0.1, 0.2], [0.1]], "equal lengths"),
        ([0.1, 0.2, 0.3], r"shape \(2,\) or \(runs, 2\)"),
        ([[0.1, 0.2], [0.1, np.nan]], r"NaN, got errors\[1, 1\]"),
    ],
)
def test_bad_input(errors, message):
    with pytest.raises(ValueError, match=message):
        jd.fit(GUESS, [1, 2], errors)
