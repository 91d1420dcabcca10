"""A stiff solver that Diffrax lacks: one Jacobian and no Newton iteration for each step."""

from typing import ClassVar

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

# RODAS of Hairer and Wanner, Solving Ordinary Differential Equations II, section VI.4:
# (I/(γh) − J) k_i = f(y + Σ A_ij k_j) + Σ C_ij k_j / h. A's last row gives the new y.
_GAMMA = 0.25
_A5 = [1.221224509226641, 6.019134481288629, 12.53708332932087, -0.6878860361058950]
_A = [
    [1.544],
    [0.9466785280815826, 0.2557011698983284],
    [3.314825187068521, 2.896124015972201, 0.9986419139977817],
    _A5,
    [*_A5, 1],
    [*_A5, 1, 1],
]
_C = [
    [],
    [-5.6688],
    [-2.430093356833875, -0.2063599157091915],
    [-0.1073529058151375, -9.594562251023355, -20.47028614809616],
    [7.496443313967647, -10.24680431464352, -33.99990352819905, 11.70890893206160],
    [
        8.083246795921522,
        -7.981132988064893,
        -31.52159432874371,
        16.31930543123136,
        -6.058818238834054,
    ],
]
_STAGES = tuple(np.array([row + [0.0] * (6 - len(row)) for row in table]) for table in (_A, _C))

Vector = Float[Array, " n"]
Matrix = Float[Array, "n n"]
Time = float | Array | np.ndarray

_SMALL = 12  # coordinates, up to which a call of LAPACK costs more than its work


def _invert(A: Matrix) -> Matrix:
    """Inverts a small matrix by pivoted Gauss–Jordan, so that a whole solve is one kernel."""
    n = len(A)
    if n > _SMALL:
        return jnp.linalg.inv(A)
    rows = np.arange(n)[:, None]

    def eliminate(j: Array, both: Array) -> Array:
        pivot = jnp.argmax(jnp.where(rows[:, 0] >= j, abs(both[:, j]), -1))
        row = both[pivot] / both[pivot, j]
        both = jnp.where(rows == pivot, both[j], both)
        return jnp.where(rows == j, row, both - both[:, j, None] * row)

    return jax.lax.fori_loop(0, n, eliminate, jnp.hstack([A, jnp.eye(n)]))[:, n:]


class Rodas4(diffrax.AbstractAdaptiveSolver):
    """L-stable and of order 4, for autonomous flows of a vector.

    The solver's state tells callers the slope at the end of the last step, and that step's
    resolvent (I − hJ/4)⁻¹.
    """

    term_structure: ClassVar = diffrax.ODETerm
    interpolation_cls: ClassVar = diffrax.LocalLinearInterpolation

    def order(self, terms: diffrax.AbstractTerm) -> int:
        return 4

    def func(self, terms: diffrax.AbstractTerm, t0: Time, y0: Vector, args: object) -> Vector:
        return terms.vf(t0, y0, args)

    def init(
        self, terms: diffrax.AbstractTerm, t0: Time, t1: Time, y0: Vector, args: object
    ) -> tuple[Vector, Matrix]:
        return jnp.zeros_like(y0), jnp.eye(len(y0))

    def step(
        self,
        terms: diffrax.AbstractTerm,
        t0: Time,
        t1: Time,
        y0: Vector,
        args: object,
        solver_state: tuple[Vector, Matrix] | None,
        made_jump: ArrayLike,
    ) -> tuple[Vector, Vector, dict[str, Vector], tuple[Vector, Matrix], diffrax.RESULTS]:
        h = t1 - t0
        J, slope = jax.jacfwd(lambda y: (terms.vf(t0, y, args),) * 2, has_aux=True)(y0)
        inverse = _invert(jnp.eye(len(y0)) / (_GAMMA * h) - J)

        # A loop, so that the flow is compiled once and not six times.
        def stage(
            carry: tuple[Array, ...], table: tuple[Array | np.ndarray, ...]
        ) -> tuple[tuple[Array, ...], None]:
            (ks, _, slope), (A, C, slot) = carry, table
            k = jnp.sum(inverse * (slope + jnp.sum(C[:, None] * ks, axis=0) / h), axis=1)
            ks = jnp.where(slot[:, None], k, ks)
            y = y0 + jnp.sum(A[:, None] * ks, axis=0)
            return (ks, y, terms.vf(t0, y, args)), None

        first = jnp.zeros((6, len(y0))), y0, slope
        (ks, y1, slope), _ = jax.lax.scan(stage, first, (*_STAGES, np.eye(6, dtype=bool)))
        return (
            y1,
            ks[-1],
            {"y0": y0, "y1": y1},
            (slope, inverse / (_GAMMA * h)),
            diffrax.RESULTS.successful,
        )
