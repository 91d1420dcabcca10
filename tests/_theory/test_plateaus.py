import jax
import numpy as np
import pytest
from helpers import ERF, SYMMETRIC, assert_gradient, difference, slow

import jaxdrift as jd

SMALL_RELU = jd.SCM(1, delta=0.1, activation="relu", small_eta=True)


@pytest.mark.slow
def test_reference_escape_times():
    assert jd.escape_time(jd.SCM(0.5, delta=0.005)) == pytest.approx(343.9440, abs=1e-4)
    assert jd.escape_time(SMALL_RELU) == pytest.approx(53.89875, abs=1e-5)


@pytest.mark.slow
def test_the_plateau_lasts_as_the_logarithm_of_the_asymmetry():
    model = jd.SCM(0.5)
    flat = jd.State(np.full((2, 2), 0.414), [[0.368, 0.325], [0.325, 0.368]])
    short, long = (
        jd.escape_time(model, start=jd.State(flat.R + size * np.eye(2), flat.Q))
        for size in (1e-8, 1e-11)
    )
    assert long - short == pytest.approx(np.log(1000) / 0.03161816, rel=5e-3)


@pytest.mark.slow
def test_escape_time_is_infinite_zero_or_an_error_where_it_should_be():
    assert jd.escape_time(jd.SCM(0.5, delta=0.03)) == np.inf
    assert jd.escape_time(jd.SCM(0.5), start=SYMMETRIC) == np.inf
    assert jd.escape_time(jd.SCM(0.5), start=jd.State(0.5 * np.eye(2), np.eye(2))) == 0
    assert 1e5 < jd.escape_time(jd.SCM(0.5, delta=0.0282)) < np.inf
    assert np.isnan(jd.escape_time(jd.SCM(6, delta=0.01), throw=False))
    with pytest.raises(jd.SolveError, match="diverged"):
        jd.escape_time(jd.SCM(6, delta=0.01))


@pytest.mark.slow
@pytest.mark.rare
def test_escape_time_gradient():
    gradient = jax.jit(jax.grad(jd.escape_time))
    assert_gradient(gradient(ERF), jd.escape_time, ERF)
    assert np.isnan(gradient(ERF.replace(delta=0.05)).eta)
    assert np.isnan(gradient(ERF.replace(eta=6, gamma=0)).eta)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "delta", "within"),
    [
        (jd.SCM(0.5), 0.0282249556, 1e-10),
        slow(jd.SCM(1, small_eta=True), 0.062393, 5e-7),
        slow(SMALL_RELU, 0.22789302, 1e-8),
    ],
)
def test_reference_critical_drifts(model, delta, within):
    assert jd.critical(model, "delta") == pytest.approx(delta, abs=within)


@pytest.mark.slow
def test_critical_rates_lie_on_the_same_border():
    eta = jd.critical(jd.SCM(1, delta=0.0282249556), "eta")
    assert eta == pytest.approx(0.5, rel=1e-8)
    gamma = jd.critical(jd.SCM(0.5, delta=0.015), "gamma")
    assert jd.critical(jd.SCM(0.5, gamma=gamma), "delta") == pytest.approx(0.015, rel=1e-9)


@pytest.mark.slow
def test_critical_finds_a_crossing_just_before_the_plateau_diverges():
    eta = jd.critical(jd.SCM(1, delta=0.03), "eta", between=(1.5, 3))
    assert jd.critical(jd.SCM(eta), "delta") == pytest.approx(0.03, rel=1e-8)
    assert np.isnan(jd.critical(jd.SCM(1), "eta", between=(0, 1), throw=False))


@pytest.mark.slow
@pytest.mark.rare
def test_critical_for_more_students_than_teachers_separates_the_curves():
    model = jd.SCM(0.5, K=3, M=2, gamma=0.02)
    delta = jd.critical(model, "delta")
    below, above = (
        jd.integrate(model.replace(delta=f * delta), [2000, 3000]).specialization
        for f in (0.97, 1.03)
    )
    assert below[1] > 1.05 * below[0]
    assert above[1] < 0.95 * above[0]


@pytest.mark.slow
def test_critical_says_when_there_is_no_crossing():
    with pytest.raises(jd.SolveError, match="no crossing"):
        jd.critical(jd.SCM(0.5, delta=0.3), "gamma")
    assert np.isnan(jd.critical(jd.SCM(0.5), "delta", between=(0, 0.02), throw=False))
    assert jd.critical(jd.SCM(0.5), "delta", between=(0.02, 0.03)) == pytest.approx(0.0282249556)


@pytest.mark.slow
@pytest.mark.rare
def test_critical_gradient():
    gradient = jax.jit(jax.grad(jd.critical))
    for path in "eta", "gamma", "noise_std":
        assert gradient(ERF).parameters()[path] == pytest.approx(
            difference(jd.critical, ERF, path), rel=1e-5
        )
    assert gradient(ERF).delta == 0
    assert np.isnan(gradient(ERF.replace(gamma=5)).eta)
