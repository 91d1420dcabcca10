"""The tuned forms of Gaussian averages, against plain integrals and closed forms."""

import jax
import numpy as np
import pytest
from helpers import approx, random_state, rare, slow
from scipy import special, stats

import jaxdrift as jd
from jaxdrift._averages.guards import arctan2
from jaxdrift._averages.normal import fast_cumulative, fast_quantile


def test_the_polynomial_forms_of_the_normal_distribution_and_their_slopes():
    z = np.append(np.linspace(-21, 5, 999), 0)
    p, slope = jax.jvp(fast_cumulative, (z,), (np.ones_like(z),))
    np.testing.assert_allclose(p[z > -9], special.ndtr(z[z > -9]), rtol=1e-12)
    np.testing.assert_allclose(p, special.ndtr(z), rtol=1e-6)
    np.testing.assert_allclose(slope, stats.norm.pdf(z), rtol=1e-12)
    back, one = jax.jvp(fast_quantile, (special.ndtr(z),), (stats.norm.pdf(z),))
    np.testing.assert_allclose(back, z, rtol=1e-7)
    np.testing.assert_allclose(one, 1, rtol=1e-4)
    edges = fast_cumulative(np.resize([-np.inf, np.inf, np.nan], len(z)))
    np.testing.assert_array_equal(edges[:3], [0, 1, np.nan])


def test_the_polynomial_arctangent_and_its_slope():
    small = np.logspace(-40, 0, 41)
    angles = np.concatenate([small, np.linspace(0.01, 3.14, 999), np.pi - small])
    y, x = 3 * np.sin(angles), 3 * np.cos(angles)
    found, slope = jax.jit(lambda y, x: jax.jvp(arctan2, (y, x), (x, -y)))(y, x)
    np.testing.assert_allclose(found, np.arctan2(y, x), rtol=2e-15)
    np.testing.assert_allclose(slope, 1, rtol=2e-15)


@pytest.mark.parametrize("K", [5, rare(9)])
def test_many_labels_have_the_error_and_the_loss_of_independent_logits(K):
    """Each is one integral, as the log-sum-exp is the mean maximum with Gumbel's noise, less γ."""
    model, lengths = jd.Softmax(1, clusters=tuple(range(K))), np.linspace(1, 1.6, K)
    state = jd.State(np.diag(0.9 * lengths), np.diag(lengths**2))
    measure, deviations = jax.jit(lambda model: model.measure(state)), lengths * 0.5**0.5
    z, t = np.linspace(-10, 10, 201), np.linspace(-20, 50, 701)
    weights = special.softmax(-(z**2) / 2)
    for offset in 1, 2, 5:
        errors, losses = [], []
        for k, means in enumerate(offset * np.asarray(state.R)):
            x = means[:, None] + deviations[:, None] * z
            beaten = special.ndtr((x[k] - means[:, None]) / deviations[:, None])
            errors.append(1 - np.delete(beaten, k, 0).prod(0) @ weights)
            below = (np.exp(-np.exp(x[:, None] - t[:, None])) @ weights).prod(0)
            losses.append(t[-1] - np.trapezoid(below, t) - np.euler_gamma - means[k])
        found = measure(model.replace(offset=offset))
        assert found["error"] == approx(np.mean(errors), rel=3e-4)
        np.testing.assert_allclose(found["observables"]["class_errors"], errors, rtol=1e-3)
        assert found["observables"]["loss"] == approx(np.mean(losses), rel=5e-4)
    assert found["error"] < 1e-3, "a rare error must keep its digits too"


@pytest.mark.slow
def test_the_step_of_many_prototypes_is_that_of_samples():
    model = jd.Prototypes(1, labels=(0, 1, 2, 0, 1, 2), clusters=(0, 1, 2), priors=(1, 2, 3))
    state, count, rng = random_state(0, 6, 3), 400_000, np.random.default_rng(0)
    C, cluster = np.asarray(state.covariance), rng.choice(3, count, p=np.array([1, 2, 3]) / 6)
    x = 0.5**0.5 * rng.multivariate_normal(np.zeros(9), C, count) + C[6:][cluster]
    winner = np.argmin(np.diag(state.Q) - 2 * x[:, :6], axis=1)
    is_right = np.take(model.labels, winner) == cluster
    a = np.eye(6)[winner] * np.where(is_right, 1, -1)[:, None]
    averages, error = jax.jit(lambda state: (model.averages(state), model.error(state)))(state)
    for exact, samples in (averages.ax, a[:, :, None] * x[:, None]), (error, ~is_right):
        assert np.all(abs(exact - samples.mean(axis=0)) < 4.5 * samples.std(axis=0) / count**0.5)


@pytest.mark.parametrize(
    ("name", "function", "K"),
    [
        slow("erf", lambda x: jax.lax.erf(x / 2**0.5), 3),
        slow("relu", jax.nn.relu, 2),
    ],
)
def test_the_series_have_the_flow_of_the_closed_forms_and_its_slope(name, function, K):
    closed = jd.SCM(0.5, K=K, M=K, activation=name, noise_std=0.2)
    series, direction = closed.replace(activation=function), random_state(1, K, K)

    @jax.jit
    def both(state):
        return [jax.jvp(model.flow, (state,), (direction,)) for model in (series, closed)]

    # The second state has correlations of exactly zero.
    for state in random_state(0, K, K), jd.State(0.9 * np.eye(K), np.eye(K)):
        (flow, slope), (exact_flow, exact_slope) = both(state)
        np.testing.assert_allclose([flow.R, flow.Q], [exact_flow.R, exact_flow.Q], atol=1e-6)
        np.testing.assert_allclose([slope.R, slope.Q], [exact_slope.R, exact_slope.Q], atol=1e-4)


@pytest.mark.slow
def test_the_default_tolerance_keeps_a_quadratures_curve_through_a_plateau():
    """Without drift the error then falls to nothing, where the absolute accuracy counts."""
    model, alphas = (
        jd.SCM(0.5, activation=lambda x: jax.lax.erf(x / 2**0.5)),
        np.linspace(0, 1500, 151),
    )
    found, exact = jd.integrate(model, alphas), jd.integrate(jd.SCM(0.5), alphas)
    assert exact.error[10] > 0.01 and exact.error[-1] < 1e-8
    np.testing.assert_allclose(found.error, exact.error, rtol=2e-5, atol=2e-9)
