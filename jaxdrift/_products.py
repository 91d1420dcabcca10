"""Products of tiny matrices, spelt out.

A library call would cost more than the arithmetic, would not vectorise over the runs, and would
round to TF32 on a GPU.
"""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

Matrix = Float[Array, "rows columns *runs"]


def product(A: Float[Array, "n m"], B: Float[Array, "m k"]) -> Float[Array, "n k"]:
    """A B."""
    return jnp.sum(A[:, :, None] * B, axis=1)


def gram(R: Any) -> Any:
    """R Rᵀ, for NumPy's arrays too. Leading axes make a batch."""
    return (R[..., :, None, :] * R[..., None, :, :]).sum(axis=-1)


def transposed(A: Matrix) -> Matrix:
    return jnp.swapaxes(A, 0, 1)


def inner(A: Matrix, B: Matrix) -> Matrix:
    """A Bᵀ."""
    return sum((outer(A[:, j], B[:, j]) for j in range(1, A.shape[1])), outer(A[:, 0], B[:, 0]))


def outer(u: Array, v: Array) -> Matrix:
    return u[:, None] * v[None]


def times(A: Matrix, v: Array) -> Array:
    return inner(A, v[None])[:, 0]
