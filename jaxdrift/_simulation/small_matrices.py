"""Factors of small matrices whose further axes, if any, are runs."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import ratio
from .._jax.products import Matrix, transpose

# A factorisation is unrolled up to 4 rows, or up to 8 if there are `_MANY` runs, as there are for
# `whiten`. Unrolled code runs a little faster than a loop, and takes seconds to compile.
_SPELT_OUT, _SPELT_OUT_FOR_MANY, _MANY = 4, 8, 64
_PIVOT_ROUNDINGS = 8  # the rounding errors of its diagonal entry that a zero pivot may have
_NULL = 1e-15  # an eigenvalue below this share of the largest is a rounding error
_DISTINCT = 1e-4  # the least relative gap between roots of eigenvalues that count as different


def cholesky(S: Matrix) -> Matrix:
    """The lower factor of a semidefinite matrix.

    A pivot within rounding of zero gives a zero column, so equal rows of S stay equal.
    """
    return _spell_out(S)[0] if _is_spelt_out(S) else transpose(_eliminate(S))


def _is_spelt_out(S: Matrix) -> bool:
    return len(S) <= (_SPELT_OUT_FOR_MANY if math.prod(S.shape[2:]) >= _MANY else _SPELT_OUT)


def _reciprocal(pivot: Array, diagonal: Array) -> Array:
    """1/√pivot, or 0 if the pivot is within rounding of zero."""
    info = jnp.finfo(pivot.dtype)
    least = float(_PIVOT_ROUNDINGS * info.eps) * abs(diagonal) + float(info.tiny)
    return jax.lax.rsqrt(jnp.where(pivot > least, pivot, jnp.inf))


def _eliminate(both: Matrix) -> Matrix:
    """(Lᵀ, L⁻¹ X) from (S, X) side by side, where L Lᵀ = S."""
    place = np.arange(both.shape[1]).reshape(-1, *(1,) * (both.ndim - 2))

    def step(j: Array, found: Matrix) -> Matrix:
        def at(x: Array, axis: int = 0) -> Array:
            return jax.lax.dynamic_index_in_dim(x, j, axis, False, allow_negative_indices=False)

        row = at(both) - jnp.sum(at(found, 1)[:, None] * found, axis=0)
        row = jnp.where(place >= j, row * _reciprocal(at(row), at(at(both))), 0)
        return jax.lax.dynamic_update_index_in_dim(found, row, j, 0, allow_negative_indices=False)

    return jax.lax.fori_loop(0, len(both), step, jnp.zeros_like(both))


def _spell_out(S: Matrix) -> tuple[Matrix, list[Array]]:
    """The factor, and the reciprocals of its diagonal."""
    n = len(S)
    below = np.tri(n, dtype=bool).reshape(n, n, *(1,) * (S.ndim - 2))
    columns, reciprocals = [], []
    for j in range(n):
        column = S[:, j]
        for earlier in columns:
            column -= earlier * earlier[j]
        reciprocals.append(_reciprocal(column[j], S[j, j]))
        columns.append(jnp.where(below[:, j], column * reciprocals[j], 0))
    return jnp.stack(columns, axis=1), reciprocals


def whiten(X: Matrix, gram: Matrix) -> Matrix:
    """G⁻¹ X, where G Gᵀ = gram."""
    if len(gram) > _SPELT_OUT_FOR_MANY:
        # Within a concatenation XLA would work out the Gram matrix one number at a time.
        both = jnp.concatenate(jax.lax.optimization_barrier([gram, X]), axis=1)
        return _eliminate(both)[:, len(gram) :]
    G, reciprocals = _spell_out(gram)
    rows = []
    for j in range(len(X)):
        row = X[j]
        for l in range(j):
            row -= G[j, l] * rows[l]
        rows.append(row * reciprocals[j])
    return jnp.stack(rows)


def square_root(S: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """A factor F with F Fᵀ = S, for a matrix that may be singular."""
    values, axes = jnp.linalg.eigh(jax.lax.stop_gradient(S))
    roots = jnp.sqrt(jnp.where(values > _NULL * values[-1], jnp.maximum(values, 0), 0))
    return eigenfactor(S, axes, roots)


@jax.custom_jvp
def eigenfactor(S: Float[Array, "K K"], axes: Array, roots: Array) -> Float[Array, "K K"]:
    """S's eigenvectors times the roots of its eigenvalues, with a derivative in S."""
    return axes * roots


@eigenfactor.defjvp
def _eigenfactor_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Eigenvectors have no derivative where eigenvalues coincide. Any factor gives runs of the same
    distribution, so there the derivative of the symmetric root is used.
    """
    (_, axes, roots), change = primals, (tangents[0] + tangents[0].T) / 2
    gaps, sums = roots - roots[:, None], roots + roots[:, None]
    weights = ratio(jnp.where(abs(gaps) > _DISTINCT * sums, ratio(roots, gaps), 1), sums)
    return eigenfactor(*primals), axes @ (weights * (axes.T @ change @ axes))


def symmetric(A: Matrix) -> Matrix:
    """A's lower triangle and its mirror image."""
    below = np.tri(len(A), dtype=bool).reshape(len(A), len(A), *(1,) * (A.ndim - 2))
    return jnp.where(below, A, transpose(A))
