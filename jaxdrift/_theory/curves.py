"""The learning curve for N → ∞."""

from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._checks import (
    checks_passed,
    numbers,
    require_float64,
    times,
    times_valid,
)
from .._models.base import AbstractModel, check_model
from .._models.state import State, StateAt, realisable
from .._results.coarseness import warn_if_coarse_from
from .._results.curve import Curve
from .._results.starts import resolve_start
from .._results.status import Status, first_of, nan_unless
from .chart import Chart
from .path import Solver, follow, make_solver

ADVICE = {
    Status.diverged: "the students grow without bound; lower eta or add weight decay (gamma)",
    Status.not_converged: (
        "the solver ran out of steps, or a function of the model gave NaN; raise max_steps, pass "
        "solver='stiff' if the time scales are far apart, or use asymptote for the end of the curve"
    ),
}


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
    model.timeline.check(begin, alphas[-1])
    settings = make_solver(rtol, atol, max_steps, solver, adjoint)
    checks_passed()
    # An undeclared jump makes the flow rough and the solver slow, so this is said beforehand.
    warn_if_coarse_from(model, state, begin)
    name = solver if isinstance(solver, str) else type(solver).__name__
    options = {"rtol": settings.rtol, "atol": settings.atol, "max_steps": settings.max_steps}
    options |= {} if solver is Solver.method else {"solver": name}
    curve = curves(model, state, numbers("begin", begin), alphas, settings, tuple(options.items()))
    return curve.raise_if_failed(throw, ADVICE)


@eqx.filter_jit
def curves(
    model: AbstractModel, start: State, begin: Any, alphas: Array, solver: Solver, options: Any = ()
) -> Curve:
    """`integrate` without its checks."""
    chart = Chart.of(start)

    def one(start: State) -> dict[str, Any]:
        valid = model.valid(begin, alphas[-1]) & realisable(start) & times_valid(alphas, begin)
        # Diffrax raises on bad times even with throw=False.
        t0, ts = jnp.where(valid, begin, 0), jnp.where(valid, alphas, 0)
        path = follow(model, chart, chart.point(start), t0, ts, solver)
        values = jax.vmap(model.measure)(jax.vmap(chart.state)(path.points), ts)
        code = first_of((~valid, Status.invalid_input), otherwise=path.code)
        code = first_of(
            (code != Status.ok, code), (jnp.isnan(values["error"]).any(), Status.not_converged)
        )
        return nan_unless(code == Status.ok, values, (model, start, alphas)) | {"code": code}

    found = (one if start.R.ndim == 2 else jax.vmap(one))(start)
    return Curve(model=model, alpha=alphas, start=StateAt(start, begin), options=options, **found)
