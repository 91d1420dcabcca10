"""Which solver integrates a curve at first, and the remedies that change it after a failure."""

import dataclasses

import diffrax
import equinox as eqx
import numpy as np
import optimistix

from .._base.checks import POSITIVE, integer, is_traced, known_any
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.parts import extremes
from .._core.state import Start
from .._core.timeline import Setting
from .._core.world import drift_of
from .._results.base import AbstractResult
from .._results.driver import Attempt, Review, Settings, Solve, has_status
from .._results.status import Status
from .._user_code.reading import last_reading
from .chart import Chart
from .size import has_room_for_jacobian

# Tsit5 is stable for steps of up to about this many times the flow's fastest time.
_STABLE = 3.0
# Up to this many steps of Tsit5 take less time than the stiff solver needs to compile.
_FEW_STEPS = 1e5
_STIFF_RETRY_STEPS = 20_000  # the stiff solver takes some hundreds where it is of any use
# A stiff curve costs about this many explicit steps for each column of its Jacobians, and n²/3 for
# their factors. It begins anew at each knot, so this many knots cost as much as another curve.
_STIFF_STEPS, _KNOTS_FOR_A_CURVE = 100, 5
# A search tries absurd values too, and gives up on such a curve sooner than a user would.
STEPS_IN_A_SEARCH = 100_000
_TYPICAL_END = 100  # stands in for a last time that is traced
_FINER_ROOTS = 10  # an implicit step's equations are solved this much finer than the step itself


class Solver(eqx.Module):
    """How a curve is integrated."""

    # An escape from a plateau amplifies errors, and these keep a curve right to 10⁻⁶ through it.
    rtol: float = 1e-10
    atol: float = 1e-12
    max_steps: int = 1_000_000
    method: diffrax.AbstractSolver = diffrax.Tsit5()
    # With that many checkpoints, reverse mode repeats each step only a few times.
    adjoint: diffrax.AbstractAdjoint = diffrax.RecursiveCheckpointAdjoint(checkpoints=256)
    # Whether the curve gets the floor and the pushes of `asymmetry.py`, which cost time. Without
    # them, a curve that comes to need either stops as if it had diverged.
    has_floor: bool = True

    @property
    def is_stiff(self) -> bool:
        return isinstance(self.method, diffrax.AbstractImplicitSolver)


def needs_jacobian(method: object) -> bool:
    """Whether a user's `solver=`, which has not been checked yet, is an implicit one."""
    is_stiff = isinstance(method, str) and method == "stiff"
    return is_stiff or isinstance(method, diffrax.AbstractImplicitSolver)


def make_solver(
    rtol: float,
    atol: float,
    max_steps: int,
    method: diffrax.AbstractSolver | str | None,
    adjoint: diffrax.AbstractAdjoint = Solver.adjoint,
) -> Solver:
    rtol, atol = float(POSITIVE.scalar("rtol", rtol)), float(POSITIVE.scalar("atol", atol))
    method = Solver.method if method is None else method
    if method == "stiff":
        # Diffrax's default root finder takes rounding errors for divergence once the flow rests.
        method = diffrax.Kvaerno5(
            root_finder=optimistix.Chord(rtol / _FINER_ROOTS, atol / _FINER_ROOTS)
        )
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


def default_solver(
    model: AbstractModel,
    start: Start,
    end: Setting | tuple[Setting, ...],
    settings: Solver = Solver(),  # noqa: B008
) -> Solver:
    """`settings`, changed to the stiff solver if an explicit one would take far longer to `end`.

    A traced number or a plain function of α cannot be read here, and is given a typical value.
    """
    spectrum, optimizer = model.spectrum, optimizer_of(model)
    variance = 1 if spectrum is None else _largest(spectrum.variances, 1)
    rate = _largest(model.eta, 1) * variance + _largest(model.delta, 0) + _largest(model.gamma, 0)
    rate += sum(_largest(getattr(optimizer, name), 0) for name in optimizer.rates)
    rate += sum(1 / _known_values(getattr(optimizer, name), 1).min() for name in optimizer.spans)
    steps = rate * (_largest(end, _TYPICAL_END) - _largest(start.alpha, 0)) / _STABLE
    if steps < _FEW_STEPS or not _suits_stiff_solver(model):
        return settings
    n = Chart.of(model, start).dimension
    knots = sum(np.size(getattr(s, "times", ())) for s, _ in model.schedules().values())
    cost = (_STIFF_STEPS * n + n**2 / 3) * (1 + knots / _KNOTS_FOR_A_CURVE)
    if steps > cost and has_room_for_jacobian(n):
        return _as_stiff(settings, settings.max_steps)
    return settings


def add_floor[Result: AbstractResult](
    attempt: Attempt[Solver, Result], solve: Solve[Solver, Result]
) -> Review[Solver, Result]:
    """A `Remedy` for a curve without the floor of `asymmetry.py`, which stops where it needs it."""
    (model, solver), result = attempt
    if solver.has_floor:
        return Review(result)
    floored = Settings(model, dataclasses.replace(solver, has_floor=True))
    return Review(
        result, has_status(result, Status.diverged), lambda: Attempt(floored, solve(floored))
    )


def try_stiff_solver[Result: AbstractResult](
    start: Start, attempt: Attempt[Solver, Result], solve: Solve[Solver, Result]
) -> Review[Solver, Result]:
    """Given the start, a `Remedy` for an explicit solver that has run out of steps."""
    (model, solver), result = attempt

    def retry() -> Attempt[Solver, Result] | None:
        if solver.is_stiff or not _suits_stiff_solver(model):
            return None
        if not has_room_for_jacobian(Chart.of(model, start).dimension):
            return None
        stiff = Settings(model, _as_stiff(solver, min(solver.max_steps, _STIFF_RETRY_STEPS)))
        second = solve(stiff)
        # In a batch, the members that were solved must not be lost for the sake of the others.
        return None if known_any(result.ok & ~second.ok) else Attempt(stiff, second)

    return Review(result, has_status(result, Status.not_converged), retry)


def _suits_stiff_solver(model: AbstractModel) -> bool:
    """Long steps are of no use under a periodic schedule, or where an adversary may chatter."""
    periodic = any(hasattr(s, "period") for s, _ in model.schedules().values())
    return not (periodic or drift_of(model).reacts or last_reading(model).false_derivative)


def _as_stiff(settings: Solver, max_steps: int) -> Solver:
    stiff = make_solver(settings.rtol, settings.atol, max_steps, "stiff")
    return dataclasses.replace(settings, method=stiff.method, max_steps=max_steps)


def _largest(value: Setting | tuple[Setting, ...], otherwise: float) -> float:
    return float(_known_values(value, otherwise).max())


def _known_values(value: Setting | tuple[Setting, ...], otherwise: float) -> np.ndarray:
    """Values of a field that include its least and its largest, as far as they are known before
    the solve.
    """
    if isinstance(value, tuple):
        return np.concatenate([_known_values(x, otherwise) for x in value])
    if is_traced(value) or (callable(value) and not hasattr(value, "extremes")):
        return np.array([otherwise])
    values = extremes(value)
    return np.array([otherwise]) if is_traced(values) else np.ravel(values)
