"""A loop of unknown length under nested transformations, against the same loop of known length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxdrift._jax.modes import in_both_modes
from jaxdrift._jax.reversible import reversible


def turn(rate):
    return lambda i, x: jnp.sin(rate * i + x)


def looped(numbers, first, last, slots):
    return reversible(jax.lax.fori_loop, first, last, turn(numbers[0]), numbers[1], slots)


@jax.jit
def ours(numbers):
    end, count = in_both_modes(lambda: (looped(numbers, 1, 6, 2), jnp.array(5)))
    return end**2 * count


def plain(numbers):
    return jax.lax.fori_loop(1, 6, turn(numbers[0]), numbers[1]) ** 2 * 5


def in_a_scan(f):
    return lambda x: jax.lax.scan(lambda y, _: (y + f(y), None), x, length=2)[0].sum()


TRANSFORMATIONS = {
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (x,)),
    "vmap of jvp": lambda f: lambda x: jax.vmap(lambda y: jax.jvp(f, (y,), (x,)))(x * x[:, None]),
    "jacfwd": lambda f: jax.jacfwd(lambda x: (f(x),) * 2, has_aux=True),
    "linearize": lambda f: lambda x: jax.linearize(f, x)[1](x),
    "grad of vmap": lambda f: jax.grad(lambda x: jax.vmap(f)(x * x[:, None]).prod()),
    "grad of scan": lambda f: jax.grad(in_a_scan(f)),
    "grad of checkpoint": lambda f: jax.value_and_grad(jax.checkpoint(lambda x: f(x) ** 2)),
    "hessian": jax.hessian,
    "reverse twice": lambda f: jax.jacrev(jax.grad(f)),
    "reverse of forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "third": lambda f: jax.jacfwd(jax.hessian(f)),
}


@pytest.mark.parametrize("name", TRANSFORMATIONS)
def test_it_has_the_derivatives_of_a_plain_loop(name):
    found, expected = (TRANSFORMATIONS[name](f)(jnp.array([0.1, 0.3])) for f in (ours, plain))
    jax.tree.map(np.testing.assert_allclose, found, expected)


_gradient = jax.jit(jax.grad(looped), static_argnums=3)


@given(st.integers(0, 5), st.integers(0, 60), st.sampled_from([1, 3]))
def test_the_way_back_undoes_each_step_once(first, count, slots):
    x, by_rate, by_start = 0.3, 0, 1
    for i in range(first, first + count):
        x, slope = np.sin(0.01 * i + x), np.cos(0.01 * i + x)
        by_rate, by_start = slope * (i + by_rate), slope * by_start
    found = _gradient(np.array([0.01, 0.3]), first, first + count, slots)
    np.testing.assert_allclose(found, (by_rate, by_start))
