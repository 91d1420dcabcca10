"""Follows the flow through time, landing on the model's jumps and switches."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.state import RUNAWAY, Start
from .._jax.derivatives import without_derivative
from .._jax.modes import in_both_modes
from .._jax.trees import select
from .._user_code.dependence import suspects
from .._user_code.symmetry import may_meet_saddles
from .asymmetry import floor_directions
from .chart import Chart, Point
from .solvers import Solver
from .step_control import RiderValue, Unknowns
from .stretch import Outcome, Path, Problem, Rider, solve_stretch

# Every stretch between two jumps has equally many slots for records: `_SPARE_SLOTS` times the mean
# number of records, and at least `_LEAST_SLOTS`. A stretch that would overflow is cut in two.
_SPARE_SLOTS, _LEAST_SLOTS = 4, 16


def follow(
    model: AbstractModel,
    start: Start,
    ts: Float[Array, " T"],
    solver: Solver,
    crossing: Callable[[Point], Array] | None = None,
    rider: Rider = Rider(),  # noqa: B008
    chart: Chart | None = None,
) -> Path:
    """Integrates the flow until ts[-1]. It stops where the state diverges, or, if `crossing` is
    given, where that function of the point crosses zero.

    The records have derivatives in both modes and to any order: see `ode.py`.
    """
    chart = chart or Chart.of(model, start)
    return in_both_modes(_follow, model, start, ts, solver, crossing, rider, chart, probed=True)


def _follow(
    model: AbstractModel,
    start: Start,
    ts: Float[Array, " T"],
    solver: Solver,
    crossing: Callable[[Point], Array] | None,
    rider: Rider,
    chart: Chart,
) -> Path:
    t0 = jnp.asarray(start.alpha)
    x0 = chart.start(model, start.state, t0)
    limit = RUNAWAY * jnp.maximum(chart.extent(jax.lax.stop_gradient(x0)), 1)
    # The solve does not depend on its last time, whose derivative is that of any other record.
    t1 = jax.lax.stop_gradient(ts[-1])
    timeline = model.timeline
    # The asymmetry to keep: that of an earlier curve's start, or of this one if the model changes.
    first_R = start.first_R
    if first_R is None and timeline:
        first_R = start.R
    first_R = first_R if may_meet_saddles(model) else None

    def stops(x: Point) -> Array:
        runs_away = chart.extent(x) > limit
        if first_R is None or solver.has_floor:
            return runs_away
        # The floor is left out only where the teachers are the frame, so any time will do.
        return runs_away | jnp.any(floor_directions(model.at(t1), chart, x, first_R) != 0)

    problem = Problem(
        model=model,
        chart=chart,
        solver=solver,
        stop=crossing or stops,
        finds_crossing=crossing is not None,
        rider=rider,
        longest_step=timeline.longest_step(t1 - t0),
        suspects=suspects(model, chart.state(x0)),
        first_R=first_R if solver.has_floor else None,
    )
    breaks, overlaps = timeline.breaks(t0, start.made)
    if len(breaks):
        path = _solve_across_breaks(problem, x0, t0, t1, ts, breaks, overlaps)
    else:
        path = solve_stretch(problem, Unknowns(x0, rider.first), t0, t1, ts)
    return _mark_missing_derivatives(problem, path, x0, t0, breaks)


def _mark_missing_derivatives(
    problem: Problem, path: Path, x0: Point, t0: Array, breaks: Array
) -> Path:
    """The path, with NaN for the derivatives that the solver has not got right."""
    is_swamped = path.are_swamped | path.outcome.has_lost_probe
    marks = without_derivative(is_swamped, jnp.sum(path.points, axis=1))
    # The solver gets the curve right across a jump that the model does not declare. But a
    # derivative leaves out that the jump moves, and so must be NaN in whatever moves it. The ends
    # of a stretch move it too, in the solver's own time, and the start moves a jump in the state.
    each = zip(problem.suspects, path.outcome.jumped, (0, jnp.sum(x0)), strict=True)
    for suspect, jumped, of_start in each:
        if suspect:
            movers = suspect.movers + t0 + jnp.sum(breaks) + of_start
            marks += without_derivative(jumped | suspect.is_hidden, movers)
    points, riders = jax.tree.map(lambda x: (x.T + marks).T, (path.points, path.riders))
    return path._replace(points=points, riders=riders)


class _Stretch(NamedTuple):
    first_record: Int[Array, ""]
    begin: Float[Array, ""]
    end: Float[Array, ""]
    overlap: Float[Array, ""]  # of the switch at `begin`, or 1 if there is none
    is_break: Bool[Array, ""]  # false where a stretch was cut in two for lack of slots


def _solve_across_breaks(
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
    ranking = jnp.argsort(firsts, stable=True)
    firsts, begins, overlaps = firsts[ranking], begins[ranking], overlaps[ranking]
    are_breaks = ranking <= len(times)

    def solve_next(
        carry: tuple[Unknowns, Outcome], stretch: _Stretch
    ) -> tuple[tuple[Unknowns, Outcome], tuple[Array, RiderValue, Array]]:
        y, before = carry
        move = Move.random_turn(1 - stretch.overlap)
        switched = Unknowns(
            jnp.where(chart.is_R, y.point + move.own * y.point, y.point),
            rider.after_switch(y.point, y.rider, move),
        )
        # After a failure or a stop, the remaining stretches have no length.
        end = jnp.where(before.solved, stretch.end, stretch.begin)
        times = ts[jnp.minimum(stretch.first_record + np.arange(slots), T - 1)]
        times = jnp.append(jnp.where(times > end, end, times), end)
        path = solve_stretch(problem, switched, stretch.begin, end, times, stretch.is_break)
        outcome = path.outcome._replace(
            jumped=path.outcome.jumped | before.jumped,
            has_lost_probe=path.outcome.has_lost_probe | before.has_lost_probe,
        )
        at_end = jax.tree.map(lambda x: x[-1], Unknowns(path.points, path.riders))
        carry = select(outcome.solved, at_end, y), select(before.solved, outcome, before)
        return carry, (path.points, path.riders, path.are_swamped)

    no = jnp.array(False)
    going = Outcome(
        end=t0,
        last=x0,
        stopped=no,
        solved=~no,
        lost=no,
        jumped=jnp.zeros(2, bool),
        has_lost_probe=no,
    )
    stretches = _Stretch(firsts, begins, jnp.append(begins[1:], t1), overlaps, are_breaks)
    (_, outcome), found = jax.lax.scan(solve_next, (Unknowns(x0, rider.first), going), stretches)
    owner = jnp.searchsorted(firsts, np.arange(T), side="right") - 1
    place = np.arange(T) - firsts[owner]
    points, riders, are_swamped = jax.tree.map(lambda x: x[owner, place], found)
    return Path(points, riders, are_swamped, outcome)
