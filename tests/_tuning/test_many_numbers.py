"""`optimize` over arrays and modules."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from helpers import approx

import jaxdrift as jd
from jaxdrift._simulation.forms import MatrixForm
from jaxdrift._simulation.overlaps import OverlapsEngine
from jaxdrift._studies import learnt_rules

TARGET = np.arange(12.0).reshape(3, 4) - 3


class Table(eqx.Module):
    entries: jax.Array
    scale: float = 1

    def __call__(self, gap, label):
        return self.scale * jnp.ones(2) * self.entries[0, 0]


MODEL = jd.LVQ(1, rule=Table(np.ones((3, 4))))


def bowl(model):
    """Its least value is δ², at the entries `TARGET` and the scale 2."""
    misses = jnp.append(model.rule.entries - TARGET, model.rule.scale - 2)
    return jnp.sum(jnp.arange(1, 14) * (jnp.cosh(misses) - 1)) + model.delta**2


@pytest.fixture(scope="module")
def best():
    return jd.optimize(MODEL.replace(delta=0.5), "rule", objective=bowl)


def test_a_module_stands_for_all_its_numbers(best):
    assert best.value == approx(0.25, rel=1e-8)
    np.testing.assert_allclose(best.params["rule"].entries, TARGET, atol=1e-4)
    assert bowl(MODEL.replace(delta=0.5, **best.params)) == approx(best.value, rel=1e-12)
    steps = best.history.params["rule"]
    values = jax.vmap(lambda rule: bowl(eqx.tree_at(lambda m: m.rule, best.model, rule)))(steps)
    np.testing.assert_allclose(values, best.history.value)
    np.testing.assert_allclose(steps.entries[0], 1)
    assert best.hessian is None
    assert "rule = 13 numbers" in repr(best)


def test_it_can_be_saved_and_drawn(best, tmp_path):
    jd.save(best, tmp_path / "best.nc")
    loaded = jd.load(tmp_path / "best.nc")
    np.testing.assert_array_equal(loaded.params["rule"].entries, best.params["rule"].entries)
    np.testing.assert_array_equal(
        loaded.history.params["rule"].scale, best.history.params["rule"].scale
    )
    assert bowl(MODEL.replace(**loaded.model.parameters())) == approx(best.value, rel=1e-12)
    with xarray.open_dataset(tmp_path / "best.nc") as data:
        np.testing.assert_allclose(data["best_rule.entries"], TARGET, atol=1e-4)
    np.testing.assert_array_equal(jd.plot.path(loaded).lines[0].get_ydata(), best.history.value)


@pytest.mark.slow
def test_bounds_hold_for_every_number_and_only_the_value_has_derivatives():
    def solve(delta, high):
        bounds = {"rule.entries": (None, high)}
        return jd.optimize(
            MODEL.replace(delta=delta), "rule.entries", objective=bowl, bounds=bounds
        )

    both = jax.vmap(solve, (0, None))(np.array([0.5, 1]), 7.5)
    np.testing.assert_array_equal(both.at_bound["rule.entries"], [TARGET > 7.5] * 2)
    assert both.to_xarray().numbers_at_bound.values.tolist() == [1, 1]
    numbers = jax.jacfwd(lambda *x: ((own := solve(*x)).value, own.params["rule.entries"]), (0, 1))
    of_value, of_place = numbers(0.5, 7.5)
    np.testing.assert_allclose(of_value, (1, -12 * np.sinh(0.5)), rtol=1e-6)
    assert np.isnan(of_place).all()


@pytest.mark.slow
def test_a_few_numbers_keep_their_hessian():
    def objective(model):
        return (model.variances[0] - 2) ** 2 + 3 * (model.variances[1] - 1) ** 2 + 1

    best = jd.optimize(MODEL, "variances", objective=objective)
    np.testing.assert_allclose(best.params["variances"], (2, 1), rtol=1e-6)
    hessian = best.to_xarray().hessian
    assert hessian.sel(field="variances.1", other_field="variances.1") == approx(6, rel=1e-5)


@pytest.mark.slow
def test_an_unfinished_descent_is_no_optimum(capsys):
    with pytest.raises(jd.SolveError, match="still falling"):
        jd.optimize(MODEL, "rule", objective=bowl, max_steps=12, progress=True)
    assert "optimising 13 numbers" in capsys.readouterr().err

    def cliff(model):
        return jnp.where(model.rule.scale < 1.5, bowl(model), jnp.nan)

    failed = jd.optimize(MODEL, "rule", objective=cliff, throw=False)
    assert failed.status == jd.Status.not_converged
    assert np.isnan(failed.params["rule"].entries).all()
    assert np.isfinite(failed.history.params["rule"].entries).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "objective", "ok"),
    [
        (1, lambda w: jnp.sum((w - TARGET) ** 2) + 1e3 * (w[2, 3] > 1.5), False),
        (0, lambda w: jnp.sum((w**2 - 1) ** 2), False),
        (1e-12, lambda w: 1e-20 * jnp.sum((w - TARGET) ** 2), True),
    ],
    ids=["jump", "maximum", "tiny"],
)
def test_it_is_ok_only_at_a_minimum(size, objective, ok):
    model = jd.LVQ(1, rule=Table(np.full((3, 4), size)))
    found = jd.optimize(
        model, "rule.entries", objective=lambda m: objective(m.rule.entries), throw=False
    )
    expected = TARGET if ok else TARGET * np.nan
    np.testing.assert_allclose(found.params["rule.entries"], expected, atol=1e-6)


def test_over_names_numbers_and_each_once():
    with pytest.raises(ValueError, match="rule is a plain function"):
        jd.optimize(jd.LVQ(1, rule=lambda gap, label: jnp.ones(2)), "rule")
    with pytest.raises(ValueError, match=r"rule holds rule\.scale"):
        jd.optimize(MODEL, ("rule", "rule.scale"))


@pytest.mark.slow
def test_a_wide_network_is_not_unrolled_into_scalars():
    network = eqx.nn.MLP(2, 2, 64, 2, key=jax.random.key(0))

    def rule(gap, label):
        return network(jnp.stack([gap, label]))

    engine = OverlapsEngine(100, np.dtype(float))
    assert isinstance(engine.form(jd.LVQ(1, rule=rule)), MatrixForm)
    assert not isinstance(engine.form(MODEL), MatrixForm)


@pytest.mark.parametrize(
    ("drift", "errors"),
    [("random", (0.09521491, 0.19585568)), ("adversarial", (0.05298486, 0.16579062))],
)
def test_the_best_possible_perceptron(drift, errors):
    found = [learnt_rules.least_error(drift, delta) for delta in (0.01, 0.1)]
    np.testing.assert_allclose(found, errors, atol=1e-8)


@pytest.mark.rare
@pytest.mark.slow
def test_a_network_learns_the_best_perceptron_rule():
    network = eqx.nn.MLP(1, 1, 10, 1, jnp.tanh, key=jax.random.key(1))
    model = learnt_rules.Perceptron(1, delta=0.1, optimizer=jd.Spherical(), network=network)
    assert jd.optimize(model, "network").value == approx(0.19585568, rel=1e-5)
