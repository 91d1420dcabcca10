"""Small operations on pytrees."""

from typing import Any

import jax
import jax.numpy as jnp


def on_device[T](tree: T) -> T:
    """Converts NumPy leaves to JAX arrays. `jnp.asarray` may compile a program for each shape."""
    leaves, structure = jax.tree.flatten(tree)
    foreign = [x for x in leaves if not isinstance(x, jax.Array)]
    moved = iter(jax.device_put(foreign) if foreign else ())  # one call costs less than several
    return structure.unflatten([x if isinstance(x, jax.Array) else next(moved) for x in leaves])


def select[T](condition: Any, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
