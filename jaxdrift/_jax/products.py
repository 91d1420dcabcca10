"""Products of tiny matrices, spelt out.

A library call would cost more than the arithmetic, would not vectorise over the runs, and would
round to TF32 on a GPU.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Matrix = Float[Array, "rows columns *runs"]

_TINY = 16  # terms in a sum, beyond which the library is faster


def product(A: Float[Array, "n m"], B: Float[Array, "m k"]) -> Float[Array, "n k"]:
    """A B."""
    if len(B) > _TINY:
        return jnp.matmul(A, B, precision="highest")
    return jnp.sum(A[:, :, None] * B, axis=1)


def diagonal(A: Float[Array, "n n"]) -> Float[Array, " n"]:
    """The diagonal as a slice. JAX's is a gather, for which XLA compiles a separate kernel."""
    return jax.lax.slice(A.ravel(), (0,), (A.size,), (len(A) + 1,))


def overlaps(X: Float[Array, "n length"], Y: Float[Array, "m length"]) -> Float[Array, "n m"]:
    """X Yᵀ."""
    return jnp.sum(X[:, None] * Y, axis=-1)


def gram(R: Array | np.ndarray) -> Any:
    """R Rᵀ, for NumPy's arrays too. Leading axes make a batch."""
    return (R[..., :, None, :] * R[..., None, :, :]).sum(axis=-1)


def transpose(A: Matrix) -> Matrix:
    return jnp.swapaxes(A, 0, 1)


def inner(A: Matrix, B: Matrix) -> Matrix:
    """A Bᵀ."""
    return sum((outer(A[:, j], B[:, j]) for j in range(1, A.shape[1])), outer(A[:, 0], B[:, 0]))


def outer(u: Array, v: Array) -> Matrix:
    return u[:, None] * v[None]


def times(A: Matrix, v: Array) -> Array:
    return inner(A, v[None])[:, 0]
