"""Finds the time from which a curve depends too much on the solver's errors to be trusted.

The solver bounds the error of each step, but chaos amplifies those errors without limit, and on a
cycle they add up. Both need a path that winds. Such a path is solved again at a looser tolerance,
which takes about two thirds of the time, and the difference shows the error of that second solve.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import Start
from .._results.status import Status
from .chart import Chart
from .path import follow
from .solvers import Solver

# The path is also looked at at these shares of its time, which keep step with no period, and of
# which some are early enough for a chaos that dies out.
_WATCHED = np.sort(np.append(np.sqrt(np.arange(1, 17) / 17.3), np.geomspace(2e-3, 0.23, 16)))
# A path winds if a coordinate turns round more often than this. A move counts if it is above this
# share of the coordinate's unit, far above the solver's jitter at rest.
_FEW_TURNS, _MOVED = 5, 1e-7
# The second solve's tolerances, and so its errors, are this many times the first's. It may differ
# by this many times the promised accuracy, which leaves a margin for chance in that ratio.
_LOOSER, _ALLOWED = 10, 2
_ABSOLUTE = 1e-4  # the absolute part of the promised accuracy, as a share of the relative one
# Overlaps may differ by this many times more than the error. Beyond that, later times that happen
# to agree are not trusted either.
_FOR_OVERLAPS = 100


class Checked(NamedTuple):
    points: Float[Array, "T n"]
    is_accurate: Bool[Array, " T"]
    code: Int[Array, ""]  # of the solve itself


def follow_and_check(
    model: AbstractModel, start: Start, alphas: Array, solver: Solver, accuracy: float
) -> Checked:
    """The points at `alphas`, and whether the error at each has that relative accuracy."""
    chart, fixed = Chart.of(model, start), jax.lax.stop_gradient(model)
    begin, end = jax.lax.stop_gradient((start.alpha, alphas[-1]))
    times = jnp.append(alphas, begin + (end - begin) * _WATCHED)
    ranking = jnp.argsort(times, stable=True)
    times, asked = times[ranking], jnp.argsort(ranking)[: len(alphas)]

    def solve(factor: Array, is_needed: Array) -> tuple[Array, Array]:
        loose = dataclasses.replace(solver, rtol=factor * solver.rtol, atol=factor * solver.atol)
        # In a batch every member comes here. One that has no need of it takes no steps.
        path = follow(model, start, jnp.where(is_needed, times, start.alpha), loose)
        return path.points, path.code

    # Both solves are one loop, so that the solver is compiled once.
    def attempt(is_needed: Array, factor: Array) -> tuple[Array, tuple[Array, Array, Array]]:
        nothing = jnp.zeros((len(times), chart.dimension)), jnp.zeros((), jnp.int32)
        points, code = jax.lax.cond(is_needed, solve, lambda *_: nothing, factor, is_needed)
        winds = _winds(chart, fixed.at(end), jax.lax.stop_gradient(points)) & (code == Status.ok)
        return winds, (points, code, is_needed)

    _, (points, codes, were_made) = jax.lax.scan(
        attempt, jnp.array(True), jnp.array([1.0, _LOOSER])
    )

    def compare(first: Array, second: Array, alpha: Array) -> Bool[Array, ""]:
        one, other = (measure(fixed, chart.state(x), alpha)["error"] for x in (first, second))
        allowed = _ALLOWED * accuracy
        apart = jnp.max(abs(first - second) / chart.scale(fixed.at(alpha), first))
        return (abs(one - other) <= allowed * (one + _ABSOLUTE)) & (
            apart <= _FOR_OVERLAPS * allowed
        )

    agree = jax.lax.cond(
        were_made[1],
        lambda *both: jax.vmap(compare)(*both),
        lambda *_: jnp.ones(len(times), bool),
        *jax.lax.stop_gradient((points[0], points[1], times)),
    )
    return Checked(points[0, asked], (jnp.cumsum(~agree) == 0)[asked], codes[0])


def _winds(chart: Chart, model: AbstractModel, points: Float[Array, "T n"]) -> Bool[Array, ""]:
    moves = jnp.diff(points, axis=0)
    sides = jnp.sign(moves) * (abs(moves) > _MOVED * chart.scale(model, points[-1]))
    return jnp.max(jnp.sum(sides[1:] * sides[:-1] < 0, axis=0)) > _FEW_TURNS
