"""The verb that finds the best schedules for some of a model's fields."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._base.checks import POSITIVE, choice, integer, is_traced
from .._base.host import check_memory
from .._core.configured import exposing, is_valid
from .._core.fields import scalar_paths, stamped, with_values
from .._core.functions import name_of
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import StateAt
from .._core.tracking import can_start
from .._core.verbs import Prepared, verb
from .._jax.program import HostProgram
from .._jax.trees import select
from .._results.curve import Curve
from .._results.optimum import History, Search
from .._results.schedule_optimum import ScheduleOptimum
from .._results.starts import single_start
from .._results.status import Status, first_of, nan_unless
from .._theory.chart import Chart
from .._theory.curves import curves
from .._theory.path import follow
from .._theory.size import check_size
from .._theory.solvers import Solver, default_solver
from .._theory.stretch import Rider
from .._user_code.admission import checked_for_theory
from ..schedules import Linear
from .box import Box, make_box, names
from .descent import Descent, Effort, descend, is_falling, nowhere
from .optimize import as_objective, resolved_search
from .sensitivity import enveloped

_RECORDS = 500  # intervals of the curve that a user's objective gets
_HISTORIES = 8  # copies of the steps taken that the search holds at once

_ADVICE = {
    Status.diverged: "the objective is NaN for every constant that was tried; set other bounds",
    Status.not_converged: (
        "the objective was still falling after max_steps steps; raise max_steps, narrow the "
        "bounds or use fewer knots"
    ),
}


@verb
def optimize_schedule(
    model: AbstractModel,
    over: str | Sequence[str] = ("eta", "gamma"),
    *,
    horizon: Any,
    objective: str | Callable[[Any], Any] = "mean",
    knots: int = 50,
    bounds: Mapping[str, Any] | None = None,
    start: Any = None,
    max_steps: int = 1000,
    throw: bool = True,
) -> Prepared[ScheduleOptimum]:
    """The piecewise-linear schedules for the fields `over` that are best up to α = `horizon`.

    The objective is the "mean" error, the "final" error, or a function of the `Curve` at 501 even
    times, which may also simulate `curve.model`. The knots are evenly spaced. The descent begins at
    the best constants, so the result is never worse than those, and it is a local minimum.

    >>> best = optimize_schedule(jd.LVQ(eta=1, delta=0.1), "eta", horizon=50, knots=10)
    >>> bool(best.value < best.constant_value)
    True
    """
    check_size("optimize_schedule", model, range(_RECORDS) if callable(objective) else None)
    over, horizon = names(over), jnp.asarray(POSITIVE.scalar("horizon", horizon))
    model = exposing(checked_for_theory(model, over), over)
    start = single_start(model, start)
    begin = start.alpha
    if not is_traced(horizon, begin) and horizon <= begin:
        raise ValueError(f"horizon must lie after {begin}, where start ended, got {horizon}")
    knots, max_steps = integer("knots", knots, 2, 10_000), integer("max_steps", max_steps, 1)
    check_memory(
        f"the history of max_steps = {max_steps:,}",
        _HISTORIES * 8 * max_steps * knots * len(over),
        "lower max_steps",
    )
    first = model.at(begin)
    for path in over:
        choice("each of over", path, [p for p in scalar_paths(first) if first.is_schedulable(p)])
    box = make_box(first, over, bounds)
    times = jnp.linspace(start.alpha, horizon, knots)
    model = _scheduled(model, over, times, box.read(first)[:, None] * jnp.ones(knots))
    model.timeline.check(begin, horizon)
    if not callable(objective):
        choice("objective", objective, ["mean", "final"])

    def goal_of(model: AbstractModel) -> Any:
        if not callable(objective):
            return _Error(objective == "mean", solver)
        of_curve = functools.partial(_of_curve, objective, solver, model._reading)
        return as_objective(of_curve, model, start, horizon)

    solver = default_solver(model, start, horizon)

    def solve(goal: Any, trial: AbstractModel) -> ScheduleOptimum:
        task = _Task(goal, trial, start, times, box)
        numbers, rest = eqx.partition(task, eqx.is_inexact_array)
        found = _search(eqx.combine(jax.lax.stop_gradient(numbers), rest), max_steps)
        options = ("knots", knots), ("max_steps", max_steps)
        name = objective if isinstance(objective, str) else name_of(objective)
        search = Search(box.read(first), box.low, box.high, start, name, options)
        return _describe(task, found, search).trimmed()

    run = resolved_search(solve, goal_of, model, start, start, horizon)
    return Prepared(lambda: run().raise_if_failed(throw, _ADVICE, first))


def _scheduled(model: Any, over: tuple[str, ...], times: Array, values: Array) -> Any:
    return with_values(model, {k: Linear(times, row) for k, row in zip(over, values, strict=True)})


def _of_curve(
    objective: Any, solver: Solver, reading: Any, model: Any, start: StateAt, horizon: Array
) -> Any:
    alphas = jnp.linspace(start.alpha, horizon, _RECORDS + 1)
    found = curves(stamped(model, reading), start, alphas, solver)
    return objective(Curve(model=model, alpha=alphas, start=start, options=(), **found))


class _Error(eqx.Module):
    mean: bool = eqx.field(static=True)
    solver: Solver

    def __call__(self, model: AbstractModel, start: StateAt, horizon: Array) -> Array:
        chart = Chart.of(model, start)
        # The solver integrates the error too, since no grid of times resolves every transient.
        rider = Rider(jnp.zeros(()), lambda now, x, _, t: measure(now, chart.state(x), t)["error"])
        solver = dataclasses.replace(self.solver, max_steps=100_000)
        path = follow(model, start, horizon[None], solver, rider=rider if self.mean else Rider())
        if self.mean:
            value = path.riders[0] / (horizon - start.alpha)
        else:
            value = measure(model, chart.state(path.points[0]), horizon)["error"]
        return nan_unless(path.code == Status.ok, value, model)


class _Task(NamedTuple):
    goal: Any
    model: AbstractModel
    start: StateAt
    times: Float[Array, " knots"]
    box: Box

    def scheduled(self, values: Array) -> AbstractModel:
        return _scheduled(self.model, self.box.over, self.times, self.rows(values))

    def __call__(self, values: Array) -> Array:
        return self.goal(self.scheduled(values), self.start, self.times[-1])

    def rows(self, values: Array) -> Float[Array, "*batch fields knots"]:
        return values.reshape(*values.shape[:-1], -1, len(self.times))

    def spread(self, each: Array) -> Array:
        """A value for every knot, from one for each field."""
        return jnp.repeat(each, len(self.times), axis=-1)


class _Found(NamedTuple):
    values: Array
    value: Array
    constants: Array
    constant_value: Array
    path: Array
    code: Array


@HostProgram
def _search(task: _Task, max_steps: int) -> _Found:
    model, start, times = task.model, task.start, task.times
    valid = is_valid(model, start.alpha, times[-1]) & (times[-1] > start.alpha)
    valid &= can_start(model, start.state, start.alpha)
    valid &= task.box.valid(model.at(start.alpha)) & jnp.isfinite(times[-1])
    task = task._replace(times=jnp.where(valid, times, start.alpha + np.arange(len(times))))
    box = jax.tree.map(task.spread, task.box)
    guess = box.coordinates(task.spread(task.box.read(model.at(start.alpha))))
    grid = task.spread(task.box.grid(36))
    effort = Effort(max_steps, memory=60, tolerance=1e-8)

    # One loop scans constants, descends among them twice, and then frees the knots. So the curve
    # and its derivative are compiled once.
    def job(carry: tuple[Descent, Descent], index: Array) -> tuple[Any, None]:
        (best, _), turn = carry, index - len(grid)
        starts = jnp.vstack([grid, best.u, guess, best.u])

        def allowed(gradient: Array) -> Array:
            return jnp.where(turn < 2, task.spread(task.rows(gradient).mean(axis=1)), gradient)

        new = descend(task, box, starts[index], turn < 0, effort, allowed)
        return (select((turn < 2) & (new.value < best.value), new, best), new), None

    first = (nowhere(guess, max_steps),) * 2
    (constant, free), _ = jax.lax.scan(job, first, jnp.arange(len(grid) + 3))
    best = select(free.value <= constant.value, free, constant)
    code = first_of(
        (~valid, Status.invalid_input),
        (~jnp.isfinite(best.value), Status.diverged),
        (is_falling(best, 1e-4), Status.not_converged),
    )
    constants = task.rows(box.values(constant.u))[:, 0]
    return _Found(
        box.values(best.u), best.value, constants, constant.value, best.history(box), code
    )


@HostProgram
def _describe(task: _Task, found: _Found, search: Search) -> ScheduleOptimum:
    box, inputs = task.box, eqx.filter(task._replace(box=None), eqx.is_inexact_array)
    rest, bounds = (
        (found.values, found.constants, found.constant_value),
        jax.tree.map(task.spread, box),
    )
    value, (values, constants, constant_value) = nan_unless(
        found.code == Status.ok,
        enveloped(_Task.__call__, task, bounds, found.values, found.value, rest),
        inputs,
    )

    def by_field(rows: Array) -> dict[str, Array]:
        return dict(zip(box.over, rows, strict=True))

    rows = task.rows(values)
    return ScheduleOptimum(
        model=task.scheduled(values),
        code=found.code,
        value=value,
        at_bound=by_field((rows <= box.low[:, None]) | (rows >= box.high[:, None])),
        hessian=None,
        history=History(by_field(task.rows(found.path[:, :-1]).swapaxes(0, 1)), found.path[:, -1]),
        flat=None,
        search=search,
        over=box.over,
        times=task.times,
        constants=by_field(constants),
        constant_value=constant_value,
    )
