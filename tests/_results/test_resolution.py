"""By default an approximation is as accurate as the manual says, or there is no number."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import Linear, approx

import jaxdrift as jd

STEEP = jd.SCM(0.1, delta=0.001, K=1, M=1, activation=lambda x: jnp.tanh(4 * x))


@pytest.mark.slow
@pytest.mark.rare
def test_a_steep_activation_gets_its_order_under_vmap():
    ends = jax.vmap(lambda eta: jd.asymptote(STEEP.replace(eta=eta)))(jnp.array([0.1, -1]))
    assert ends.status.tolist() == [jd.Status.ok, jd.Status.invalid_input]
    assert ends.error[0] == approx(0.01320, abs=1e-5)
    assert ends.model.order is None


class Waves(Linear):
    """Its error has a closed form, and a high `frequency` is beyond the default order."""

    frequency: float = 1.0

    def loss(self, example, state, alpha=0):
        return 1 + jnp.cos(self.frequency * (example.b[0] - example.h[0]))

    def exact(self, result):
        variance = 1 - 2 * result.R[..., 0, 0] + result.Q[..., 0, 0]
        return 1 + np.exp(-(self.frequency**2) * variance / 2)


def error(frequency):
    return jd.integrate(Waves(0.5, frequency=frequency), [0.5], throw=False)


@pytest.mark.slow
def test_the_order_rises_wherever_the_numbers_are_known_and_else_there_is_a_status():
    frequencies, model = jnp.array([1.0, 25]), Waves(0.5, frequency=25)
    with pytest.warns(jd.QuadratureWarning):
        coarse = jd.integrate(model.replace(order=32), [0.5])
    assert abs(coarse.error[0] - 1) > 5e-4
    expected = [Waves(0.5).exact(coarse)[0], 1]
    assert error(25).error[0] == approx(1, rel=1e-4)
    np.testing.assert_allclose(jax.vmap(error)(frequencies).error[:, 0], expected, rtol=1e-4)
    grid = jd.sweep(lambda m: jd.integrate(m, [0.5]).error[0], model, {"frequency": frequencies})
    np.testing.assert_allclose(grid.value, expected, rtol=1e-4)
    assert not grid.status.any()

    compiled = jax.jit(jax.vmap(error))(frequencies)
    assert compiled.status.tolist() == [jd.Status.ok, jd.Status.inaccurate]
    np.testing.assert_allclose(compiled.error[:, 0], [expected[0], np.nan], rtol=1e-4)
    slope = jax.grad(lambda frequency: error(frequency).error[0])
    assert abs(slope(25.0)) < 1e-3 and np.isnan(jax.jit(slope)(25.0))
    with pytest.raises(jd.SolveError, match=r"inaccurate.*name an order"):
        jd.integrate(model.replace(frequency=1e4), [0.5])


@pytest.mark.slow
@pytest.mark.parametrize("keep_runs", [True, False])
def test_the_error_that_runs_record_is_resolved_too(keep_runs, tmp_path):
    model = Waves(0.5, frequency=25)
    for _ in range(2):
        runs = jd.simulate(
            model, [0.5], N=20, runs=4, keep_runs=keep_runs, checkpoint=tmp_path / "f"
        )
        np.testing.assert_allclose(runs.error if keep_runs else runs.mean.error, 1, rtol=1e-4)


@pytest.mark.slow
def test_a_run_whose_error_cannot_be_resolved_spoils_no_other():
    start = jd.State(np.array([[[1.0]], [[0.0]]]), np.ones((2, 1, 1)))

    def simulate(frequency):
        return jd.simulate(Waves(1e-3, frequency=frequency), [0.1], N=20, start=start)

    runs = jax.jit(simulate)(25.0)
    assert list(runs.code) == [jd.Status.ok, jd.Status.inaccurate]
    assert np.isfinite(runs.R).all() and np.isnan(runs.error[1, 0])
    assert runs.error[0, 0] == approx(runs.model.exact(runs)[0, 0], rel=1e-4)
    with pytest.warns(jd.QuadratureWarning, match="some runs is NaN"):
        assert list(simulate(1e3).ok) == [True, False]


class OpposedWaves(Waves):
    """The quadrature's mistakes in its two `class_errors` cancel in its error, which is 1."""

    def error(self, state, alpha=0):
        return jnp.ones(())

    def observables(self, state, alpha=0):
        waves = Waves(0.5, frequency=self.frequency, order=self.order).error(state)
        return {"class_errors": jnp.stack([waves, 2 - waves])}


@pytest.mark.slow
@pytest.mark.rare
def test_the_errors_of_the_classes_are_resolved_too():
    model = OpposedWaves(0.5, frequency=25)
    for result in jd.integrate(model, [0.5]), jd.simulate(model, [0.5], N=20, runs=4):
        np.testing.assert_allclose(result.class_errors, 1, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.rare
def test_an_optimum_is_resolved():
    def objective(model):
        return jd.integrate(model, [0.5]).error[0] + (model.eta - 0.3) ** 2

    best = jd.optimize(Waves(0.5, frequency=25), "eta", objective=objective, scan=False)
    assert best.value == approx(1, rel=1e-4) and best.params["eta"] == approx(0.3, abs=0.01)


@pytest.mark.slow
@pytest.mark.rare
def test_a_stiff_curve_needs_no_word_from_the_user():
    variances, fractions = np.array([1e6, 1]), np.array([1e-9, 1])
    model = jd.SCM(0.1, K=1, M=1, delta=0.01, spectrum=jd.Spectrum(variances, fractions))
    expected = jd.asymptote(model).error
    assert jd.integrate(model, [1e4]).error[0] == approx(expected, rel=1e-6)
    grid = jd.sweep(jd.integrate, model, {"eta": [0.1]}, alphas=[1e4])
    assert grid.error.item() == approx(expected, rel=1e-6)
    assert jd.integrate(jd.SCM(0.5, delta=0.005), [1e9]).error[0] == approx(0.011044235, rel=1e-6)


@pytest.mark.slow
def test_a_curve_that_runs_out_of_explicit_steps_is_solved_again_with_the_stiff_solver():
    hidden = jd.SCM(0.5, K=1, M=1, activation="linear", gamma=lambda alpha: 1e5 + 0 * alpha)
    curve = jd.integrate(hidden, [10], max_steps=2000)  # explicit steps would number 10⁵
    assert curve.R.item() == approx(0.5 / (0.5 + 1e5), rel=1e-6)


def test_a_narrow_window_of_a_rule_is_found():
    def rule(gap, label):
        return (abs(gap - 1) < 1e-4) * jnp.ones(2)

    np.testing.assert_allclose(jd.LVQ(1, rule=rule).rule.found, [1 - 1e-4, 1, 1 + 1e-4], atol=1e-9)
