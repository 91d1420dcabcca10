"""Small operations on pytrees."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def on_device(tree: T) -> T:
    """With JAX's arrays for NumPy's. `jnp.asarray` may compile a program for each shape."""
    leaves, structure = jax.tree.flatten(tree)
    foreign = [x for x in leaves if not isinstance(x, jax.Array)]
    moved = iter(jax.device_put(foreign) if foreign else ())  # one call costs less than several
    return structure.unflatten([x if isinstance(x, jax.Array) else next(moved) for x in leaves])


def select(condition: Any, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
