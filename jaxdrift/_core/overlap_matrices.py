"""Fields that say how n vectors overlap: a matrix, or one number for any two of n unit vectors."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._averages.guards import ratio, root
from .._base.checks import Range, array_module
from .state import show
from .timeline import Requirement

Matrix = Float[Array, "n n"]

_ROUNDING = 1e-13  # of the largest eigenvalue; a smaller one counts as zero


def common_overlaps(n: int) -> Range:
    """The range of an overlap that all pairs of n unit vectors can have at once."""
    return Range(-1 / max(n - 1, 1), 1, singular_ends=True)


def requirements(name: str, value: Any, n: int, unit: bool = False) -> Iterator[Requirement]:
    """The conditions on a matrix of overlaps. With `unit` the vectors must have length 1."""
    if np.ndim(value) == 0:
        return
    if value.shape != (n, n):
        raise ValueError(f"{name} must be one number or a {n} × {n} matrix, got {show(value)}")
    xp = array_module(value)
    matrix = xp.asarray(jax.lax.stop_gradient(value) if xp is jnp else value)
    slack = 10 * _ROUNDING * abs(matrix).max()
    yield Requirement(
        name, "be symmetric", value, lambda _: (abs(matrix - matrix.T) <= slack).all()
    )
    yield Requirement(
        name,
        "be positive semidefinite, since no vectors have other overlaps",
        value,
        lambda _: xp.linalg.eigvalsh(xp.nan_to_num(matrix))[0] >= -slack,
    )
    if unit:
        ones = (abs(matrix.diagonal() - 1) <= slack).all()
        yield Requirement(name, "have ones on its diagonal", value, lambda _: ones)


def symmetric_root(value: Array, n: int) -> Matrix:
    """The matrix's square root. Where `is_singular`, its derivative is finite but meaningless."""
    if value.ndim:
        return _root((value + value.T) / 2)
    mean = np.full((n, n), 1 / n)
    across, along = _eigenvalues(value, n)
    return root(across) * (np.eye(n) - mean) + root(along) * mean


def is_singular(value: Array, n: int) -> Bool[Array, ""]:
    """Whether the overlaps are singular. For a row of common overlaps, whether any of them is."""
    value = jax.lax.stop_gradient(value)
    if value.ndim < 2:
        return jnp.any(jnp.minimum(*_eigenvalues(value, n)) <= _ROUNDING) & (n > 1)
    values = jnp.linalg.eigvalsh(value)
    return values[0] <= _ROUNDING * values[-1]


def _eigenvalues(overlap: Array, n: int) -> tuple[Array, Array]:
    return 1 - overlap, 1 + (n - 1) * overlap


def _decompose(T: Matrix) -> tuple[Float[Array, " n"], Matrix]:
    values, vectors = jnp.linalg.eigh(jax.lax.stop_gradient(T))
    return root(jnp.where(values <= _ROUNDING * values[-1], 0, values)), vectors


@jax.custom_jvp
def _root(T: Matrix) -> Matrix:
    roots, vectors = _decompose(T)
    return vectors * roots @ vectors.T


@_root.defjvp
def _root_jvp(primals: tuple[Matrix], tangents: tuple[Matrix]) -> tuple[Matrix, Matrix]:
    """Solves X dX + dX X = dT. The derivative of `eigh` is NaN at equal eigenvalues, as for I."""
    X, (roots, V) = _root(*primals), _decompose(*primals)
    weights = ratio(jnp.ones_like(X), roots[:, None] + roots)

    def solve(_: object, dT: Matrix) -> Matrix:
        return V @ (weights * (V.T @ dT @ V)) @ V.T

    return X, jax.lax.custom_linear_solve(lambda D: X @ D + D @ X, *tangents, solve, symmetric=True)
