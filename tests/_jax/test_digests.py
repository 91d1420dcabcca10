"""No operation hides a user's code or numbers from the readers of a trace."""

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import pytest
from helpers import approx, rare, slow
from jax.experimental import hijax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxdrift as jd
from jaxdrift._user_code.reading import last_reading


def newton_root(f, slope=lambda g, y: y / g(1.0)):
    def solve(f, x):
        return jax.lax.fori_loop(0, 30, lambda _, x: x - f(x) / jax.grad(f)(x), x)

    return jax.lax.custom_root(f, jnp.ones(()), solve, slope)


def by_root(c, alpha):
    return newton_root(lambda x: x**3 - c**3 + 0 * alpha)


def by_lineax(c, alpha):
    scale = lineax.FunctionLinearOperator(lambda x: x / c, jax.ShapeDtypeStruct((), float))
    return lineax.linear_solve(scale, 1 + 0 * alpha, throw=False).value


def by_high_level_operation(c, alpha):
    class Scaled(hijax.HiPrim):
        def __init__(self, x):
            self.in_avals, self.out_aval, self.params = (jax.typeof(x),), jax.typeof(x), {}
            super().__init__()

        def expand(self, x):
            return c * x + x

    return Scaled(alpha)(alpha)


SCALED = Primitive("scaled")
SCALED.def_abstract_eval(lambda x, by: x)
mlir.register_lowering(SCALED, mlir.lower_fun(lambda x, by: by() * x, multiple_results=False))

HIDING_PLACES = {
    "custom_root": by_root,
    "its derivative": lambda c, a: newton_root(lambda x: x - a, lambda g, y: c * y),
    "searchsorted": lambda c, a: jnp.searchsorted(jnp.arange(3.0), a, "left" if c < 2 else "right"),
    "nonzero": lambda c, a: jnp.nonzero(jnp.arange(3) > a, size=2, fill_value=int(c))[0].sum(),
    "checkpoint": lambda c, a: jax.checkpoint(lambda x: c * x)(a),
    "map": lambda c, a: jax.lax.map(lambda x: c * x, a[None])[0],
    "lineax": by_lineax,
    "a user's high-level operation": by_high_level_operation,
    "a user's primitive": lambda c, a: SCALED.bind(a, by=lambda: c),
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_digest_changes_with_a_number_and_with_nothing_else(place):
    def digest(c):
        model = jd.LVQ(lambda alpha: 1.0 + HIDING_PLACES[place](c, jnp.asarray(alpha)))
        return last_reading(model).digest

    assert digest(1.5) == digest(1.5) != digest(2.5)


def test_a_callback_within_a_high_level_operation_is_found():
    def schedule(alpha):
        def solve(f, x):
            return jax.pure_callback(np.sqrt, x, x + alpha)

        return jax.lax.custom_root(lambda x: x * x - 1 - alpha, jnp.ones(()), solve, lambda g, y: y)

    assert last_reading(jd.LVQ(schedule)).identities


@pytest.mark.parametrize("hidden", [slow(by_root), rare(by_lineax)])
def test_curves_and_checkpoints_follow_a_changed_global(hidden, tmp_path):
    eta = 1.0
    model = jd.LVQ(lambda alpha: hidden(eta, alpha), delta=0.1)

    def sweep():
        fn = lambda m: hidden(eta, m.delta)  # noqa: E731
        return jd.sweep(fn, jd.LVQ(1), {"delta": [0.1]}, checkpoint=tmp_path / "sweep")

    def simulate():
        return jd.simulate(model, [1], N=20, checkpoint=tmp_path / "runs")

    for eta in 1.0, 4.0:
        expected = jd.integrate(jd.LVQ(eta, delta=0.1), [5]).error[0]
        assert jd.integrate(model, [5]).error[0] == approx(expected, rel=1e-6)
    simulate(), sweep()
    assert sweep().value == pytest.approx(4)
    eta = 1.0
    for call in simulate, sweep:
        with pytest.warns(UserWarning, match="computes something else"):
            call()
    assert sweep().value == pytest.approx(1)


@pytest.mark.slow
@pytest.mark.rare
def test_a_jump_within_a_root_is_found():
    def error(T, height):
        def eta(alpha):
            def f(x):
                return x - jnp.where(abs(alpha - T) < 0.5, height, 0.01)

            return jax.lax.custom_root(f, jnp.ones(()), lambda f, x: x - f(x), lambda g, y: y)

        return jd.integrate(jd.LVQ(eta, delta=0.001), [1000.0]).error[0]

    def declared(height):
        eta = jd.schedules.steps([899.5, 900.5], [0.01, height, 0.01])
        return jd.integrate(jd.LVQ(eta, delta=0.001), [1000.0]).error[0]

    value, (in_time, in_height) = jax.value_and_grad(error, (0, 1))(900.0, 3.0)
    assert value == approx(declared(3.0), rel=1e-6)
    assert np.isnan(in_time), "it moves an undeclared jump"
    assert in_height == approx((declared(3.001) - declared(2.999)) / 0.002, rel=1e-3)
