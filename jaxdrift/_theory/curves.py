"""The learning curve for N → ∞."""

import dataclasses
import functools
from typing import Any

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import (
    NumbersLike,
    all_hold,
    is_traced,
    may_be_traced,
    time_conditions,
    times,
    warn,
)
from .._base.host import compiler_options
from .._core.configured import is_valid
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.optimizer import signal_of
from .._core.orders import accuracy, integrands, is_costly, quadrature_order, refine_order
from .._core.state import Numbers, Start, State
from .._core.tracking import can_start
from .._core.verbs import Prepared, verb
from .._core.world import mixes_frame
from .._jax.program import HostProgram
from .._results.base import IF_TOO_COARSE
from .._results.curve import Curve
from .._results.driver import Remedy, Settings, drive
from .._results.resolution import ConfirmOrder
from .._results.starts import StartLike, start_of_flow
from .._results.status import Status, first_of, nan_unless
from .._user_code.admission import admit_for_theory
from .._user_code.symmetry import may_meet_saddles
from .chart import Chart
from .path import follow
from .sensitive import follow_and_check
from .size import WITH_JACOBIAN, check_size
from .solvers import (
    Solver,
    add_floor,
    default_solver,
    make_solver,
    needs_jacobian,
    try_stiff_solver,
)

# The default rtol and atol for a quadrature: within a learner's formulas, and over many fields. As
# with closed forms, rtol is at most 10⁻⁴ of the promised accuracy, since the escape from a plateau
# amplifies the solver's errors.
_FOR_QUADRATURES, _FOR_MANY_FIELDS = (1e-8, 1e-10), (1e-7, 1e-9)
_ACCURACY = 1e-6  # the relative accuracy of the error that is promised with closed forms
_LEAST_SLOTS = 32  # a curve's program records at least this many times

ADVICE = {
    Status.diverged: "the students grow without bound; lower eta or add weight decay (gamma)",
    Status.not_converged: (
        "the solver ran out of steps, or a function of the model gave NaN or left its field's "
        "range; check such functions, raise max_steps, or use asymptote for the end of the curve"
    ),
}
_SENSITIVE = (
    "the solver's errors have grown beyond the promised accuracy, as they do in chaos. attractor "
    "gives the mean error of such a motion. An rtol that you name is used as it is"
)
_IF_INACCURATE = {Status.inaccurate: f"either {_SENSITIVE}. Or else {IF_TOO_COARSE}"}


@verb
def integrate(
    model: AbstractModel,
    alphas: NumbersLike,
    *,
    start: StartLike = None,
    throw: bool = True,
    rtol: float = Solver.rtol,
    atol: float = Solver.atol,
    max_steps: int = Solver.max_steps,
    solver: diffrax.AbstractSolver | str | None = None,
    adjoint: diffrax.AbstractAdjoint = Solver.adjoint,
) -> Prepared[Curve]:
    """The exact learning curve for N → ∞ at the times `alphas` (α = examples / N).

    `start` is a `State` at α = 0, a batch of them, or an earlier `Curve` or `Runs`, whose clock
    goes on. With the default tolerances the error is right to 10⁻⁶ relative plus 10⁻¹⁰ absolute.
    A quadrature is less exact, so by default they are a hundred times as large for one within the
    learner's formulas, and a thousand times for one over four or more fields.
    The `solver` is by default Tsit5, or "stiff" where the time scales are far apart.
    From where that accuracy is lost, as in chaos, the curve is NaN and `inaccurate`.
    It has derivatives in both modes and to any order.

    >>> curve = integrate(jd.SCM(eta=0.5, delta=0.005), [10, 400])
    >>> [round(float(e), 7) for e in curve.error]
    [0.019861, 0.0132852]
    """
    check_size("integrate", model, alphas, WITH_JACOBIAN if needs_jacobian(solver) else 0)
    model = admit_for_theory(model)
    start = start_of_flow(model, start)
    ts: Numbers = times(alphas, start.alpha)
    model.timeline.check(start.alpha, ts[-1])
    chosen = make_solver(rtol, atol, max_steps, solver, adjoint)
    promised = None  # a tolerance that the user names is used as it is
    if rtol is Solver.rtol and atol is Solver.atol:
        promised = _ACCURACY if quadrature_order(model, start) is None else accuracy(model, start)
        chosen = make_solver(*_default_tolerances(model, start), max_steps, solver, adjoint)
    options = {"rtol": chosen.rtol, "atol": chosen.atol, "max_steps": chosen.max_steps}
    remedies: list[Remedy[Solver, Curve]] = [add_floor]
    if solver is None:
        chosen = default_solver(model, start, ts[-1], chosen)
        remedies.append(functools.partial(try_stiff_solver, start))
    else:
        options |= {"solver": solver if isinstance(solver, str) else type(solver).__name__}
    remedies.append(ConfirmOrder(model, start))

    def solve(settings: Settings[Solver]) -> Curve:
        # `ConfirmOrder` will check the first order with a finer one.
        is_checked = settings.model is model and quadrature_order(model, start) is not None
        finer = refine_order(model, start) if is_checked else None
        more = settings.solver, promised
        found = solve_at_times(solve_curves, settings.model, start, ts, *more, then=finer)
        return Curve(model=settings.model, start=start, options=tuple(options.items()), **found)

    def run() -> Curve:
        shortcut = None
        if _can_tell_if_floor_is_needed(model):
            shortcut = Settings(model, dataclasses.replace(chosen, has_floor=False))
        curve = drive(solve, Settings(model, chosen), remedies, shortcut)
        if _warns_of_lost_accuracy(curve):
            return curve
        return curve.raise_if_failed(throw, ADVICE | _IF_INACCURATE)

    return Prepared(run)


def _warns_of_lost_accuracy(curve: Curve) -> bool:
    """Warns if a curve has lost its accuracy on the way. If that is the only failure, the earlier
    times are still of use, so the call does not raise.
    """
    if is_traced(curve) or not (code := np.asarray(curve.code)).any():
        return False
    is_known = ~np.isnan(np.asarray(curve.error))
    is_cut = (code == Status.inaccurate) & is_known[..., 0]
    if is_cut.any():
        first = np.asarray(curve.alpha)[np.argmin(is_known[is_cut].all(axis=0))]
        warn(f"the curve is NaN from α = {first:g} on, since {_SENSITIVE}")
    return bool(np.all(is_cut | (code == Status.ok)))


def _default_tolerances(model: AbstractModel, start: Start) -> tuple[float, float]:
    if is_costly(model, start):
        return _FOR_MANY_FIELDS
    in_formulas = quadrature_order(model, start) is not None and not integrands(model)
    # An optimiser that divides by the size of the steps amplifies the solver's errors further.
    if in_formulas and signal_of(model) != "squares":
        return _FOR_QUADRATURES
    return Solver.rtol, Solver.atol


def _can_tell_if_floor_is_needed(model: AbstractModel) -> bool:
    """Whether the curve has the floor of `asymmetry.py`, but can be tried without. Few need it."""
    is_gradual = bool(model.schedules()) and model.timeline.is_gradual
    return is_gradual and may_meet_saddles(model) and not mixes_frame(model)


def solve_at_times(
    program: HostProgram,
    model: AbstractModel,
    start: Start,
    alphas: Numbers,
    *more: object,
    then: AbstractModel | None = None,
) -> dict[str, Any]:
    """The program's result at `alphas`, which are added as `alpha`. The last time is repeated up
    to a length that is a power of two, so that one compilation serves similar numbers of times.

    The program for the model `then`, which will be solved next, is compiled beside this one's.
    """
    if may_be_traced(model, start, alphas):
        return program(model, start, alphas, *more) | {"alpha": jnp.asarray(alphas)}
    T = len(alphas)
    slots = max(_LEAST_SLOTS, 1 << (T - 1).bit_length())
    arguments = start, alphas[np.minimum(np.arange(slots), T - 1)], *more
    meanwhile = None if then is None else lambda _: program.prepare(then, *arguments)
    found = program(model, *arguments, meanwhile=meanwhile)
    code, asked = found.pop("code"), (*[slice(None)] * (start.R.ndim - 2), slice(T))
    # NumPy cuts the padding off, since JAX would compile a program for each length.
    found = jax.tree.map(lambda x: np.asarray(x)[asked], found) | {"alpha": alphas}
    return jax.device_put(found) | {"code": code}


@functools.partial(HostProgram, options=compiler_options)
def solve_curves(
    model: AbstractModel, start: Start, alphas: Array, solver: Solver, promised: float | None = None
) -> dict[str, Any]:
    """The quantities and the `code` of a `Curve`, which is checked for any `promised` accuracy."""
    chart = Chart.of(model, start)

    def one(state: State) -> dict[str, Any]:
        valid, origin, ts = make_safe(model, start.with_state(state), alphas)
        if promised is None:
            path = follow(model, origin, ts, solver)
            points, is_accurate, code = path.points, jnp.array(True), path.code
        else:
            points, is_accurate, code = follow_and_check(model, origin, ts, solver, promised)
        values = jax.vmap(lambda x, alpha: measure(model, chart.state(x), alpha))(points, ts)
        code = first_of(
            (~valid, Status.invalid_input),
            (code != Status.ok, code),
            (jnp.isnan(values["error"]).any(), Status.not_converged),
        )
        values = nan_unless((code == Status.ok) & is_accurate, values, (model, state, alphas))
        is_lost = (code == Status.ok) & ~is_accurate.all()
        return values | {"code": first_of((is_lost, Status.inaccurate), otherwise=code)}

    return (one if start.R.ndim == 2 else jax.vmap(one))(start.state)


def make_safe(model: AbstractModel, start: Start, alphas: Array) -> tuple[Array, Start, Array]:
    """(valid, start, times). Invalid input gets the times 0, since Diffrax would raise on it."""
    valid = is_valid(model, start.alpha, alphas[-1]) & can_start(model, start.state, start.alpha)
    valid &= all_hold(time_conditions(alphas, start.alpha))
    return valid, start.with_clock(jnp.where(valid, start.alpha, 0)), jnp.where(valid, alphas, 0)
