"""Derivatives through the solver, where the state alone would allow steps that are too long."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import SYMMETRIC, rare, slow

import jaxdrift as jd
from jaxdrift.schedules import linear, periodic

TIMES = np.array([1, 10, 100, 1e3, 1e4, 1e5])
BANDED = jd.SCM(
    0.1, K=1, M=1, activation="linear", noise_std=0.5, spectrum=jd.Spectrum([50, 0.5], [0.01, 0.99])
)


def differences(function, x, h=2e-3):
    """The Jacobian from central differences of the fourth order, with steps relative to x."""
    x = np.asarray(x, float)

    def along(step):
        near, far = (function(x + k * step) - function(x - k * step) for k in (1, 2))
        return (8 * near - far) / (12 * np.sum(step))

    steps = np.diag(h * np.where(x == 0, 1, abs(x)).ravel()).reshape(-1, *x.shape)
    columns = np.stack([along(step) for step in steps], axis=-1)
    return columns.reshape(columns.shape[:-1] + x.shape)


def assert_right(found, expected, share=1e-6):
    """The manual's accuracy: that share of the largest derivative, plus a thousandth of it."""
    tolerance = share * (np.abs(expected).max() + 1e-3)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance)


def errors(model, times, start=None, **options):
    return jd.integrate(model, times, start=start, **options).error


def exact_errors(model, times, start=None):
    """For differences, which magnify the solver's errors."""
    return np.asarray(errors(model, times, start, rtol=1e-13, atol=1e-15))


@pytest.mark.parametrize(
    ("model", "time", "slope"),
    [
        (jd.LVQ(2, delta=0.1), 1000.0, 0.003770377),
        slow(jd.SCM(1.5, delta=0.005), 1000.0, 0.004419919),
    ],
    ids=["lvq", "erf"],
)
def test_a_late_gradient_is_the_asymptotes(model, time, slope):
    gradient = jax.grad(lambda eta, time: errors(model.replace(eta=eta), time[None])[0])
    for alpha in time, 1e5:
        assert_right(gradient(model.eta, np.float64(alpha)), slope)


@pytest.mark.slow
@pytest.mark.rare
def test_late_second_derivatives_are_the_asymptotes_under_jit_and_vmap():
    """Only the prior breaks the symmetry between the prototypes, and only one order varies it."""

    def mixed(overlap):
        def slope(eta, prior):
            return jax.grad(lambda eta: overlap(jd.LVQ(eta, delta=0.1, prior=prior))[0, 0])(eta)

        return jax.jit(jax.vmap(jax.jacfwd(slope, (0, 1)), (0, None)))(np.array([1.0, 2]), 0.5)

    late = mixed(lambda model: jd.integrate(model, [2000]).R[0])
    assert_right(late, np.array(mixed(lambda model: jd.asymptote(model).R)), 1e-5)


@pytest.mark.slow
@pytest.mark.rare
def test_each_knot_of_a_flat_schedule_in_a_stiff_world():
    def error(values, errors=errors):
        return errors(BANDED.replace(eta=linear(np.linspace(0, 100, 16), values)), [100.0])[0]

    flat = np.full(16, 0.1)
    found = jax.grad(error)(flat)
    assert_right(found, differences(lambda values: error(values, exact_errors), flat))
    assert float(found[1]) == pytest.approx(-0.0001352174, rel=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [None, rare("stiff")])
def test_the_response_at_rest_to_a_wave_of_no_amplitude(solver):
    model = jd.LVQ(0.1, delta=0.01)
    rest, times = jd.asymptote(model).state, [0.5, 20.3, 100.1]

    def wavy(amplitude):
        return model.replace(eta=periodic(0.1, amplitude, 1.3))

    found = jax.jacfwd(lambda x: errors(wavy(x), times, rest, solver=solver))(0.0)
    assert_right(found, differences(lambda x: exact_errors(wavy(x), times, rest), 0.0))


@pytest.mark.slow
def test_on_a_saddle_only_a_change_that_keeps_the_symmetry_has_a_late_derivative():
    model = jd.SCM(0.5, delta=0.005)
    late = jax.grad(lambda eta: errors(model.replace(eta=eta), [1e5], SYMMETRIC)[0])(0.5)
    assert_right(late, jax.grad(lambda eta: jd.plateau(model.replace(eta=eta)).error)(0.5))

    def error(R, time, errors=errors):
        return errors(model, time[None], jd.State(R, SYMMETRIC.Q))[0]

    early, R = np.float64(20), np.zeros((2, 2))
    assert_right(jax.grad(error)(R, early), differences(lambda R: error(R, early, exact_errors), R))
    assert np.isnan(jax.grad(error)(R, np.float64(3000))).all()


@pytest.mark.slow
@pytest.mark.rare
def test_a_tiny_asymmetry_costs_only_the_times_of_the_escape_their_derivatives():
    def curve(x):
        start = jd.State(x[1] * jnp.eye(2), [[0.5, 0.49], [0.49, 0.5]])
        return errors(jd.SCM(x[0], delta=0.005), [100, 950, 5000], start)

    early, escaping, late = jax.jacfwd(curve)(np.array([0.5, 1e-12]))
    assert np.isfinite(early).all() and np.isnan(escaping).all()
    assert_right(late, [jax.grad(lambda eta: jd.asymptote(jd.SCM(eta, delta=0.005)).error)(0.5), 0])


@pytest.mark.slow
def test_the_second_derivative_in_a_noise_that_is_zero():
    """R = Q = 1 are equal and at rest, and the noise moves Q alone, at second order."""
    unit, times = jd.SCM(0.5, K=1, M=1, activation="linear"), np.array([0.5, 3, 1000])
    perfect = jd.State([[1]], [[1]])
    found = jax.jacfwd(jax.jacfwd(lambda x: errors(unit.replace(noise_std=x), times, perfect)))(0.0)
    # dε/dα = −η(2 − η)ε + η²σ²/2
    assert_right(found, 0.25 / 0.75 * (1 - np.exp(-0.75 * times)), 1e-5)


@pytest.mark.slow
@pytest.mark.rare
def test_the_gradient_of_a_long_escape_time():
    """It takes more steps than reverse mode keeps, so that recomputes most of them."""

    def time(x):
        return jd.escape_time(jd.SCM(x[0], delta=x[1]))

    x = np.array([1.5, 0.052])
    found = jax.grad(time)(x)
    assert_right(found, differences(time, x, h=2e-4))
    assert float(found[0]) == pytest.approx(30617.42, rel=1e-6)


@pytest.mark.slow
@pytest.mark.rare
def test_the_late_derivative_of_fluctuations():
    def spread(eta):
        return jd.fluctuations(jd.LVQ(eta, delta=0.5), [2, 500], N=1000).error

    assert_right(jax.jacfwd(spread)(2.0), differences(spread, 2.0, h=1e-2), 1e-4)


@pytest.mark.slow
def test_a_fit_to_a_curve_that_has_come_to_rest():
    truth, times = jd.LVQ(2, delta=0.1), np.linspace(25, 500, 20)
    runs = jd.simulate(truth, times, N=500, runs=32)
    found = jd.fit(truth.replace(delta=0.3), times, runs.error, "delta")
    # A model with no exact symmetry, whose state then limits the solver's steps as well.
    skewed = jd.fit(truth.replace(delta=0.3, prior=0.500001), times, runs.error, "delta")
    assert float(found.params["delta"]) == pytest.approx(float(skewed.params["delta"]), rel=1e-4)
    assert float(found.stderr["delta"]) == pytest.approx(float(skewed.stderr["delta"]), rel=1e-3)
    assert abs(found.params["delta"] - 0.1) < 4 * found.stderr["delta"] < 0.005


LEARNERS = [
    lambda **fields: jd.LVQ(**fields),
    lambda **fields: jd.SCM(noise_std=0.1, **fields),
    lambda **fields: jd.SCM(K=1, M=1, activation="linear", noise_std=0.3, **fields),
    lambda **fields: jd.SCM(activation="relu", **fields),
]
WORLDS = [
    {},
    {"drift": "rotation"},
    {"spectrum": jd.Spectrum([4, 0.25], [0.2, 0.8])},
    {"switches": [jd.Switch(50, 0.5)]},
]
OPTIMIZERS = [None, jd.Momentum(0.5), jd.Averaging(3), jd.RMSprop(2), jd.Feedback(2, 0.5)]


@pytest.mark.parametrize("seed", [(slow if seed == 2 else rare)(seed) for seed in range(20)])
def test_derivatives_of_random_mixtures_equal_differences(seed):
    """Any 20 seeds in a row meet each learner with each optimiser, and the rest is drawn."""
    rng = np.random.default_rng(seed)
    learner, optimizer, world = LEARNERS[seed % 4], OPTIMIZERS[seed % 5], WORLDS[rng.integers(4)]
    is_flat_schedule, begins_at_rest, is_reverse = rng.integers(2, size=3)
    x = np.array([rng.uniform(0.2, 0.6), rng.uniform(0.01, 0.05), rng.uniform(0.01, 0.03)])

    def model(x):
        eta = linear([5, 200, 3000], x[0] * jnp.ones(3)) if is_flat_schedule else x[0]
        return learner(eta=eta, delta=x[1], gamma=x[2], optimizer=optimizer, **world)

    start = jd.asymptote(model(x)) if begins_at_rest else None
    jacobian = jax.jacrev if is_reverse else jax.jacfwd
    found = jax.jit(jacobian(lambda x: errors(model(x), TIMES, start)))(x)
    expected = differences(lambda x: exact_errors(model(x), TIMES, start), x, h=5e-4)
    for at_one_time, by_differences in zip(found, expected, strict=True):
        assert_right(at_one_time, by_differences)
