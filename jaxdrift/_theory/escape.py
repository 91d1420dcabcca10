"""How long a plateau lasts."""

import functools
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optimistix
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._checks import Range, checks_passed, require_float64
from .._models.base import AbstractModel, check_model
from .._models.state import State, StateAt, specialization
from .._results.coarseness import warn_if_coarse_from
from .._results.number import Number, bare
from .._results.starts import single_start
from .._results.status import Status, first_of, nan_unless
from .chart import Chart, Point
from .fixed_points import ADVICE, at_asymptote
from .path import Solver, follow, make_solver

_FRACTION = Range(0, 1, open_low=True, open_high=True)
_ADVICE = ADVICE | {
    Status.not_converged: (
        "the plateau is too long for the solver, as it is very near a transition; raise "
        "max_steps or pass solver='stiff'"
    )
}


@bare
def escape_time(
    model: AbstractModel,
    fraction: Any = 0.2,
    *,
    start: Any = None,
    throw: bool = True,
    max_steps: int = Solver.max_steps,
    solver: diffrax.AbstractSolver | str = Solver.method,
) -> Number:
    """The α at which specialisation first reaches that fraction of the asymptote's.

    It is `inf` if the network never specialises, be it for drift, for decay or for an exact
    symmetry of the start. The derivatives of `inf` are NaN.

    >>> round(float(escape_time(jd.SCM(eta=0.5, delta=0.005))), 2)
    343.94
    """
    require_float64("The theory")
    check_model(model)
    check_can_specialise(model)
    fraction = _FRACTION.scalar("fraction", fraction)
    model.timeline.check_settles()
    state, begin = single_start(model, start)
    settings = make_solver(Solver.rtol, Solver.atol, max_steps, solver)
    checks_passed()
    warn_if_coarse_from(model, state, begin)
    result = _escape_time(model, state, jnp.asarray(begin, float), jnp.asarray(fraction), settings)
    return result.raise_if_failed(throw, _ADVICE)


def check_can_specialise(model: AbstractModel) -> None:
    if model.shape[1] < 2:
        raise ValueError(
            f"model must have M >= 2 teachers to specialise on, got M = {model.shape[1]}"
        )


@eqx.filter_jit
def _escape_time(
    model: AbstractModel, start: State, begin: Array, fraction: Array, solver: Solver
) -> Number:
    chart = Chart.of(start)
    final, located = at_asymptote(
        lambda _, state: specialization(state.R), model, StateAt(start, begin)
    )
    code = first_of((~_FRACTION.holds(fraction), Status.invalid_input), otherwise=located.code)
    specialises = (code == Status.ok) & (final > 1e-7 * jnp.max(abs(chart.state(located.root.x).R)))
    at_once = specialization(start.R) >= fraction * final
    waits = specialises & ~at_once

    problem = model, chart.point(start), fraction * final
    end = begin + jnp.where(waits, located.horizon, 0)
    crossing = diffrax.Event(
        lambda t, y, args, **_: _excess(chart, y[0], jax.lax.stop_gradient(problem[2])),
        optimistix.Newton(rtol=1e-13, atol=1e-13),
    )
    fixed, x0, t0, t1 = jax.lax.stop_gradient((*problem[:2], begin, end))
    path = follow(fixed, chart, x0, t0, t1[None], solver, crossing)
    # The root finder's own verdict is no guide: rounding can keep it from its tolerance.
    crossed = waits & (abs(_excess(chart, path.last, problem[2])) < 1e-7 * final)
    code = first_of((waits & ~crossed & ~path.solved, Status.not_converged), otherwise=code)

    time = _moving(chart, solver, problem, begin, jnp.where(crossed, path.end, begin))
    time = jnp.where(crossed, time, begin)
    inputs = model, start, fraction
    finite = nan_unless(crossed | (specialises & at_once), time, inputs)
    never = (code == Status.ok) & ~crossed & ~(specialises & at_once)
    arguments = {"fraction": fraction, "start": StateAt(start, begin)}
    return Number(model, code, _infinite_where(never, finite), "escape_time", arguments)


def _excess(chart: Chart, x: Point, target: Array) -> Array:
    return specialization(chart.state(x).R) - target


def _moving(chart: Chart, solver: Solver, problem: Any, begin: Array, time: Array) -> Array:
    """The crossing's time, with the derivatives that keep the excess there zero."""

    @jax.custom_jvp
    def crossing(problem: Any, begin: Array, time: Array) -> Array:
        return time

    @crossing.defjvp
    def crossing_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
        problem, begin, _ = primals
        time = crossing(*primals)

        def excess(problem: Any, begin: Array) -> tuple[Array, Point]:
            model, x0, target = problem
            x = follow(model, chart, x0, begin, time[None], solver).last
            return _excess(chart, x, target), x

        gradient, x = jax.grad(excess, (0, 1), has_aux=True)(problem, begin)
        along = functools.partial(_excess, chart, target=problem[2])
        speed = jax.jvp(along, (x,), (chart.flow(problem[0], x, time),))[1]
        response = jnp.where(time > begin, -ravel_pytree(gradient)[0] / speed, 0)
        return time, response @ ravel_pytree(tangents[:2])[0] + jnp.where(
            time > begin, 0, tangents[1]
        )

    return crossing(problem, begin, time)


@jax.custom_jvp
def _infinite_where(never: Array, time: Array) -> Array:
    """Keeps the NaN derivatives that `where` would turn into zeros."""
    return jnp.where(never, jnp.inf, time)


_infinite_where.defjvp(lambda primals, tangents: (_infinite_where(*primals), tangents[1]))
