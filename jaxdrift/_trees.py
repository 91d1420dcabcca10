"""Small operations on pytrees and arrays."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def product(A: jax.Array, B: jax.Array) -> jax.Array:
    """A @ B for tiny matrices, where a library call would cost more than the arithmetic."""
    return jnp.sum(A[:, :, None] * B, axis=1)


def select(condition: Any, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
