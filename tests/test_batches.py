"""Each verb has the same derivatives for `grad` of `vmap` as for `vmap` of `grad`, and a member
that fails does not touch the others.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import START, Linear, rare, slow

import jaxdrift as jd


def lvq(eta):
    return jd.LVQ(eta, delta=0.1)


def machine(eta):
    return jd.SCM(eta, delta=0.005)


def best_schedule(eta):
    return jd.optimize_schedule(jd.LVQ(1, delta=eta), "eta", horizon=3, knots=2).value


# Each is a function of a rate, which fails where that is negative.
VERBS = [
    pytest.param(lambda eta: jd.asymptote(lvq(eta)).error, id="asymptote"),
    rare(lambda eta: jd.integrate(lvq(eta), [2]).error[0], id="integrate"),
    rare(lambda eta: jd.escape_time(machine(eta)), id="escape_time"),
    slow(lambda eta: jd.simulate(Linear(eta), [2], N=20, runs=2).error.sum(), id="simulate"),
    rare(lambda eta: jd.optimize(jd.LVQ(1, delta=eta), "eta", scan=False).value, id="optimize"),
    rare(lambda eta: jd.plateau(machine(eta)).escape_rate, id="plateau"),
    rare(lambda eta: jd.fixed_point(lvq(eta), START).error, id="fixed_point"),
    rare(lambda eta: jd.critical(machine(eta)), id="critical"),
    rare(lambda eta: jd.fluctuations(lvq(eta), [2], N=1000).error[0], id="fluctuations"),
    rare(best_schedule, id="optimize_schedule"),
]


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
def test_the_gradient_of_a_batch(verb):
    etas = jnp.array([0.5, -1, 0.5001, 0.4999])
    values, pullback = jax.vjp(jax.vmap(verb), etas)
    slope = (values[2] - values[3]) / 2e-4
    assert np.isnan(values[1]) and abs(slope) > 1e-6
    for slopes in pullback(jnp.ones(4))[0], jax.vmap(jax.grad(verb))(etas):
        assert np.isnan(slopes[1])
        np.testing.assert_allclose(slopes[0], slope, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.rare
def test_one_rate_is_tuned_for_a_batch_of_worlds():
    def mean_error(eta):
        def error(delta):
            return jd.asymptote(jd.LVQ(eta, delta=delta)).error

        return jax.vmap(error)(jnp.array([0.05, 0.2])).mean()

    expected = (mean_error(1.0001) - mean_error(0.9999)) / 2e-4
    np.testing.assert_allclose(jax.grad(mean_error)(1.0), expected, rtol=1e-6)
