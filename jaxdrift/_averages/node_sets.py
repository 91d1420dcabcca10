"""Quadrature nodes and weights for a learner's fields, in pieces that fit a core's cache.

Each rule's `piece` gives nodes along a last axis, for the covariance C of (h, b, noises). A
*border* is a value of a field at which the learner's step may jump or have a kink.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy.linalg
import scipy.special
from jaxtyping import Array, Float

from .quadrature import Kinks, factor, nested_nodes, scattered_nodes, sobol

Piece = tuple[Float[Array, "n nodes"], Float[Array, " nodes"]]

# From this many dimensions on, a product of rules has so many nodes that its cost matters.
MANY = 4


class Fields(NamedTuple):
    K: int
    M: int
    noises: int
    # If the step never reads b, its mean given h can replace it, since ⟨a b⟩ is linear in b.
    reads_b: bool = True

    @property
    def dimensions(self) -> int:
        """The number of variables that are integrated over."""
        return self.K + self.M * self.reads_b + self.noises


class Split(NamedTuple):
    """A product of Gauss's rules, with `order` nodes between any two borders of each field."""

    fields: Fields
    order: int

    @property
    def pieces(self) -> int:
        return self.order if self.fields.dimensions >= MANY else 1

    def piece(self, C: Array, borders: Sequence[Kinks], index: Array | int) -> Piece:
        K, M, _, reads_b = self.fields
        permutation, piece = np.arange(len(C)), index if self.pieces > 1 else None
        if reads_b and self.pieces > 1 and not any(map(callable, borders)):
            # As in `Fixed`, the teachers come first.
            permutation[: K + M] = np.roll(permutation[: K + M], M)
        F = factor(C[permutation][:, permutation])[np.argsort(permutation)]
        columns = [j for j in range(len(C)) if reads_b or not K <= j < K + M]
        kinks = {entry: borders[entry] for entry in permutation[columns].tolist()}
        return nested_nodes(F[:, np.array(columns)], kinks, self.order, piece)


class Scattered(NamedTuple):
    """Sobol's points, with derivatives that allow for borders. Each piece is evenly spread."""

    points: int
    pieces: int = 1
    is_smooth: bool = False  # which spares the work for the borders

    def piece(self, C: Array, borders: Sequence[Kinks], index: Array | int) -> Piece:
        F = factor(C)
        z = scipy.special.ndtri(sobol(len(C), self.points)).reshape(len(C), self.pieces, -1)
        kinks = [jnp.zeros(0)] * len(C) if self.is_smooth else borders
        x, weights = scattered_nodes(F, kinks, jnp.asarray(z)[:, index])
        return x, weights / self.pieces


class Fixed(NamedTuple):
    """The same standard normal nodes at every state, for a step that does not jump.

    The slightest bias for one teacher would end a plateau early. So the teachers' fields come
    first, and each piece takes those in another cyclic permutation.
    """

    fields: Fields
    z: np.ndarray
    weights: np.ndarray
    pieces: int

    @classmethod
    def lattice(cls, fields: Fields, order: int, orthonormal: bool) -> "Fixed":
        """The trapezoid rule. With orthonormal teachers all pieces agree, so one does."""
        pieces = 1 if orthonormal or not fields.reads_b else fields.M
        return cls(fields, *_lattice(fields.dimensions, order), pieces)

    @classmethod
    def quasi_random(cls, fields: Fields, points: int) -> "Fixed":
        pieces = fields.M if fields.reads_b else 1
        return cls(fields, *_quasi_random(fields, points // pieces), pieces)

    def piece(self, C: Array, borders: Sequence[Kinks], index: Array | int) -> Piece:
        K, M, noises, reads_b = self.fields
        h, b, noise = jnp.arange(K), K + (np.arange(M) + index) % M, K + M + jnp.arange(noises)
        permutation = jnp.concatenate([b, h, noise] if reads_b else [h, noise, b])
        F = factor(C[permutation][:, permutation])[jnp.argsort(permutation)]
        return _combine(F, jnp.asarray(self.z)), jnp.asarray(self.weights / self.pieces)


def _combine(F: Array, z: Array) -> Array:
    """F z, spelt out so that it vectorises along the nodes. Columns beyond z count as zero."""
    terms = (F[:, j, None] * z[j] for j in range(len(z)))
    return sum(terms, next(terms))


@functools.lru_cache(4)
def _lattice(dimensions: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """The trapezoid rule within a ball, whose error falls exponentially for a smooth function.

    From four dimensions on it loses nothing by taking only the points whose indices have an even
    sum. The spacing and the radius make order 10 right to 10⁻⁷ for erf units of length 1.
    """
    spacing, radius = 5.4 / order, min(5.2 + order / 10, 8.5)
    side = np.arange(-int(radius / spacing), int(radius / spacing) + 1)
    indices = np.zeros((0, 1), int)
    for _ in range(dimensions):
        indices = np.vstack([np.repeat(indices, len(side), 1), np.tile(side, indices.shape[1])])
        indices = indices[:, np.sum(indices**2, axis=0) <= (radius / spacing) ** 2]
    z = spacing * indices[:, indices.sum(axis=0) % 2 == 0]
    weights = np.exp(-np.sum(z**2, axis=0) / 2)
    weights /= weights.sum()
    return z / np.sqrt(weights @ z[0] ** 2), weights


@functools.lru_cache(4)
def _quasi_random(fields: Fields, points: int) -> tuple[np.ndarray, np.ndarray]:
    """Sobol's points, adjusted so that their mean and their covariance are exact.

    Each point has a mirror image, with the other sign for the students' parts that are independent
    of the teachers. Errors linear in those parts then cancel. They would outweigh the step itself
    as learning succeeds.
    """
    half = scipy.special.ndtri(sobol(fields.dimensions, points // 2, seed=points))
    first, signs = fields.M * fields.reads_b, np.ones((len(half), 1))
    signs[first : first + fields.K] = -1
    z = np.hstack([half, signs * half])
    z -= z.mean(axis=1, keepdims=True)
    z = scipy.linalg.solve_triangular(np.linalg.cholesky(np.cov(z, bias=True)), z, lower=True)
    return z, np.full(z.shape[1], 1 / z.shape[1])
