"""Factors of small matrices whose further axes, if any, are runs."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._products import Matrix, transposed


def cholesky(S: Matrix) -> tuple[Matrix, list[Array]]:
    """The lower factor of a semidefinite matrix, and the reciprocals of its diagonal.

    A pivot within rounding of zero gives a zero column, so equal rows of S stay equal.
    """
    n, info = len(S), jnp.finfo(S.dtype)
    below = np.tri(n, dtype=bool).reshape(n, n, *(1,) * (S.ndim - 2))
    columns, reciprocals = [], []
    for j in range(n):
        column = S[:, j]
        for earlier in columns:
            column -= earlier * earlier[j]
        least = float(8 * info.eps) * abs(S[j, j]) + float(info.tiny)
        reciprocals.append(jnp.where(column[j] > least, jax.lax.rsqrt(column[j]), 0))
        columns.append(jnp.where(below[:, j], column * reciprocals[j], 0))
    return jnp.stack(columns, axis=1), reciprocals


def whiten(X: Matrix, gram: Matrix) -> Matrix:
    """G⁻¹ X, where G Gᵀ = gram."""
    G, reciprocals = cholesky(gram)
    rows = []
    for j in range(len(X)):
        row = X[j]
        for l in range(j):
            row -= G[j, l] * rows[l]
        rows.append(row * reciprocals[j])
    return jnp.stack(rows)


def symmetric(A: Matrix) -> Matrix:
    """A's lower triangle and its mirror image."""
    below = np.tri(len(A), dtype=bool).reshape(len(A), len(A), *(1,) * (A.ndim - 2))
    return jnp.where(below, A, transposed(A))
