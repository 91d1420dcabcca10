"""The Kalman bound, against the filter itself at finite N."""

import jax
import numpy as np
import pytest
from helpers import LVQ, approx, difference, run

import jaxdrift as jd

UNIT = jd.SCM(0.3, K=1, M=1, activation="linear", delta=0.1, noise_std=0.3)
BANDED = UNIT.replace(spectrum=jd.Spectrum([3, 0.5], [0.2, 0.8], teacher=[0.5, 0.5]))


def filter_error(model, N):
    """The filter's late error. Its covariance depends on the inputs alone."""
    variances, fractions, shares = map(np.asarray, (model.spectrum or jd.Spectrum([1])).shares())
    sizes = np.round(N * fractions).astype(int)
    variances, prior = np.repeat(variances, sizes), np.diag(np.repeat(shares / sizes, sizes))
    kept, noise = (1 - float(model.delta) / N) ** 2, float(model.noise_std) ** 2
    P, rng, errors = prior, np.random.default_rng(0), []
    for _ in range(40 * N):
        P = kept * P + (1 - kept) * prior
        x = np.sqrt(variances) * rng.normal(size=N)
        gain = P @ x
        P -= np.outer(gain, gain / (noise + x @ gain))
        errors.append(variances @ P.diagonal() / 2)
    return np.mean(errors[10 * N :])


@pytest.mark.parametrize("model", [UNIT, UNIT.replace(noise_std=0), BANDED])
def test_it_is_the_filters_error_for_large_N(model):
    extrapolated = 2 * filter_error(model, 120) - filter_error(model, 60)
    assert jd.kalman_bound(model) == approx(extrapolated, rel=0.004)


def test_slow_drift_has_the_scalar_filters_error_and_no_drift_has_none():
    slow = UNIT.replace(delta=1e-10)
    assert jd.kalman_bound(slow) == approx(0.3 * (1e-10 / 2) ** 0.5, rel=1e-4)
    assert jd.kalman_bound(UNIT.replace(delta=0)) == 0


@pytest.mark.slow
def test_it_scales_with_the_teacher_and_lies_below_the_best_descent():
    twice = 4 * jd.kalman_bound(UNIT.replace(noise_std=0.15))
    assert jd.kalman_bound(UNIT.replace(teacher_readout=[2])) == approx(twice, rel=1e-7)
    assert jd.kalman_bound(UNIT.replace(teacher_overlaps=[[4]])) == approx(twice, rel=1e-7)
    assert (
        1.01 < jd.optimize(UNIT, ("eta", "gamma"), scan=False).value / jd.kalman_bound(UNIT) < 1.2
    )


@pytest.mark.slow
def test_its_derivative_is_that_of_differences_and_a_failed_member_keeps_to_itself():
    slope = jax.vmap(jax.grad(lambda delta: jd.kalman_bound(UNIT.replace(delta=delta))))
    found = slope(np.array([0.1, 0, -1]))
    assert found[0] == approx(difference(jd.kalman_bound, UNIT, "delta"), rel=1e-6)
    assert np.isnan(found[1:]).all()


@pytest.mark.parametrize(
    "model",
    [
        LVQ,
        UNIT.replace(activation="erf"),
        UNIT.replace(M=2),
        UNIT.replace(drift="rotation"),
        UNIT.replace(tasks=jd.Tasks([1, 1])),
        UNIT.replace(small_eta=True),
    ],
)
def test_another_world_is_refused(model):
    with pytest.raises(ValueError, match="kalman_bound does not apply, since"):
        jd.kalman_bound(model)


def test_an_experiment_file_can_ask_for_it(tmp_path):
    (file := tmp_path / "x.toml").write_text("""
        model = { kind = "scm", eta = 1, K = 1, M = 1, activation = "linear", delta = 0.1 }
        kalman_bound = {}
    """)
    assert run("run", file, "--out", tmp_path / "out").exit_code == 0
    found = jd.load(tmp_path / "out" / "kalman_bound.nc")
    assert found.value == jd.kalman_bound(UNIT.replace(noise_std=0))
