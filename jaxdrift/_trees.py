"""Small operations on pytrees."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


def select(condition: Any, yes: T, no: T) -> T:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), yes, no)
