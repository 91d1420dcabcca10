"""The step of any world on the order parameters alone.

A step uses only inner products, combinations and fresh Gaussian vectors. So the frame and the
students can be replaced by any vectors with the same Gram matrix: the frame lies along the first
axes, and the students have R and the Cholesky factor of S. A fresh vector has normal coordinates
along those axes, and a row of Bartlett's factor for all the others.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.model import AbstractModel
from .._core.world import diffusing_rows, layout_of
from .._jax.products import Matrix, overlaps
from .._jax.runs_last import map_over_runs
from .._results.carries import Overlaps
from . import vectors
from .engine import Constants
from .small_matrices import cholesky, symmetric, whiten
from .vectors import Space, Vectors

_SPACE = Space(overlaps, jax.lax.optimization_barrier)


class _Draw(NamedTuple):
    """The random numbers of one example."""

    U: Matrix  # the directions in which the frame moves, without their zeros along the frame
    z: Array
    noise: Array
    u: Array


class ShortVectors(NamedTuple):
    """The overlaps engine's general `Kernel` for white inputs."""

    K: int  # the learner's rows
    frame: int
    diffusing: int
    noises: int

    matrices = 24  # of the size of the whole Gram matrix, that a step works with

    @classmethod
    def of(cls, model: AbstractModel) -> "ShortVectors":
        layout = layout_of(model)
        return cls(layout.rows, layout.frame, diffusing_rows(model), model.noises)

    def dofs(self, N: int) -> list[int]:
        """The χ variates' degrees of freedom, enough for a switch, which moves the whole frame."""
        outside = N - self.frame - self.K
        return [max(outside - j, 0) for j in range(max(self.frame, self.diffusing + 1))]

    @property
    def pairs(self) -> int:
        return (self._ends[-1] + self.noises + 1) // 2

    @property
    def words(self) -> int:
        """The number of counters for one example. The last picks the task and the label."""
        return self.pairs + 1

    @property
    def _ends(self) -> list[int]:
        """Where each fresh vector's normals end. The input is the last vector, and the last normal
        of each becomes its χ variate.
        """
        counts = [self.K + j + 1 for j in range(self.diffusing + 1)]
        counts[-1] += self.frame
        return np.cumsum(counts).tolist()

    def lengths(self, z: Array) -> Array:
        """The normals that become χ variates."""
        return jnp.stack([z[end - 1] for end in self._ends])

    def draw(self, z: Array, chi: Array, u: Array) -> _Draw:
        ends, m = self._ends, self.diffusing
        rows = [
            jnp.concatenate([z[begin : end - 1], chi[j : j + 1]])
            for j, (begin, end) in enumerate(zip([0, *ends], ends, strict=False))
        ]
        U = jnp.zeros((0, self.K, *u.shape), z.dtype)
        if m:
            zeros = jnp.zeros((m, *u.shape), z.dtype)
            Z = jnp.stack([jnp.concatenate([rows[j], zeros[j + 1 :]]) for j in range(m)])
            U = whiten(Z, jnp.sum(Z[:, None] * Z, axis=2))
        return _Draw(U, rows[-1], z[ends[-1] : ends[-1] + self.noises], u)

    def learn(self, constants: Constants, state: Overlaps, draw: _Draw) -> Overlaps:
        step = map_over_runs(self._step, shared=1) if draw.u.ndim else self._step
        return step(constants, state, _SPACE.store(cholesky(state.S)), draw)

    def _step(self, constants: Constants, state: Overlaps, L: Matrix, draw: _Draw) -> Overlaps:
        """One run's step, given the Cholesky factor L of its S."""
        (R, S, extras), length, store = state, len(draw.z), _SPACE.store

        def place(X: Array, first: int) -> Array:
            zeros = np.zeros((len(X), length), R.dtype)
            return jnp.hstack([zeros[:, :first], X, zeros[:, first + X.shape[1] :]])

        E: Any = np.eye(self.frame, length, dtype=R.dtype)
        W = place(jnp.hstack([R, L]), 0)
        U = place(draw.U, self.frame) if self.diffusing else None
        # Unless dE and dW are stored, XLA works them out anew for each term of the sums below.
        dE = store(vectors.drift(_SPACE, constants, Vectors(W, E, extras), U))
        stimulus = vectors.present(_SPACE, constants, E + dE, draw.z, draw.u, draw.noise)
        dW, extras, _ = vectors.learn(_SPACE, constants, Vectors(W, E + dE, extras), stimulus)
        dW = store(dW)

        # The changes of R = W Eᵀ, and of S = W Wᵀ − R Rᵀ. dW Eᵀ is just the first columns of dW.
        dR = store(dW[:, : self.frame] + _SPACE.overlaps(W + dW, dE))
        half = _SPACE.overlaps(W + dW / 2, dW) - _SPACE.overlaps(R + dR / 2, dR)
        return Overlaps(R + dR, symmetric(S + (half + half.T)), extras)
