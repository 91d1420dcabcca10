"""Softmax and the linear unit in the theory and in runs."""

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.special
from helpers import (
    approx,
    assert_follow_the_theory,
    assert_gradient,
    assert_one_law,
    random_state,
    rare,
    slow,
)

import jaxdrift as jd

TWO = jd.Softmax(
    0.8,
    delta=0.1,
    gamma=0.05,
    priors=(0.4, 0.6),
    variances=(0.6, 1.2),
    offset=1.3,
    label_noise=0.1,
    threshold_eta=0.3,
)


def with_labels(clusters, **fields):
    priors, variances = np.linspace([1, 0.5], [2, 1], len(clusters)).T
    return TWO.replace(clusters=clusters, priors=priors, variances=variances, **fields)


@pytest.mark.parametrize(
    "clusters", [(0, 1), slow((0, 1, 2, 2)), slow((0, 1, 2, 3)), rare((0, 1, 2, 3, 4))]
)
def test_the_averages_are_those_of_sampled_examples(clusters):
    model, count, rng = with_labels(clusters), 400_000, np.random.default_rng(0)
    (K, M), plain = model.shape, random_state(1, *model.shape)
    theta = np.linspace(-0.3, 0.4, K)
    state = jd.State(2 * plain.R, 4 * plain.Q, thresholds=theta)
    priors, v = np.array(model.priors), np.array(model.variances)
    cluster = rng.choice(M, count, p=priors / priors.sum())
    C = np.block([[state.Q, state.R], [state.R.T, np.eye(M)]])
    x = np.sqrt(v[cluster, None]) * rng.multivariate_normal(np.zeros(K + M), C, count)
    x += 1.3 * C[K:][cluster]
    label = np.array(clusters)[cluster]
    told = np.where(rng.random(count) < 0.1, (label + rng.integers(1, K, count)) % K, label)
    p = scipy.special.softmax(x[:, :K] - theta, axis=1)
    a = np.eye(K)[told] - p

    averages, found = jax.jit(lambda: (model.averages(state), model.measure(state)))()
    for exact, samples in [
        (averages.ax, a[:, :, None] * x[:, None]),
        (averages.aa, v[cluster, None, None] * a[:, :, None] * a[:, None]),
        (averages.extras["thresholds"], -0.3 * a),
        (found["error"], p.argmax(axis=1) != label),
        (found["observables"]["loss"], -np.log(p[np.arange(count), told])),
    ]:
        assert np.all(abs(exact - samples.mean(axis=0)) < 4.5 * samples.std(axis=0) / count**0.5)


@pytest.mark.parametrize(
    "model",
    [
        slow(TWO),
        rare(TWO.replace(optimizer=jd.Momentum(0.5))),
        rare(with_labels((0, 1, 2), drift=jd.Anchored(0.5))),
        rare(TWO.replace(spectrum=jd.Spectrum([3, 0.5], [0.2, 0.8]), tasks=jd.Tasks([1, 2]))),
    ],
)
def test_runs_follow_the_theory(model):
    assert_follow_the_theory(model, model.replace(label_noise=0.2))


@pytest.mark.slow
@pytest.mark.rare
def test_both_engines_sample_one_law():
    assert_one_law(TWO, None, 8)


@pytest.mark.parametrize("gamma", [slow(0), rare(0.05)])
def test_the_asymptote_is_the_end_of_the_curve_with_its_derivatives(gamma):
    model = TWO.replace(gamma=gamma)
    end, curve = jd.asymptote(model), jd.integrate(model, [2000])
    assert (end.error, end.loss) == (approx(curve.error[0]), approx(curve.loss[0]))

    def loss(eta):
        return jd.asymptote(model.replace(eta=eta)).loss

    assert jax.grad(loss)(0.8) == approx((loss(0.8001) - loss(0.7999)) / 0.0002, rel=1e-5)


LMS = jd.SCM(0.6, K=1, M=1, activation="linear", delta=0.05, noise_std=0.3)


def exact_lms(model, start, alphas):
    """With Q − 2R + 1 = 2ε and no decay, 1 − R and ε obey two linear equations."""
    eta, delta, noise = model.eta, model.delta, model.noise_std**2
    rates = [
        [-eta - delta, 0, eta],
        [delta, -2 * eta + eta**2, eta**2 * noise / 2],
        [0, 0, 0],
    ]
    first = [start.R[0, 0], (start.Q[0, 0] - 2 * start.R[0, 0] + 1) / 2, 1]
    return np.array([(scipy.linalg.expm(np.array(rates) * t) @ np.array(first))[1] for t in alphas])


def test_the_linear_unit_has_its_exact_curve_and_observes_the_noise_too():
    curve = jd.integrate(LMS, alphas := [0.5, 3, 40])
    np.testing.assert_allclose(curve.error, exact_lms(LMS, LMS.start(), alphas), rtol=1e-6)
    np.testing.assert_allclose(curve.loss, curve.error + 0.3**2 / 2, rtol=1e-14)


@pytest.mark.slow
@pytest.mark.rare
def test_linear_units_with_a_readout_and_thresholds_follow_their_theory():
    model = LMS.replace(
        K=2, M=2, eta=0.3, readout_eta=0.2, threshold_eta=0.4, teacher_thresholds=[0.5, 0.2]
    )
    assert_follow_the_theory(model, model.replace(threshold_eta=0.6))


@pytest.mark.slow
def test_a_curves_loss_has_the_derivatives_of_differences():
    def loss(model):
        return jd.integrate(model, [3]).loss[0]

    assert_gradient(jax.grad(loss)(TWO), loss, TWO)
