"""The verb that finds the best schedules for some of a model's fields."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._base.checks import POSITIVE, choice, integer, require
from .._core.configured import expose_fields
from .._core.fields import scalar_paths, with_reading
from .._core.functions import name_of
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import Start
from .._core.verbs import Prepared, verb
from .._jax.derivatives import stop_gradients
from .._jax.program import HostProgram
from .._results.curve import Curve
from .._results.optimum import History, Search
from .._results.schedule_optimum import ScheduleOptimum
from .._results.starts import StartLike, single_start
from .._results.status import Status, nan_unless
from .._theory.chart import Chart
from .._theory.curves import solve_curves
from .._theory.path import follow
from .._theory.size import check_size
from .._theory.solvers import STEPS_IN_A_SEARCH, Solver, default_solver
from .._theory.stretch import Rider
from .._user_code.admission import admit_for_theory
from .._user_code.reading import Reading
from .box import Bounds, Limits, check_over, make_box
from .descent import check_history_fits
from .objective import UserObjective
from .optimize import prepare_search
from .schedule_search import (
    FoundSchedules,
    ScheduleProblem,
    horizon_conditions,
    search_schedules,
    with_schedules,
)
from .sensitivity import least_value

_RECORDS = 500  # intervals of the curve that a user's objective gets
_MOST_KNOTS = 10_000  # each is a solve of its own, in every evaluation

_ADVICE = {
    Status.diverged: "the objective is NaN for every constant that was tried; set other bounds",
    Status.not_converged: (
        "the objective was still falling after max_steps steps, or the descent has stalled on a "
        "slope, as at a jump or the edge of divergence; raise max_steps, narrow the bounds or use "
        "fewer knots"
    ),
}


@verb
def optimize_schedule(
    model: AbstractModel,
    over: str | Sequence[str] = ("eta", "gamma"),
    *,
    horizon: ArrayLike,
    objective: str | Callable[[Curve], ArrayLike] = "mean",
    knots: int = 50,
    bounds: Bounds | None = None,
    start: StartLike = None,
    max_steps: int = 1000,
    throw: bool = True,
) -> Prepared[ScheduleOptimum]:
    """The piecewise-linear schedules for the fields `over` that are best up to α = `horizon`.

    The objective is the "mean" error, the "final" error, or a function of the `Curve` at 501 even
    times, which may also simulate `curve.model`. The knots are evenly spaced. Descents begin at the
    best constants and at several shapes that fall, and the best goes on to a local minimum. So the
    result is never worse than the best constants.

    >>> best = optimize_schedule(jd.LVQ(eta=1, delta=0.1), "eta", horizon=50, knots=10)
    >>> bool(best.value < best.constant_value)
    True
    """
    check_size("optimize_schedule", model, range(_RECORDS) if callable(objective) else ())
    over, end = check_over(over), POSITIVE.scalar("horizon", horizon)
    model = expose_fields(admit_for_theory(model, over), over)
    start = single_start(model, start)
    begin = start.alpha
    require(horizon_conditions(end, begin))
    horizon = jnp.asarray(end)
    knots, max_steps = integer("knots", knots, 2, _MOST_KNOTS), integer("max_steps", max_steps, 1)
    check_history_fits(max_steps, knots * len(over))
    first = model.at(begin)
    for path in over:
        choice("each of over", path, [p for p in scalar_paths(first) if first.is_schedulable(p)])
    box = make_box(first, over, bounds)
    times = jnp.linspace(start.alpha, horizon, knots)
    model = with_schedules(model, over, times, box.read(first)[:, None] * jnp.ones(knots))
    model.timeline.check(begin, horizon)
    if not callable(objective):
        choice("objective", objective, ["mean", "final"])

    def goal_of(model: AbstractModel) -> _Error | UserObjective:
        if not callable(objective):
            return _Error(objective == "mean", solver)
        of_curve = functools.partial(_of_curve, objective, solver, model._reading)
        return UserObjective(of_curve, model, start, horizon)

    solver = default_solver(model, start, horizon)

    def solve(goal: _Error | UserObjective, trial: AbstractModel) -> ScheduleOptimum:
        problem = ScheduleProblem(goal, trial, start, times, box.within(goal.limits))
        options = ("knots", knots), ("max_steps", max_steps)
        name = objective if isinstance(objective, str) else name_of(objective)
        search = Search(box.read(first), problem.box.low, problem.box.high, start, name, options)
        found = search_schedules(
            stop_gradients(problem),
            max_steps,
            meanwhile=lambda shapes: _describe.prepare(problem, shapes, search),
        )
        return _describe(problem, found, search).trimmed()

    run = prepare_search(solve, goal_of, model, start, start, horizon)
    return Prepared(lambda: run().raise_if_failed(throw, _ADVICE, first))


def _of_curve(
    objective: Callable[[Curve], ArrayLike],
    solver: Solver,
    reading: Reading | None,
    model: AbstractModel,
    start: Start,
    horizon: Array,
) -> ArrayLike:
    alphas = jnp.linspace(start.alpha, horizon, _RECORDS + 1)
    found = solve_curves(with_reading(model, reading), start, alphas, solver)
    return objective(Curve(model=model, alpha=alphas, start=start, options=(), **found))


class _Error(eqx.Module):
    mean: bool = eqx.field(static=True)
    solver: Solver
    limits: ClassVar[Limits] = ()

    def __call__(self, model: AbstractModel, start: Start, horizon: Array) -> Array:
        chart = Chart.of(model, start)
        # The solver integrates the error too, since no grid of times resolves every transient.
        rider = Rider(jnp.zeros(()), lambda now, x, _, t: measure(now, chart.state(x), t)["error"])
        solver = dataclasses.replace(self.solver, max_steps=STEPS_IN_A_SEARCH)
        path = follow(model, start, horizon[None], solver, rider=rider if self.mean else Rider())
        if self.mean:
            value = path.riders[0] / (horizon - start.alpha)
        else:
            value = measure(model, chart.state(path.points[0]), horizon)["error"]
        return nan_unless(path.code == Status.ok, value, model)


@HostProgram
def _describe(problem: ScheduleProblem, found: FoundSchedules, search: Search) -> ScheduleOptimum:
    box, inputs = problem.box, eqx.filter(problem._replace(box=None), eqx.is_inexact_array)
    rest, bounds = (
        (found.values, found.constants, found.constant_value),
        jax.tree.map(problem.spread, box),
    )
    value, (values, constants, constant_value) = nan_unless(
        found.code == Status.ok,
        least_value(ScheduleProblem.__call__, problem, bounds, found.values, found.value, rest),
        inputs,
    )

    def by_field(rows: Array) -> dict[str, Array]:
        return dict(zip(box.over, rows, strict=True))

    rows = problem.rows(values)
    return ScheduleOptimum(
        model=problem.model_at(values),
        code=found.code,
        value=value,
        at_bound=by_field((rows <= box.low[:, None]) | (rows >= box.high[:, None])),
        hessian=None,
        history=History(
            by_field(problem.rows(found.path[:, :-1]).swapaxes(0, 1)), found.path[:, -1]
        ),
        flat=None,
        search=search,
        over=box.over,
        times=problem.times,
        constants=by_field(constants),
        constant_value=constant_value,
    )
