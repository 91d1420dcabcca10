"""How long a plateau lasts."""

import functools
from typing import NamedTuple

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from .._base.checks import Range
from .._core.bands import Tracked
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.state import Start, heaviest, specialization
from .._core.tracking import to_tracked
from .._core.verbs import Prepared, verb
from .._jax.derivatives import batched_alike
from .._jax.program import HostProgram
from .._results.driver import Remedy, Settings, drive
from .._results.number import Number, value_only
from .._results.resolution import ConfirmOrder
from .._results.starts import StartLike, single_start
from .._results.status import Status, first_of, nan_unless
from .._user_code.admission import admit_for_theory
from .chart import Chart, Point
from .fixed_points import ADVICE, at_asymptote
from .path import follow
from .size import WITH_JACOBIAN, check_size
from .solvers import Solver, make_solver, try_stiff_solver

_FRACTION = Range(0, 1, open_low=True, open_high=True)
# A smaller share of the overlaps is no specialisation, and no miss of the target either: a fixed
# point that is a double root has only half the digits.
_RESOLVED = 1e-7
_ADVICE = ADVICE | {
    Status.not_converged: (
        "the plateau is too long for the solver, as it is very near a transition; raise max_steps"
    )
}


@value_only
@verb
def escape_time(
    model: AbstractModel,
    fraction: ArrayLike = 0.2,
    *,
    start: StartLike = None,
    throw: bool = True,
    max_steps: int = Solver.max_steps,
    solver: diffrax.AbstractSolver | str | None = None,
) -> Prepared[Number]:
    """The α at which specialisation first reaches that fraction of the asymptote's.

    It is `inf` if the network never specialises, be it for drift, for decay or for an exact
    symmetry of the start. The derivatives of `inf` are NaN. Where the teachers' overlaps or the
    tasks' weights follow schedules, specialisation is measured with their final values.

    >>> round(float(escape_time(jd.SCM(eta=0.5, delta=0.005))), 2)
    343.94
    """
    check_size("escape_time", model, matrices=WITH_JACOBIAN)
    model = admit_for_theory(model)
    check_can_specialise(model)
    fraction = jnp.asarray(_FRACTION.scalar("fraction", fraction))
    model.timeline.check_settles()
    start = single_start(model, start)
    first = Settings(model, make_solver(Solver.rtol, Solver.atol, max_steps, solver))
    remedies: list[Remedy[Solver, Number]] = [ConfirmOrder(model, start)]
    if solver is None:
        remedies.insert(0, functools.partial(try_stiff_solver, start))

    def solve(settings: Settings[Solver]) -> Number:
        return _escape_time(settings.model, start, fraction, settings.solver)

    return Prepared(lambda: drive(solve, first, remedies).raise_if_failed(throw, _ADVICE))


def check_can_specialise(model: AbstractModel) -> None:
    if model.shape[1] < 2:
        raise ValueError(
            f"model must have M >= 2 teachers to specialise on, got M = {model.shape[1]}"
        )


class _Escape(NamedTuple):
    """All that the time of the escape depends on."""

    model: AbstractModel
    start: Start
    target: Array  # the specialisation to be reached


@HostProgram
def _escape_time(model: AbstractModel, start: Start, fraction: Array, solver: Solver) -> Number:
    chart, begin = Chart.of(model, start), start.alpha
    final, located = at_asymptote(_specialization, model, start)
    code = first_of((~_FRACTION.holds(fraction), Status.invalid_input), otherwise=located.code)
    specialises = (code == Status.ok) & (
        final > _RESOLVED * jnp.max(abs(chart.state(located.root.x).R))
    )
    at_once = _specialization(model, to_tracked(model, start.state, begin)) >= fraction * final
    waits = specialises & ~at_once

    problem = _Escape(model, start, fraction * final)
    end = begin + jnp.where(waits, located.horizon, 0)
    crossing = functools.partial(_excess, chart, problem=jax.lax.stop_gradient(problem))
    outcome = follow(*jax.lax.stop_gradient((model, start, end[None])), solver, crossing).outcome
    # The root finder's own verdict is no guide: rounding can keep it from its tolerance.
    crossed = waits & (abs(crossing(outcome.last)) < _RESOLVED * final)
    code = first_of((waits & ~crossed & ~outcome.solved, Status.not_converged), otherwise=code)

    time = _with_derivatives(chart, solver, problem, jnp.where(crossed, outcome.end, begin))
    time = jnp.where(crossed, time, begin)
    inputs = model, start.state, fraction
    finite = nan_unless(crossed | (specialises & at_once), time, inputs)
    never = (code == Status.ok) & ~crossed & ~(specialises & at_once)
    arguments = {"fraction": fraction, "start": start}
    return Number(model, code, _infinite_where(never, finite), "escape_time", arguments)


def _specialization(model: AbstractModel, state: Tracked) -> Array:
    """The specialisation on the final teachers of the task whose final weight is largest."""
    found = measure(model, state, jnp.inf)
    return specialization(heaviest(found["R"], found.get("hidden_overlaps")))


def _excess(chart: Chart, x: Point, problem: _Escape) -> Array:
    return _specialization(problem.model, chart.state(x)) - problem.target


def _with_derivatives(chart: Chart, solver: Solver, problem: _Escape, time: Array) -> Array:
    """`time`, with the implicit derivatives of the time at which `_excess` crosses zero."""

    @eqx.filter_custom_jvp
    @batched_alike
    def crossing(problem: _Escape, time: Array) -> Array:
        return time

    @crossing.def_jvp
    def crossing_jvp(
        primals: tuple[_Escape, Array], tangents: tuple[_Escape, Array]
    ) -> tuple[Array, Array]:
        problem, time = primals[0], crossing(*primals)

        def excess(problem: _Escape) -> tuple[Array, Point]:
            path = follow(problem.model, problem.start, time[None], solver)
            x = nan_unless(path.code == Status.ok, path.points[0], problem)
            return _excess(chart, x, problem), x

        # Only the numbers that vary are differentiated, since those size the solver's steps.
        (_, x), (change, _) = eqx.filter_jvp(excess, (problem,), (tangents[0],))
        along = functools.partial(_excess, chart, problem=problem)
        speed = jax.jvp(along, (x,), (chart.flow(problem.model, x, time),))[1]
        later, of_clock = time > problem.start.alpha, tangents[0].start.alpha
        at_once = 0.0 if of_clock is None else jnp.where(later, 0, of_clock)
        return time, jnp.where(later, -1 / speed, 0) * change + at_once

    return crossing(problem, time)


@jax.custom_jvp
def _infinite_where(never: Array, time: Array) -> Array:
    """Keeps the NaN derivatives that `where` would turn into zeros."""
    return jnp.where(never, jnp.inf, time)


_infinite_where.defjvp(lambda primals, tangents: (_infinite_where(*primals), tangents[1]))
