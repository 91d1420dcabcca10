import jax
import numpy as np
import pytest
from helpers import ERF, IDENTICAL, LVQ, MODELS, RELU, ZERO, random_state
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import jaxdrift as jd
from jaxdrift._averages.erf import Erf, _squared_residual, _with_cheap_jacobian
from jaxdrift._averages.relu_i4 import distinct_I4
from jaxdrift._core.step import Example

flow = jax.jit(lambda model, state: model.flow(state))
averaged = jax.jit(lambda model, state: model.averages(state))
error = jax.jit(lambda model, state: model.error(state))


def draw_examples(model, state, count):
    rng = np.random.default_rng(0)
    (K, M), C = model.shape, np.asarray(state.covariance)
    priors, means, variances = map(np.asarray, model.inputs())
    label = rng.choice(len(priors), count, p=priors)
    centred = rng.multivariate_normal(np.zeros(K + M), C, count)
    x = means[label] @ C[K:] + np.sqrt(variances[label])[:, None] * centred
    return Example(x[:, :K], x[:, K:], label, rng.normal(size=(count, 1))), variances[label]


def assert_mean(samples, expected):
    stderr = samples.std(axis=0) / np.sqrt(len(samples))
    assert stderr.max() < 0.01 * np.abs(expected).max() + 1e-12, "too few samples to tell"
    assert np.all(abs(samples.mean(axis=0) - expected) <= 4.5 * stderr + 1e-12)


@pytest.mark.parametrize(
    "model",
    [
        LVQ,
        ERF.replace(noise_std=0.7),
        ERF.replace(K=3, M=1),
        RELU.replace(noise_std=0.7),
        RELU.replace(K=1, M=2),
        RELU.replace(K=2, M=1),
        RELU.replace(K=3, M=3),
    ],
    ids=lambda model: f"{getattr(model, 'activation', 'lvq')}{model.shape}",
)
def test_averages_are_those_of_the_models_own_step(model):
    state = random_state(1, *model.shape)
    examples, variance = draw_examples(model, state, 600_000)
    a, c = map(np.asarray, jax.jit(jax.vmap(lambda one: model.step(one, state)[:2]))(examples))
    averages = averaged(model, state)
    assert_mean(a[:, :, None] * np.hstack([examples.h, examples.b])[:, None], averages.ax)
    assert_mean(variance[:, None, None] * a[:, :, None] * a[:, None], averages.aa)
    assert_mean(c, averages.c)

    if isinstance(model, jd.LVQ):
        losses = np.argmin(np.diag(state.Q) - 2 * examples.h, axis=1) != examples.label
    else:
        g = (
            (lambda x: special.erf(x / 2**0.5))
            if model.activation == "erf"
            else lambda x: x * (x > 0)
        )
        losses = (g(examples.h).sum(axis=1) - g(examples.b).sum(axis=1)) ** 2 / 2
    assert_mean(losses, error(model, state))


def relu_i4(r):
    return jax.jit(distinct_I4, static_argnums=1)(r[..., None], False)[0]


def test_relu_i4_matches_the_reference():
    C = np.array(
        [[0.2, 0.1, 0.13, 0.12], [0.1, 0.3, 0.2, 0.1], [0.13, 0.2, 0.8, 0.2], [0.12, 0.1, 0.2, 0.6]]
    )
    s = np.sqrt(np.diag(C))
    I4 = relu_i4(C / np.outer(s, s))
    assert I4 * s[2] * s[3] == pytest.approx(0.10418744, abs=1e-8)


@pytest.mark.parametrize(
    "angles", [(0, 1, 0.3, 2), (0, 0, 0.5, 0.9), (0, 1.5, 1e-7, 1.5), (0, 1, 1, 1)]
)
def test_relu_i4_is_exact_for_vectors_in_a_plane(angles):
    """There the correlations are singular and the average is one integral over the angle."""
    angles = np.array(angles, float)
    arc = angles.max() - np.pi / 2, angles.min() + np.pi / 2
    exact = integrate.quad(lambda t: np.cos(t - angles[2]) * np.cos(t - angles[3]) / np.pi, *arc)[0]
    I4 = relu_i4(np.cos(angles[:, None] - angles))
    assert pytest.approx(exact, abs=1e-12) == I4


def test_fast_erf_is_erf():
    x = np.linspace(-40, 40, 20001)
    np.testing.assert_allclose(jax.jit(Erf().g)(x), special.erf(x / 2**0.5), rtol=0, atol=5e-15)


@pytest.mark.parametrize("model", [*MODELS.values(), RELU.replace(K=3)], ids=[*MODELS, "relu3"])
def test_flows_derivative_matches_differences_and_is_finite_on_the_edges(model):
    slope = jax.jit(lambda state, change: jax.jvp(model.flow, (state,), (change,)))
    state, change = random_state(2, *model.shape), random_state(3, *model.shape)
    up, down = (
        slope(jax.tree.map(lambda x, d, h=h: x + h * d, state, change), change)[0]
        for h in (1e-6, -1e-6)
    )
    np.testing.assert_allclose(slope(state, change)[1].Q, (up.Q - down.Q) / 2e-6, atol=1e-8)
    np.testing.assert_allclose(slope(state, change)[1].R, (up.R - down.R) / 2e-6, atol=1e-8)
    if model.shape == (2, 2):
        for edge in IDENTICAL, ZERO, jd.State(np.eye(2), np.eye(2)):
            assert all(np.isfinite(x).all() for x in jax.tree.leaves(slope(edge, change)))


@given(st.integers(0, 10**6), st.sampled_from([ERF, RELU]))
def test_renumbering_students_or_teachers_renumbers_the_flow(seed, model):
    state = random_state(seed, 2, 2)
    plain, swapped = (
        flow(model, state),
        flow(model, jd.State(state.R[::-1, ::-1], state.Q[::-1, ::-1])),
    )
    np.testing.assert_allclose(swapped.R[::-1, ::-1], plain.R, atol=1e-13)
    np.testing.assert_allclose(swapped.Q[::-1, ::-1], plain.Q, atol=1e-13)


@given(st.integers(0, 10**6), st.floats(-20, 0), st.sampled_from([ERF, RELU]))
def test_error_is_never_negative_near_perfect_learning(seed, exponent, model):
    W = np.eye(2, 4) + 10**exponent * np.random.default_rng(seed).normal(size=(2, 4))
    assert 0 <= error(model, jd.State(W[:, :2], W @ W.T)) < 100 * 10 ** (2 * exponent) + 1e-15


def test_prototypes_on_the_centres_have_the_bayes_error():
    assert error(jd.LVQ(1), jd.State(np.eye(2), np.eye(2))) == pytest.approx(stats.norm.cdf(-1))


def test_small_eta_drops_just_the_square_term():
    state = random_state(4, 2, 2)
    full, small = flow(ERF, state), flow(ERF.replace(small_eta=True), state)
    np.testing.assert_allclose(full.Q - small.Q, 0.25 * averaged(ERF, state).aa, atol=1e-15)
    np.testing.assert_allclose(full.R, small.R, atol=1e-15)


def test_a_model_is_an_immutable_pytree_of_float64():
    model = jd.LVQ(1, variances=np.array([1, 2])).replace(
        **{"variances.1": 3, "delta": np.int32(2)}
    )
    assert [float(x) for x in jax.tree.leaves(model)] == [1, 2, 0, 1, 1, 3, 0.5]
    assert {(x.dtype, x.weak_type) for x in jax.tree.leaves(model)} == {
        (np.dtype("float64"), False)
    }
    assert (
        repr(model)
        == "LVQ(eta=1, delta=2, gamma=0, offset=1, variances=(1, 3), prior=0.5, rule='lvq1')"
    )
    with pytest.raises(AttributeError):
        model.eta = 2


def test_erf_gives_the_same_from_all_pairs_as_from_one_of_each_two(monkeypatch):
    C, s = random_state(3, 2, 2).covariance, np.array([-1.0, -0.5, 1, 2])
    both = Erf().second_moment(C, s, 2, 0.1, True)
    monkeypatch.setattr("jaxdrift._averages.pairs.FEW", 0)
    np.testing.assert_allclose(both, Erf().second_moment(C, s, 2, 0.1, True), rtol=1e-13)
    assert both[0, 1] == both[1, 0]


def test_erfs_own_jacobian_is_that_of_automatic_differentiation():
    C, s = random_state(3, 3, 2).covariance, np.array([-1.0, -0.5, -0.7, 1, 2])
    u, v = 0.3 * C[None, :2], 0.2 * C[None, 1:3]

    def slopes(function):
        symmetric = lambda C, *rest: function((C + C.T) / 2, *rest)  # noqa: E731
        return jax.jit(jax.jacfwd(symmetric, (0, 1, 2, 3)))(C, u, v, s)

    for own, plain in zip(slopes(_with_cheap_jacobian), slopes(_squared_residual), strict=True):
        np.testing.assert_allclose(own, plain, atol=1e-13)
