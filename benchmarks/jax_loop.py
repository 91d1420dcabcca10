"""Runs on real vectors in plain JAX: `scan`, `vmap` and `jax.random`."""

import functools
import math

import jax
import jax.numpy as jnp
from setting import Setting, first_vectors


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _runs(
    kind: str, rates: tuple, examples: int, keys: jax.Array, W: jax.Array, B: jax.Array
) -> tuple[jax.Array, jax.Array]:
    (eta, delta, gamma), N = rates, W.shape[1]
    c = 1 - delta / N

    def g(x: jax.Array) -> jax.Array:
        return jnp.sum(jax.lax.erf(x / math.sqrt(2)) if kind == "erf" else jnp.maximum(x, 0))

    def step(vectors: tuple, key: jax.Array) -> tuple[tuple, None]:
        (W, B), (drift, draw, coin) = vectors, jax.random.split(key, 3)
        if delta:
            U = jax.random.normal(drift, B.shape)
            U -= U @ B.T @ B
            B = c * B + math.sqrt(1 - c**2) * jnp.linalg.inv(jnp.linalg.cholesky(U @ U.T)) @ U
        xi = jax.random.normal(draw, (N,))
        if kind == "lvq1":
            label = jax.random.bernoulli(coin).astype(int)
            towards = B[label] + math.sqrt(0.5) * xi - W
            winner = jnp.argmin(jnp.sum(towards**2, axis=1))
            f = (jnp.arange(2) == winner) * jnp.where(winner == label, 1, -1)
            change = f[:, None] * towards
        else:
            output, slope = jax.value_and_grad(g)(W @ xi)
            change = jnp.outer((g(B @ xi) - output) * slope, xi)
        return (W + (eta * change - gamma * W) / N, B), None

    return jax.vmap(lambda key: jax.lax.scan(step, (W, B), jax.random.split(key, examples))[0])(
        keys
    )


def runs(setting: Setting, examples: int, count: int) -> tuple[jax.Array, jax.Array]:
    keys = jax.random.split(jax.random.key(0), count)
    return _runs(setting.kind, setting.rates, examples, keys, *first_vectors(setting))
