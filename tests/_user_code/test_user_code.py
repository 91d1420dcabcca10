"""A user's own code gives the right number, or is told what is wrong with it."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Perceptron, approx, random_state

import jaxdrift as jd
from jaxdrift._jax import program_store as store
from jaxdrift._user_code.admission import admit_for_theory


class Soft(Perceptron):
    """A nearly optimal rule on the sphere, whose end is decided by very small averages."""

    s: float = 0.00796
    k: float = 1.54498

    def step(self, example, state, alpha=0):
        q, y, h = state.Q[0, 0], jnp.sign(example.b), example.h
        width = jnp.sqrt(q) * self.s
        a = y * width * jax.nn.softplus(self.k - y * h / width)
        return jd.Step(a, a * h / q + self.eta * a**2 / (2 * q) + q - 1)


@pytest.mark.slow
@pytest.mark.rare
def test_a_quadrature_is_judged_by_the_result():
    model = Soft(0.81839, delta=1e-6)
    assert jd.asymptote(model).error == approx(0.00447374, rel=1e-4)
    grid = jd.sweep(jd.asymptote, model, {"delta": [1e-3, 1e-6]})
    assert grid.error[1] == approx(0.00447374, rel=1e-4)
    assert jd.asymptote(model.replace(order=128)).error == approx(0.00447374, abs=1e-8)


def test_a_small_closed_form_must_be_right_too():
    class Biased(Perceptron):
        mean: float = eqx.field(static=True, default=0.009)

        def start(self):
            return jd.State([[0]], [[1]], bias=[0])

        def step(self, example, state, alpha=0):
            return jd.Step(jnp.sign(example.b), extras={"bias": 0.009 + example.h})

        def averages(self, state, alpha=0):
            ax = math.sqrt(2 / math.pi) * state.covariance[1:]
            return jd.Averages(ax, jnp.zeros(1), jnp.ones((1, 1)), {"bias": jnp.full(1, self.mean)})

    admit_for_theory(Biased(1))
    with pytest.raises(ValueError, match=r"gives bias = \[-0\.009\]"):
        jd.integrate(Biased(1, mean=-0.009), [1])


def test_a_flow_of_ones_own_is_refused_and_not_ignored():
    class Decaying(Perceptron):
        def flow(self, state, alpha=0):
            return jd.State(-state.R, 0 * state.Q)

    with pytest.raises(TypeError, match="Decaying cannot define flow"):
        jd.integrate(Decaying(1), [1])


@pytest.mark.slow
@pytest.mark.rare
def test_results_follow_a_changed_global():
    class Global(Perceptron):
        def step(self, example, state, alpha=0):
            return jd.Step(height * jnp.sign(example.b))

        def target(self, example, alpha=0):
            return label * jnp.sign(example.b[0])

    for height, label in (1.0, 1.0), (1.0, 3.0), (2.0, 3.0):
        assert np.unique(jd.sample(Global(1), N=5, examples=20).targets).tolist() == [-label, label]
        R = jd.integrate(Global(1), [1]).R[0, 0, 0]
        assert R == approx(height * math.sqrt(2 / math.pi), rel=1e-7)  # noqa: SIM300


@pytest.mark.slow
def test_a_jump_that_a_changed_global_has_moved_is_found():
    class Margin(Perceptron):
        def step(self, example, state, alpha=0):
            return jd.Step(jnp.sign(example.b) * (example.h < margin))

    margin = 0.0
    admit_for_theory(Margin(1))
    margin = 0.5
    with pytest.raises(ValueError, match=r"jumps at h\[0\] = 0\.5"):
        admit_for_theory(Margin(1))


@pytest.mark.slow
def test_no_kind_of_model_meets_a_stale_program_and_the_users_own_programs_stay():
    def rule(gap, label):
        return (abs(gap) < width) * jnp.where(jnp.arange(2) == label, 1, -1)

    def error(rule, **more):
        return jd.integrate(jd.LVQ(1, delta=0.1, rule=rule, **more), [2]).error[0]

    traces = []
    unrelated = jax.jit(lambda: traces.append(1))
    unrelated()
    width = 1.0
    model = jd.LVQ(1, delta=0.1, rule=rule)
    before = [jd.integrate(x, [2]).error[0] for x in (model, model.replace(order=43))]
    width = 3.0
    expected = error(lambda gap, label: rule(gap, label))
    assert abs(expected - before[0]) > 0.01
    for own in model, model.replace(order=43):
        curve = jd.integrate(own, [2])
        assert curve.error[0] == approx(expected, rel=1e-8)
    unrelated()
    assert traces == [1]


@pytest.mark.slow
@pytest.mark.rare
def test_an_optimizer_and_a_callback_follow_their_changes():
    class Scaled(jd.Momentum):
        def move(self, vectors, descent, decay, duration):
            return super().move(vectors, factor * descent, decay, duration)

    def calls_back(alpha):
        return jax.pure_callback(function, alpha, alpha, vmap_method="broadcast_all")

    def errors(model):
        return jd.integrate(model, [1]).error[0], jd.simulate(model, [1], N=20).error[0, 0]

    for factor in 1.0, 2.0:

        def function(alpha, factor=factor):
            return factor * np.ones_like(alpha)

        expected = errors(jd.LVQ(factor, optimizer=jd.Momentum(1)))
        np.testing.assert_allclose(errors(jd.LVQ(1, optimizer=Scaled(1))), expected, rtol=1e-8)
        found = errors(jd.LVQ(calls_back, optimizer=jd.Momentum(1)))
        np.testing.assert_allclose(found, expected, rtol=1e-8)


@pytest.mark.slow
def test_an_array_that_a_function_closes_over_is_not_stored(monkeypatch):
    table, written = np.random.default_rng(0).uniform(1, 2, 20), []
    monkeypatch.setattr(store, "write", lambda name, data: written.append(data))
    model = jd.LVQ(lambda alpha: jnp.interp(alpha, np.arange(20), table))
    expected = jd.LVQ(jd.schedules.linear(np.arange(20), table))
    curve = jd.integrate(model, [5])
    grid = jd.sweep(
        lambda m: jd.integrate(model.replace(delta=m.eta), [5]), expected.at(0), {"eta": [0]}
    )
    jd.simulate(model, [1], N=20)
    assert not any(x.tobytes() in data for x in table for data in written)
    assert eqx.tree_equal(curve.model, model)
    np.testing.assert_allclose(
        [curve.error, grid.error[0]], [jd.integrate(expected, [5]).error] * 2
    )


@pytest.mark.slow
def test_a_subclass_that_changes_nothing_gives_the_same_numbers():
    class Same(jd.SCM):
        pass

    assert jd.integrate(Same(0.5, delta=0.005), [10]).error[0] == approx(0.0198609632, rel=1e-7)
    found, expected = (jd.simulate(kind(0.5), [1], N=20, runs=8).Q for kind in (Same, jd.SCM))
    np.testing.assert_allclose(found, expected, rtol=1e-12)


@jax.custom_vjp
def sign(x):
    return jnp.sign(x)


sign.defvjp(lambda x: (sign(x), None), lambda _, slope: (slope,))


def test_the_overlaps_engine_takes_any_valid_jax():
    class Roundabout(Perceptron):
        def step(self, example, state, alpha=0):
            nothing = jnp.sum(example.h[1:]) + jnp.prod(example.h[1:]) - 1
            return jd.Step(jax.checkpoint(sign)(example.b) + nothing)

    found, expected = (
        jd.simulate(model, [1], N=20, runs=8).R
        for model in (Roundabout(1), Perceptron(1, hebbian=True))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-12)


class Winner(jd.AbstractModel):
    """Only the student with the largest field learns."""

    exchangeable = True

    def start(self):
        return random_state(0, 2, 2)

    def step(self, example, state, alpha=0):
        return jd.Step(jax.nn.one_hot(jnp.argmax(example.h), 2) * example.b[0])

    def error(self, state, alpha=0):
        return jnp.trace(state.Q)

    def observables(self, state, alpha=0):
        return {"cover": state.R.sum(axis=0), "length": jnp.diag(state.Q), "first": state.R[0, 0]}


@pytest.mark.slow
def test_only_the_theory_needs_borders():
    assert jd.simulate(Winner(1), [0, 1], N=20, runs=8).ok.all()
    with pytest.raises(ValueError, match="borders does not declare"):
        jd.integrate(Winner(1), [1])


def test_aligned_observables_are_those_of_the_aligned_states(tmp_path):
    runs = jd.simulate(Winner(1), [0, 1], N=20, runs=8)
    jd.save(runs, tmp_path / "runs.nc")
    for aligned in runs.aligned(), jd.load(tmp_path / "runs.nc").aligned():
        assert not np.allclose(aligned.R, runs.R)
        np.testing.assert_allclose(aligned.cover, aligned.R.sum(axis=2), atol=1e-14)
        np.testing.assert_allclose(aligned.length, np.diagonal(aligned.Q, 0, 2, 3), atol=1e-14)
    np.testing.assert_allclose(runs.aligned().first, runs.aligned().R[..., 0, 0])
    data = runs.to_xarray()
    assert (data.cover.dims[-1], data.length.dims[-1]) == ("teacher", "student")


def test_a_field_may_not_hide_a_method_or_a_part():
    for name in "at", "target", "spectrum":
        with pytest.raises(TypeError, match=f"Hiding cannot declare '{name}'"):
            type("Hiding", (Perceptron,), {"__annotations__": {name: float}, name: 1.0})

    class Harmless(Perceptron):
        value: float = 1.0

    assert jd.sweep(lambda m: 2 * m.value, Harmless(1), {"value": [3]}).value_value == 6
