"""Follows the flow through time, landing on the model's jumps and switches."""

from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.model import AbstractModel
from .._core.moves import random_turn
from .._core.state import RUNAWAY, StateAt
from .._derivatives import without_derivative
from .._trees import select
from .._user_code.dependence import suspects
from .chart import Chart, Point
from .stretch import Path, Problem, Rider, Solver, solve_stretch
from .undeclared import WATCHED, meets_a_jump

# Every stretch has the same number of slots for records: this many times their mean number,
# and no fewer than the least. One that would overflow is cut in two.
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
    """Integrates the flow until ts[-1] or the event, which by default is that it runs away.

    The event sees y = (point, rider).
    """
    chart = chart or Chart.of(model, start)
    t0 = jnp.asarray(start.alpha)
    x0 = chart.start(model, start.state, t0)
    limit = RUNAWAY * jnp.maximum(chart.extent(jax.lax.stop_gradient(x0)), 1)
    event = event or diffrax.Event(lambda t, y, args, **_: chart.extent(y[0]) > limit)
    # The solve does not depend on its last time, whose derivative is that of any other record.
    t1 = jax.lax.stop_gradient(ts[-1])
    timeline = model.timeline
    problem = Problem(model, chart, solver, event, rider, timeline.longest_step(t1 - t0))
    breaks = timeline.breaks(t0, start.made)

    def solve(ts: Array) -> Path:
        if not len(breaks[0]):
            return solve_stretch(problem, (x0, rider.first), t0, t1, ts)
        return _across_breaks(problem, x0, t0, t1, ts, *breaks)

    suspected = suspects(model, chart.state(x0))
    if not (suspected.in_time or suspected.in_state):
        return solve(ts)
    watched = jax.lax.stop_gradient(jnp.minimum(t0 + (t1 - t0) * WATCHED, t1))
    both = jnp.append(ts, watched)
    order = jnp.argsort(both)
    path, (asked, seen) = solve(both[order]), jnp.split(jnp.argsort(order), [len(ts)])
    jumped = meets_a_jump(
        jax.lax.stop_gradient(model),
        chart,
        suspected,
        watched,
        jax.lax.stop_gradient(path.points[seen]),
    )
    # The ends of a stretch move a jump within it too, in the solver's own time.
    movers = suspected.movers + t0 + jnp.sum(breaks[0])
    zero = without_derivative(jumped, movers + (jnp.sum(x0) if suspected.in_state else 0))
    points, riders = jax.tree.map(lambda x: x[asked] + zero, path[:2])
    return path._replace(points=points, riders=riders)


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

    def stretch(carry: tuple[Any, Path], each: Any) -> tuple[tuple[Any, Path], Any]:
        ((x, value), before), (first, a, b, overlap) = carry, each
        move = random_turn(1 - overlap)
        y0 = jnp.where(chart.is_R, x + move.own * x, x), rider.switched(x, value, move)
        b = jnp.where(before.solved, b, a)
        own = ts[jnp.minimum(first + np.arange(slots), T - 1)]
        path = solve_stretch(problem, y0, a, b, jnp.append(jnp.where(own > b, b, own), b))
        y1 = select(path.solved, jax.tree.map(lambda x: x[-1], path[:2]), (x, value))
        outcome = select(before.solved, path._replace(points=None, riders=None), before)
        return (y1, outcome), path[:2]

    going = Path(None, None, t0, x0, jnp.array(False), jnp.array(True))  # pyright: ignore[reportArgumentType]
    each = firsts, begins, jnp.append(begins[1:], t1), overlaps
    (_, outcome), found = jax.lax.scan(stretch, ((x0, rider.first), going), each)
    owner = jnp.searchsorted(firsts, np.arange(T), side="right") - 1
    points, riders = jax.tree.map(lambda x: x[owner, np.arange(T) - firsts[owner]], found)
    return outcome._replace(points=points, riders=riders)
