import jax
import numpy as np
import pandas
import pytest
import xarray
from helpers import approx

import jaxdrift as jd

TRUTH, GUESS = jd.LVQ(1, delta=0.2), jd.LVQ(1)
ALPHAS = np.linspace(0.5, 8, 16)


@pytest.fixture(scope="module")
def errors():
    return np.asarray(jd.simulate(TRUTH, ALPHAS, N=500, runs=1200, seed=3).error)


@pytest.mark.filterwarnings("ignore:the best curve misses")  # now and then, among four runs
@pytest.mark.slow
def test_intervals_cover_the_truth_as_often_as_they_claim(errors):
    fits = [jd.fit(GUESS, ALPHAS, group, scan=False) for group in errors.reshape(300, 4, -1)]
    for level in 0.68, 0.95:
        covered = [low < 0.2 < high for low, high in (f.interval(level)["delta"] for f in fits)]
        assert np.mean(covered) == pytest.approx(level, abs=3 * (level * (1 - level) / 300) ** 0.5)


@pytest.mark.slow
def test_a_single_run_gets_its_error_from_runs_at_its_n(errors):
    fits = [jd.fit(GUESS, ALPHAS, run, N=500, runs=64, scan=False) for run in errors[:100]]
    z = [(fit.params["delta"] - 0.2) / fit.stderr["delta"] for fit in fits]
    assert np.std(z) == pytest.approx(1, abs=3.5 / 200**0.5)
    with pytest.warns(UserWarning, match="pass its N"):
        assert np.isnan(jd.fit(GUESS, ALPHAS, errors[0]).stderr["delta"])


@pytest.mark.slow
def test_given_n_the_bias_of_the_flow_is_removed():
    errors = jd.simulate(TRUTH, ALPHAS, N=12, runs=4096).error
    with pytest.warns(UserWarning, match="misses the data"):
        plain = jd.fit(GUESS, ALPHAS, errors)
    corrected = jd.fit(GUESS, ALPHAS, errors, N=12)
    assert abs(plain.params["delta"] - 0.2) > 6 * plain.stderr["delta"]
    assert abs(corrected.params["delta"] - 0.2) < 3.5 * corrected.stderr["delta"]


@pytest.mark.slow
def test_fields_that_act_only_together_are_undetermined():
    """Without learning the error depends on the offset and the variances through λ²/v alone."""
    model, start = jd.LVQ(0, delta=0.2, prior=1), jd.State(0.5 * np.eye(2), np.eye(2))

    def curve(**fields):
        return jd.integrate(model.replace(**fields), ALPHAS, start=start).error

    for alone in {"offset": 2}, {"variances.0": 2}:
        assert abs(curve(**alone) - curve()).max() > 0.05
    exact, over = curve() + np.array([[1e-6], [-1e-6]]), ("delta", "offset", "variances.0")
    with pytest.warns(UserWarning, match="cannot determine offset, variances.0"):
        fit = jd.fit(model.replace(delta=1, offset=2), ALPHAS, exact, over, start=start, scan=False)
    assert fit.undetermined == ("offset", "variances.0")
    assert fit.params["delta"] == approx(0.2, rel=1e-5)
    assert fit.params["offset"] ** 2 / fit.params["variances.0"] == approx(2, rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("runs", [2, 3])
def test_a_misfit_is_told_with_few_runs(runs):
    errors = jd.simulate(jd.LVQ(1, delta=0.1, offset=0.7), ALPHAS, N=500, runs=1200).error[:runs]
    with pytest.warns(UserWarning, match="misses the data"):
        jd.fit(GUESS, ALPHAS, errors, scan=False)


def test_an_interval_ends_at_the_range_of_its_field():
    still = jd.simulate(GUESS, ALPHAS, N=500, runs=4, seed=1).error
    found = jd.fit(GUESS, ALPHAS, still)
    low, high = found.interval(0.99)["delta"]
    assert found.params["delta"] < 5 * found.stderr["delta"], "so a symmetric one would pass 0"
    assert low == 0
    assert high == approx(found.params["delta"] + 5.840909 * found.stderr["delta"], rel=1e-6)


def test_masked_and_empty_cells_are_left_out(errors):
    gaps = np.random.default_rng(0).random((64, 16)) < 0.3
    masked = np.ma.masked_array(np.where(gaps, 0, errors[:64]), gaps)
    table = pandas.DataFrame(masked, columns=ALPHAS).astype("Float64")
    whole = jd.fit(GUESS, ALPHAS, errors[:64], scan=False)
    for given in masked, list(masked), table, table.T:
        fit = jd.fit(GUESS, ALPHAS, given, scan=False)
        assert fit.params["delta"] == approx(0.2, abs=3.5 * fit.stderr["delta"])
        assert 1 < fit.stderr["delta"] / whole.stderr["delta"] < 1.3
        assert np.isnan(fit.observed).sum() == gaps.sum()


@pytest.mark.slow
def test_a_time_with_one_value_does_not_count_as_exact(errors):
    late = (np.arange(8)[:, None] > 0) & (np.arange(16) >= 15)
    with pytest.warns(UserWarning, match="only one run's value"):
        fit = jd.fit(GUESS, ALPHAS, np.ma.masked_array(errors[:8], late), scan=False)
    assert fit.stderr == jd.fit(GUESS, ALPHAS[:15], errors[:8, :15], scan=False).stderr
    apart = np.arange(16) % 4 != np.arange(4)[:, None]
    with pytest.raises(ValueError, match="share no time"):
        jd.fit(GUESS, ALPHAS, np.ma.masked_array(errors[:4], apart))


def test_labelled_errors_are_read_by_their_labels(errors):
    square = xarray.DataArray(errors[:16], {"alpha": ALPHAS}, ("run", "alpha"))
    plain, turned = (jd.fit(GUESS, ALPHAS, x, scan=False) for x in (errors[:16], square.T))
    assert turned.params == plain.params
    with pytest.raises(ValueError, match="must be alphas"):
        jd.fit(GUESS, 2 * ALPHAS, square)


@pytest.mark.parametrize(
    ("dims", "coords", "runs"),
    [
        (("run", "alpha"), {}, 16),
        (("run", "alpha"), {"run": np.arange(16)}, 16),
        (("student", "alpha"), {}, 16),
        (("run", "time"), {}, 16),
        (("seed", "time"), {"time": ALPHAS}, 16),
        (("seed", "step"), {"alpha": ("step", ALPHAS)}, 16),
        (("seed", "time"), {}, 8),
    ],
)
def test_a_data_array_needs_neither_coordinates_nor_our_names(errors, dims, coords, runs):
    labelled = xarray.DataArray(errors[:runs], coords, dims)
    for given in labelled, labelled.T:
        fit = jd.fit(GUESS, ALPHAS, given, scan=False)
        np.testing.assert_array_equal(fit.observed, errors[:runs])


@pytest.mark.slow
@pytest.mark.rare
def test_a_fit_may_be_a_constant_inside_grad(errors):
    def delta(model=GUESS):
        return jd.fit(model, ALPHAS, errors[:16], scan=False).params["delta"]

    assert jax.grad(lambda x: x * delta())(1.0) == approx(delta(), rel=1e-9)
    with pytest.raises(TypeError, match="fit cannot run under"):
        jax.grad(lambda eta: delta(GUESS.replace(eta=lambda alpha: eta + 0 * alpha)))(1.0)


@pytest.mark.slow
def test_fit_and_optimize_tune_a_learner_to_an_unknown_drift(errors):
    tuned = jd.optimize(jd.fit(GUESS, ALPHAS, errors, N=500).model, "eta")
    assert tuned.params["eta"] == approx(jd.optimize(TRUTH, "eta").params["eta"], rel=0.02)


@pytest.mark.parametrize(
    ("errors", "message"),
    [
        ([[0.1, 0.2], [0.1]], "equal lengths"),
        ([[1, 2], [0.1, 0.2]], "first row of errors holds the times"),
        ([0.1, 0.2, 0.3], r"shape \(2,\) or \(runs, 2\)"),
        ([[0.1, 0.2], [0.1, np.nan]], r"NaN, got errors\[1, 1\]"),
        (xarray.DataArray([0.1, 0.2, 0.3], dims="alpha"), r"shape \(2,\) or .* got \(3,\)"),
        (xarray.DataArray([0.1, 0.2], dims="run"), "only the dimension run"),
        (xarray.DataArray([0.1, 0.2], {"alpha": 1}, "seed"), r"times \[1\], which must be"),
        (xarray.DataArray([0.1, 0.2], {"alpha": ("t", [1, 3])}, "t"), r"times \[1 3\], which"),
    ],
)
def test_bad_input(errors, message):
    with pytest.raises(ValueError, match=message):
        jd.fit(GUESS, [1, 2], errors)
