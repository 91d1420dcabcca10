"""Integrates the flow over a stretch of time within which the model declares no jump."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._core.bands import Tracked
from .._core.flow import fastest_rate
from .._core.means import mean_signal
from .._core.model import AbstractModel
from .._core.optimizer import signal_of
from .._core.world import World, shares_of
from .._results.status import Status, first_of
from .._user_code.dependence import Suspect
from .asymmetry import Overlaps, floor_force, restoring_push
from .chart import Chart, Point
from .ode import Equation, solve
from .solvers import Solver
from .step_control import Control, Variables, Watch
from .twins import find_twins

Scalar = Float[Array, ""]

# A stretch is solved for at least this long, in units of its fastest time. The solver's
# interpolation then has the right slope at a record even if the stretch has no length.
_SHORTEST = 1e-7
# A mean squared step is lost below `_VANISHED`. It is lost below `_FAINT` too, if it has fallen to
# the share `_SUNK` of what the optimiser remembers.
_VANISHED, _FAINT, _SUNK = 1e-13, 1e-7, 1e-2
_LONGEST = 1e150  # stands for an endless stretch


class Rider(NamedTuple):
    """A quantity that is integrated along with the state and does not act on it, such as Σ."""

    first: Any = None
    # The derivative, from the model at that time, the point, the rider's value and α.
    rate: Callable[[AbstractModel, Point, Any, Any], Any] = lambda *_: None
    # The value after a switch, from the point and the value before it, and the frame's move.
    switched: Callable[[Point, Any, Any], Any] = lambda x, value, move: value
    # The norm of the rider's error, which arrives in units of the solver's tolerance.
    norm: Callable[[Any], Any] = lambda error: optimistix.rms_norm(error)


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
    longest_step: Any
    suspects: tuple[Suspect | None, Suspect | None]
    # The start's R, whose asymmetry is to be kept, or None if nothing can erase it.
    first: Overlaps | None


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
        return _clipped(self.begin + u * self.speed, self.low, self.high)


def solve_stretch(
    problem: Problem,
    first: Variables,
    a: Scalar,
    b: Scalar,
    ts: Float[Array, " T"],
    is_break: Bool[Array, ""] | bool = True,
) -> Path:
    """Integrates from `first` at α = a to b. Times `ts` outside get the nearer end.

    `is_break` says that the model may change at a, where a lost asymmetry is then restored.
    """
    model, chart, solver = problem.model, problem.chart, problem.solver
    fixed, origin = jax.lax.stop_gradient((model, first.point))
    clock = _make_clock(fixed, chart, origin, a, b)
    first_slope = chart.flow(fixed.at(clock.low), origin, clock.low)
    first_R = problem.first if solver.has_floor else None
    if first_R is not None:
        now = model.at(_clipped(a, clock.low, clock.high))
        push = restoring_push(now, chart, first.point, first_slope, first_R)
        first = first._replace(point=first.point + is_break * push)
        origin = jax.lax.stop_gradient(first.point)
    has_floor = first_R is not None and model.timeline.is_gradual

    def rates(u: Scalar, x: Point, rider: PyTree) -> tuple[Point, PyTree, Point]:
        alpha = clock.alpha(u)
        now = model.at(alpha)
        slope = chart.flow(now, x, alpha)
        if has_floor and first_R is not None:
            slope += floor_force(now, chart, x, first_R)
        per_alpha = slope, problem.rider.rate(now, x, rider, alpha), chart.noise(now, x)
        return jax.tree.map(lambda rate: clock.speed * rate, per_alpha)

    def is_lost(u: Scalar, x: Point) -> Array:
        alpha, x = jax.lax.stop_gradient((clock.alpha(u), x))
        return gradient_is_lost(fixed.at(alpha), chart.state(x), alpha)

    stops = [lambda u, x: problem.stop(x)]
    if signal_of(model) == "squares":
        stops.append(is_lost)

    # From a flow that is NaN the solver would try ever smaller steps, until it has none left.
    can_begin = jnp.isfinite(first_slope).all()
    length = jnp.where(can_begin, clock.length, 0)
    last_record = jnp.where(clock.is_stretched, jnp.fmax(b - a, 0) / clock.speed, length)
    zero = jnp.zeros(())
    equation = Equation(
        rates=eqx.filter_closure_convert(rates, zero, first.point, first.rider),
        chart=chart,
        twins=find_twins(chart, origin),
        length=length,
        record_times=_clipped((ts - a) / clock.speed, 0, jnp.minimum(last_record, length)),
        stops=tuple(eqx.filter_closure_convert(stop, zero, origin) for stop in stops),
        finds_crossing=problem.finds_crossing,
        control=_make_control(problem, clock, origin, has_floor or solver.is_stiff),
        solver=solver,
    )
    solution = solve(equation, first)
    lost = jnp.any(solution.stopped_by[1:])
    outcome = Outcome(
        end=a + solution.end * clock.speed,
        last=solution.last,
        stopped=solution.stopped_by[0] & ~lost,
        solved=solution.is_complete & (can_begin | (b <= a)),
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


def _make_clock(model: AbstractModel, chart: Chart, origin: Point, a: Scalar, b: Scalar) -> _Clock:
    low, high = jax.lax.stop_gradient((a, b))
    # A schedule has its next value at b already.
    high = jnp.maximum(low, high * (1 - 4e-16))
    rates = (fastest_rate(chart.paced(model.at(alpha), origin)) for alpha in (low, high))
    rate = jax.lax.stop_gradient(jnp.maximum(*rates))
    shortest = _SHORTEST / jnp.fmax(rate, 1)
    is_stretched = ~(b - a > shortest)
    span = jnp.where(is_stretched, shortest, jnp.minimum(b - a, _LONGEST))
    length = jax.lax.stop_gradient(jnp.fmin(jnp.fmax(span * rate, 1), _LONGEST))
    return _Clock(a, span / length, length, low, high, rate, is_stretched)


def _make_control(
    problem: Problem, clock: _Clock, origin: Point, resolves_differences: bool
) -> Control:
    chart, solver = problem.chart, problem.solver
    model, clock, longest = jax.lax.stop_gradient((problem.model, clock, problem.longest_step))
    first = jnp.minimum((0.1 if model.timeline else 0.01) / abs(clock.rate), longest)
    first, longest = (jnp.where(step > 0, step / clock.speed, 1.0) for step in (first, longest))
    ends = clock.low, clock.high
    finest = jnp.minimum(*(jnp.min(jnp.asarray(chart.fineness(model.at(t)))) for t in ends))
    return Control(
        solver.rtol,
        solver.atol * finest,
        dtmax=longest,
        factormax=1.2,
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


def _clipped(x: Array, low: Any, high: Any) -> Array:
    """The clipped value, with the derivative of x. Rounding must not cost an end its derivative."""
    finite = jnp.minimum(x, _LONGEST**2)
    fixed = jax.lax.stop_gradient(finite)
    return jax.lax.stop_gradient(jnp.clip(finite, low, high)) + (finite - fixed)
