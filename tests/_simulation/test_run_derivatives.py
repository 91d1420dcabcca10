"""Derivatives of runs: against finite differences, and in the mean against the theory."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import ERF, IDENTICAL, START, Linear, rare, slow

import jaxdrift as jd
from jaxdrift._core.fields import write
from jaxdrift._simulation.small_matrices import square_root
from jaxdrift.schedules import linear, steps

MODEL = ERF.replace(delta=0.1, gamma=0.02)
SOFT = jd.LVQ(eta=1, delta=0.2, gamma=0.05, prior=0.4, rule=jd.RSLVQ(0.7))


def summary(runs):
    """One number for each run, to which every record contributes."""
    parts = runs.error, runs.R, runs.Q, *runs.extras.values()
    rows = jnp.hstack([x.reshape(len(x), -1) for x in parts])
    return rows @ jnp.cos(jnp.arange(rows.shape[1]))


def assert_derivatives(function, numbers):
    """Forward and reverse mode along one random direction, against a central difference."""
    rng = np.random.default_rng(0)
    change = jax.tree.map(lambda x: jnp.asarray(x * rng.uniform(0.5, 1.5, x.shape)), numbers)
    change = jax.tree.map(lambda x: (x + x.T) / 2 if x.ndim == 2 else x, change)
    up, down = (jax.tree.map(lambda x, d, h=h: x + h * d, numbers, change) for h in (1e-6, -1e-6))
    expected = (function(up) - function(down)) / 2e-6
    np.testing.assert_allclose(jax.jvp(function, (numbers,), (change,))[1], expected, 1e-5, 1e-7)
    weights = rng.normal(size=len(expected))
    (gradient,) = jax.vjp(function, numbers)[1](weights)
    found = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, change)))
    np.testing.assert_allclose(found, weights @ expected, 1e-5, 1e-7)


def of_model_and_start(both, engine="overlaps"):
    model, start = both
    return summary(jd.simulate(model, [0, 1, 20], N=30, runs=4, start=start, engine=engine))


@pytest.mark.slow
@pytest.mark.parametrize(
    "engine", [pytest.param("overlaps", marks=pytest.mark.custom_rules), "weights"]
)
def test_derivatives_in_every_field_and_the_start(engine):
    function = functools.partial(of_model_and_start, engine=engine)
    assert_derivatives(function, (MODEL, START))

    def gradient(*both):
        return jax.vjp(function, both)[1](np.ones(4))[0]

    # A run moves like the root of δ, or of the distance between two students.
    slopes = gradient(MODEL.replace(delta=0), START)[0].parameters()
    assert [path for path, x in slopes.items() if np.isnan(x)] == ["delta"]
    slopes, of_start = gradient(MODEL, IDENTICAL)
    assert np.isnan(of_start.Q).all()
    assert np.isfinite(list(slopes.parameters().values())).all()
    with pytest.warns(RuntimeWarning, match="diverged"):
        assert np.isnan(gradient(MODEL.replace(eta=1e9), START)[0].eta)


def test_a_runs_escape_time_has_no_derivative():
    runs = jd.simulate(MODEL, [0, 1, 20], N=30, runs=4, start=START)
    assert np.isnan(jax.jvp(runs.escape_time, (0.1,), (1.0,))[1]).all()


CHANGING = MODEL.replace(
    eta=linear([0.51, 3.01], [1, 0.3]),
    gamma=steps([1], [0.1, 0.02]),
    switches=[jd.Switch(1.5, 0.6)],
)
TASKS = MODEL.replace(
    tasks=jd.Tasks([1, 2], 0.4, heads=True), readout_eta=0.3, M=1, optimizer=jd.Momentum(0.5)
)
BANDED = Linear(0.3, delta=0.1, spectrum=jd.Spectrum([2, 0.5], teacher=[0.7, 0.3]))
TABLE = np.random.default_rng(0).normal(size=(50, 30))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "paths", "options"),
    [
        (CHANGING, ["eta.times", "eta.values", "gamma.values", "switches.0.overlap"], {}),
        rare(TASKS, ["tasks.similarity", "optimizer.memory", "readout_eta", "delta"], {"runs": 1}),
        rare(
            SOFT.replace(drift="adversarial", teacher_overlaps=0.3, optimizer=jd.Averaging(1, 0.1)),
            ["rule.softness", "offset", "variances.0", "teacher_overlaps", "delta"],
            {"engine": "weights", "start": jd.RandomStart(START.Q)},
        ),
        (BANDED, ["eta", "delta", "spectrum.variances", "spectrum.teacher"], {}),
        (Linear(0.3, delta=0.1, optimizer=jd.Feedback(1, 0.5)), ["eta"], {"data": TABLE}),
    ],
    ids=["schedules", "tasks", "adversary", "spectrum", "table"],
)
def test_derivatives_with_every_part(model, paths, options):
    def function(numbers):
        return summary(jd.simulate(write(model, numbers), [1, 4], N=30, **options))

    options = {"runs": 3} | options
    assert_derivatives(function, {path: model.parameters()[path] for path in paths})


@pytest.mark.slow
@pytest.mark.rare
def test_the_mean_derivative_of_continued_runs_is_the_theorys():
    """The schedule closes over the number, and the second stretch needs the first one's change."""
    model = Linear(0.5, delta=0.05)

    def runs(eta):
        own = model.replace(eta=lambda alpha: eta / (1 + alpha / 4))
        return jd.simulate(own, [2], N=2000, start=jd.simulate(own, [1], N=2000, runs=128)).error

    def theory(eta):
        return jd.integrate(model.replace(eta=lambda alpha: eta / (1 + alpha / 4)), [2]).error[0]

    slopes, expected = jax.jvp(runs, (0.5,), (1.0,))[1], (theory(0.501) - theory(0.499)) / 0.002
    error = slopes.std() / len(slopes) ** 0.5
    assert abs(slopes.mean() - expected) < 4 * error < 0.02 * abs(expected)


class Own(jd.AbstractModel):
    size: float = 0.5
    rule: Any = eqx.field(static=True, kw_only=True)

    def start(self):
        return jd.State([[0]], [[1]])

    def step(self, example, state, alpha=0):
        return jd.Step(a=self.rule(self.size, example.b - example.h, state.Q[0, 0], alpha))

    def error(self, state, alpha=0):
        return state.Q[0, 0] - 2 * state.R[0, 0] + 1


def own(rule):
    return Own(0.5, delta=0.1, rule=rule)


def huber(size, r, Q, alpha):
    return jnp.where(abs(r) < size, r, size * jnp.sign(r))


def halved_later(size, r, Q, alpha):
    return jnp.where(alpha > size, r / 2, r)


@jax.custom_jvp
def flatter(x):
    return jnp.tanh(x)


@jax.custom_vjp
def clipped(x):
    return jnp.tanh(x)


@jax.custom_jvp
def surrogate(x):
    return jnp.sign(x)


flatter.defjvps(lambda change, y, x: 0.7 * (1 - y**2) * change)
clipped.defvjp(lambda x: (y := jnp.tanh(x), y), lambda y, g: (jnp.clip(g, -1, 1) * (1 - y**2),))
surrogate.defjvps(lambda change, y, x: 0 * change)


def derivative(model, path):
    def error(x):
        return jd.simulate(write(model, {path: x}), [2], N=20).error.sum()

    return jax.jacfwd(error), model.parameters()[path]


@pytest.mark.parametrize(
    ("model", "path", "cause"),
    [
        (jd.LVQ(1), "eta", "step jumps in h, b or the state"),
        slow(ERF.replace(activation="relu"), "eta", "step jumps"),
        slow(own(lambda size, r, Q, alpha: r + 1e-3 * (r > 2)), "eta", "step jumps"),
        slow(own(lambda size, r, Q, alpha: jnp.where(Q > 30, 0, r)), "gamma", "step jumps"),
        slow(
            own(lambda size, r, Q, alpha: jnp.where(abs(Q - 1) < 1e-4, 0, r)), "eta", "step jumps"
        ),
        (own(halved_later), "size", "jumps in a field that is differentiated"),
        slow(own(lambda size, r, Q, alpha: jax.lax.stop_gradient(r)), "eta", "stop_gradient"),
        (own(lambda size, r, Q, alpha: jnp.copysign(1, r)), "eta", "step jumps"),
        (own(lambda size, r, Q, alpha: flatter(r)), "eta", "not its true one"),
        slow(own(lambda size, r, Q, alpha: clipped(r)), "eta", "not its true one"),
        slow(own(lambda size, r, Q, alpha: surrogate(r)), "eta", "step jumps"),
        slow(own(lambda size, r, Q, alpha: r / abs(r)), "eta", "step jumps"),
        slow(own(lambda size, r, Q, alpha: jnp.arctan(1 / r)), "eta", "step jumps"),
        slow(
            own(lambda size, r, Q, alpha: 1.0 * jnp.argsort(jnp.append(r, 0))[:1]), "eta", "jumps"
        ),
        slow(own(lambda size, r, Q, alpha: r + (abs(r - 1) < 1e-6)), "eta", "step jumps"),
        slow(SOFT.replace(optimizer=jd.Feedback(2, 1)), "eta", "loss jumps"),
        (SOFT, "prior", "a prior"),
        (TASKS, "tasks.weights.0", "a task's weight"),
        (CHANGING, "switches.0.alpha", "time of a switch"),
        (CHANGING, "gamma.times", "time of a switch or of a schedule's jump"),
        (
            BANDED.replace(spectrum=jd.Spectrum([2, 1], [0.4, 0.6])),
            "spectrum.fractions",
            "fraction",
        ),
    ],
)
def test_a_biased_derivative_is_refused(model, path, cause):
    with pytest.raises(TypeError, match=f"no derivatives .*{cause}.*finite differences"):
        jax.eval_shape(*derivative(model, path))


def slope_in_time(shape):
    def error(time):
        return jd.simulate(Linear(lambda alpha: 1 + shape(alpha - time) / 2), [2], N=20).error.sum()

    return jax.grad(error)(1.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (lambda x: x < 0, "compares with α"),
        (lambda x: jnp.copysign(1, x), "compares with α"),
        slow(flatter, "schedule has a derivative"),
    ],
)
def test_a_time_that_a_function_closes_over_is_refused(shape, cause):
    with pytest.raises(TypeError, match=cause):
        slope_in_time(shape)


@pytest.mark.slow
@pytest.mark.rare
def test_a_quotient_in_a_schedule_has_a_derivative_unless_it_jumps():
    assert np.isnan(slope_in_time(lambda x: x / abs(x)))
    assert abs(slope_in_time(lambda x: x / (1 + abs(x)))) > 1e-3


@pytest.mark.slow
@pytest.mark.custom_rules
def test_the_overlaps_engine_keeps_a_functions_own_derivative():
    class Scaled(eqx.Module):
        raw: float

        def __call__(self, gap, label):
            return jax.nn.softplus(self.raw) * jd.RSLVQ(0.7)(gap, label)

    def errors(raw):
        return jd.simulate(SOFT.replace(rule=Scaled(raw)), [2], N=20, runs=4).error.sum()

    expected = (errors(1e-5) - errors(-1e-5)) / 2e-5
    assert abs(expected) > 0.01
    np.testing.assert_allclose(
        [jax.grad(errors)(0.0), jax.jacfwd(errors)(0.0)], expected, rtol=1e-5
    )


@pytest.mark.slow
@pytest.mark.custom_rules
def test_the_theory_refuses_a_false_derivative_only_where_it_needs_one():
    def error(eta, function):
        return jd.integrate(own(lambda size, r, Q, _: function(r)).replace(eta=eta), [1]).error[0]

    np.testing.assert_allclose(error(0.5, flatter), error(0.5, jnp.tanh), rtol=1e-9)
    with pytest.raises(TypeError, match="step, and the one that JAX gives"):
        jax.grad(error)(0.5, flatter)
    with pytest.raises(TypeError, match="activation is not its true one"):
        jd.integrate(jd.SCM(0.5, activation=flatter), [1])


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        ERF.replace(activation=jax.nn.elu, teacher_activation="relu", K=1, M=1),
        own(halved_later),
        own(lambda size, r, Q, alpha: r * jnp.where(Q > 0, 1 / Q, 0)),
    ],
    ids=["elu", "in time", "guarded"],
)
def test_a_comparison_that_makes_no_jump_is_allowed(model):
    assert jax.eval_shape(*derivative(model, "eta")).shape == ()


@pytest.mark.slow
def test_a_step_that_jumps_only_for_some_numbers_is_nan_there():
    def rule(size, *rest):
        return huber(size, *rest) + (size == 0) * jnp.sign(rest[0])

    slope, size = derivative(own(rule), "size")
    assert slope(size) < 0
    assert np.isnan([slope(-size), slope(0 * size)]).all()


def test_a_second_derivative_needs_a_step_without_kinks():
    slope, size = derivative(own(lambda size, r, Q, alpha: jnp.clip(r, -size, size)), "size")
    with pytest.raises(TypeError, match=r"order 2 .* has a kink"):
        jax.eval_shape(jax.jacfwd(slope), size)


@pytest.mark.slow
@pytest.mark.custom_rules
def test_the_second_derivative_of_runs():
    def error(eta):
        return jd.simulate(Linear(eta, delta=0.1), [2], N=20).error.sum()

    expected = (error(0.501) - 2 * error(0.5) + error(0.499)) / 1e-6
    np.testing.assert_allclose(jax.hessian(error)(0.5), expected, rtol=1e-5)


@pytest.mark.parametrize("values", [[1, 2, 3], [2, 2, 3], [2, 2, 2]])
def test_the_root_of_a_start_has_a_derivative_where_eigenvalues_coincide(values):
    rng = np.random.default_rng(0)
    axes, change = np.linalg.qr(rng.normal(size=(3, 3)))[0], np.cov(rng.normal(size=(3, 5)))
    F, dF = jax.jvp(square_root, (axes * values @ axes.T,), (change,))
    np.testing.assert_allclose(dF @ F.T + F @ dF.T, change, atol=1e-12)


@pytest.mark.slow
@pytest.mark.rare
def test_the_best_schedule_for_runs_beats_the_best_constant_on_other_seeds():
    def errors(model, seed):
        return jd.simulate(model, [10], N=10, runs=256, seed=seed).error[:, 0]

    model, bounds = jd.SCM(0.5, K=1, M=1, noise_std=0.3), {"eta": (0.01, 5)}
    best = jd.optimize_schedule(
        model, "eta", horizon=10, knots=3, bounds=bounds,
        objective=lambda curve: errors(curve.model, 0).mean(),
    )  # fmt: skip
    np.testing.assert_allclose(best.value, errors(best.model, 0).mean())
    gain = errors(model.replace(eta=best.constants["eta"]), 1) - errors(best.model, 1)
    assert gain.mean() > 4 * gain.std() / 16


@pytest.mark.slow
def test_each_tile_of_a_derivative_has_its_own_runs_and_starts():
    """131 runs need two or more tiles, and the last one is filled up."""

    def function(numbers):
        eta, sizes = numbers
        starts = jd.State(sizes[:, None, None] * START.R, jnp.broadcast_to(START.Q, (131, 2, 2)))
        return summary(jd.simulate(MODEL.replace(eta=eta), [0, 1], N=30, start=starts))

    assert_derivatives(function, (jnp.asarray(0.5), jnp.linspace(0.1, 1, 131)))
