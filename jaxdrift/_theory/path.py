"""Follows the flow through time, landing on the model's jumps and switches."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, Bool, Float, Int

from .._checks import POSITIVE, integer
from .._models.base import AbstractModel
from .._models.state import RUNAWAY
from .._results.status import Status, first_of
from .._trees import select
from .chart import Chart, Point

Scalar = Float[Array, ""]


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
    return Solver(rtol, atol, integer("max_steps", max_steps, 1), method, adjoint)


class Rider(NamedTuple):
    """A quantity that is integrated along with the state and does not act on it."""

    first: Any = None
    # Its derivative, from the model at that time, the point, its own value and α.
    rate: Callable[[AbstractModel, Point, Any, Any], Any] = lambda *_: None
    # Its value after a switch, from the point before, its own value and the overlap.
    switched: Callable[[Point, Any, Any], Any] = lambda x, value, overlap: value
    # The size of its error, which is given in units of the solver's tolerance.
    norm: Callable[[Any], Any] = lambda error: optimistix.rms_norm(error)


class Path(NamedTuple):
    """The points and the rider's values at the times asked for, and how the solve ended."""

    points: Float[Array, "T n"]
    riders: Any
    end: Scalar
    last: Point
    stopped: Bool[Array, ""]  # by the event
    solved: Bool[Array, ""]  # to the last time

    @property
    def code(self) -> Int[Array, ""]:
        """The status, if the event is the default one."""
        solved = self.solved & jnp.isfinite(self.points).all()
        return first_of((self.stopped, Status.diverged), (~solved, Status.not_converged))


class _Problem(NamedTuple):
    model: AbstractModel
    chart: Chart
    solver: Solver
    event: diffrax.Event
    rider: Rider
    longest_step: Any


def follow(
    model: AbstractModel,
    chart: Chart,
    x0: Point,
    t0: Any,
    ts: Float[Array, " T"],
    solver: Solver,
    event: diffrax.Event | None = None,
    rider: Rider = Rider(),  # noqa: B008
) -> Path:
    """Integrates the flow until ts[-1] or the event, which by default is that it runs away.

    The event sees y = (point, rider).
    """
    limit = RUNAWAY * jnp.maximum(chart.extent(jax.lax.stop_gradient(x0)), 1)
    event = event or diffrax.Event(lambda t, y, args, **_: chart.extent(y[0]) > limit)
    timeline, t1 = model.timeline, ts[-1]
    problem = _Problem(model, chart, solver, event, rider, timeline.longest_step(t1 - t0))
    if not timeline:
        return _solve(problem, (x0, rider.first), t0, ts, 1.0, lambda t: t)

    # Each piece between two breaks is solved on [0, 1], so that derivatives reach the breaks.
    times, overlaps = timeline.breaks()
    overlaps = jnp.append(1, jnp.where((times > t0) & (times <= t1), overlaps, 1))
    times = jnp.where(times <= t0, t0, jnp.where(times >= t1, t1, times))
    begins, ends = jnp.append(t0, times), jnp.append(times, t1)
    owner = jnp.sum(ts[:, None] >= times, axis=1)

    def piece(carry: tuple[Path, Any], each: Any) -> tuple[tuple[Path, Any], None]:
        (path, value), (index, a, b, overlap) = carry, each
        goes, x = path.solved, path.last
        span = jnp.where(goes, b - a, 0)
        y0 = jnp.where(chart.is_R, overlap * x, x), rider.switched(x, value, overlap)
        share = (ts - a) / jnp.where(span > 0, span, 1)
        share = jnp.where(share < 0, 0, jnp.where(share > 1, 1, share))

        def alpha(s: Any) -> Scalar:
            # A schedule has its next value at b already.
            exact, (low, high) = a + s * span, jax.lax.stop_gradient((a, b))
            inside = jnp.maximum(low, jnp.minimum(exact, high * (1 - 4e-16)))
            return exact + jax.lax.stop_gradient(inside - exact)

        new = _solve(problem, y0, 0.0, jnp.append(share, 1), span, alpha)
        points, riders = jax.tree.map(
            lambda own, old: jnp.where(
                (owner == index).reshape(-1, *[1] * (old.ndim - 1)), own[:-1], old
            ),
            new[:2],
            path[:2],
        )
        value = select(new.solved, jax.tree.map(lambda x: x[-1], new.riders), value)
        new = new._replace(points=points, riders=riders, end=a + new.end * span)
        return (select(goes, new, path), value), None

    blank = jax.tree.map(lambda x: jnp.zeros((len(ts), *jnp.shape(x))), (x0, rider.first))
    first = Path(blank[0], blank[1], jnp.asarray(t0, float), x0, jnp.array(False), jnp.array(True))
    pieces = jnp.arange(len(begins)), begins, ends, overlaps
    return jax.lax.scan(piece, (first, rider.first), pieces)[0][0]


def _solve(
    problem: _Problem, y0: Any, t0: Any, ts: Array, speed: Any, alpha: Callable[[Any], Any]
) -> Path:
    """A smooth stretch, in a time t along which α = alpha(t) grows at that speed."""
    model, chart, solver, event, rider, longest = problem
    fixed, origin = jax.lax.stop_gradient((model, y0[0]))
    twins = origin[:, None] == origin

    def flow(t: Any, y: Any, model: AbstractModel) -> Any:
        # An exact symmetry of the start lasts for ever, but rounding would break it and so end a
        # plateau at an arbitrary time. Coordinates that began equal share a rate that they have
        # in common to within rounding.
        now = model.at(alpha(t))
        slope = chart.flow(now, y[0], alpha(t))
        value, noise = jax.lax.stop_gradient((slope, chart.noise(now, y[0])))
        same = twins & (abs(value[:, None] - value) <= 10 * noise)
        slope += value[jnp.argmax(same, axis=1)] - value
        return jax.tree.map(lambda x: speed * x, (slope, rider.rate(now, y[0], y[1], alpha(t))))

    # Step sizes answer to the state and not to its derivatives, which move even from a start at
    # rest. So steps grow slowly, and from such a start they stay small.
    at_first = fixed.at(alpha(t0))
    rate = jnp.maximum(at_first.rate(), fixed.at(alpha(ts[-1])).rate())
    rests = jnp.all(
        abs(chart.flow(at_first, origin, alpha(t0))) <= 1e3 * chart.noise(at_first, origin)
    )
    longest = jnp.minimum(longest, jnp.where(rests, 1 / (max(model.shape) * rate), jnp.inf))
    first = jnp.minimum((0.1 if model.timeline else 0.01) / abs(rate), longest)
    first, longest = jax.lax.stop_gradient(
        [jnp.where((speed > 0) & (x > 0), x / speed, 1.0) for x in (first, longest)]
    )

    def norm(error: Any) -> Any:
        own = optimistix.rms_norm(error[0])
        return own if rider.first is None else jnp.maximum(own, rider.norm(error[1]))

    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(flow),
        solver.method,
        t0,
        ts[-1],
        first,
        y0,
        model,
        saveat=diffrax.SaveAt(subs=[diffrax.SubSaveAt(ts=ts), diffrax.SubSaveAt(t1=True)]),
        stepsize_controller=diffrax.PIDController(
            solver.rtol, solver.atol, dtmax=longest, factormax=1.2, norm=norm
        ),
        event=event,
        adjoint=solver.adjoint,
        max_steps=solver.max_steps,
        throw=False,
    )
    assert solution.ts is not None and solution.ys is not None
    (points, riders), (last, _) = solution.ys
    outcomes = diffrax.RESULTS.event_occurred, diffrax.RESULTS.successful
    stopped, solved = (jnp.asarray(solution.result == outcome) for outcome in outcomes)
    return Path(points, riders, solution.ts[1][0], last[0], stopped, solved)
