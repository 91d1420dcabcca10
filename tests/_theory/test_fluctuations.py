import jax
import numpy as np
import pytest
from helpers import ERF, LVQ, RELU, approx, rare, slow

import jaxdrift as jd

SPECIALISED = jd.State([[0.7, 0.1], [0.05, 0.6]], [[0.7, 0.1], [0.1, 0.6]])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        slow(LVQ.replace(eta=jd.schedules.steps([1], [2, 1]), switches=[jd.Switch(2, 0.7)])),
        ERF.replace(eta=1, delta=0.03),
        rare(RELU.replace(delta=0.03)),
    ],
    ids=["lvq", "erf", "relu"],
)
def test_deviations_are_those_of_4000_runs(model):
    """A deviation from 4000 runs has a standard error of 1.1%."""
    options = {"alphas": [0, 0.5, 2, 5], "N": 2000, "start": SPECIALISED}
    predicted = jd.fluctuations(model, **options)
    found = jd.simulate(model, runs=4000, keep_runs=False, **options).std
    assert predicted.reliable.all()
    for name in "error", "R", "Q":
        np.testing.assert_allclose(getattr(predicted, name), getattr(found, name), 0.05, 1e-12)


@pytest.mark.slow
def test_it_is_nan_from_when_runs_leave_a_plateau():
    with pytest.warns(UserWarning, match="not reliable from α = 150 on"):
        spread = jd.fluctuations(jd.SCM(1, delta=0.005), [0, 5, 150, 400], N=2000)
    assert spread.reliable.tolist() == [True, True, False, False]
    assert (
        np.isnan(spread.error).tolist() == np.isnan(spread.R).all((1, 2)).tolist() == [0, 0, 1, 1]
    )
    assert spread.status == jd.Status.inaccurate


@pytest.mark.slow
def test_pure_drift_has_the_exact_variance():
    model = LVQ.replace(eta=jd.schedules.steps([1], [0, 0]), gamma=0, switches=[jd.Switch(9, 1)])
    start, alphas = jd.State(0.5 * np.eye(2), np.eye(2)), np.array([0, 0.5, 2, 5])
    spread = jd.fluctuations(model, alphas, N=10**6, start=start)
    kept = np.exp(-2 * 0.2 * alphas)
    variance = 1 - kept - 0.25 * 2 * 0.2 * alphas * kept
    np.testing.assert_allclose(spread.R[:, 0, 0], np.sqrt(variance) / 1000, rtol=1e-5)
    assert not spread.Q.any()


@pytest.mark.slow
@pytest.mark.rare
@pytest.mark.parametrize(("model", "within"), [(LVQ, 1e-4), rare(RELU, 0.02)], ids=["lvq", "relu"])
def test_derivatives_allow_for_the_jumps_of_a_step(model, within):
    def spread(eta):
        return jd.fluctuations(model.replace(eta=eta), [3], N=2000, start=SPECIALISED).Q[0, 0, 1]

    difference = (spread(0.81) - spread(0.79)) / 0.02
    assert jax.grad(spread)(0.8) == approx(difference, rel=within)


@pytest.mark.slow
def test_a_band_without_a_coordinate_is_invalid_under_a_transformation_too():
    def spread(fraction):
        spectrum = jd.Spectrum([2, 1], [fraction, 1 - fraction])
        return jd.fluctuations(jd.SCM(0.5, K=1, M=1, spectrum=spectrum), [1], N=1000)

    found = jax.vmap(spread)(np.array([0.5, 1e-4]))
    assert found.status.tolist() == [jd.Status.ok, jd.Status.invalid_input]
    assert found.error[0, 0] > 0 and np.isnan(found.error[1, 0])
