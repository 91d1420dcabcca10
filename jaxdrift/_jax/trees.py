"""Small operations on pytrees."""

import jax
import jax.numpy as jnp
from jaxtyping import ArrayLike

from .._base.host import on_device as on_device


def select[T](condition: ArrayLike, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
