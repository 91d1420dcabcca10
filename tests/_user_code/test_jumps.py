"""Jumps of the flow in time: undeclared ones, ones at a joint, and many of them."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import Perceptron, approx, rare, slow

import jaxdrift as jd
from jaxdrift.schedules import linear, steps

MODEL = jd.LVQ(1, delta=0.1)


def last_error(eta, delta=0.1):
    return jd.integrate(jd.LVQ(eta, delta=delta), [6.0]).error[0]


@pytest.mark.slow
def test_a_declared_jump_has_its_derivative():
    slope = jax.jit(jax.grad(lambda T: last_error(steps(T[None], [2, 0.5]))))(3.0)
    assert slope == approx(-0.00465242, abs=1e-8)


@pytest.mark.slow
def test_only_what_moves_an_undeclared_jump_has_no_derivative():
    def error(T, height):
        return last_error(lambda alpha: jnp.where(alpha < T, height, 0.5))

    both = jax.jit(jax.value_and_grad(error, (0, 1)))
    value, (in_time, in_height) = both(3.0, 2.0)
    assert value == approx(last_error(steps([3], [2, 0.5])), rel=1e-7)
    assert np.isnan(in_time)
    assert in_height == approx((both(3.0, 2.001)[0] - both(3.0, 1.999)[0]) / 0.002, rel=1e-4)
    assert both(7.0, 2.0)[1][0] == 0, "a jump after the end moves nothing"


@pytest.mark.slow
@pytest.mark.rare
def test_a_record_may_move_with_a_jump():
    def error(T):
        return jd.integrate(jd.LVQ(steps(T[None], [2, 0.5]), delta=0.1), T[None]).error[0]

    both = jax.jit(jax.value_and_grad(error))
    assert both(3.0)[1] == approx((both(3.001)[0] - both(2.999)[0]) / 0.002, rel=1e-5)


@pytest.mark.slow
@pytest.mark.rare
def test_a_small_jump_does_not_hide_in_a_curved_schedule():
    def error(T, height):
        def eta(alpha):
            return (1 + 0.5 * jnp.sin(alpha)) * jnp.where(alpha < T, 1, height)

        return jd.integrate(jd.LVQ(eta, delta=0.1), [400.0]).error[0]

    slope = jax.jit(jax.grad(error))
    assert all(np.isnan(slope(T, 0.997)) for T in (396.0, 397.0, 398.0, 399.0))
    assert slope(399.0, 1.0) == 0


@pytest.mark.slow
@pytest.mark.rare
def test_a_jump_for_one_label_is_a_jump():
    class Late(jd.LVQ):
        T: float = 2.0

        def __init__(self, eta, T):
            super().__init__(eta, order=4)
            self.T = T

        def step(self, example, state, alpha=0):
            return jd.Step(
                (example.label == jnp.arange(2)) * 1.0 * (alpha >= self.T * example.label)
            )

    assert np.isnan(jax.jit(jax.grad(lambda T: jd.integrate(Late(1, T), [4]).error[0]))(2.0))


@pytest.mark.rare
@pytest.mark.slow
def test_a_kink_is_no_jump():
    """Undeclared, it leaves the derivative the three digits that the manual states."""

    def error(T):
        return last_error(lambda alpha: jnp.where(alpha < T, 2 - 1.5 * alpha / T, 0.5))

    declared = jax.grad(lambda T: last_error(linear(jnp.array([0, T]), [2, 0.5])))
    assert jax.jit(jax.grad(error))(3.0) == approx(jax.jit(declared)(3.0), rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "clock", [rare(lambda state, alpha: alpha), lambda state, _: state.Q[0, 0]]
)
def test_optimize_does_not_take_its_guess_for_the_best_time_of_a_jump(clock):
    class Stops(Perceptron):
        until: float = 2.0

        def step(self, example, state, alpha=0):
            return jd.Step(
                jnp.sign(example.b) * jnp.where(clock(state, alpha) < self.until, 1, 0.2)
            )

    with pytest.raises(jd.SolveError, match=r"schedules\.steps"):
        jd.optimize(
            Stops(1), "until", objective=lambda m: jd.integrate(m, [6]).error[0], scan=False
        )


@pytest.mark.slow
def test_a_new_switch_at_the_joint_is_made_once():
    new = MODEL.replace(switches=[jd.Switch(3, 0)])
    at_joint = jd.integrate(new, [3], start=jd.integrate(MODEL, [3]))
    for start in jd.integrate(MODEL, [3]), at_joint:
        assert jd.integrate(new, [3.1], start=start).error[0] == approx(0.48554, abs=1e-5)
    half = MODEL.replace(switches=[jd.Switch(3, 0.5)])
    again = jd.integrate(half, [3], start=jd.integrate(half, [3], start=jd.integrate(MODEL, [3])))
    np.testing.assert_allclose(again.R, 0.5 * jd.integrate(MODEL, [3]).R, rtol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["overlaps", slow("weights")])
def test_runs_make_a_new_switch_at_the_joint(engine):
    new = MODEL.replace(switches=[jd.Switch(3, 0)])
    options = {"N": 200, "runs": 64, "engine": engine, "keep_weights": engine == "weights"}
    later = jd.simulate(new, [3.1], start=jd.simulate(MODEL, [3], **options), **options)
    np.testing.assert_allclose(later.R, jd.simulate(new, [3.1], **options).R, atol=1e-10)
    errors = jd.simulate(new, [3.1], start=jd.integrate(MODEL, [3]), **options).error
    assert errors.mean() == approx(0.48554, abs=4.5 * errors.std() / 8)
    assert errors.std() < 0.05


@pytest.mark.slow
def test_the_stiff_solver_goes_on_after_a_jump():
    model = MODEL.replace(switches=[jd.Switch(10, 0.2)])
    curve = jd.integrate(model, [1e4], solver="stiff", max_steps=20_000)
    assert curve.error[0] == approx(0.21540498, abs=1e-8)


@pytest.mark.slow
def test_a_schedule_may_end_on_the_root_of_zero():
    def formula(alpha):
        return 0.1 + 0.9 * jnp.sqrt(jnp.maximum(1 - alpha / 100, 0))

    found, expected = (
        jd.integrate(MODEL.replace(eta=eta), [100]).error[0]
        for eta in (optax.polynomial_schedule(1.0, 0.1, 0.5, 100), formula)
    )
    assert found == approx(expected, rel=1e-7)


@pytest.mark.slow
def test_records_keep_their_places_however_they_lie_among_the_jumps():
    """Without learning, R decays by the integral of δ."""
    rng = np.random.default_rng(0)
    times, values = np.sort(rng.uniform(0, 10, 40)), rng.uniform(0, 1, 41)
    model, start = jd.LVQ(0, delta=steps(times, values)), jd.State(np.eye(2), np.eye(2))
    integral = np.append(0, np.cumsum(np.diff([0, *times, 20]) * values))
    for alphas in (
        rng.uniform(0, 12, 200),
        np.append(rng.uniform(times[7], times[8], 199), 11),
        np.repeat(times, 5),
        np.zeros(200),
    ):
        found = jd.integrate(model, alphas := np.sort(alphas), start=start).R[:, 0, 0]
        exact = np.exp(-np.interp(alphas, [0, *times, 20], integral))
        np.testing.assert_allclose(found, exact, rtol=1e-7)


PULSES = {
    "comparisons": lambda alpha: jnp.where((alpha > 500) & (alpha < 501), 2.0, 0),
    "abs": lambda alpha: 2.0 * (abs(alpha - 500.5) < 0.5),
    "remainder": lambda alpha: 2.0 * ((alpha + 99500) % 1e5 < 1),
    "square": lambda alpha: 2 * jnp.heaviside(0.25 - (alpha - 500.5) ** 2, 0),
    "polynomial": lambda alpha: 2.0 * (alpha * alpha - 1001 * alpha + 250500 < 0),
    "loop": lambda alpha: jax.lax.fori_loop(
        0, 2, lambda i, x: x + 2.0 * (abs(alpha - 500.5 - 1e5 * i) < 0.5), 0.0
    ),
    "copysign": lambda alpha: jnp.copysign(1, alpha - 500) - jnp.copysign(1, alpha - 501),
    "table": lambda alpha: jnp.array([0, 2.0, 0])[jnp.searchsorted(jnp.array([500, 501]), alpha)],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["comparisons", *map(rare, list(PULSES)[1:])])
def test_the_solver_lands_on_a_pulse_of_a_plain_function(name):
    alphas = [500, 501, 502, 80000]
    found = jd.integrate(jd.LVQ(0.1, delta=PULSES[name]), alphas).error
    expected = jd.integrate(jd.LVQ(0.1, delta=steps([500, 501], [0, 2, 0])), alphas).error
    assert found[2] == approx(0.429, abs=1e-3)
    np.testing.assert_allclose(found, expected, rtol=1e-7)


@pytest.mark.slow
def test_a_smooth_pulse_and_a_pulse_in_a_step_are_met():
    """Without learning R decays by the integral of δ, and Hebb's rule adds up its pulse."""

    class Once(Perceptron):
        def step(self, example, state, alpha=0):
            return jd.Step(jnp.sign(example.b) * (abs(alpha - 500) < 0.01))

    model = jd.LVQ(0, delta=lambda alpha: 50 * jnp.exp(-(((alpha - 500) / 0.01) ** 2)))
    R = jd.integrate(model, [800], start=jd.State(np.eye(2), np.eye(2))).R[0, 0, 0]
    assert np.log(R) == approx(-0.5 * np.pi**0.5, rel=1e-7)
    assert jd.integrate(Once(1), [800]).R[0, 0, 0] == approx(0.02 * (2 / np.pi) ** 0.5, rel=1e-7)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shape",
    [
        rare(lambda x: 1.0 * (abs(x) < 1e-4)),
        rare(lambda x: jnp.copysign(1, x)),
        lambda x: x / abs(x),
    ],
)
def test_no_kind_of_jump_has_a_silent_derivative_in_its_time(shape):
    assert np.isnan(jax.grad(lambda T: last_error(lambda alpha: 2 + shape(alpha - T)))(3.0))
