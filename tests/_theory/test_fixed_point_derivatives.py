import jax
import numpy as np
import pytest
from helpers import ERF, LVQ, RELU, approx, assert_gradient, difference, slow

import jaxdrift as jd


@jax.jit
def with_gradient(model):
    return jax.value_and_grad(lambda model: jd.asymptote(model).error)(model)


def error(model):
    return with_gradient(model)[0]


def gradient(model):
    return with_gradient(model)[1]


@pytest.mark.slow
def test_reference_derivatives():
    found = jax.grad(lambda model: jd.asymptote(model).error)(jd.SCM(0.5, delta=0.015))
    expected = [-0.02128006, 1.2906518, -0.5115801]
    np.testing.assert_allclose([found.eta, found.delta, found.gamma], expected, rtol=3e-7)


@pytest.mark.parametrize(
    "model",
    [
        slow(LVQ),
        ERF,
        slow(RELU),
        ERF.replace(delta=0.05),
        ERF.replace(eta=1e-6, delta=3e-8, gamma=1e-9),
    ],
    ids=["lvq", "erf", "relu", "unspecialised", "tiny-eta"],
)
def test_gradient_in_every_field(model):
    assert_gradient(gradient(model), error, model, atol=2e-9 * float(error(model) / model.eta))


@pytest.mark.slow
def test_gradient_where_students_coincide():
    model = jd.SCM(1, delta=0.07, gamma=0.01, noise_std=0.1, small_eta=True)
    assert_gradient(gradient(model), error, model)


@pytest.mark.parametrize(("activation", "rtol"), [("erf", 1e-5), ("relu", 1e-3)])
@pytest.mark.slow
def test_one_sided_derivative_without_drift(activation, rtol):
    model = jd.SCM(0.5, activation=activation)
    assert gradient(model).delta == approx(error(model.replace(delta=1e-9)) / 1e-9, rel=rtol)
    assert gradient(model).eta == approx(0, abs=1e-10)


@pytest.mark.slow
@pytest.mark.rare
def test_forward_and_second_derivatives_of_every_field_of_a_plateau():
    def numbers(delta):
        found = jd.plateau(ERF.replace(delta=delta))
        return jax.numpy.stack(
            [found.error, found.R[0, 0], found.escape_rate, found.eigenvalues[-1].real]
        )

    def first(delta):
        return jax.jvp(numbers, (delta,), (1.0,))

    jet = jax.jit(lambda delta: jax.jvp(first, (delta,), (1.0,)))
    (_, slope), (_, curvature) = jet(0.01)
    up, down = (np.array(jet(0.01 + h)[0]) for h in (1e-6, -1e-6))
    np.testing.assert_allclose([slope, curvature], (up - down) / 2e-6, rtol=1e-5)


@pytest.mark.slow
def test_hessian_of_an_asymptote():
    curvature = jax.jit(jax.hessian(lambda eta: jd.asymptote(LVQ.replace(eta=eta)).error))(1.0)
    assert curvature == approx(difference(lambda model: gradient(model).eta, LVQ, "eta"), rel=1e-6)


@pytest.mark.slow
@pytest.mark.rare
def test_gradient_of_fixed_point():
    guess = jd.State([[1.5, -0.5], [-0.5, 1.5]], [[3, -1], [-1, 3]])
    value, slope = jax.jit(jax.value_and_grad(lambda model: jd.fixed_point(model, guess).error))(
        LVQ
    )
    assert value == approx(error(LVQ), rel=1e-10)
    assert_gradient(slope, error, LVQ)


@pytest.mark.slow
def test_on_a_continuum_a_derivative_is_right_or_nan():
    """Without learning, Q stays wherever it started, and any η or γ would end that."""
    found = jax.jit(
        lambda delta: jax.jvp(
            lambda delta: jd.asymptote(jd.LVQ(0, delta=delta)).state, (delta,), (1.0,)
        )
    )(1.0)
    np.testing.assert_allclose(found[1].R, 0, atol=1e-12)
    assert np.isnan(found[1].Q).all()
    assert np.isnan(gradient(jd.LVQ(0, delta=1)).eta)


@pytest.mark.slow
def test_spare_relu_students_give_no_plausible_derivative():
    """They share a teacher in any proportion at δ = 0, and the cost of drift depends on it."""
    slope = gradient(jd.SCM(0.5, K=3, activation="relu"))
    assert np.isnan(slope.delta)
    assert slope.eta == approx(0, abs=1e-9)


@pytest.mark.slow
@pytest.mark.rare
def test_bad_members_of_a_batch_have_nan_derivatives_and_spoil_no_other():
    def solve(prior):
        found = jd.asymptote(jd.LVQ(1, delta=0.1, prior=prior))
        return found.error, found.status

    priors = np.array([0.55, 0.85, 1.5, np.nan])
    (value, status), slope = jax.jit(jax.vmap(jax.value_and_grad(solve, has_aux=True)))(priors)
    assert status.tolist() == [jd.Status.ok, jd.Status.diverged] + 2 * [jd.Status.invalid_input]
    assert slope[0] == approx(gradient(jd.LVQ(1, delta=0.1, prior=0.55)).prior, rel=1e-8)
    assert np.isnan(value[1:]).all()
    assert np.isnan(slope[1:]).all()
