import diffrax
import jax
import numpy as np
import pytest
from helpers import (
    ERF,
    IDENTICAL,
    LVQ,
    RELU,
    SYMMETRIC,
    approx,
    assert_gradient,
    random_state,
    rare,
    slow,
)
from scipy.integrate import solve_ivp

import jaxdrift as jd
from jaxdrift._results.starts import start_of_flow
from jaxdrift._theory.solvers import default_solver

TIMES = np.array([0, 1, 10, 50.0])


def integrate(model, alphas, **options):
    """Pads the times to one length, so that few programs are compiled."""
    return jd.integrate(model, np.pad(alphas, (5 - len(alphas), 0), "edge"), **options)


@pytest.mark.parametrize(
    ("model", "errors"),
    [
        (
            jd.LVQ(1, delta=1),
            {1: 0.39357009, 2: 0.37395921, 5: 0.38209630, 10: 0.39474752, 50: 0.40727848},
        ),
        (LVQ, {1: 0.3040691418, 10: 0.2322966003, 50: 0.2328941745}),
        (jd.SCM(0.5), {10: 0.015404893427, 200: 0.0146421836, 400: 0.0006045923}),
        (
            jd.SCM(0.5, delta=0.005),
            {10: 0.0198609632, 200: 0.0192538907, 400: 0.0132852411, 800: 0.0110440542},
        ),
        (
            jd.SCM(0.8, delta=0.01, gamma=0.002, K=3, noise_std=0.1),
            {1: 0.6061559393, 10: 0.0519834929, 50: 0.0483103632},
        ),
        (
            jd.SCM(0.5, delta=0.02, activation="relu"),
            {1: 0.542352916, 10: 0.137454952, 50: 0.127068692, 150: 0.067291697},
        ),
        (jd.SCM(0.3, delta=0.01, K=3, M=3, activation="relu"), {1: 1.03585077, 10: 0.25927551}),
    ],
)
def test_reference_curves(model, errors):
    found = integrate(model, list(errors)).error[-len(errors) :]
    np.testing.assert_allclose(found, list(errors.values()), rtol=1e-7, atol=1e-10)


@pytest.mark.parametrize(
    ("model", "end"),
    [(jd.SCM(0.5), 1500), (jd.SCM(0.5, delta=0.025), 5000), (jd.SCM(0.5, activation="relu"), 1200)],
)
@pytest.mark.slow
def test_accuracy_through_the_escape_and_down_to_zero(model, end):
    alphas = np.linspace(0, end, 301)

    @jax.jit
    def flow(_, x):
        slope = model.flow(jd.State(x[:4].reshape(2, 2), x[4:].reshape(2, 2)))
        return jax.numpy.append(slope.R, slope.Q)

    x0 = np.append(model.start().R, model.start().Q)
    x = solve_ivp(flow, (0, end), x0, "RK45", alphas, rtol=1e-12, atol=1e-14).y.T
    exact = jax.jit(jax.vmap(model.error))(
        jd.State(x[:, :4].reshape(-1, 2, 2), x[:, 4:].reshape(-1, 2, 2))
    )
    found = jd.integrate(model, alphas).error
    np.testing.assert_allclose(found, exact, rtol=1e-6, atol=1e-10)
    assert found.min() >= 0
    assert abs(found[-1] / found[20] - 1) > 0.01, "the curve must leave its plateau"


@pytest.mark.slow
def test_the_stiff_solver_reaches_far_times():
    curve = integrate(jd.SCM(0.5, delta=0.005), [400, 1e9], solver="stiff", max_steps=5000)
    np.testing.assert_allclose(curve.error[-2:], [0.0132852411, 0.011044235028], rtol=1e-6)


def test_an_exact_symmetry_is_not_broken_by_rounding():
    curve = integrate(jd.SCM(0.5), [20_000], start=SYMMETRIC)
    assert curve.error[-1] == approx(0.01464485, abs=1e-8)
    twins = integrate(jd.SCM(0.5, activation="relu"), [2000], start=IDENTICAL).final
    assert twins.Q[0, 0] == approx(twins.Q[0, 1], rel=1e-12)


def test_pure_drift_and_decay_are_exponential():
    start = random_state(0, 2, 2)
    curve = integrate(jd.LVQ(0, delta=0.3, gamma=0.1), [2], start=start)
    np.testing.assert_allclose(curve.final.R, start.R * np.exp(-0.8), rtol=1e-8)
    np.testing.assert_allclose(curve.final.Q, start.Q * np.exp(-0.4), rtol=1e-8)


@pytest.mark.parametrize("model", [slow(LVQ), ERF, rare(RELU)], ids=["lvq", "erf", "relu"])
def test_gradient_in_every_field(model):
    def errors(model):
        return integrate(model, [5, 120]).error.sum()

    assert_gradient(jax.jit(jax.grad(errors))(model), errors, model)


@pytest.mark.slow
@pytest.mark.rare
def test_forward_mode_of_a_schedule_that_reads_the_number():
    def errors(eta):
        return integrate(jd.LVQ(lambda alpha: eta / (1 + alpha), delta=0.1), [1, 5]).error

    expected = (errors(1.0001) - errors(0.9999)) / 2e-4
    np.testing.assert_allclose(jax.jvp(errors, (1.0,), (1.0,))[1], expected, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.rare
def test_second_derivatives():
    def error(x):
        return integrate(LVQ.replace(eta=x[0], delta=x[1]), [1, 5]).error.prod()

    x, gradient = np.array([1, 0.2]), jax.grad(error)
    expected = [(gradient(x + h) - gradient(x - h)) / 2e-5 for h in 1e-5 * np.eye(2)]
    np.testing.assert_allclose(jax.hessian(error)(x), expected, rtol=1e-5)


@pytest.mark.parametrize("adjoint", [diffrax.BacksolveAdjoint(), diffrax.ImplicitAdjoint()])
def test_an_adjoint_that_diffrax_rejects_is_refused(adjoint):
    with pytest.raises(ValueError, match=f"adjoint cannot be a {type(adjoint).__name__}"):
        integrate(LVQ, [1], adjoint=adjoint)


@pytest.mark.slow
@pytest.mark.rare
def test_forward_derivative_from_a_start_at_rest():
    """The state does not move there, so nothing but the derivative asks for small steps."""
    perfect = jd.State(np.eye(2), np.eye(2))

    def errors(delta, **options):
        return integrate(jd.SCM(0.5, delta=delta), [1, 30, 3000], start=perfect, **options).error

    slope = jax.jit(jax.jacfwd(lambda delta: errors(delta, adjoint=diffrax.ForwardMode())))(0.0)
    np.testing.assert_allclose(slope, (4 * errors(1e-6) - errors(2e-6)) / 2e-6, rtol=1e-4)


def test_the_shortest_memory_of_a_schedule_decides_on_the_solver():
    def is_stiff(memories):
        model = jd.LVQ(1, optimizer=jd.Momentum(jd.schedules.steps([10], memories)))
        return default_solver(model, start_of_flow(model, None), 1000).is_stiff

    assert is_stiff([5, 1e-4]) and is_stiff([1e-4, 5]) and not is_stiff([5, 1])


def test_a_curve_goes_on_from_an_earlier_one():
    whole = integrate(ERF, [100, 300])
    later = integrate(ERF, [300], start=integrate(ERF, [100]))
    assert later.error[-1] == approx(whole.error[-1], rel=1e-7)
    anew = integrate(ERF, [200], start=integrate(ERF, [100]).final)
    assert anew.error[-1] == approx(whole.error[-1], rel=1e-7)
    np.testing.assert_array_equal(integrate(ERF, [0]).Q[0], ERF.start().Q)


@pytest.mark.slow
def test_a_batch_of_starts_gives_a_curve_for_each():
    states = [random_state(seed, 2, 2) for seed in range(3)]
    curves = integrate(LVQ, TIMES, start=jd.State([s.R for s in states], [s.Q for s in states]))
    np.testing.assert_allclose(
        curves.error[2], integrate(LVQ, TIMES, start=states[2]).error, rtol=1e-8
    )
    np.testing.assert_allclose(curves.class_errors @ np.array([0.4, 0.6]), curves.error)
    assert curves.to_xarray().class_errors.dims == ("run", "alpha", "label")


@pytest.mark.slow
def test_failures_raise_or_are_nan_with_a_status():
    wild = jd.SCM(5, activation="relu")
    with pytest.raises(jd.SolveError, match=r"diverged.*lower eta"):
        integrate(wild, [1000])
    curve = integrate(wild, [1000], throw=False)
    assert curve.status is jd.Status.diverged
    assert not curve.ok
    assert np.isnan(curve.error).all()
    with pytest.raises(jd.SolveError, match="max_steps"):
        integrate(LVQ, [1000], max_steps=10)


@pytest.mark.slow
@pytest.mark.rare
def test_bad_members_of_a_batch_have_nan_gradients_and_spoil_no_other():
    def last(eta, end):
        curve = jd.integrate(LVQ.replace(eta=eta), end[None])
        return curve.error[0], curve.status

    etas, ends = np.array([1, -1, np.nan, 1]), np.array([10, 10, 10, -1.0])
    (error, status), slope = jax.jit(jax.vmap(jax.value_and_grad(last, has_aux=True)))(etas, ends)
    assert status.tolist() == [jd.Status.ok] + 3 * [jd.Status.invalid_input]
    assert error[0] == approx(0.2322966003, rel=1e-7)
    assert np.isfinite(slope[0])
    assert np.isnan(error[1:]).all()
    assert np.isnan(slope[1:]).all()


@pytest.mark.parametrize("switches", [(), rare([jd.Switch(3, 0)])])
@pytest.mark.slow
def test_derivatives_in_the_times_are_the_flow_even_where_no_time_passes(switches):
    model = jd.LVQ(1, delta=0.1, switches=switches)
    slopes = jax.jit(jax.grad(lambda ts: jd.integrate(model, ts).R[:, 0, 0].sum()))
    np.testing.assert_allclose(slopes(np.zeros(3)), 0.25, rtol=1e-6)
    for ts in [0, 2, 2.0], [3, 3, 3.0]:
        curve = integrate(model, ts)
        flow = jax.vmap(model.flow)(jd.State(curve.R[-3:], curve.Q[-3:]))
        np.testing.assert_allclose(slopes(np.array(ts)), flow.R[:, 0, 0], rtol=1e-6)


def test_a_model_cast_to_float32_is_solved_in_float64():
    model = jd.LVQ(1, delta=0.125)
    single = jax.tree.map(lambda x: x.astype(np.float32), model)
    assert jd.asymptote(single).error == jd.asymptote(model).error
    assert integrate(single, [5]).error[-1] == integrate(model, [5]).error[-1]
