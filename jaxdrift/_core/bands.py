"""Overlaps within the bands of a spectrum, each of which holds the coordinates of one variance.

The bands are the last axis, along which their small matrices vectorise.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._products import gram, inner, transposed


class Shares(NamedTuple):
    """A spectrum at one time."""

    variances: Float[Array, "*batch bands"]
    fractions: Float[Array, "*batch bands"]  # of the coordinates
    teacher: Float[Array, "*batch bands"]  # of the frame's squared length

    @property
    def typical_variance(self) -> Float[Array, ""]:
        """That of the field of a random unit vector, or of a teacher if that is larger."""
        return jnp.maximum(self.variances @ self.fractions, self.variances @ self.teacher)


class Bands(NamedTuple):
    """The overlaps of the learner's rows and the frame within each band."""

    R: Float[Array, "*batch rows frame bands"]
    Q: Float[Array, "*batch rows rows bands"]
    # The frame's own. For N → ∞ they are the teachers' share times the identity, and then None.
    T: Float[Array, "*batch frame frame bands"] | None = None

    @classmethod
    def of(cls, whole: Float[Array, "n n bands"], rows: int) -> "Bands":
        return cls(whole[:rows, rows:], whole[:rows, :rows], whole[rows:, rows:])

    def frame(self, shares: Shares) -> Float[Array, "frame frame bands"]:
        return shares.teacher * np.eye(self.R.shape[1])[..., None] if self.T is None else self.T

    def whole(self, shares: Shares) -> Float[Array, "n n bands"]:
        """The Gram matrices of the learner's rows and then the frame."""
        top, bottom = (self.Q, self.R), (transposed(self.R), self.frame(shares))
        return jnp.concatenate([jnp.concatenate(x, axis=1) for x in (top, bottom)])

    def rows(self, rows: slice) -> "Bands":
        return Bands(self.R[rows], self.Q[rows, rows], self.T)

    def covariance(self, shares: Shares) -> Float[Array, "n n"]:
        """That of the fields of the learner's rows and the frame."""
        R, Q, T = (jnp.sum(x * shares.variances, -1) for x in (*self[:2], self.frame(shares)))
        return jnp.block([[Q, R], [R.T, T]])

    def shifted(self, along: Float[Array, "rows frame"], shares: Shares) -> "Bands":
        """After the rows have gained these multiples of the frame."""
        R = self.R + combined(along, self.frame(shares))
        half = combined(along, transposed(self.R + R)) / 2
        return Bands(R, self.Q + half + transposed(half), self.T)


def combined(A: Any, X: Float[Array, "m k bands"]) -> Float[Array, "n k bands"]:
    """A X in each band."""
    return inner(A[..., None], transposed(X))


def spread(R: Array, Q: Array, shares: Shares, known: Bands | None = None) -> Bands:
    """The bands of rows V = R E + X with these overlaps in all, where X is perpendicular to E.

    X lies as in the `known` bands. Whatever it has beyond those points in a random direction.
    """
    none = (jnp.zeros((*x.shape, len(shares.teacher))) for x in (R, Q))
    X = Bands(*none) if known is None else outside(known, shares)
    beyond = Q - gram(R) - jnp.sum(X.Q, -1)
    return X._replace(Q=X.Q + beyond[..., None] * shares.fractions).shifted(R, shares)


def with_mean_frame(bands: Bands, shares: Shares) -> Bands:
    """For N → ∞, from those of a run. The frame gets its mean shares, and all totals stay."""
    if bands.T is None:
        return bands
    return outside(bands, shares)._replace(T=None).shifted(jnp.sum(bands.R, -1), shares)


def outside(bands: Bands, shares: Shares) -> Bands:
    """Those of the rows' parts that are perpendicular to the frame."""
    return bands.shifted(-jnp.sum(bands.R, -1), shares)


def of_teachers(C: Float[Array, "n n"], A: Float[Array, "M frame"]) -> Array:
    """A Gram matrix of some rows and the frame as that of those rows and the teachers A E."""
    K = len(C) - A.shape[1]
    R, T = inner(C[:K, K:], A), inner(A, inner(A, C[K:, K:]))
    return jnp.block([[C[:K, :K], R], [R.T, T]])
