"""Small operations on pytrees."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def on_device(tree: T) -> T:
    """With JAX's arrays for NumPy's. `jnp.asarray` may compile a program for each shape."""
    return jax.tree.map(lambda x: x if isinstance(x, jax.Array) else jax.device_put(x), tree)


def select(condition: Any, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
