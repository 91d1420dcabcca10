"""Small operations on pytrees."""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike


def select[T](condition: ArrayLike, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
