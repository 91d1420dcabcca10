"""Integrates the flow over a stretch of time within which the model declares no jump."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from .._core.bands import Tracked
from .._core.flow import fastest_rate
from .._core.means import mean_signal
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.optimizer import signal_of
from .._core.world import World, shares_of
from .._results.status import Status, first_of
from .._user_code.dependence import Suspect
from .asymmetry import Overlaps, floor_force, restoring_push
from .chart import Chart, Point
from .ode import Equation, Solution, Stop, solve
from .probe import Rates
from .solvers import Solver
from .step_control import Control, RiderValue, Unknowns, Watch
from .twins import find_twins

Scalar = Float[Array, ""]

# A stretch is solved for at least this long, in units of its fastest time. The solver's
# interpolation then has the right slope at a record even if the stretch has no length.
_SHORTEST = 1e-7
# An optimiser's mean squared step is lost in the solver's errors below `_VANISHED`. It is lost
# below `_FAINT` too, if it has fallen to the share `_SUNK` of what the optimiser remembers.
_VANISHED, _FAINT, _SUNK = 1e-13, 1e-7, 1e-2
_LONGEST = 1e150  # stands for an endless stretch. Its square is still finite.
# A schedule has its next value at a stretch's end already, so the model is read two rounding errors
# before that.
_JUST_BEFORE = 1 - 4e-16
# The first step, in units of the fastest time. A changing model may have many short stretches, in
# each of which the steps would have to grow anew, so it begins with a longer one.
_FIRST_STEP, _FIRST_STEP_IF_CHANGING = 0.01, 0.1
# In the same units. A solver that needs shorter steps is stuck, as where the flow is NaN.
_LEAST_STEP = 1e-40
# The largest ratio of a step to the last. An estimate of the error can be small by chance, and the
# next step must not rely on that.
_STEP_GROWTH = 1.2


class Rider(NamedTuple):
    """A quantity that is integrated along with the state and does not act on it, such as Σ."""

    first: RiderValue = None
    # The derivative, from the model at that time, the point, the rider's value and α.
    rate: Callable[[AbstractModel, Point, Any, Scalar], RiderValue] = lambda *_: None
    # The value after a switch, from the point and the value before it, and the frame's move.
    after_switch: Callable[[Point, Any, Move], RiderValue] = lambda x, value, move: value
    # The norm of the rider's error, which arrives in units of the solver's tolerance.
    norm: Callable[[Array], Scalar] = lambda error: optimistix.rms_norm(error)


class Outcome(NamedTuple):
    """How a solve ended."""

    # The time and the point at which the problem's `stop` ended it. They have no derivatives.
    end: Scalar
    last: Point
    stopped: Bool[Array, ""]
    solved: Bool[Array, ""]  # to the last time
    # Whether it stopped since the gradient had all but vanished: see `gradient_is_lost`.
    lost: Bool[Array, ""]
    # As in `Solution` of `ode.py`. Either leaves the values right, but not their derivatives.
    jumped: Bool[Array, "2"]
    has_lost_probe: Bool[Array, ""]


class Path(NamedTuple):
    """The points and the rider's values at the times asked for."""

    points: Float[Array, "T n"]
    riders: Any
    are_swamped: Bool[Array, " T"]  # as in `Solution` of `ode.py`
    outcome: Outcome

    @property
    def code(self) -> Int[Array, ""]:
        """The status, if the solve was to stop only where the state diverges."""
        solved = self.outcome.solved & jnp.isfinite(self.points).all()
        return first_of(
            (self.outcome.lost, Status.inaccurate),
            (self.outcome.stopped, Status.diverged),
            (~solved, Status.not_converged),
        )


class Problem(NamedTuple):
    model: AbstractModel
    chart: Chart
    solver: Solver
    # A function of the point that ends the solve: by crossing zero, or else by being true.
    stop: Callable[[Point], Array]
    finds_crossing: bool
    rider: Rider
    longest_step: Array | float
    # The user's code that may make the flow jump: as α changes, and as the state does.
    suspects: tuple[Suspect | None, Suspect | None]
    # The start's R, whose asymmetry is to be kept, or None if it needs no keeping.
    first_R: Overlaps | None

    @property
    def has_floor_force(self) -> bool:
        return self.first_R is not None and self.model.timeline.is_gradual


class _Clock(NamedTuple):
    """The solver's own time u, with α = begin + u · speed.

    It runs from 0 to a length that has no derivative, so that derivatives reach both ends of the
    stretch. Its unit is the flow's fastest time, since an implicit solver's tolerance applies to
    dy/du.
    """

    begin: Scalar
    speed: Scalar
    length: Scalar
    # The rest has no derivatives: the first and the last α of the stretch, and the fastest rate.
    low: Scalar
    high: Scalar
    rate: Scalar
    is_stretched: Bool[Array, ""]  # to the shortest length that is solved

    def alpha(self, u: Scalar) -> Scalar:
        return _clip_value(self.begin + u * self.speed, self.low, self.high)


def solve_stretch(
    problem: Problem,
    first: Unknowns,
    begin: Scalar,
    end: Scalar,
    ts: Float[Array, " T"],
    is_break: Bool[Array, ""] | bool = True,
) -> Path:
    """Integrates from `first` at α = begin to end. Times `ts` outside get the nearer of the two.

    `is_break` says that the model may change at `begin`, where a lost asymmetry is then restored.
    """
    chart = problem.chart
    # The model and the first point without derivatives, for whatever only steers the solver.
    fixed, origin = jax.lax.stop_gradient((problem.model, first.point))
    clock = _make_clock(fixed, chart, origin, begin, end)
    can_begin = jnp.array(True)

    # The slope at the start is one more copy of the flow to compile, which a constant model spares.
    if fixed.timeline or problem.first_R is not None:
        first_slope = chart.flow(fixed.at(clock.low), origin, clock.low)
        # From a flow that is NaN, each of many stretches would shrink its steps to `_LEAST_STEP`.
        can_begin = jnp.isfinite(first_slope).all()
        if problem.first_R is not None:
            now = problem.model.at(_clip_value(begin, clock.low, clock.high))
            push = restoring_push(now, chart, first.point, first_slope, problem.first_R)
            first = first._replace(point=first.point + is_break * push)
            origin = jax.lax.stop_gradient(first.point)

    length = jnp.where(can_begin, clock.length, 0)
    last_record = jnp.where(clock.is_stretched, jnp.fmax(end - begin, 0) / clock.speed, length)
    zero = jnp.zeros(())
    equation = Equation(
        rates=_make_rates(problem, clock, zero, first),
        chart=chart,
        twins=find_twins(chart, origin),
        length=length,
        record_times=_clip_value((ts - begin) / clock.speed, 0, jnp.minimum(last_record, length)),
        stops=_make_stops(problem, fixed, clock, zero, origin),
        finds_crossing=problem.finds_crossing,
        control=_make_control(problem, clock, origin),
        solver=problem.solver,
    )
    return _read_solution(solve(equation, first), clock, end, can_begin)


def _make_rates(problem: Problem, clock: _Clock, u0: Scalar, first: Unknowns) -> Rates:
    """The right-hand side of the equation, in the solver's time."""
    model, chart = problem.model, problem.chart

    def rates(u: Scalar, x: Point, rider: RiderValue) -> tuple[Point, RiderValue, Point]:
        alpha = clock.alpha(u)
        now = model.at(alpha)
        slope = chart.flow(now, x, alpha)
        if problem.first_R is not None and problem.has_floor_force:
            slope += floor_force(now, chart, x, problem.first_R)
        per_alpha = slope, problem.rider.rate(now, x, rider, alpha), chart.noise(now, x)
        return jax.tree.map(lambda rate: clock.speed * rate, per_alpha)

    return eqx.filter_closure_convert(rates, u0, first.point, first.rider)


def _make_stops(
    problem: Problem, fixed: AbstractModel, clock: _Clock, u0: Scalar, origin: Point
) -> tuple[Stop, ...]:
    """The problem's own stop, and then any that ends the solve since its accuracy is lost."""

    def is_lost(u: Scalar, x: Point) -> Array:
        alpha, x = jax.lax.stop_gradient((clock.alpha(u), x))
        return gradient_is_lost(fixed.at(alpha), problem.chart.state(x), alpha)

    stops = [lambda u, x: problem.stop(x)]
    if signal_of(fixed) == "squares":
        stops.append(is_lost)
    return tuple(eqx.filter_closure_convert(stop, u0, origin) for stop in stops)


def _read_solution(solution: Solution, clock: _Clock, end: Scalar, can_begin: Array) -> Path:
    """Converts the solver's solution, whose stops are those of `_make_stops`, to a path in α."""
    lost = jnp.any(solution.stopped_by[1:])
    outcome = Outcome(
        end=clock.begin + solution.end * clock.speed,
        last=solution.last,
        stopped=solution.stopped_by[0] & ~lost,
        solved=solution.is_complete & (can_begin | (end <= clock.begin)),
        lost=lost,
        jumped=solution.jumped,
        has_lost_probe=solution.has_lost_probe,
    )
    return Path(solution.records.point, solution.records.rider, solution.are_swamped, outcome)


def gradient_is_lost(now: AbstractModel, state: Tracked, alpha: Scalar) -> Bool[Array, ""]:
    """Whether a step that an optimiser scales up has sunk towards the solver's own errors.

    The optimiser's rate then rises until the students burst out again. When they do so depends on
    the logarithm of the least gradient, and so on those errors.
    """
    squares, variances = mean_signal(now, World.of(now), state, alpha), shares_of(now).variances
    size = jnp.max(squares, axis=1) / jnp.max(variances)
    scaled = jnp.max(squares * now.optimizer.pace(state.extras) ** 2, axis=1)
    return jnp.any((size < _VANISHED) | ((size < _FAINT) & (scaled < _SUNK)))


def _make_clock(
    model: AbstractModel, chart: Chart, origin: Point, begin: Scalar, end: Scalar
) -> _Clock:
    low, high = jax.lax.stop_gradient((begin, end))
    high = jnp.maximum(low, high * _JUST_BEFORE)
    rates = (fastest_rate(chart.with_pace(model.at(alpha), origin)) for alpha in (low, high))
    rate = jax.lax.stop_gradient(jnp.maximum(*rates))
    shortest = _SHORTEST / jnp.fmax(rate, 1)
    is_stretched = ~(end - begin > shortest)
    span = jnp.where(is_stretched, shortest, jnp.minimum(end - begin, _LONGEST))
    length = jax.lax.stop_gradient(jnp.fmin(jnp.fmax(span * rate, 1), _LONGEST))
    return _Clock(
        begin=begin,
        speed=span / length,
        length=length,
        low=low,
        high=high,
        rate=rate,
        is_stretched=is_stretched,
    )


def _make_control(problem: Problem, clock: _Clock, origin: Point) -> Control:
    chart, solver = problem.chart, problem.solver
    resolves_differences = problem.has_floor_force or solver.is_stiff
    model, clock, longest = jax.lax.stop_gradient((problem.model, clock, problem.longest_step))
    in_fastest_times = _FIRST_STEP_IF_CHANGING if model.timeline else _FIRST_STEP
    first = jnp.minimum(in_fastest_times / abs(clock.rate), longest)
    first, longest = (jnp.where(step > 0, step / clock.speed, 1.0) for step in (first, longest))
    ends = clock.low, clock.high
    finest = jnp.minimum(*(jnp.min(jnp.asarray(chart.fineness(model.at(t)))) for t in ends))
    return Control(
        solver.rtol,
        solver.atol * finest,
        dtmin=_LEAST_STEP,
        force_dtmin=False,
        dtmax=longest,
        factormax=_STEP_GROWTH,
        first=first,
        rider_norm=problem.rider.norm,
        overlaps=(lambda x: chart.state(x).R.ravel()) if resolves_differences else None,
        watch=_make_watch(problem, model, clock, origin) if any(problem.suspects) else None,
    )


def _make_watch(problem: Problem, model: AbstractModel, clock: _Clock, origin: Point) -> Watch:
    chart = problem.chart

    def flow(u: Scalar, x: Point) -> Point:
        # In units of the terms at the stretch's ends, which do not jump with the flow.
        found = chart.flow(model.at(clock.alpha(u)), x, clock.alpha(u))
        terms = jnp.maximum(*(chart.terms(model.at(t), x) for t in (clock.low, clock.high)))
        return jax.lax.stop_gradient(found / terms)

    def convert(function: Callable[[Scalar, Point], Array]) -> Callable[[Scalar, Point], Array]:
        return eqx.filter_closure_convert(function, jnp.zeros(()), origin)

    def branch(suspect: Suspect | None) -> Callable[[Scalar, Point], Array] | None:
        if suspect is None:
            return None
        return convert(lambda u, x: suspect.branch(chart.state(x), clock.alpha(u)))

    in_time, in_state = map(branch, problem.suspects)
    return Watch(convert(flow), in_time, in_state, clock.low / clock.speed, clock.length)


def _clip_value(x: Array, low: ArrayLike, high: ArrayLike) -> Array:
    """The clipped value, with the derivative of x. Rounding must not cost an end its derivative."""
    finite = jnp.minimum(x, _LONGEST**2)
    fixed = jax.lax.stop_gradient(finite)
    return jax.lax.stop_gradient(jnp.clip(finite, low, high)) + (finite - fixed)
