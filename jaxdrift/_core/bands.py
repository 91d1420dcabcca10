"""The internal state of solvers and engines: which vectors it tracks, and their overlaps by band.

A band holds the coordinates whose inputs have one variance, so white inputs are one band. The bands
are the last axis, along which their small matrices vectorise. The *frame* is the set of orthonormal
vectors of which the teachers are combinations.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._jax.products import gram, inner, product, transpose


class Layout(NamedTuple):
    """The learner's rows, and the world's orthonormal frame, whose combinations are the teachers.

    The learner has a block of K rows for each of `vectors`. The frame has `blocks`, each with M
    rows for every task. The frame's overlaps with itself are fixed, so a state needs only those of
    the learner's rows with one another and with the frame.
    """

    K: int
    M: int
    tasks: int = 1
    # What each block of the frame is for, as the drift names them.
    blocks: tuple[str, ...] = ("teachers",)
    # Whether each task has its own copy of the learner's extras.
    heads: bool = False
    # What each block of the learner's rows is for, as the optimiser names them.
    vectors: tuple[str, ...] = ("students",)
    # The spectrum's number of bands, or 0 if there is no spectrum. Files hold this field.
    bands: int = 0

    @property
    def band_count(self) -> int:
        """The length of a tracked state's last axis. White inputs are one band."""
        return max(self.bands, 1)

    @property
    def teachers(self) -> int:
        return self.tasks * self.M

    @property
    def frame(self) -> int:
        return len(self.blocks) * self.teachers

    @property
    def rows(self) -> int:
        """The number of the learner's rows, including the optimiser's."""
        return len(self.vectors) * self.K

    @property
    def tracked(self) -> int:
        return self.rows + self.frame

    @property
    def predicting(self) -> slice:
        """The rows whose error counts."""
        return slice(0, self.K)

    @property
    def learning(self) -> slice:
        """The rows from which the learner's step is computed."""
        first = self.vectors.index("students") * self.K
        return slice(first, first + self.K)

    def __str__(self) -> str:
        parts = [f"K = {self.K}", f"M = {self.M}"]
        if self.tasks > 1:
            parts.append(f"{self.tasks} tasks")
        if self.heads:
            parts.append("heads")
        if self.bands:
            parts.append(f"{self.bands} bands")
        parts += [f"an optimizer that keeps the {x}" for x in self.vectors if x != "students"]
        return f"{', '.join(parts)} and a frame of {' and '.join(self.blocks)}"


class Shares(NamedTuple):
    """A spectrum at one time: each band's variance, and its shares of the space and the frame."""

    variances: Float[Array, "*batch bands"]
    fractions: Float[Array, "*batch bands"]  # of the coordinates
    teacher: Float[Array, "*batch bands"]  # of the frame's squared length

    @property
    def typical_variance(self) -> Float[Array, ""]:
        """The variance of a random unit vector's field, or of a teacher's if that is larger."""
        return jnp.maximum(self.variances @ self.fractions, self.variances @ self.teacher)


_ONE: Any = np.ones(1)
WHITE = Shares(_ONE, _ONE, _ONE)


class Bands(NamedTuple):
    """The overlaps of the learner's rows and the frame within each band."""

    R: Float[Array, "*batch rows frame bands"]
    Q: Float[Array, "*batch rows rows bands"]
    # The frame's overlaps with itself. None stands for their N → ∞ value, `shares.teacher` · I.
    T: Float[Array, "*batch frame frame bands"] | None = None

    @classmethod
    def of(cls, whole: Float[Array, "n n bands"], rows: int) -> "Bands":
        return cls(whole[:rows, rows:], whole[:rows, :rows], whole[rows:, rows:])

    def frame(self, shares: Shares) -> Float[Array, "frame frame bands"]:
        return shares.teacher * np.eye(self.R.shape[1])[..., None] if self.T is None else self.T

    def whole(self, shares: Shares) -> Float[Array, "n n bands"]:
        """The Gram matrices of the learner's rows and then the frame."""
        top, bottom = (self.Q, self.R), (transpose(self.R), self.frame(shares))
        return jnp.concatenate([jnp.concatenate(x, axis=1) for x in (top, bottom)])

    def rows(self, rows: slice) -> "Bands":
        return Bands(self.R[rows], self.Q[rows, rows], self.T)

    def covariance(self, shares: Shares) -> Float[Array, "n n"]:
        """The covariance of the fields of the learner's rows and the frame."""
        R, Q, T = (jnp.sum(x * shares.variances, -1) for x in (*self[:2], self.frame(shares)))
        return jnp.block([[Q, R], [R.T, T]])

    def shifted(self, along: Float[Array, "rows frame"], shares: Shares) -> "Bands":
        """The overlaps after these multiples of the frame are added to the rows."""
        R = self.R + combine_rows(along, self.frame(shares))
        half = combine_rows(along, transpose(self.R + R)) / 2
        return Bands(R, self.Q + half + transpose(half), self.T)


class Tracked(NamedTuple):
    """The state within solvers and engines. `tracking.py` converts a user's `State` to and from it.

    Its rows are the students and any vectors of the optimiser. Its columns are the world's
    orthonormal frame, whose combinations are the teachers.
    """

    bands: Bands
    extras: dict[str, Array]

    @classmethod
    def of(cls, R: Array, Q: Array, extras: dict[str, Array]) -> "Tracked":
        """The state with these overlaps in a single band."""
        return cls(Bands(R[..., None], Q[..., None]), extras)

    @property
    def R(self) -> Float[Array, "*batch rows frame"]:
        return total(self.bands.R)

    @property
    def Q(self) -> Float[Array, "*batch rows rows"]:
        return total(self.bands.Q)

    def merged(self) -> "Tracked":
        """The state with its bands summed into one."""
        return self if self.bands.R.shape[-1] == 1 else Tracked.of(self.R, self.Q, self.extras)


def total(X: Float[Array, "*shape bands"]) -> Float[Array, "*shape"]:
    """The sum over the bands."""
    return X.squeeze(-1) if X.shape[-1] == 1 else X.sum(axis=-1)


def flat(X: Float[Array, "rows columns bands"]) -> Float[Array, "rows columns*bands"]:
    """All bands side by side. A move acts on rows, and so treats them as further columns."""
    return X.reshape(len(X), -1)


def combine_rows(A: Array, X: Float[Array, "m k bands"]) -> Float[Array, "n k bands"]:
    """A X in each band."""
    if X.shape[-1] == 1:  # it may have many rows, for which a spelt-out sum compiles slowly
        return product(A, flat(X))[..., None]
    return inner(A[..., None], transpose(X))


def split_into_bands(R: Array, Q: Array, shares: Shares, known: Bands | None = None) -> Bands:
    """Splits the total overlaps R and Q of rows V = R E + X into bands. E is the frame.

    X is perpendicular to E, and lies as in the `known` bands. Any rest of it points in a random
    direction.
    """
    if len(shares.teacher) == 1:
        return Bands(R[..., None], Q[..., None])
    none = (jnp.zeros((*x.shape, len(shares.teacher))) for x in (R, Q))
    X = Bands(*none) if known is None else outside(known, shares)
    beyond = Q - gram(R) - jnp.sum(X.Q, -1)
    return X._replace(Q=X.Q + beyond[..., None] * shares.fractions).shifted(R, shares)


def with_mean_frame(bands: Bands, shares: Shares) -> Bands:
    """Converts a run's bands for N → ∞: the frame gets its mean shares, and all totals stay."""
    if bands.T is None:
        return bands
    return outside(bands, shares)._replace(T=None).shifted(jnp.sum(bands.R, -1), shares)


def outside(bands: Bands, shares: Shares) -> Bands:
    """The overlaps of the rows' components perpendicular to the frame."""
    return bands.shifted(-jnp.sum(bands.R, -1), shares)


def of_teachers(C: Float[Array, "n n"], A: Float[Array, "M frame"]) -> Array:
    """Converts the Gram matrix of (rows, frame E) to that of (rows, teachers A E)."""
    K = len(C) - A.shape[1]
    R, T = inner(C[:K, K:], A), inner(A, inner(A, C[K:, K:]))
    return jnp.block([[C[:K, :K], R], [R.T, T]])
