"""Integrates the flow over a stretch of time within which the model declares no jump."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
from jaxtyping import Array, Bool, Float, Int

from .._core.bands import Tracked
from .._core.flow import fastest_rate
from .._core.means import mean_signal
from .._core.model import AbstractModel
from .._core.optimizer import signal_of
from .._core.world import World, shares_of
from .._jax.derivatives import with_classic_custom_jvp
from .._results.status import Status, first_of
from .._user_code.dependence import Suspect
from .asymmetry import Overlaps, floor_force, restoring_push
from .chart import Chart, Point
from .solvers import Solver
from .step_control import Control, Watch

Scalar = Float[Array, ""]

# A stretch is solved for at least this long, in units of its fastest time. The solver's
# interpolation then has the right slope at a record even if the stretch has no length.
_SHORTEST = 1e-7
_ROUNDED = 1e-14  # the relative difference up to which two coordinates began equal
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


class Path(NamedTuple):
    """The points and the rider's values at the times asked for, and how the solve ended."""

    points: Float[Array, "T n"]
    riders: Any
    # The time and the point at which the event stopped it, if it did.
    end: Scalar
    last: Point
    stopped: Bool[Array, ""]
    solved: Bool[Array, ""]  # to the last time
    # Whether the flow has made a jump that the model does not declare: in α, and in the state.
    jumped: Bool[Array, "2"]
    # Whether it stopped since the gradient had all but vanished: see `gradient_is_lost`.
    lost: Bool[Array, ""] | bool = False

    @property
    def code(self) -> Int[Array, ""]:
        """The status, if the event is the default one."""
        solved = self.solved & jnp.isfinite(self.points).all()
        cases = (self.lost, Status.inaccurate), (self.stopped, Status.diverged)
        return first_of(*cases, (~solved, Status.not_converged))


class Problem(NamedTuple):
    model: AbstractModel
    chart: Chart
    solver: Solver
    event: diffrax.Event
    rider: Rider
    longest_step: Any
    suspects: tuple[Suspect | None, Suspect | None]
    # The start's R, whose asymmetry is to be kept, or None if nothing can erase it.
    first: Overlaps | None


class _Unchecked(diffrax.AbstractAdjoint):
    """Diffrax checks the times of the records in a callback to Python, and a program that has one
    cannot be stored. Ours are right by construction, so this hands them to the solver's loop
    directly. The check then has no effect, and JAX drops it.
    """

    adjoint: diffrax.AbstractAdjoint
    times: Array

    def loop(self, *, saveat: Any, **rest: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        saveat = eqx.tree_at(lambda x: x.subs[0].ts, saveat, self.times)
        return self.adjoint.loop(saveat=saveat, **rest)


def solve_stretch(
    problem: Problem, y0: Any, a: Scalar, b: Scalar, ts: Float[Array, " T"], is_break: Any = True
) -> Path:
    """Integrates from y0 = (point, rider) at α = a to b. Times `ts` outside get the nearer end.

    `is_break` says that the model may change at a, where a lost asymmetry is then restored.

    The solver's own time u runs from 0 to a fixed length, so that derivatives reach a and b. Its
    unit is the flow's fastest time, since an implicit solver's tolerance applies to dy/du.
    """
    model, chart, solver, event, rider, longest, suspects, first_R = problem
    fixed, origin, low, high = jax.lax.stop_gradient((model, y0[0], a, b))
    # A schedule has its next value at b already.
    high = jnp.maximum(low, high * (1 - 4e-16))
    rate = jnp.maximum(
        *(fastest_rate(chart.paced(fixed.at(alpha), origin)) for alpha in (low, high))
    )
    rate, shortest = jax.lax.stop_gradient((rate, _SHORTEST / jnp.fmax(rate, 1)))
    span = jnp.where(b - a > shortest, jnp.minimum(b - a, _LONGEST), shortest)
    length = jax.lax.stop_gradient(jnp.fmin(jnp.fmax(span * rate, 1), _LONGEST))
    speed = span / length
    at_first = fixed.at(low)
    first_slope = chart.flow(at_first, origin, low)
    rests = jnp.all(abs(first_slope) <= 1e3 * chart.noise(at_first, origin))
    first_R = first_R if solver.has_floor else None
    if first_R is not None:
        push = restoring_push(model.at(_clipped(a, low, high)), chart, y0[0], first_slope, first_R)
        y0 = y0[0] + is_break * push, y0[1]
        origin, rests = jax.lax.stop_gradient(y0[0]), rests & ~jnp.any(is_break & (push != 0))
    has_floor = first_R is not None and model.timeline.is_gradual
    # Overlaps with a frame are worked out from those with the teachers, and so are rounded.
    rounding = _ROUNDED if chart.has_hidden else 0
    twins = [abs(x[:, None] - x) <= rounding * abs(x) for x in chart.blocks(origin)]

    def flow(u: Any, y: Any, model: AbstractModel) -> Any:
        alpha = _clipped(a + u * speed, low, high)
        now = model.at(alpha)
        slope = chart.flow(now, y[0], alpha)
        if has_floor and first_R is not None:
            slope += floor_force(now, chart, y[0], first_R)
        # An exact symmetry of the start lasts for ever, but rounding would break it and so end a
        # plateau at an arbitrary time. Coordinates that began equal share a rate that they have
        # in common to within rounding.
        value, noise = jax.lax.stop_gradient((slope, chart.noise(now, y[0])))
        shared = map(_shared, twins, chart.blocks(value), chart.blocks(noise))
        slope += jnp.concatenate([x.ravel() for x in shared]) - value
        return jax.tree.map(lambda x: speed * x, (slope, rider.rate(now, y[0], y[1], alpha)))

    # Step sizes are controlled by the state and not by its derivatives, which move even from a
    # start at rest. So steps grow slowly, and from such a start they stay small.
    longest = jnp.minimum(longest, jnp.where(rests, 1 / (max(model.shape) * rate), jnp.inf))
    first = jnp.minimum((0.1 if model.timeline else 0.01) / abs(rate), longest)
    first, longest = jax.lax.stop_gradient(
        [jnp.where(x > 0, x / speed, 1.0) for x in (first, longest)]
    )

    finest = [jnp.min(jnp.asarray(chart.fineness(fixed.at(alpha)))) for alpha in (low, high)]
    atol = solver.atol * jnp.minimum(*finest)

    def norm(error: Any) -> Any:
        of_point = optimistix.rms_norm(error[0])
        return of_point if rider.first is None else jnp.maximum(of_point, rider.norm(error[1]))

    # From a flow that is NaN the solver would try ever smaller steps, until it has none left.
    can_begin = jnp.isfinite(first_slope).all()
    length = jnp.where(can_begin, length, 0)
    top = jnp.where(b - a > shortest, length, jnp.fmax(b - a, 0) / speed)
    solver_times = _clipped((ts - a) / speed, 0, jnp.minimum(top, length))
    is_delicate = has_floor or solver.is_stiff
    control = Control(
        solver.rtol,
        atol,
        dtmax=longest,
        factormax=1.2,
        norm=norm,
        first=first,
        overlaps=(lambda x: chart.state(x).R.ravel()) if is_delicate else None,
        watch=_watch(problem, low, high, speed, length),
    )
    if is_adaptive := signal_of(model) == "squares":

        def is_lost(t: Scalar, y: Any, args: Any, **_: Any) -> Array:
            alpha = jnp.minimum(low + t * jax.lax.stop_gradient(speed), high)
            return gradient_is_lost(
                fixed.at(alpha), chart.state(jax.lax.stop_gradient(y[0])), alpha
            )

        event = diffrax.Event((event.cond_fn, is_lost), event.root_finder, (event.direction, None))
    solution = with_classic_custom_jvp()(diffrax.diffeqsolve)(
        diffrax.ODETerm(flow),
        solver.method,
        0.0,
        length,
        None,
        y0,
        model,
        saveat=diffrax.SaveAt(
            subs=[diffrax.SubSaveAt(ts=solver_times), diffrax.SubSaveAt(t1=True)],
            controller_state=any(suspects),
        ),
        stepsize_controller=control,
        event=event,
        adjoint=_Unchecked(solver.adjoint, solver_times),
        max_steps=solver.max_steps,
        throw=False,
    )
    assert solution.ts is not None and solution.ys is not None
    (points, riders), (last, _) = solution.ys
    outcomes = diffrax.RESULTS.event_occurred, diffrax.RESULTS.successful
    stopped, solved = (jnp.asarray(solution.result == outcome) for outcome in outcomes)
    solved &= can_begin | (b <= a)
    jumped = getattr(solution.controller_state, "jumped", jnp.zeros(2, bool))
    lost = solution.event_mask[1] if is_adaptive and solution.event_mask else jnp.array(False)
    end = a + solution.ts[1][0] * speed
    return Path(points, riders, end, last[0], stopped & ~lost, solved, jumped, lost)


def gradient_is_lost(now: AbstractModel, state: Tracked, alpha: Scalar) -> Bool[Array, ""]:
    """Whether a step that an optimiser scales up has sunk towards the solver's own errors.

    The optimiser's rate then rises until the students burst out again. When they do so depends on
    the logarithm of the least gradient, and so on those errors.
    """
    squares, variances = mean_signal(now, World.of(now), state, alpha), shares_of(now).variances
    size = jnp.max(squares, axis=1) / jnp.max(variances)
    scaled = jnp.max(squares * now.optimizer.pace(state.extras) ** 2, axis=1)
    return jnp.any((size < _VANISHED) | ((size < _FAINT) & (scaled < _SUNK)))


def _watch(problem: Problem, low: Scalar, high: Scalar, speed: Scalar, end: Scalar) -> Watch | None:
    if not any(problem.suspects):
        return None
    chart, (model, speed) = problem.chart, jax.lax.stop_gradient((problem.model, speed))

    def alpha(u: Scalar) -> Scalar:
        return jnp.minimum(low + u * speed, high)

    def flow(u: Scalar, x: Point) -> Point:
        # In units of the terms at the stretch's ends, which do not jump with the flow.
        found = chart.flow(model.at(alpha(u)), x, alpha(u))
        terms = jnp.maximum(*(chart.terms(model.at(t), x) for t in (low, high)))
        return jax.lax.stop_gradient(found / terms)

    def branch(suspect: Suspect | None) -> Any:
        return suspect and (lambda u, x: suspect.branch(chart.state(x), alpha(u)))

    in_time, in_state = map(branch, problem.suspects)
    return Watch(flow, in_time, in_state, low / speed, end)


def _shared(twins: Bool[Array, "n n copies"], rates: Array, noise: Array) -> Array:
    """Each coordinate's rate, copied from the first that began equal and agrees within noise."""
    same = twins & (abs(rates[:, None] - rates) <= 10 * noise)
    if rates.shape[1] == 1:
        return rates[jnp.argmax(same[..., 0], axis=1)]
    # A gather would not vectorise along the bands.
    places = np.arange(len(rates))[:, None]
    first = jnp.min(jnp.where(same, places, len(rates)), axis=1, keepdims=True)
    return jnp.sum(jnp.where(places == first, rates, 0), axis=1)


def _clipped(x: Array, low: Any, high: Any) -> Array:
    """The clipped value, with the derivative of x. Rounding must not cost an end its derivative."""
    finite = jnp.minimum(x, _LONGEST**2)
    fixed = jax.lax.stop_gradient(finite)
    return jax.lax.stop_gradient(jnp.clip(finite, low, high)) + (finite - fixed)
