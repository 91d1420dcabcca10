"""Follows the flow through time, landing on the model's jumps and switches."""

from typing import Any, cast

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.details import details_of
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.state import RUNAWAY, StateAt
from .._jax.derivatives import without_derivative
from .._jax.trees import select
from .._user_code.dependence import suspects
from .asymmetry import below_floor
from .chart import Chart, Point
from .solvers import Solver
from .stretch import Path, Problem, Rider, solve_stretch

# Every stretch between two jumps has equally many slots for records: `_SPARE_SLOTS` times the mean
# number of records, and at least `_LEAST_SLOTS`. A stretch that would overflow is cut in two.
_SPARE_SLOTS, _LEAST_SLOTS = 4, 16


def follow(
    model: AbstractModel,
    start: StateAt,
    ts: Float[Array, " T"],
    solver: Solver,
    event: diffrax.Event | None = None,
    rider: Rider = Rider(),  # noqa: B008
    chart: Chart | None = None,
) -> Path:
    """Integrates the flow until ts[-1] or the event. The default event is that the state diverges.

    The event's function receives y = (point, the rider's value).
    """
    chart = chart or Chart.of(model, start)
    t0 = jnp.asarray(start.alpha)
    x0 = chart.start(model, start.state, t0)
    limit = RUNAWAY * jnp.maximum(chart.extent(jax.lax.stop_gradient(x0)), 1)
    # The solve does not depend on its last time, whose derivative is that of any other record.
    t1 = jax.lax.stop_gradient(ts[-1])
    timeline = model.timeline
    first = start.first_R
    if first is None and timeline:
        first = start.R
    first = first if details_of(model)._may_meet_saddles() else None

    def stops(t: Any, y: Any, args: Any, **_: Any) -> Array:
        runs_away = chart.extent(y[0]) > limit
        if first is None or solver.has_floor:
            return runs_away
        # The floor is left out only where the teachers are the frame, so any time will do.
        return runs_away | jnp.any(below_floor(model.at(t1), chart, y[0], first) != 0)

    event = event or diffrax.Event(stops)
    suspected = suspects(model, chart.state(x0))
    longest = timeline.longest_step(t1 - t0)
    problem = Problem(model, chart, solver, event, rider, longest, suspected, first)
    if len((breaks := timeline.breaks(t0, start.made))[0]):
        path = _across_breaks(problem, x0, t0, t1, ts, *breaks)
    else:
        path = solve_stretch(problem, (x0, rider.first), t0, t1, ts)

    # The solver gets the curve right across a jump that the model does not declare. But a
    # derivative leaves out that the jump moves, and so must be NaN in whatever moves it. The ends
    # of a stretch move it too, in the solver's own time, and the start moves a jump in the state.
    for suspect, jumped, more in zip(suspected, path.jumped, (0, jnp.sum(x0)), strict=True):
        if suspect:
            movers = suspect.movers + t0 + jnp.sum(breaks[0]) + more
            zero = without_derivative(jumped | suspect.is_hidden, movers)
            points, riders = jax.tree.map(lambda x, zero=zero: x + zero, path[:2])
            path = path._replace(points=points, riders=riders)
    return path


def _across_breaks(
    problem: Problem, x0: Point, t0: Array, t1: Array, ts: Array, times: Array, overlaps: Array
) -> Path:
    """Solves one stretch after another, at a cost that is linear in the breaks and the records."""
    chart, rider, T = problem.chart, problem.rider, len(ts)
    slots = min(T, max(_LEAST_SLOTS, -(-_SPARE_SLOTS * T // (len(times) + 1))))
    cuts = np.arange(slots, T, slots)

    # Each stretch's first record, its beginning, and the overlap of the switch there.
    firsts = jnp.concatenate([np.zeros(1, int), jnp.searchsorted(ts, times), cuts])
    inside = jnp.where(times <= t0, t0, jnp.where(times > t1, t1, times))
    begins = jnp.concatenate([t0[None], inside, jax.lax.stop_gradient(ts[cuts])])
    overlaps = jnp.concatenate(
        [np.ones(1), jnp.where(times <= t1, overlaps, 1), np.ones(len(cuts))]
    )
    order = jnp.argsort(firsts, stable=True)
    firsts, begins, overlaps = firsts[order], begins[order], overlaps[order]
    are_breaks = order <= len(times)

    def stretch(carry: tuple[Any, Path], each: Any) -> tuple[tuple[Any, Path], Any]:
        ((x, value), before), (first, a, b, overlap, is_break) = carry, each
        move = Move.random_turn(1 - overlap)
        y0 = jnp.where(chart.is_R, x + move.own * x, x), rider.switched(x, value, move)
        b = jnp.where(before.solved, b, a)
        records = ts[jnp.minimum(first + np.arange(slots), T - 1)]
        path = solve_stretch(
            problem, y0, a, b, jnp.append(jnp.where(records > b, b, records), b), is_break
        )
        path = path._replace(jumped=path.jumped | before.jumped)
        y1 = select(path.solved, jax.tree.map(lambda x: x[-1], path[:2]), (x, value))
        outcome = select(before.solved, path._replace(points=None, riders=None), before)
        return (y1, outcome), path[:2]

    no, nothing = jnp.array(False), cast(Array, None)
    going = Path(nothing, None, t0, x0, no, ~no, jnp.zeros(2, bool), no)
    each = firsts, begins, jnp.append(begins[1:], t1), overlaps, are_breaks
    (_, outcome), found = jax.lax.scan(stretch, ((x0, rider.first), going), each)
    owner = jnp.searchsorted(firsts, np.arange(T), side="right") - 1
    points, riders = jax.tree.map(lambda x: x[owner, np.arange(T) - firsts[owner]], found)
    return outcome._replace(points=points, riders=riders)
