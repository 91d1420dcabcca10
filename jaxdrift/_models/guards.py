"""Functions that stay finite, with finite derivatives, at the edge of their domain."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def root(x: Array) -> Array:
    """√x. Where x ≤ 0 the value and the derivative are zero; NaN stays NaN."""
    edge = x <= 0
    return jnp.where(edge, 0, jnp.sqrt(jnp.where(edge, 1, x)))


def ratio(x: Array, y: Array) -> Array:
    """x / y, and zero where y is."""
    return jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y))


def not_negative(x: Array) -> Array:
    """Lifts a rounding error below zero and keeps the derivative, which need not vanish there."""
    return x - jax.lax.stop_gradient(jnp.minimum(x, 0))
