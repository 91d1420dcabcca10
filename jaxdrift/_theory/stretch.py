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

from .._checks import POSITIVE, integer
from .._core.model import AbstractModel
from .._results.status import Status, first_of
from .chart import Chart, Point

Scalar = Float[Array, ""]

# A stretch is solved for at least this long, in units of its fastest time. The solver's
# interpolation then has the right slope at a record even if the stretch has no length.
_SHORTEST = 1e-7
_ROUNDED = 1e-14  # relative
_LONGEST = 1e150  # stands for an endless stretch


class Solver(eqx.Module):
    """How a curve is integrated."""

    rtol: float = 1e-10
    atol: float = 1e-12
    max_steps: int = 1_000_000
    method: diffrax.AbstractSolver = diffrax.Tsit5()
    adjoint: diffrax.AbstractAdjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=256)


def make_solver(
    rtol: Any, atol: Any, max_steps: Any, method: Any, adjoint: Any = Solver.adjoint
) -> Solver:
    rtol, atol = float(POSITIVE.scalar("rtol", rtol)), float(POSITIVE.scalar("atol", atol))
    if method == "stiff":
        # Diffrax's default root finder takes rounding errors for divergence once the flow rests.
        method = diffrax.Kvaerno5(root_finder=optimistix.Chord(rtol / 10, atol / 10))
    if not isinstance(method, diffrax.AbstractAdaptiveSolver):
        raise TypeError(f"solver must be 'stiff' or an adaptive Diffrax solver, got {method!r}")
    if not isinstance(adjoint, diffrax.AbstractAdjoint):
        raise TypeError(f"adjoint must be one of Diffrax's, got {adjoint!r}")
    if isinstance(adjoint, diffrax.BacksolveAdjoint | diffrax.ImplicitAdjoint):
        raise ValueError(
            f"adjoint cannot be a {type(adjoint).__name__}, which Diffrax does not allow for a "
            "curve's records; leave it out, or use RecursiveCheckpointAdjoint, ForwardMode or "
            "DirectAdjoint"
        )
    return Solver(rtol, atol, integer("max_steps", max_steps, 1), method, adjoint)


class Rider(NamedTuple):
    """A quantity that is integrated along with the state and does not act on it."""

    first: Any = None
    # Its derivative, from the model at that time, the point, its own value and α.
    rate: Callable[[AbstractModel, Point, Any, Any], Any] = lambda *_: None
    # Its value after a switch, from the point before, its own value and the frame's move.
    switched: Callable[[Point, Any, Any], Any] = lambda x, value, move: value
    # The size of its error, which is given in units of the solver's tolerance.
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

    @property
    def code(self) -> Int[Array, ""]:
        """The status, if the event is the default one."""
        solved = self.solved & jnp.isfinite(self.points).all()
        return first_of((self.stopped, Status.diverged), (~solved, Status.not_converged))


class Problem(NamedTuple):
    model: AbstractModel
    chart: Chart
    solver: Solver
    event: diffrax.Event
    rider: Rider
    longest_step: Any


# Diffrax checks the first step and the times of the records in callbacks to Python, and a program
# that has one cannot be stored. Ours are right by construction, so these two classes hand them to
# the solver's loop directly. The checks then have no effect, and JAX drops them.


class _Controller(diffrax.PIDController):
    first: Any = None

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, dt0: Any, *rest: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        return super().init(terms, t0, t1, y0, self.first, *rest)


class _Unchecked(diffrax.AbstractAdjoint):
    adjoint: diffrax.AbstractAdjoint
    times: Array

    def loop(self, *, saveat: Any, **rest: Any) -> Any:  # pyright: ignore[reportIncompatibleMethodOverride]
        saveat = eqx.tree_at(lambda x: x.subs[0].ts, saveat, self.times)
        return self.adjoint.loop(saveat=saveat, **rest)


def solve_stretch(problem: Problem, y0: Any, a: Scalar, b: Scalar, ts: Float[Array, " T"]) -> Path:
    """From y0 = (point, rider) at α = a up to b. Records outside of that are those of its ends.

    The solver's own time u runs from 0 to a fixed length, so that derivatives reach a and b. Its
    unit is the flow's fastest time, since an implicit solver's tolerance applies to dy/du.
    """
    model, chart, solver, event, rider, longest = problem
    fixed, origin, low, high = jax.lax.stop_gradient((model, y0[0], a, b))
    # A schedule has its next value at b already.
    high = jnp.maximum(low, high * (1 - 4e-16))
    rate = jnp.maximum(*(chart.paced(fixed.at(alpha), origin).rate() for alpha in (low, high)))
    rate, shortest = jax.lax.stop_gradient((rate, _SHORTEST / jnp.fmax(rate, 1)))
    span = jnp.where(b - a > shortest, jnp.minimum(b - a, _LONGEST), shortest)
    length = jax.lax.stop_gradient(jnp.fmin(jnp.fmax(span * rate, 1), _LONGEST))
    speed = span / length
    # Overlaps with a frame are worked out from those with the teachers, and so are rounded.
    rounding = _ROUNDED if chart.has_hidden else 0
    twins = [abs(x[:, None] - x) <= rounding * abs(x) for x in chart.blocks(origin)]

    def flow(u: Any, y: Any, model: AbstractModel) -> Any:
        alpha = _clipped(a + u * speed, low, high)
        now = model.at(alpha)
        slope = chart.flow(now, y[0], alpha)
        # An exact symmetry of the start lasts for ever, but rounding would break it and so end a
        # plateau at an arbitrary time. Coordinates that began equal share a rate that they have
        # in common to within rounding.
        value, noise = jax.lax.stop_gradient((slope, chart.noise(now, y[0])))
        shared = map(_shared, twins, chart.blocks(value), chart.blocks(noise))
        slope += jnp.concatenate([x.ravel() for x in shared]) - value
        return jax.tree.map(lambda x: speed * x, (slope, rider.rate(now, y[0], y[1], alpha)))

    # Step sizes answer to the state and not to its derivatives, which move even from a start at
    # rest. So steps grow slowly, and from such a start they stay small.
    at_first = fixed.at(low)
    first_slope = chart.flow(at_first, origin, low)
    rests = jnp.all(abs(first_slope) <= 1e3 * chart.noise(at_first, origin))
    longest = jnp.minimum(longest, jnp.where(rests, 1 / (max(model.shape) * rate), jnp.inf))
    first = jnp.minimum((0.1 if model.timeline else 0.01) / abs(rate), longest)
    first, longest = jax.lax.stop_gradient(
        [jnp.where(x > 0, x / speed, 1.0) for x in (first, longest)]
    )

    atol = solver.atol
    if chart.layout.bands:
        atol *= jnp.min(jnp.stack([chart.fineness(fixed.at(alpha)) for alpha in (low, high)]))

    def norm(error: Any) -> Any:
        own = optimistix.rms_norm(error[0])
        return own if rider.first is None else jnp.maximum(own, rider.norm(error[1]))

    # From a flow that is NaN the solver would try ever smaller steps, until it has none left.
    can_begin = jnp.isfinite(first_slope).all()
    length = jnp.where(can_begin, length, 0)
    top = jnp.where(b - a > shortest, length, jnp.fmax(b - a, 0) / speed)
    own_times = _clipped((ts - a) / speed, 0, jnp.minimum(top, length))
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(flow),
        solver.method,
        0.0,
        length,
        None,
        y0,
        model,
        saveat=diffrax.SaveAt(subs=[diffrax.SubSaveAt(ts=own_times), diffrax.SubSaveAt(t1=True)]),
        stepsize_controller=_Controller(
            solver.rtol, atol, dtmax=longest, factormax=1.2, norm=norm, first=first
        ),
        event=event,
        adjoint=_Unchecked(solver.adjoint, own_times),
        max_steps=solver.max_steps,
        throw=False,
    )
    assert solution.ts is not None and solution.ys is not None
    (points, riders), (last, _) = solution.ys
    outcomes = diffrax.RESULTS.event_occurred, diffrax.RESULTS.successful
    stopped, solved = (jnp.asarray(solution.result == outcome) for outcome in outcomes)
    solved &= can_begin | (b <= a)
    return Path(points, riders, a + solution.ts[1][0] * speed, last[0], stopped, solved)


def _shared(twins: Bool[Array, "n n copies"], rates: Array, noise: Array) -> Array:
    """For each coordinate, the rate of its first twin whose rate is the same within the noise."""
    same = twins & (abs(rates[:, None] - rates) <= 10 * noise)
    if rates.shape[1] == 1:
        return rates[jnp.argmax(same[..., 0], axis=1)]
    # A gather would not vectorise along the copies.
    places = np.arange(len(rates))[:, None]
    first = jnp.min(jnp.where(same, places, len(rates)), axis=1, keepdims=True)
    return jnp.sum(jnp.where(places == first, rates, 0), axis=1)


def _clipped(x: Array, low: Any, high: Any) -> Array:
    """The clipped value, with the derivative of x. Rounding must not cost an end its derivative."""
    finite = jnp.minimum(x, _LONGEST**2)
    fixed = jax.lax.stop_gradient(finite)
    return jax.lax.stop_gradient(jnp.clip(finite, low, high)) + (finite - fixed)
