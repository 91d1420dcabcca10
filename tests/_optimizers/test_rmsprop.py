"""RMSprop: its flow, its runs, and real Adam beside them."""

import jax
import numpy as np
import optax
import pytest
import scipy.integrate
from helpers import (
    LVQ,
    START,
    approx,
    assert_follow_the_theory,
    assert_one_law,
    difference,
    rare,
    slow,
)

import jaxdrift as jd

WHITE = jd.SCM(0.15, delta=0.01, noise_std=0.1, optimizer=jd.RMSprop(2))
BANDED = WHITE.replace(spectrum=jd.Spectrum((3, 0.5), (0.2, 0.8)))


@pytest.mark.parametrize(
    ("model", "errors"),
    [
        rare(WHITE, [0.056602507, 0.027497240]),
        (BANDED, [0.050486861, 0.023470721]),
        slow(
            jd.LVQ(0.5, delta=0.1, gamma=0.02, optimizer=jd.RMSprop(2)), [0.213984615, 0.214333284]
        ),
    ],
)
def test_curves_have_their_reference_values(model, errors):
    np.testing.assert_allclose(jd.integrate(model, [5, 30], start=START).error, errors, rtol=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        rare(LVQ.replace(eta=0.5, optimizer=jd.RMSprop(0.5, epsilon=0.1))),
        slow(BANDED.replace(K=1, M=1, eta=0.3, optimizer=jd.RMSprop(0.5, epsilon=0.1))),
        rare(WHITE.replace(tasks=jd.Tasks([2, 1], 0.5, heads=True), readout_eta=0.2, dropout=0.2)),
    ],
)
def test_runs_follow_the_theory(model):
    assert_follow_the_theory(model, model.replace(**{"optimizer.memory": 1}), N=2000)


@pytest.mark.parametrize("spectrum", [slow(None), rare(jd.Spectrum((3, 0.5), (0.4, 0.6)))])
def test_both_engines_sample_one_law(spectrum):
    assert_one_law(LVQ.replace(eta=0.5, optimizer=jd.RMSprop(0.5), spectrum=spectrum), START, 10)


def test_a_replay_takes_the_stated_step():
    rng = np.random.default_rng(0)
    X, y, w = rng.normal(size=(40, 6)), rng.normal(size=40), np.eye(6)[0]
    model = jd.SCM(0.3, K=1, M=1, activation="linear", gamma=0.1, optimizer=jd.RMSprop(2, 0.01))
    found, nu = jd.replay(model, X, y, scale=False, start=[w]), 0
    for count, (x, target) in enumerate(zip(X, y, strict=True), 1):
        g = (target - w @ x) * x
        nu += (np.mean(g**2) - nu) / min(count, 12)
        w = (1 - 0.1 / 6) * w + 0.3 / 6 * g / (nu**0.5 + 0.01)
    np.testing.assert_allclose(found.W[0], w, atol=1e-12)
    assert found.second_moment[0, 0] == approx(nu)


@pytest.mark.parametrize(
    ("model", "make"),
    [
        slow(BANDED, lambda beta: optax.adam(1.0, b2=beta)),
        rare(BANDED, lambda beta: optax.rmsprop(1.0, beta, eps_in_sqrt=False, initial_scale=0.1)),
        rare(WHITE, lambda beta: optax.adam(1.0, b2=beta)),
    ],
)
def test_real_optimisers_approach_the_flow_as_N_grows(model, make):
    model, alphas = model.replace(K=1, M=1, delta=0.05), np.linspace(20, 30, 11)
    flow = jd.integrate(model, alphas).error.mean()

    def miss(N, runs):
        real = model.replace(optimizer=make(1 - 1 / (2 * N)))
        means = jd.simulate(real, alphas, N=N, runs=runs).error.mean(axis=1)
        return abs(means.mean() - flow), means.std() / runs**0.5

    (small, small_error), (large, large_error) = miss(10, 4096), miss(400, 16)
    assert large < 4 * large_error < 0.05 * flow
    assert small > large + 4 * small_error


@pytest.mark.slow
def test_the_asymptote_is_the_end_of_the_curve_with_its_derivatives(tmp_path):
    model = BANDED.replace(K=1, M=1, gamma=0.01, optimizer=jd.RMSprop(2, epsilon=0.05))
    end = jd.asymptote(model)
    assert end.error == approx(jd.integrate(model, [500]).error[0], rel=1e-8)

    def error(model):
        return jd.asymptote(model).error

    gradient = jax.grad(error)(model)
    assert gradient.optimizer.memory == approx(0, abs=1e-12)
    for path in "eta", "delta", "optimizer.epsilon":
        assert gradient.parameters()[path] == approx(difference(error, model, path), rel=1e-6)
    jd.save(end, tmp_path / "end.nc")
    assert jd.load(tmp_path / "end.nc").to_xarray().second_moment.dims == ("student", "band")


def noiseless_curve(eta, memory, alphas):
    """A linear unit's flow in the logarithms of its error and of ν, where nothing is rounded."""

    def slopes(_, logs):
        rate = eta / (np.exp(logs[1] / 2) + 1e-8)
        return rate**2 - 2 * rate, (2 * np.exp(logs[0] - logs[1]) - 1) / memory

    options = {"t_eval": alphas, "rtol": 1e-13, "atol": 1e-13, "method": "DOP853"}
    found = scipy.integrate.solve_ivp(slopes, (0, alphas[-1]), np.log([0.5, 1]), **options)
    return np.exp(found.y[0])


@pytest.mark.slow
def test_where_the_gradient_vanishes_a_curve_is_right_or_has_a_status():
    alphas, statuses = np.linspace(0, 300, 61), set()
    for eta in 1, 0.3, 0.03, 0.003:
        for memory in 0.3, 1, 2, 3, 5, 10:
            model = jd.SCM(eta, K=1, M=1, activation="linear", optimizer=jd.RMSprop(memory))
            curve = jd.integrate(model, alphas, start=jd.State([[0]], [[0]]), throw=False)
            statuses.add(curve.status)
            if curve.ok:
                exact = noiseless_curve(eta, memory, alphas)
                np.testing.assert_allclose(curve.error, exact, rtol=1e-6, atol=1e-10)
            end = jd.asymptote(model, throw=False)
            assert not end.ok or end.error == approx((eta / 2 - 1e-8) ** 2 / 2, rel=1e-8)
    assert statuses == {jd.Status.ok, jd.Status.inaccurate}
    with pytest.raises(jd.SolveError, match="gradient has all but vanished"):
        jd.integrate(model, alphas, start=jd.State([[1]], [[1]]))


def test_what_has_no_second_moment_is_refused():
    with pytest.raises(ValueError, match="small_eta"):
        jd.integrate(WHITE.replace(small_eta=True), [1])
    with pytest.raises(ValueError, match="has no rate"):
        jd.integrate(WHITE, [1], start=jd.State(START.R, START.Q, second_moment=[[1], [-1]]))
