"""A user's own code gives the right number, or is told what is wrong with it."""

import math
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Perceptron, approx, random_state

import jaxdrift as jd
from jaxdrift._core.model import checked_for_theory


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
def test_a_quadrature_is_judged_by_the_result():
    model = Soft(0.81839, delta=1e-6)
    with pytest.warns(jd.QuadratureWarning, match=r"changes error from 0\.0045010"):
        jd.asymptote(model)
    with pytest.warns(jd.QuadratureWarning):
        jd.sweep(jd.asymptote, model, {"delta": [1e-3, 1e-6]})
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

    checked_for_theory(Biased(1))
    with pytest.raises(ValueError, match=r"gives bias = \[-0\.009\]"):
        jd.integrate(Biased(1, mean=-0.009), [1])


def test_a_flow_that_no_runs_follow_is_told():
    class Decaying(Perceptron):
        rate_of_R: float = 0.1

        def flow(self, state, alpha=0):
            slope = super().flow(state, alpha)
            return jd.State(slope.R - self.rate_of_R * state.R, slope.Q)

    with pytest.raises(ValueError, match=r"Decaying\.flow gives dR/dα"):
        jd.simulate(Decaying(1), [1], N=20)
    with pytest.warns(UserWarning, match="no runs follow"):
        checked_for_theory(Decaying(1))
    with warnings.catch_warnings(action="error"):
        checked_for_theory(Decaying(1, rate_of_R=0))


@pytest.mark.slow  # it drops the programs that other tests share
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
def test_a_jump_that_a_changed_global_has_moved_is_found(monkeypatch):
    class Margin(Perceptron):
        def step(self, example, state, alpha=0):
            return jd.Step(jnp.sign(example.b) * (example.h < margin))

    monkeypatch.setattr(jax, "clear_caches", lambda: None)
    margin = 0.0
    checked_for_theory(Margin(1))
    monkeypatch.undo()
    margin = 0.5
    with pytest.raises(ValueError, match=r"jumps at h\[0\] = 0\.5"):
        checked_for_theory(Margin(1))


def test_modules_with_arrays_of_different_lengths_keep_their_programs(monkeypatch):
    class Series(eqx.Module):
        weights: jax.Array

        def __call__(self, gap, label):
            return jnp.polyval(self.weights, jnp.tanh(gap)) * jnp.ones(2)

    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))
    for length in 2, 3, 2, 3:
        checked_for_theory(jd.LVQ(1, rule=Series(jnp.ones(length))))
    assert not cleared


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


def test_a_field_may_not_hide_a_method_that_is_needed():
    class Hiding(Perceptron):
        at: float = 1.0

    class Harmless(Perceptron):
        value: float = 1.0

    with pytest.raises(TypeError, match=r"field 'at' of .*Hiding hides"):
        Hiding(1)
    assert jd.sweep(lambda m: 2 * m.value, Harmless(1), {"value": [3]}).value_value == 6
