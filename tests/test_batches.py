"""Each verb has the same derivatives for `grad` of `vmap` as for `vmap` of `grad`, and a member
that fails does not touch the others.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import START, Linear, rare

import jaxdrift as jd


def lvq(eta):
    return jd.LVQ(eta, delta=0.1)


def machine(eta):
    return jd.SCM(eta, delta=0.005)


def best_schedule(eta):
    return jd.optimize_schedule(jd.LVQ(1, delta=eta), "eta", horizon=3, knots=2).value


# Each is a function of a rate, which fails where that is negative.
VERBS = {
    "asymptote": lambda eta: jd.asymptote(lvq(eta)).error,
    "integrate": lambda eta: jd.integrate(lvq(eta), [2]).error[0],
    "escape_time": lambda eta: jd.escape_time(machine(eta)),
    "simulate": lambda eta: jd.simulate(Linear(eta), [2], N=20, runs=2).error.sum(),
    "optimize": lambda eta: jd.optimize(jd.LVQ(1, delta=eta), "eta", scan=False).value,
    "plateau": lambda eta: jd.plateau(machine(eta)).escape_rate,
    "fixed_point": lambda eta: jd.fixed_point(lvq(eta), START).error,
    "critical": lambda eta: jd.critical(machine(eta)),
    "fluctuations": lambda eta: jd.fluctuations(lvq(eta), [2], N=1000).error[0],
    "optimize_schedule": best_schedule,
}
RATES = np.array([0.5, -1, 0.5001, 0.4999])


def assert_slopes(values, slopes):
    """The first slope is that between the last two values, and the failed member is NaN."""
    expected = (values[2] - values[3]) / 2e-4
    assert np.isnan(values[1]) and np.isnan(slopes[1]) and abs(expected) > 1e-6
    np.testing.assert_allclose(slopes[0], expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("verb", VERBS)
def test_the_gradient_of_a_batch(verb):
    values, pullback = jax.vjp(jax.vmap(VERBS[verb]), RATES)
    assert_slopes(values, pullback(jnp.ones(4))[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "verb", [name if name in ("asymptote", "simulate") else rare(name) for name in VERBS]
)
def test_a_batch_of_gradients(verb):
    assert_slopes(*jax.vmap(jax.value_and_grad(VERBS[verb]))(RATES))


@pytest.mark.slow
@pytest.mark.rare
def test_one_rate_is_tuned_for_a_batch_of_worlds():
    def mean_error(eta):
        def error(delta):
            return jd.asymptote(jd.LVQ(eta, delta=delta)).error

        return jax.vmap(error)(jnp.array([0.05, 0.2])).mean()

    expected = (mean_error(1.0001) - mean_error(0.9999)) / 2e-4
    np.testing.assert_allclose(jax.grad(mean_error)(1.0), expected, rtol=1e-6)
