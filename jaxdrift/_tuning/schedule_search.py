"""Finds the best schedules: first the best constants, and then descents from several shapes.

Nothing here is differentiated: see `sensitivity`.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._base.checks import POSITIVE, Condition, all_hold
from .._core.configured import is_valid
from .._core.fields import with_values
from .._core.model import AbstractModel
from .._core.state import Numbers, Start
from .._core.tracking import can_start
from .._jax.program import HostProgram
from .._jax.trees import select
from .._results.status import Status, first_of
from .._user_code.symmetry import may_meet_saddles
from ..schedules import Linear
from .box import Box, Vector
from .descent import (
    TRIALS_PER_STEP,
    Descent,
    Effort,
    Progress,
    begin_descent,
    continue_descent,
    is_falling,
    is_steep,
)

_CONSTANTS = 36  # about this many are scanned at first
# Each shape is scanned at this many levels, over at most this many e-folds below the highest. The
# rates at which a network leaves its plateau in time can lie within a factor 1.2. A learner without
# plateaus has no such narrow range.
_LEVELS, _LEVELS_WITHOUT_PLATEAUS, _E_FOLDS = 40, 10, 6
_FIRST_TRIALS = 20  # evaluations that each start gets, before the best goes on alone
_MEMORY = 60  # steps that L-BFGS remembers, which is about one for each of the usual knots
_TOLERANCE = 1e-8  # a step that promises a smaller share of the objective makes no progress
_UNRESOLVED_SLOPE = 1e-9  # the absolute accuracy of a curve's derivatives
_UNFINISHED = 1e-4  # share of the objective, by which it may fall in the last tenth of the steps


class ScheduleProblem(NamedTuple):
    """The objective as a function of the values at all knots, one field after another."""

    goal: Callable[[AbstractModel, Start, Array], Array]  # of the model, start and horizon
    model: AbstractModel
    start: Start
    times: Float[Array, " knots"]
    box: Box  # with one number for each field

    def model_at(self, values: Vector) -> AbstractModel:
        return with_schedules(self.model, self.box.over, self.times, self.rows(values))

    def __call__(self, values: Vector) -> Array:
        return self.goal(self.model_at(values), self.start, self.times[-1])

    def rows(self, values: Array) -> Float[Array, "*batch fields knots"]:
        return values.reshape(*values.shape[:-1], -1, len(self.times))

    def spread(self, each: Array) -> Array:
        """A value for every knot, from one for each field."""
        return jnp.repeat(each, len(self.times), axis=-1)


class FoundSchedules(NamedTuple):
    values: Vector
    value: Float[Array, ""]
    constants: Float[Array, " fields"]
    constant_value: Float[Array, ""]
    path: Float[Array, "steps n+1"]
    code: Int[Array, ""]


def horizon_conditions(horizon: Numbers, begin: Numbers) -> Iterator[Condition]:
    yield POSITIVE.condition("horizon", horizon)
    yield Condition(
        horizon > begin, lambda: f"horizon must lie after {begin}, where start ended, got {horizon}"
    )


def with_schedules(
    model: AbstractModel, over: tuple[str, ...], times: Array, rows: Array
) -> AbstractModel:
    return with_values(model, {k: Linear(times, row) for k, row in zip(over, rows, strict=True)})


class _Stage(NamedTuple):
    """Jobs of one kind. Each descends from its start, or only takes the value there."""

    starts: Float[Array, "jobs n"]  # coordinates, which are NaN for a job that is to be skipped
    trials: int = 0
    is_constant: bool = False  # whether the knots move together


class _Findings(NamedTuple):
    """What the search has found by the end of a job."""

    values: Float[Array, " jobs"]  # of the jobs that only take one
    constant: Descent
    best: Progress


@HostProgram
def search_schedules(problem: ScheduleProblem, max_steps: int) -> FoundSchedules:
    model, start, times = problem.model, problem.start, problem.times
    valid = is_valid(model, start.alpha, times[-1])
    valid &= all_hold(horizon_conditions(times[-1], start.alpha))
    valid &= can_start(model, start.state, start.alpha)
    valid &= problem.box.is_valid(model.at(start.alpha))
    # An invalid member of a batch would hold up the others, as each of its curves ran out of steps.
    # From a start that is NaN they end at once.
    state = jax.tree.map(lambda x: jnp.where(valid, x, jnp.nan), start.state)
    times = jnp.where(valid, times, start.alpha + np.arange(len(times)))
    problem = problem._replace(start=start.with_state(state), times=times)

    box = jax.tree.map(problem.spread, problem.box)
    effort = Effort(max_steps, memory=_MEMORY, tolerance=_TOLERANCE)
    own_values = problem.spread(problem.box.read(model.at(start.alpha)))
    nothing = begin_descent(box, box.coordinates(own_values), effort)
    guess = nothing.at.u

    # One loop does all jobs, so that the curve and its derivative are compiled once.
    def job(jobs: _Findings, each: tuple[Array, Array, Array]) -> tuple[_Findings, None]:
        index, trials, is_constant = each
        stages = _stages(problem, box, guess, jobs.constant.u, jobs.values, max_steps)
        starts = jnp.vstack([stage.starts for stage in stages])
        u, is_last = starts[index], index == len(starts) - 1

        def allowed(gradient: Vector) -> Vector:
            return jnp.where(
                is_constant, problem.spread(problem.rows(gradient).mean(axis=1)), gradient
            )

        def evaluate() -> _Findings:
            value = problem(box.values(u))
            value = jnp.where(jnp.isnan(value), jnp.inf, value)
            return jobs._replace(values=jobs.values.at[index].set(value))

        def descend() -> _Findings:
            fresh = begin_descent(box, u, effort)._replace(goes_on=~jnp.isnan(u).any())
            new = continue_descent(
                problem, box, select(is_last, jobs.best, fresh), effort, trials, allowed
            )
            is_best_constant = is_constant & (new.at.value < jobs.constant.value)
            is_best = ~is_constant & (is_last | (new.at.value < jobs.best.at.value))
            constant = select(is_best_constant, new.at, jobs.constant)
            return _Findings(jobs.values, constant, select(is_best, new, jobs.best))

        return jax.lax.cond(trials == 0, evaluate, descend), None

    stages = _stages(problem, box, guess, nothing.at.u, None, max_steps)
    counts = [len(stage.starts) for stage in stages]
    first = _Findings(
        jnp.zeros(sum(counts)), nothing.at, nothing._replace(goes_on=jnp.array(False))
    )
    trials = jnp.asarray(np.repeat([stage.trials for stage in stages], counts))
    are_constant = jnp.asarray(np.repeat([stage.is_constant for stage in stages], counts))
    each = jnp.arange(sum(counts)), trials, are_constant
    (_, constant, last), _ = jax.lax.scan(job, first, each)

    best = select(last.at.value <= constant.value, last.at, constant)
    # The slope at one knot falls with their number, so it is summed over all.
    has_stalled = is_steep(last.at, jnp.sum(last.slopes) - _UNRESOLVED_SLOPE)
    code = first_of(
        (~valid, Status.invalid_input),
        (~jnp.isfinite(best.value), Status.diverged),
        (is_falling(last.at, _UNFINISHED) | has_stalled, Status.not_converged),
    )
    constants = problem.rows(box.values(constant.u))[:, 0]
    return FoundSchedules(
        box.values(best.u), best.value, constants, constant.value, best.history(box), code
    )


def _stages(
    problem: ScheduleProblem,
    box: Box,
    guess: Vector,
    constant: Vector,
    values: Array | None,
    max_steps: int,
) -> list[_Stage]:
    """All jobs of the search, given the best constants and any values of the jobs so far.

    The jobs of a stage depend only on what the earlier stages have found.
    """
    stages: list[_Stage] = []

    def add_scan(starts: Float[Array, "*shape n"]) -> Float[Array, "*shape"]:
        """Adds a stage that takes the values at these starts, and returns those values."""
        first = sum(len(stage.starts) for stage in stages)
        stages.append(_Stage(starts.reshape(-1, len(guess))))
        if values is None:
            return jnp.zeros(starts.shape[:-1])
        return values[first : first + len(stages[-1].starts)].reshape(starts.shape[:-1])

    grid, unlimited = problem.spread(problem.box.grid(_CONSTANTS)), TRIALS_PER_STEP * max_steps
    lowest = grid[jnp.argmin(add_scan(grid))]
    stages.append(_Stage(jnp.stack([lowest, guess]), unlimited, is_constant=True))

    weights = _shape_weights(len(problem.times))
    level = _Shapes.around(problem, box, constant, np.ones_like(weights[:1]))
    stages.append(_Stage(level.other_minima(add_scan(level.starts)), unlimited, is_constant=True))

    shapes = _Shapes.around(problem, box, constant, weights)
    stages.append(
        _Stage(jnp.vstack([constant, shapes.other_minima(add_scan(shapes.starts))]), _FIRST_TRIALS)
    )
    return [*stages, _Stage(constant[None], unlimited)]  # in which the best descent goes on


class _Shapes(NamedTuple):
    """Schedules in which one field goes from some level to its best constant, while the others keep
    theirs. That field is η if it is among them.
    """

    starts: Float[Array, "shapes levels n"]
    # The levels that lead elsewhere than the constants do. For η they are the higher ones.
    are_other: Bool[Array, " levels"]

    @classmethod
    def around(
        cls, problem: ScheduleProblem, box: Box, constant: Vector, weights: np.ndarray
    ) -> "_Shapes":
        over, rows = problem.box.over, problem.rows(box.values(constant))
        field = over.index("eta") if "eta" in over else 0
        low, high = problem.box.scanned_ends()
        count = _LEVELS if may_meet_saddles(problem.model) else _LEVELS_WITHOUT_PLATEAUS
        line, spacing = jnp.linspace(jnp.maximum(low, high - _E_FOLDS), high, count, retstep=True)
        levels = jax.vmap(problem.box.values)(line)[:, field, None]
        shaped = rows[field] + weights[:, None] * (levels - rows[field])
        values = jnp.where((np.arange(len(over)) == field)[:, None], shaped[..., None, :], rows)
        offsets = (line[:, field] - problem.rows(constant)[field, 0]) / spacing[field]
        are_other = (offsets if over[field] == "eta" else abs(offsets)) > 1
        return cls(box.coordinates(values.reshape(*shaped.shape[:2], -1)), are_other)

    def other_minima(self, values: Float[Array, "shapes levels"]) -> Float[Array, "shapes n"]:
        """For each shape, its start at the lowest local minimum among the other levels, or NaN."""
        padded = jnp.pad(values, [(0, 0), (1, 1)], constant_values=jnp.inf)
        is_minimum = self.are_other & (values < padded[:, :-2]) & (values <= padded[:, 2:])
        lowest = jnp.argmin(jnp.where(is_minimum, values, jnp.inf), axis=1)
        starts = self.starts[np.arange(len(values)), lowest]
        return jnp.where(is_minimum.any(axis=1, keepdims=True), starts, jnp.nan)


def _shape_weights(knots: int) -> Float[np.ndarray, "shapes knots"]:
    """For each shape, the weight of its level at each knot. The rest goes to the best constant."""
    time = np.linspace(0, 1, knots)
    return np.stack(
        [
            np.interp(time, [7 / 8, 1], [1, 0]),  # high enough to leave a plateau, until the end
            np.interp(time, [5 / 8, 7 / 8], [1, 0]),  # the same, with time to settle afterwards
            (1 - time) / (1 + 10 * time),  # annealing, about as 1/α
        ]
    )
