"""One exact finite-N step on the order parameters alone, tuned for the plain world: white inputs,
one task, and orthonormal teachers that drift at random.

Inputs and drift look the same in every orientation, so (R, Q) is a Markov chain. It is held as R
and S = Q − RRᵀ, the Gram matrix of the students' parts outside the teachers' span. Every update
adds an increment, so that small rates survive rounding.
docs/appendix/simulation.md has the derivation.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core.learning import Learning, follow_squares, is_descent, paced_eta, respond
from .._core.model import AbstractModel
from .._core.moves import apply_coefficients
from .._core.optimizer import optimizer_of, signal_of
from .._core.state import State
from .._core.step import Example, inputs_of
from .._core.world import layout_of
from .._jax.products import Matrix, diagonal, inner, outer, times, transpose
from .._jax.runs_last import map_over_runs
from .._results.carries import Overlaps
from .engine import Constants
from .random import Chi
from .small_matrices import cholesky, symmetric, whiten


def frame_normals(K: int, M: int) -> int:
    return K * M + M * (M + 1) // 2


def frame_dofs(K: int, M: int, dimensions: int) -> list[int]:
    return [dimensions - K - j for j in range(M)]


def random_frame(z: Array, K: int, M: int, chi: Chi) -> Matrix:
    """Calls `_frame_coordinates` with normals alone. `chi` must begin with the `frame_dofs`."""
    return _frame_coordinates(z, K, M, chi(z[np.array(_diagonal(K, M))]))


def _diagonal(K: int, M: int) -> list[int]:
    """The places among a frame's normals that give the diagonal of Bartlett's factor."""
    return [K * M + j * (j + 3) // 2 for j in range(M)]


def _frame_coordinates(z: Array, K: int, M: int, diagonal: Array) -> Matrix:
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
    """The random numbers of one example. Any last axis is the runs.

    The students' axes are an orthonormal basis of their parts outside the teachers' span.
    """

    H: Matrix  # the directions in which the teachers move, along the students' axes
    z_b: Array  # the input along the teachers,
    z_e: Array  # along the students' axes,
    outside: Array  # and its squared length outside the teachers' span
    noise: Array
    u: Array  # picks the label


class _Response(NamedTuple):
    """An input's fields, b on the teachers and p outside their span, and the learner's step."""

    b: Array
    p: Array
    variance: Array
    a: Array
    c: Array
    eta: Array  # with the optimiser's pace: one number, or a column with one for each student
    extras: dict[str, Array]  # after the step


class PlainKernel(NamedTuple):
    """The tuned step, as a `Kernel` of the overlaps engine."""

    K: int  # the learner's rows
    M: int
    noises: int
    labelled: bool

    matrices = 8  # of the size of the whole Gram matrix, that a step works with

    @classmethod
    def of(cls, model: AbstractModel) -> "PlainKernel":
        layout = layout_of(model)
        return cls(layout.rows, layout.M, model.noises, len(inputs_of(model).priors) > 1)

    def dofs(self, N: int) -> list[int]:
        """The χ variates' degrees of freedom: for the teachers' move, then an input's length."""
        return [*frame_dofs(self.K, self.M, N - self.M), N - self.K - self.M]

    @property
    def pairs(self) -> int:
        return (frame_normals(self.K, self.M) + self.K + self.M + 1 + self.noises + 1) // 2

    @property
    def words(self) -> int:
        """The number of counters for one example. The last picks the label, if there is one."""
        return self.pairs + self.labelled

    def lengths(self, z: Array) -> Array:
        """The normals that become χ variates."""
        K, M = self.K, self.M
        places = [*_diagonal(K, M), frame_normals(K, M) + K + M]
        return jnp.stack([z[i] for i in places])

    def draw(self, z: Array, chi: Array, u: Array) -> _Draw:
        K, M = self.K, self.M
        used = frame_normals(K, M)
        z_b, z_e, rest = z[used : used + M], z[used + M : used + M + K], z[used + M + K :]
        outside = jnp.sum(z_e**2, axis=0) + chi[M] ** 2
        return _Draw(
            _frame_coordinates(z[:used], K, M, chi), z_b, z_e, outside, rest[1 : 1 + self.noises], u
        )

    def learn(self, constants: Constants, state: Overlaps, draw: _Draw) -> Overlaps:
        model, world, clusters, alpha, unit, amount, sine = constants
        H, z_b, z_e, outside, noise, u = draw
        R, S = turn_teachers(state.R, state.S, H, amount, sine)

        def for_runs[Result](function: Callable[..., Result]) -> Callable[..., Result]:
            return function if u.ndim == 0 else map_over_runs(function)

        rows, (label, mean, deviation) = world.layout.learning, for_runs(clusters.pick)(u)
        b, p = mean + deviation * z_b, deviation * times(cholesky(S), z_e)
        h = times(R[rows], b) + p[rows]
        # The learner reads the fields many times, and XLA would work them out anew for each.
        b, h = jax.lax.optimization_barrier((b, h)) if u.ndim else (b, h)

        def respond_to(
            example: Example, R: Array, Q: Array, extras: dict[str, Array], length: Array
        ) -> tuple[Array, Array, Array, dict[str, Array]]:
            a, c, changes = respond(model, example, State(R, Q, **extras), alpha)
            new = constants.add_changes(extras, changes)
            if signal_of(model) == "squares":
                shrunk, along = (
                    diagonal(apply_coefficients(c, apply_coefficients(c, Q).T)),
                    example.h[:, None],
                )
                squares = a**2 * length - 2 * a * apply_coefficients(c, along)[:, 0] + shrunk
                extras = new = follow_squares(model, new, unit * squares[:, None], unit)
            return a, c, paced_eta(model, extras), new

        answer = for_runs(respond_to)(
            Example(h, b, label, noise),
            R[rows],
            (S + inner(R, R))[rows, rows],
            state.extras,
            jnp.sum(b**2, axis=0) + deviation**2 * outside,  # ξ·ξ
        )
        response = _Response(b, p, deviation**2, *answer)
        if is_descent(model) and response.c.ndim == response.a.ndim:
            return _shrink_and_shift(constants, R, S, response, outside)
        response = jax.lax.optimization_barrier(response)
        return for_runs(functools.partial(_move_rows, constants))(
            Overlaps(R, S, state.extras), response, outside
        )


def turn_teachers(
    R: Matrix, S: Matrix, H: Matrix, amount: Array, s: Array
) -> tuple[Matrix, Matrix]:
    """R and S after B ← (1 − amount) B + s U. H has U's coordinates along the students' axes."""
    # The students' overlaps with the directions in which the teachers move.
    P = jax.lax.optimization_barrier(inner(cholesky(S), H))
    cross = inner(P, R)
    S += s**2 * (inner(R, R) - inner(P, P)) - s * (1 - amount) * (cross + transpose(cross))
    return R + (s * P - amount * R), S


def _shrink_and_shift(
    constants: Constants, R: Matrix, S: Matrix, response: _Response, outside: Array
) -> Overlaps:
    """A fast case of `_move_rows`: each student just shrinks and gains a multiple of the input."""
    model, unit = constants.model, constants.unit
    eta = response.eta[:, 0] if response.eta.ndim > response.a.ndim else response.eta
    eta = model.eta if model.optimizer is None else eta  # which all runs share
    gain, decay = eta * unit * response.a, (model.gamma + eta * response.c) * unit
    b, p, variance, gain, decay, _, extras = jax.lax.optimization_barrier(
        response._replace(a=gain, c=decay, eta=None)
    )
    cross = outer((1 - decay) * p, gain)
    shrink = outer(decay, decay) - (decay[:, None] + decay[None])
    S += shrink * S + (cross + transpose(cross)) + variance * outside * outer(gain, gain)
    R += outer(gain, b) - decay[:, None] * R
    return Overlaps(R, symmetric(S), extras)


def _move_rows(
    constants: Constants, state: Overlaps, response: _Response, outside: Array
) -> Overlaps:
    """One run's overlaps after a general step. X is the rows' part outside the teachers' span."""
    (R, S, _), (b, p, variance, a, c, eta, new_extras) = state, response
    move = Learning(constants.model, c, constants.unit, eta)
    dR = move.change(R, outer(a, b))
    # S = X Xᵀ gains dX (X + dX/2)ᵀ and its transpose. That follows from the overlaps of dX with X
    # and with the input, since dX is a combination of those.
    with_X, with_input = jax.lax.optimization_barrier(
        (move.change(S, outer(a, p)), move.change(p[:, None], a[:, None] * variance * outside))
    )
    half = with_X + move.change(with_X.T, outer(a, with_input[:, 0])) / 2
    dS = half + half.T
    if optimizer_of(constants.model).keeps_lengths:
        squared = diagonal(S) + jnp.sum(R**2, axis=1)
        grows = move.stretch(squared, diagonal(dS) + jnp.sum(dR * (2 * R + dR), axis=1))
        dR += grows[:, None] * (R + dR)
        dS += (grows[:, None] + grows + outer(grows, grows)) * (S + dS)
    return Overlaps(R + dR, symmetric(S + dS), new_extras)
