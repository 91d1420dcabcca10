"""The learning curve for N → ∞."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, Float

from .._checks import POSITIVE, integer, numbers, require_float64, times, times_valid
from .._models.base import AbstractModel, check_model
from .._models.state import RUNAWAY, State, realisable
from .._results.curve import Curve
from .._results.starts import resolve_start
from .._results.status import Status, first_of, nan_unless
from .chart import Chart, Point, rate

_ADVICE = {
    Status.diverged: "the students grow without bound; lower eta or add weight decay (gamma)",
    Status.not_converged: (
        "the solver ran out of steps; raise max_steps, pass solver='stiff' if the "
        "time scales are far apart, or use asymptote for the end of the curve"
    ),
}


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
    return Solver(rtol, atol, integer("max_steps", max_steps, 1), method, adjoint)


def integrate(
    model: AbstractModel,
    alphas: Any,
    *,
    start: Any = None,
    throw: bool = True,
    rtol: float = Solver.rtol,
    atol: float = Solver.atol,
    max_steps: int = Solver.max_steps,
    solver: diffrax.AbstractSolver | str = Solver.method,
    adjoint: diffrax.AbstractAdjoint = Solver.adjoint,
) -> Curve:
    """The exact learning curve for N → ∞ at the times `alphas` (α = examples / N).

    `start` is a `State` at α = 0, a batch of them, or an earlier `Curve` or `Runs`, whose clock
    goes on. With the default tolerances the error is right to 10⁻⁶ relative plus 10⁻¹⁰ absolute.
    Derivatives are reverse-mode; pass `adjoint=diffrax.ForwardMode()` for forward mode.

    >>> curve = integrate(jd.SCM(eta=0.5, delta=0.005), [10, 400])
    >>> [round(float(e), 7) for e in curve.error]
    [0.019861, 0.0132852]
    """
    require_float64("The theory")
    check_model(model)
    state, begin = resolve_start(model, start)
    alphas = times(alphas, begin)
    settings = make_solver(rtol, atol, max_steps, solver, adjoint)
    curve = _curves(model, state, numbers("begin", begin), alphas, settings)
    return curve.raise_if_failed(throw, _ADVICE)


@eqx.filter_jit
def _curves(
    model: AbstractModel, start: State, begin: Array, alphas: Array, solver: Solver
) -> Curve:
    chart = Chart(*model.shape)

    def one(start: State) -> dict[str, Any]:
        valid = model.valid() & realisable(start) & times_valid(alphas, begin)
        # Diffrax raises on bad times even with throw=False.
        t0, ts = jnp.where(valid, begin, 0), jnp.where(valid, alphas, 0)
        solution = follow(model, chart.point(start), t0, ts[-1], diffrax.SaveAt(ts=ts), solver)
        assert solution.ys is not None
        states = jax.vmap(chart.state)(solution.ys)
        values = {
            "error": jax.vmap(model.error)(states, ts),
            "R": states.R,
            "Q": states.Q,
            "observables": jax.vmap(model.observables)(states, ts),
        }
        solved = (solution.result == diffrax.RESULTS.successful) & jnp.isfinite(states.Q).all()
        code = first_of(
            (~valid, Status.invalid_input),
            (solution.result == diffrax.RESULTS.event_occurred, Status.diverged),
            (~solved, Status.not_converged),
        )
        return nan_unless(code == Status.ok, values, (model, start, alphas)) | {"code": code}

    return Curve(model=model, alpha=alphas, **(one if start.R.ndim == 2 else jax.vmap(one))(start))


def follow(
    model: AbstractModel,
    x0: Point,
    t0: Float[Array, ""],
    t1: Float[Array, ""],
    saveat: diffrax.SaveAt,
    solver: Solver,
    event: diffrax.Event | None = None,
) -> diffrax.Solution:
    """Integrates the flow until t1 or the event, which by default is that it runs away."""
    chart = Chart(*model.shape)
    fixed, origin = jax.lax.stop_gradient((model, x0))
    limit = RUNAWAY * jnp.maximum(chart.size(origin), 1)
    twins = origin[:, None] == origin

    def flow(alpha: Any, x: Point, model: AbstractModel) -> Point:
        # An exact symmetry of the start lasts for ever, but rounding would break it and so end a
        # plateau at an arbitrary time. Coordinates that began equal share a rate that they have
        # in common to within rounding.
        slope = chart.flow(model, x, alpha)
        value, at = jax.lax.stop_gradient((slope, x))
        same = twins & (abs(value[:, None] - value) <= 10 * chart.noise(fixed, at))
        return slope + (value[jnp.argmax(same, axis=1)] - value)

    # Step sizes answer to the state and not to its derivatives, which move even from a start at
    # rest. So steps grow slowly, and from such a start they stay small.
    rests = jnp.all(abs(chart.flow(fixed, origin, t0)) <= 1e3 * chart.noise(fixed, origin))
    dtmax = jax.lax.stop_gradient(jnp.where(rests, 1 / (max(model.shape) * rate(fixed)), jnp.inf))
    return diffrax.diffeqsolve(
        diffrax.ODETerm(flow),
        solver.method,
        t0,
        t1,
        jnp.nan_to_num(0.01 / abs(rate(fixed)), nan=1.0),
        x0,
        model,
        saveat=saveat,
        stepsize_controller=diffrax.PIDController(
            solver.rtol, solver.atol, dtmax=dtmax, factormax=1.2
        ),
        event=event or diffrax.Event(lambda t, y, args, **_: chart.size(y) > limit),
        adjoint=solver.adjoint,
        max_steps=solver.max_steps,
        throw=False,
    )
