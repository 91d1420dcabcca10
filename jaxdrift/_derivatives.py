"""Marks derivatives that do not exist, which would otherwise come out as plausible numbers."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Bool


def varying(tangents: Sequence[Any]) -> list[bool]:
    """Which of a rule's tangents are not known to be zero."""
    return [not isinstance(x, SymbolicZero) and eqx.is_inexact_array(x) for x in tangents]


@jax.custom_jvp
def without_derivative(where: Bool[Array, "..."], x: Array) -> Array:
    """Zeros whose derivative in x is NaN where the condition holds. Add them to a result."""
    return jnp.where(where, 0, jnp.zeros_like(x))  # which `vmap` batches as it does the derivative


@without_derivative.defjvp
def _without_derivative_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    return without_derivative(*primals), jnp.where(primals[0], jnp.nan, 0) * tangents[1]
