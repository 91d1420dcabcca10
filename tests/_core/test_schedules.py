"""Models that change with α: schedules and switches, in the flow and in both engines."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import ERF, LVQ, approx, random_state
from hypothesis import given
from hypothesis import strategies as st

import jaxdrift as jd
from jaxdrift._core.fields import read
from jaxdrift.schedules import linear, periodic, steps

# Every kind of change at once. The switch at 2.5 and the step at 1 fall on recorded times.
CHANGING = jd.LVQ(
    steps([1, 1.7], [1, 3, 0.5]),
    delta=linear([0.5, 2], [0, 0.6]),
    gamma=0.05,
    offset=1.5,
    variances=(steps([1.2], [0.5, 1.5]), 1),
    prior=periodic(0.5, 0.3, 1.3),
    switches=[jd.Switch(2.5, -0.5), jd.Switch(0.6, 0.3)],
)
TIMES = np.array([0.5, 1, 2.5, 3])


@given(st.lists(st.floats(0, 100), min_size=1, max_size=3, unique=True), st.floats(-5, 105))
def test_linear_and_steps_are_numpys(times, alpha):
    times = np.unique(np.round(times, 3))
    values = np.cos(np.arange(len(times) + 1))
    alpha = round(alpha, 3)
    assert linear(times, values[1:])(alpha) == approx(np.interp(alpha, times, values[1:]))
    assert steps(times, values)(alpha) == values[np.sum(times <= alpha)]


def test_reference_curve_under_a_moving_prior():
    prior = linear([20, 200], [0.5, 0.8])
    curve = jd.integrate(jd.LVQ(1, gamma=0.05, variances=(0.4, 0.4), prior=prior), [20, 100, 200])
    np.testing.assert_allclose(curve.error, [0.14963824, 0.14611455, 0.12918529], atol=1e-8)
    weights = np.stack([prior(curve.alpha), 1 - prior(curve.alpha)], axis=1)
    np.testing.assert_allclose(np.sum(weights * curve.class_errors, axis=1), curve.error)


@pytest.mark.slow
def test_without_learning_the_decay_is_the_exact_integral():
    """The pulse is far shorter than the solver's steps around it."""
    start = random_state(0, 2, 2)
    model = jd.LVQ(
        0,
        delta=steps([500, 500.001], [0, 300, 0]),
        gamma=optax.linear_schedule(0.002, 0, 1000),
        switches=[jd.Switch(700, -0.5), jd.Switch(1000, 0.4), jd.Switch(1001, 0)],
    )
    final = jd.integrate(model, [1000], start=start).final
    np.testing.assert_allclose(final.R, -0.2 * start.R * np.exp(-0.3 - 1), rtol=1e-6)
    np.testing.assert_allclose(final.Q, start.Q * np.exp(-2), rtol=1e-6)


@pytest.mark.slow
def test_derivatives_in_every_value_and_time():
    def errors(model):
        return jd.integrate(model, TIMES + 0.05).error.sum()

    gradient = jax.jit(jax.grad(errors))(CHANGING)
    for path in set(CHANGING.paths()) - {"delta.values.0"}:
        up, down = (CHANGING.replace(**{path: read(CHANGING, path) + h}) for h in (1e-5, -1e-5))
        expected = (errors(up) - errors(down)) / 2e-5
        assert abs(expected) > 1e-4, path
        assert read(gradient, path) == approx(expected, rel=1e-4), path


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "N", "runs"), [("overlaps", 4000, 256), ("weights", 400, 256)])
def test_runs_follow_the_changing_flow_and_go_on_unbroken(engine, N, runs):
    options = {"N": N, "runs": runs, "engine": engine, "keep_weights": engine == "weights"}
    found, curve = jd.simulate(CHANGING, TIMES, **options), jd.integrate(CHANGING, TIMES)
    for name in "error", "R", "Q":
        samples = np.asarray(getattr(found, name))
        stderr = samples.std(axis=0) / runs**0.5
        assert stderr.max() < 0.02
        assert np.all(abs(samples.mean(axis=0) - getattr(curve, name)) < 4.5 * stderr)
    assert curve.R[2, 0, 0] < 0 < curve.R[1, 0, 0], "a record at a switch shows the state after it"
    later = jd.simulate(CHANGING, [3], start=jd.simulate(CHANGING, [2.5], **options), **options)
    np.testing.assert_array_equal(later.R[:, 0], found.R[:, -1])


@pytest.mark.slow
def test_a_curve_that_ends_on_a_switch_does_not_make_it_again():
    first = jd.integrate(CHANGING, [0, 1, 2, 2.5])
    later = jd.integrate(CHANGING, [2.5, 2.6, 2.7, 3], start=first)
    np.testing.assert_allclose(later.R[-1], jd.integrate(CHANGING, TIMES).R[-1], rtol=1e-7)
    runs = jd.simulate(CHANGING, [2.5], N=4000, runs=256, start=first)
    np.testing.assert_allclose(runs.R[0, 0], first.R[-1], atol=1e-14)


def test_a_switch_has_the_exact_law_at_small_n_even_before_the_first_example():
    model, Q = jd.LVQ(0, switches=[jd.Switch(0.01, 0.6)]), np.array([[2, 0.5], [0.5, 1.5]])
    runs = jd.simulate(model, [0.01], N=8, runs=20_000, start=jd.State(np.eye(2), Q))
    R = np.asarray(runs.R[:, 0])
    np.testing.assert_allclose(R.mean(axis=0), 0.6 * np.eye(2), atol=4.5 * 0.33 / 20_000**0.5)
    np.testing.assert_allclose(np.cov(R[:, :, 0].T), 0.64 * (Q - np.eye(2)) / 6, rtol=0.07)
    np.testing.assert_allclose(runs.Q[:, 0], np.broadcast_to(Q, R.shape), atol=1e-13)


@pytest.mark.slow
def test_sampled_data_switch_and_change_their_noise():
    noise = steps([100], [0, 2])
    model = ERF.replace(delta=0, noise_std=noise, activation="relu", switches=[jd.Switch(200, 0.6)])
    data = jd.sample(model, N=10, examples=2000)
    before = jd.sample(model.replace(switches=[jd.Switch(300, 0.6)]), N=10, examples=2000).B
    np.testing.assert_allclose(data.B @ before.T, 0.6 * np.eye(2), atol=1e-12)
    z = data.targets - np.maximum(data.inputs @ before.T, 0).sum(axis=1)
    assert abs(z[:1000]).max() < 1e-12
    assert z[1000:].std() == pytest.approx(2, abs=4.5 * 2 / 2000**0.5)


@pytest.mark.slow
def test_a_model_that_settles_has_the_asymptote_of_its_last_values():
    model = LVQ.replace(eta=steps([3], [0.2, 1]), switches=[jd.Switch(5, 0.1)])
    assert jd.asymptote(model).error == approx(jd.asymptote(LVQ).error, rel=1e-9)
    for restless in periodic(1, 0.5, 10), lambda alpha: 1 + 0 * alpha:
        with pytest.raises(ValueError, match=r"not known to settle.*model\.at"):
            jd.asymptote(LVQ.replace(eta=restless))


@pytest.mark.slow
@pytest.mark.rare
def test_a_pause_delays_the_escape_by_its_length():
    model = jd.SCM(steps([50, 80], [0.5, 0, 0.5]), delta=steps([50, 80], [0.005, 0, 0.005]))
    assert jd.escape_time(model) == approx(343.9440 + 30, abs=1e-3)


@pytest.mark.slow
def test_a_bad_schedule_under_a_transformation_has_a_status():
    def status(values):
        return jd.integrate(CHANGING.replace(**{"eta.values": values}), TIMES).status

    found = jax.vmap(status)(np.array([[1, 2, 3.0], [1, -2, 3]]))
    assert found.tolist() == [jd.Status.ok, jd.Status.invalid_input]


@pytest.mark.slow
def test_an_end_that_depends_on_the_way_has_no_plausible_derivative():
    def error(first, last):
        return jd.asymptote(
            LVQ.replace(eta=steps([3], [first, last]), delta=0, gamma=last), throw=False
        ).error

    slopes = jax.jit(jax.grad(error))
    assert slopes(1.0, 0.5) == 0
    assert np.isnan(slopes(1.0, 0.0))


def test_an_entry_of_a_tuple_can_be_swept_over_schedules():
    over = {"variances.0": [steps([1], [1, 2]), steps([1], [1, 3])]}
    assert jd.sweep(lambda m, **_: m.at(5).variances[0], LVQ, over).value.values.tolist() == [2, 3]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: linear([2, 1], [0, 1]), r"sorted.*times\[0\] = 2"),
        (lambda: linear([1, 2], [0, np.nan]), "values must be finite"),
        (lambda: steps([1, 2], [0, 1]), "one more value than times"),
        (lambda: periodic(1, 1, 0), "period must be"),
        (lambda: jd.LVQ(1, prior=periodic(0.8, 0.3, 5)), r"prior must be in \[0, 1\].*1.1"),
        (lambda: jd.SCM(steps([1], [1, -1])), "eta must be .* reaches -1"),
        (lambda: CHANGING.replace(**{"eta.times.0": 5}), "times of eta must be sorted"),
        (lambda: jd.integrate(jd.SCM(lambda a: 1 - a / 10), [20]), "eta must be .* at α = 10.0"),
        (lambda: jd.simulate(jd.SCM(jnp.log), [1], N=20), "eta must be .* -inf at α = 0"),
        (lambda: jd.SCM(lambda a: jnp.ones(2)), r"one real number.*shape \(2,\)"),
        (lambda: jd.Switch(1, 1.5), r"overlap must be in \[-1, 1\], got 1.5"),
        (lambda: jd.Switch(-1, 0), "alpha must be"),
        (lambda: jd.simulate(jd.LVQ(1, delta=steps([1], [0, 30])), [2], N=20), "delta = 30"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(ValueError, match=message):
        call()
