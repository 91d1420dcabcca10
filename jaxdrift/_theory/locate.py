"""Finds fixed points. Nothing here is differentiated: `implicit` adds the derivatives."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
from jax.custom_batching import sequential_vmap
from jaxtyping import Array, Bool, Float, Int

from .._base.host import is_accelerated
from .._core.bands import Tracked
from .._core.configured import is_valid
from .._core.model import AbstractModel
from .._core.state import State, realisable
from .._core.tracking import can_start
from .._jax.products import diagonal
from .._jax.program import HostProgram
from .._results.status import Status, first_of
from .asymmetry import push_students
from .chart import Chart, Point
from .polish import SINGULAR, Root, equation, polish, separations
from .relax import is_perfect, relax

_KICKS = 6  # the most perturbations that are tried to leave an unstable fixed point
# Their size, relative to the students' length. It is far above the tolerance of `relax`.
_KICK = 1e-3
# Students whose `separations` are below `_COINCIDE` are parted by as much as in the default start.
_COINCIDE, _NUDGE = 1e-12, 1e-5
_IRREGULAR = 0.4  # the share of a kick that has no pattern, and so breaks every symmetry
_LEAST_KICKED = 1e-20  # students of no length are kicked as if they had this squared length
# A leading eigenvalue repels if it is above this share of η. A zero one may come out a little above
# zero, so a point to which the flow has come back after a kick is given more room.
_REPELS, _REPELS_AFTER_KICK = 1e-13, 1e-7
# The flow has done all that it will after this many times its busy time, and then as many e-folds
# as an asymmetry needs to grow from a rounding error.
_BUSY_TIMES, _E_FOLDS = 3, 50
_AT_REST = 1e3  # times the estimate of its rounding errors, below which the flow has vanished
# The search from a guess only has to come within the reach of `polish`.
_NEAR_ENOUGH, _MOST_SEARCH_STEPS = 1e-11, 300


class Located(NamedTuple):
    root: Root
    jacobian: Float[Array, "n n"]
    code: Int[Array, ""]
    # A time by which the flow from the start, without any kick, has done all that it ever will.
    horizon: Float[Array, ""] | float = math.inf
    # Whether the point lies on a kink of the flow, where the Jacobian means little.
    kinked: Bool[Array, ""] | bool = False


@HostProgram
def find_stable_point(chart: Chart, model: AbstractModel, start: State | Tracked) -> Located:
    """The stable fixed point that the flow reaches within the chart."""
    solve = functools.partial(_find_stable_point, chart)
    # A CPU gains nothing from lockstep, in which all of a batch would wait for its slowest member.
    return (solve if is_accelerated() else sequential_vmap(solve))(model, start)


class _Search(NamedTuple):
    located: Located
    kicks: Int[Array, ""]
    goes_on: Bool[Array, ""]


def _find_stable_point(chart: Chart, model: AbstractModel, start: State | Tracked) -> Located:
    def attempt(search: _Search) -> _Search:
        root, horizon, kicks = search.located.root, search.located.horizon, search.kicks
        # Coinciding students, or one of no length, are a kink of some flows: never start on one.
        lengths = diagonal(chart.state(root.x).Q)[chart.layout.learning]
        gaps = separations(chart, root.x) + jnp.diag(lengths / chart.size(root.x))
        size = jnp.where(kicks > 0, _KICK, jnp.where(jnp.min(gaps) < _COINCIDE, _NUDGE, 0))
        x, busy_until, kinked, code = relax(
            model, chart, root.x + kick(model, chart, root.x, size, kicks)
        )
        root, slope, J = polish(model, chart, x)
        perfect = is_perfect(model, chart, root.x, slope)
        solved = perfect | _vanishes(model, chart, root.x, slope)

        leading = leading_eigenvalue(J)
        # On a kink the eigenvalues mean little, and coming back after a kick settles it.
        doubt = jnp.where(kicks == 0, _REPELS, jnp.where(perfect, jnp.inf, _REPELS_AFTER_KICK))
        repels = leading.real > doubt * model.eta
        again = (code == Status.ok) & repels & (kicks < _KICKS)
        code = first_of(
            (code != Status.ok, code),
            (~solved | ~realisable(chart.state(root.x)), Status.not_converged),
            (repels & (abs(leading.imag) > leading.real), Status.oscillates),
            (repels, Status.not_converged),
        )
        horizon = jnp.where(
            kicks == 0, _BUSY_TIMES * busy_until + _E_FOLDS / abs(leading.real), horizon
        )
        return _Search(Located(root, J, code, horizon, kinked), kicks + 1, again)

    valid = is_valid(model) & can_start(model, start)
    root = Root(chart.start(model, start), jnp.eye(chart.layout.K))
    unsolved = Located(root, jnp.outer(root.x, root.x), first_of(otherwise=Status.invalid_input))
    first = _Search(unsolved, kicks=jnp.zeros((), int), goes_on=valid)
    return jax.lax.while_loop(lambda search: search.goes_on, attempt, first).located


@HostProgram
def polish_stable_point(chart: Chart, model: AbstractModel, near: State) -> Located:
    """The stable fixed point that lies within the reach of Newton's method, if there is one.

    It compiles the flow once, where `find_stable_point` needs it three times.
    """
    root, slope, J = polish(model, chart, chart.start(model, near))
    solved = _vanishes(model, chart, root.x, slope) & realisable(chart.state(root.x))
    repels = leading_eigenvalue(J).real > _REPELS * model.eta
    return Located(root, J, first_of((~solved | repels, Status.not_converged)))


@HostProgram
def find_nearest_point(chart: Chart, model: AbstractModel, guess: State) -> Located:
    """The fixed point to which Newton's steps lead from the guess, within a trust region."""
    near = Root(chart.start(model, guess), jnp.eye(chart.layout.K))
    solution = optimistix.least_squares(
        lambda y, _: equation(model, chart, near, y),
        optimistix.Dogleg(rtol=0, atol=_NEAR_ENOUGH, linear_solver=lineax.SVD(rcond=SINGULAR)),
        jnp.zeros_like(near.x),
        max_steps=_MOST_SEARCH_STEPS,
        throw=False,
    )
    root, slope, J = polish(model, chart, near.x + chart.scale(model, near.x) * solution.value)
    solved = _vanishes(model, chart, root.x, slope)
    code = first_of(
        (~is_valid(model) | ~can_start(model, guess), Status.invalid_input),
        (~solved | ~realisable(chart.state(root.x)), Status.not_converged),
    )
    return Located(root, J, code)


def leading_eigenvalue(J: Float[Array, "n n"]) -> Array:
    eigenvalues = jnp.linalg.eigvals(jnp.nan_to_num(J))
    return eigenvalues[jnp.argmax(eigenvalues.real)]


def _vanishes(model: AbstractModel, chart: Chart, x: Point, slope: Point) -> Bool[Array, ""]:
    return jnp.all(abs(slope) <= _AT_REST * chart.noise(model, x))


def kick(model: AbstractModel, chart: Chart, x: Point, size: Array, count: Array) -> Point:
    """The change of x under a small asymmetric push on the weights, like the noise at finite N.

    The push favours teacher i for student i. Unlike a step along an eigenvector, it leads to a
    state that vectors can have.
    """
    K, M = chart.layout.K, chart.layout.frame
    length = jnp.sqrt(jnp.maximum(chart.size(x), _LEAST_KICKED))
    irregular = jnp.sin((1 + count) * np.arange(1, K * (M + 1) + 1) ** 2).reshape(K, M + 1)
    push = size * length * (jnp.eye(K, M) + _IRREGULAR * irregular[:, :M])
    return push_students(
        model, chart, x, push, size * length**2 * (1 + _IRREGULAR * irregular[:, M])
    )
