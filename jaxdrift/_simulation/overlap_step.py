"""One exact finite-N step on the order parameters alone.

Inputs and drift look the same in every orientation, so (R, Q) is a Markov chain. It is held as R
and S = Q − RRᵀ, the Gram matrix of the students' parts outside the teachers' span. Every update
adds an increment, so that small rates survive rounding. docs/simulation.md has the derivation.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .._models.drift import Rotation
from .._models.state import State
from .._models.step import Example
from .._products import Matrix, inner, outer, times, transposed
from .._results.axes import renumbered
from .engine import Clusters, gained
from .small_matrices import cholesky, symmetric, whiten


class Overlaps(NamedTuple):
    R: Float[Array, "runs K M"]
    S: Float[Array, "runs K K"]
    extras: dict[str, Float[Array, "runs K"]]

    def renumber(self, order: Array) -> "Overlaps":
        # S goes with the students as Q does.
        new = renumbered(State(self.R, self.S, **self.extras), order)
        return Overlaps(new.R, new.Q, new.extras)


def frame_normals(K: int, M: int) -> int:
    return K * M + M * (M + 1) // 2


def frame_dofs(K: int, M: int, dimensions: int) -> list[int]:
    return [dimensions - K - j for j in range(M)]


def random_frame(z: Array, K: int, M: int, chi: Any) -> Matrix:
    """`frame` from normals alone. `chi` begins with the `frame_dofs`."""
    return frame(z, K, M, chi(z[np.array(_diagonal(K, M))]))


def _diagonal(K: int, M: int) -> list[int]:
    """The places among a frame's normals that give the diagonal of Bartlett's factor."""
    return [K * M + j * (j + 3) // 2 for j in range(M)]


def frame(z: Array, K: int, M: int, diagonal: Array) -> Matrix:
    """The first K coordinates of M random orthonormal vectors, as an (M, K) matrix.

    The other coordinates enter only by their Gram matrix, which Bartlett's factor A samples.
    """
    Z, rest = z[: K * M].reshape(M, K, *z.shape[1:]), z[K * M :]
    rows = []
    for j in range(M):
        row = rest[j * (j + 1) // 2 :]
        rows.append(jnp.concatenate([row[:j], diagonal[j : j + 1], jnp.zeros_like(z[: M - j - 1])]))
    A = jnp.stack(rows)
    return whiten(Z, inner(Z, Z) + inner(A, A))


class _Draw(NamedTuple):
    """What one example needs that does not depend on the state. Any last axis is the runs."""

    H: Matrix  # the directions in which the teachers move, along the students' own
    z_b: Array  # the input along the teachers,
    z_e: Array  # along the students' own directions,
    outside: Array  # and its squared length outside the teachers' span
    noise: Array
    u: Array  # picks the label


class Numbers(NamedTuple):
    """Which of an example's random numbers serves what. The normals come in pairs (x, y)."""

    K: int
    M: int
    noises: int
    labelled: bool

    @classmethod
    def of(cls, model: AbstractModel) -> "Numbers":
        return cls(*model.shape, model.noises, len(model.mixture().priors) > 1)

    @property
    def pairs(self) -> int:
        return (frame_normals(self.K, self.M) + self.K + self.M + 1 + self.noises + 1) // 2

    @property
    def words(self) -> int:
        """The counters that it uses. The last one picks the label, if there is any."""
        return self.pairs + self.labelled

    def lengths(self, x: Array, y: Array) -> Array:
        """The normals that become χ variates."""
        K, M, pairs = self.K, self.M, self.pairs
        places = [*_diagonal(K, M), frame_normals(K, M) + K + M]
        return jnp.stack([(x, y)[i // pairs][i % pairs] for i in places])

    def draw(self, x: Array, y: Array, chi: Array, u: Array) -> _Draw:
        K, M, z = self.K, self.M, jnp.concatenate([x, y])
        used = frame_normals(K, M)
        z_b, z_e, rest = z[used : used + M], z[used + M : used + M + K], z[used + M + K :]
        outside = jnp.sum(z_e**2, axis=0) + chi[M] ** 2
        return _Draw(frame(z[:used], K, M, chi), z_b, z_e, outside, rest[1 : 1 + self.noises], u)


def turned(R: Matrix, S: Matrix, H: Matrix, rotation: Rotation) -> tuple[Matrix, Matrix]:
    loss, s = rotation
    # The students' overlaps with the directions in which the teachers move.
    P = jax.lax.optimization_barrier(inner(cholesky(S)[0], H))
    cross = inner(P, R)
    S += s**2 * (inner(R, R) - inner(P, P)) - s * (1 - loss) * (cross + transposed(cross))
    return R + (s * P - loss * R), S


class Constants(NamedTuple):
    """What all runs share at one example."""

    model: AbstractModel
    rotation: Rotation
    alpha: Array
    clusters: Clusters
    unit: Array  # the step in α, 1/N


def learnt(constants: Constants, state: Overlaps, draw: _Draw) -> Overlaps:
    """One example. Any last axis is the runs."""
    model, rotation, alpha, clusters, unit = constants
    H, z_b, z_e, outside, noise, u = draw
    R, S = turned(state.R, state.S, H, rotation)

    def learn(R: Array, Q: Array, extras: Any, z_b: Array, p: Array, noise: Array, u: Array) -> Any:
        label, mean, deviation = clusters.pick(u)
        b, p = mean + deviation * z_b, deviation * p
        example = Example(times(R, b) + p, b, label, noise)
        a, c, changes = model.learn(example, State(R, Q, **extras), alpha)
        gain, decay = model.eta * unit * a, (model.gamma + model.eta * c) * unit
        return b, p, deviation**2, gain, decay, gained(extras, changes, unit)

    learn_all = learn if u.ndim == 0 else jax.vmap(learn, -1, -1)
    field = times(cholesky(S)[0], z_e)
    b, p, variance, gain, decay, extras = jax.lax.optimization_barrier(
        learn_all(R, S + inner(R, R), state.extras, z_b, field, noise, u)
    )
    cross = outer((1 - decay) * p, gain)
    shrink = outer(decay, decay) - (decay[:, None] + decay[None])
    S += shrink * S + (cross + transposed(cross)) + variance * outside * outer(gain, gain)
    R += outer(gain, b) - decay[:, None] * R
    return Overlaps(R, symmetric(S), extras)
