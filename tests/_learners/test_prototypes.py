"""Several prototypes, and the Gaussian averages that are offered to users."""

import jax
import numpy as np
import pytest
from helpers import LVQ, START, all_numbers, approx, assert_gradient, random_state, rare, slow
from hypothesis import given, strategies
from scipy import integrate, special, stats

import jaxdrift as jd
from jaxdrift import gaussian

THREE = jd.Prototypes(0.5, delta=0.02, labels=(0, 0, 1), variances=(1, 0.25))
THREE_START = jd.State([*START.R.tolist(), [0, 0.3]], np.diag([0.6, 0.9, 0.7]))
OPPOSITE = np.kron(np.eye(2), [[1, -1], [-1, 1]])
XOR = jd.Prototypes(
    0.5,
    delta=0.02,
    labels=(0, 0, 1, 1),
    clusters=(0, 0, 1, 1),
    offset=1.5,
    teacher_overlaps=OPPOSITE,
)
seeds = strategies.integers(0, 10**6)


def test_the_reference_curve():
    curve = jd.integrate(THREE, [5, 30], start=THREE_START)
    np.testing.assert_allclose(curve.error, [0.188387961, 0.163130714], rtol=1e-7)
    np.testing.assert_allclose(curve.class_errors.mean(axis=1), curve.error, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("start", [THREE_START, None])
def test_the_reference_asymptote(start):
    assert jd.asymptote(THREE, start=start).error == approx(0.16458230278, rel=1e-9)


@pytest.mark.slow
def test_the_asymptote_has_its_derivatives():
    def error(model):
        return jd.asymptote(model, start=THREE_START).error

    model = THREE.replace(gamma=0.01)
    assert_gradient(jax.grad(error)(model), error, model)


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["lvq1", slow("lvq+"), slow("vq")])
def test_two_prototypes_are_lvq(rule):
    shared = {"delta": 0.2, "gamma": 0.05, "offset": 1.5, "variances": (0.64, 1.44), "rule": rule}
    models = jd.Prototypes(1, priors=(2, 3), **shared), LVQ.replace(rule=rule)
    ours, lvq = (jax.jit(lambda s, m=m: (m.flow(s), m.observables(s)))(START) for m in models)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-14), ours, lvq)
    if rule == "lvq1":
        ours, lvq = (jd.simulate(model, [3], N=40, runs=64) for model in models)
        np.testing.assert_allclose(all_numbers(ours, 1), all_numbers(lvq, 1), atol=1e-10)


@pytest.mark.parametrize("model", [THREE, jd.Softmax(1, clusters=(0, 1, 1), label_noise=0.1)])
def test_measuring_at_once_gives_the_error_and_the_observables(model):
    K, M = model.shape
    W = np.random.default_rng(0).normal(size=(K, 6)) / 2

    @jax.jit
    def both_ways(state):
        found = model.measure(state)
        return (found["error"], found["observables"]), (
            model.error(state),
            model.observables(state),
        )

    jax.tree.map(np.testing.assert_allclose, *both_ways(jd.State(W[:, :M], W @ W.T)))


@jax.jit
def measured(model, state):
    return model.error(state), model.averages(state)


@given(seeds, strategies.sampled_from([0, 1e-9, 1e-6, 1e-3]))
def test_prototypes_that_merge_or_leave_count_as_one_or_none(seed, apart):
    four, rng = THREE.replace(labels=(0, 0, 1, 0)), np.random.default_rng(seed)
    W = rng.normal(size=(3, 6)) / 2
    error, (ax, c, _, _) = measured(THREE, jd.State(W[:, :2], W @ W.T))

    merged = np.vstack([W, W[1] + apart * rng.normal(size=6)])
    found, both = measured(four, jd.State(merged[:, :2], merged @ merged.T))
    tolerance = 1e-10 + 10 * apart
    assert found == approx(error, abs=tolerance)
    np.testing.assert_allclose(both.c[1] + both.c[3], c[1], atol=tolerance)
    np.testing.assert_allclose((both.ax[1] + both.ax[3])[-2:], ax[1, -2:], atol=tolerance + 1e-8)
    np.testing.assert_allclose(both.ax[2, -2:], ax[2, -2:], atol=tolerance)

    left = np.vstack([W, 40 * np.eye(6)[5]])
    assert measured(four, jd.State(left[:, :2], left @ left.T))[0] == approx(error, abs=1e-12)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [XOR, rare(THREE.replace(labels=(0, 1, 2, 0, 1), clusters=(0, 1, 2), variances=0.4))],
)
@pytest.mark.filterwarnings("ignore::jaxdrift.QuadratureWarning")
@pytest.mark.rare
def test_runs_follow_the_theory(model):
    K, M = model.shape
    start = random_state(1, K, 2 if model is XOR else M)
    if model is XOR:
        start = jd.State(np.kron(start.R, [1, -1]), start.Q)
    N, count = 4000, 256
    runs = all_numbers(jd.simulate(model, [3], N=N, runs=count, start=start), 2)
    flow = all_numbers(jd.integrate(model, [3], start=start), 1)
    bound = 4.5 * runs.std(axis=0) / count**0.5 + 2 / N
    assert np.all(abs(runs.mean(axis=0) - flow) < bound)
    slower = all_numbers(jd.integrate(model.replace(eta=0.45), [3], start=start), 1)
    assert np.any(abs(slower - flow) > 2 * bound), "the test must tell another rate"


@pytest.mark.slow
@pytest.mark.rare
def test_four_prototypes_learn_xor_nearly_as_well_as_can_be():
    # The best rule asks which of |b_1| and |b_2| is larger.
    wrong = special.ndtr(-1.5)
    best = 2 * wrong * (1 - wrong)
    assert best < jd.asymptote(XOR.replace(eta=0.02, delta=0)).error < 1.03 * best


@pytest.mark.parametrize(
    ("fields", "kind", "message"),
    [
        ({"labels": ()}, ValueError, "labels must be a list"),
        ({"labels": ("a", "b")}, TypeError, "each of labels must be an integer"),
        ({"priors": (1, 1, 1)}, ValueError, "each of the 2 clusters"),
        ({"priors": (0, 0)}, ValueError, "not all be zero"),
        ({"priors": (-1, 2)}, ValueError, "priors.0 must be"),
        ({"variances": 0}, ValueError, "variances must be"),
        ({"rule": "lfm"}, ValueError, "rule must be one of"),
    ],
)
def test_bad_prototypes(fields, kind, message):
    with pytest.raises(kind, match=message):
        jd.Prototypes(1, **fields)


@given(seeds, strategies.integers(1, 3), strategies.floats(-7, 0))
def test_orthants_with_one_common_factor(seed, n, log_rest):
    """x = mean + loadings · t + rest · z leaves one integral, over t."""
    mean, loadings = np.random.default_rng(seed).normal(size=(2, n))
    rest = 10**log_rest

    def given_t(t):
        return stats.norm.pdf(t) * special.ndtr((mean + loadings * t) / rest).prod()

    cuts = (-mean[:, None] + rest * np.array([-8, 0, 8])) / loadings[:, None]
    exact = integrate.quad(given_t, -9, 9, points=cuts.ravel().clip(-9, 9), epsabs=1e-13)[0]
    C = np.outer(loadings, loadings) + rest**2 * np.eye(n)
    assert gaussian.orthant(mean, C) == approx(exact, abs=1e-10)


def test_orthants_in_more_dimensions_and_their_derivatives():
    assert gaussian.orthant(np.zeros(5), (1 + np.eye(5)) / 2) == approx(1 / 6, abs=2e-5)
    assert gaussian.orthant([[1, 0], [-1, 0]], np.diag([0, 1])).tolist() == [0.5, 0]
    mean, C = np.array([0.3, -0.5, 0.8]), np.asarray(random_state(0, 3, 1).Q)
    dmean, dC, h = np.array([1, -2, 0.5]), np.asarray(random_state(1, 3, 1).Q), 1e-5
    up, down = (gaussian.orthant(mean + s * dmean, C + s * dC) for s in (h, -h))
    slope = jax.jvp(gaussian.orthant, (mean, C), (dmean, dC))[1]
    assert slope == approx((up - down) / (2 * h), rel=1e-7)


@pytest.mark.parametrize("activation", ["erf", slow("relu")])
def test_the_averages_are_those_of_samples_also_if_a_field_stands_twice(activation):
    C = np.array([[2, 1, 1.3, 1.2], [1, 3, 2, 1], [1.3, 2, 8, 2], [1.2, 1, 2, 6]]) / 10
    z = special.ndtri(stats.qmc.Sobol(4, seed=0).random_base2(18))
    x = z @ np.linalg.cholesky(C).T
    g, slope = special.erf(x / 2**0.5), np.sqrt(2 / np.pi) * np.exp(-(x**2) / 2)
    if activation == "relu":
        g, slope = np.maximum(x, 0), x > 0
        assert gaussian.I4("relu", C) == approx(0.10418744, abs=1e-8)
    cases = {"I2": (g, g), "J2": (slope, slope), "I3": (slope, x, g), "I4": (slope, slope, g, g)}
    for name, factors in cases.items():
        every = np.array(list(np.ndindex((4,) * len(factors))))[::5]
        found = getattr(gaussian, name)(activation, C[every[:, :, None], every[:, None]])
        sampled = [
            np.prod([f[:, i] for f, i in zip(factors, own, strict=True)], 0).mean() for own in every
        ]
        np.testing.assert_allclose(found, sampled, atol=3e-4, err_msg=name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gaussian.I3("tanh", np.eye(3)), "activation must be one of"),
        (lambda: gaussian.I3("erf", np.eye(2)), r"shape \(3, 3\)"),
        (lambda: gaussian.I2("erf", [[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: gaussian.orthant([0, np.nan], np.eye(2)), "mean must be finite"),
    ],
)
def test_bad_covariances(call, message):
    with pytest.raises(ValueError, match=message):
        call()
