"""The verbs that return a fixed point: `asymptote`, `plateau` and `fixed_point`."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._base.checks import is_traced, known_any
from .._core.bands import Tracked
from .._core.configured import is_valid
from .._core.fields import with_fields
from .._core.flow import fastest_rate
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.optimizer import optimizer_of
from .._core.orders import is_costly, takes_points
from .._core.state import Start, State
from .._core.tracking import can_start
from .._core.verbs import Prepared, verb
from .._jax.program import HostProgram, Meanwhile, runs_on_its_own
from .._results.driver import has_status
from .._results.fixed_point import FixedPoint
from .._results.resolution import solve_at_confirmed_order
from .._results.starts import StartLike, start_of_flow
from .._results.status import Status, first_of, nan_unless
from .._user_code.admission import admit_for_theory
from . import curves
from .chart import Chart
from .eigenvalues import modes
from .implicit import Past, known_jacobian, measure_at
from .locate import Located, find_nearest_point, find_stable_point, polish_stable_point
from .path import follow
from .polish import Root
from .size import WITH_JACOBIAN, check_size
from .solvers import Solver, default_solver

_ZERO_EIGENVALUE = 1e-10  # share of η, up to which a positive real part is a rounding error
_AT_REST = 1e-6  # the share of its terms that the whole flow may have left on a plateau
# A quadrature over many fields leaves its own error there, and quasi-random points leave more.
_ASYMMETRY_IF_COSTLY, _ASYMMETRY_BY_POINTS = 1e-4, 5e-3

ADVICE = curves.ADVICE | {
    Status.oscillates: (
        "the flow keeps moving, and does not end at a point; attractor tells how, with its mean "
        "error"
    ),
    Status.not_converged: "the flow has not come to rest; look at it with attractor or integrate",
}


@verb
def asymptote(
    model: AbstractModel, *, start: StartLike = None, throw: bool = True
) -> Prepared[FixedPoint]:
    """The stable fixed point that the flow reaches from `start`.

    A saddle is never the answer: where a symmetry leads to one, it is broken, as any finite N
    would break it. Derivatives in the model's fields are implicit, in both modes and to any order.
    Schedules and switches are followed to their end first.

    >>> round(float(asymptote(jd.SCM(eta=0.5, delta=0.015)).error), 8)
    0.02705488
    """
    return _prepare("asymptote", model, start, throw, ADVICE)


@verb
def plateau(
    model: AbstractModel, *, start: StartLike = None, throw: bool = True
) -> Prepared[FixedPoint]:
    """Where the flow ends if it is held unspecialised: all R_im, all Q_ii and all Q_ik equal.

    The network leaves it if `.escape_rate` is positive.

    >>> round(float(plateau(jd.SCM(eta=0.5)).escape_rate), 6)
    0.031618
    """
    advice = {Status.invalid_input: "its teachers differ, or its students, so it has no plateau"}
    return _prepare("plateau", model, start, throw, ADVICE | advice)


def check_has_plateau(model: AbstractModel) -> None:
    if not model.exchangeable:
        raise TypeError(
            f"model must have exchangeable students, as SCM does: {type(model).__name__} has "
            "no unspecialised state. Use asymptote or fixed_point"
        )


@verb
def fixed_point(
    model: AbstractModel, guess: StartLike, *, throw: bool = True
) -> Prepared[FixedPoint]:
    """The fixed point near the `State` guess, stable or not.

    >>> model = jd.SCM(eta=0.5, delta=0.005)
    >>> saddle = fixed_point(model, jd.plateau(model).state)
    >>> round(float(saddle.error), 6), bool(saddle.stable)
    (0.019309, False)
    """
    if guess is None:
        raise TypeError("guess must be a State, got None")
    advice = {Status.not_converged: "no fixed point was found near the guess; try asymptote"}
    return _prepare("fixed_point", model, guess, throw, advice)


def at_asymptote(
    quantity: Callable[[AbstractModel, Tracked], Array], model: AbstractModel, start: Start
) -> tuple[Array, Located]:
    """One number of the asymptote, unchecked. It compiles faster than a whole result."""
    chart, model = Chart.of(model, start), with_anchor(model, start)
    located = locate_asymptote(chart, *jax.lax.stop_gradient((model, start)))
    value = measure_at(
        lambda now, x: quantity(now, chart.state(x)),
        model.at(jnp.inf),
        chart,
        located,
        _past(model, start.state),
    )
    return nan_unless(located.code == Status.ok, value, (model, start.R, start.Q)), located


def with_anchor(model: AbstractModel, start: State) -> AbstractModel:
    """If the optimiser keeps the start's lengths, those become numbers of the model."""
    optimizer = optimizer_of(model)
    if not optimizer.keeps_lengths:
        return model
    rate = jax.lax.stop_gradient(fastest_rate(model.at(jnp.inf)))
    anchor = jnp.diagonal(start.Q), rate
    return with_fields(model, optimizer=with_fields(optimizer, _anchor=anchor))


def locate_asymptote(
    chart: Chart,
    model: AbstractModel,
    start: Start,
    meanwhile: Meanwhile = None,
) -> Located:
    """The stable point that the flow reaches. `meanwhile` is as in a call of any `Program`."""
    if not model.timeline:
        return find_stable_point(chart, model, start.state, meanwhile=meanwhile)
    times = [x.alpha for x in model.switches]
    times += [getattr(s, "times", 0.0) for s, _ in model.schedules().values()]
    solver = default_solver(model, start, tuple(times) or 0.0)
    state, settled, code = follow_to_last_change(chart, model, start, solver)
    located = find_stable_point(chart, model.at(jnp.inf), state, meanwhile=meanwhile)
    return located._replace(
        code=first_of((code != Status.ok, code), otherwise=located.code),
        horizon=located.horizon + settled - start.alpha,
    )


@HostProgram
def follow_to_last_change(
    chart: Chart, model: AbstractModel, start: Start, solver: Solver
) -> tuple[Tracked, Array, Array]:
    """The state after the model's last change, the time of that, and the status."""
    valid, begin = is_valid(model) & can_start(model, start.state, start.alpha), start.alpha
    end = jnp.where(valid, jnp.max(jnp.append(model.timeline.breaks()[0], begin)), begin)
    path = follow(model, start, end[None], solver, chart=chart)
    code = first_of((~valid, Status.invalid_input), otherwise=path.code)
    return chart.state(path.points[0]), end, code


def _prepare(
    kind: str, model: AbstractModel, start: StartLike, throw: bool, advice: Mapping[Status, str]
) -> Prepared[FixedPoint]:
    check_size(kind, model, matrices=WITH_JACOBIAN)
    model = admit_for_theory(model)
    if kind == "plateau":
        check_has_plateau(model)
    model.timeline.check_settles()
    if kind == "fixed_point":  # a guess refers to the model after all its changes
        start = start_of_flow(model.at(jnp.inf), start, "guess")
    else:
        start = start_of_flow(model, start)

    def refine(finer: AbstractModel, coarse: FixedPoint) -> FixedPoint:
        """A finer quadrature moves the point only a little, so the search begins from `coarse`."""
        if known_any(~coarse.ok):
            return solve_fixed_point(kind, finer, start)
        last, near = finer.at(jnp.inf), Start(coarse.state, 0.0)
        # Only a plain call can go on if polishing fails, as it often does with quasi-random points.
        is_plain = near.R.ndim == 2 and runs_on_its_own(last, near)
        polishes = is_plain and kind != "fixed_point" and not takes_points(finer, start)
        found = solve_fixed_point(kind, last, near, only_polishes=polishes)
        if polishes and known_any(has_status(found, Status.not_converged)):
            found = solve_fixed_point(kind, last, near)
        return with_fields(found, model=finer, start=start)

    def run() -> FixedPoint:
        result = solve_at_confirmed_order(
            functools.partial(solve_fixed_point, kind, start=start), model, start, refine=refine
        )
        return result.raise_if_failed(throw, advice)

    return Prepared(run)


def solve_fixed_point(
    kind: str, model: AbstractModel, start: Start, only_polishes: bool = False
) -> FixedPoint:
    """The verb named `kind`, without its checks. If it `only_polishes`, it looks for a stable point
    right next to the start, and does not follow the flow.
    """
    chart = Chart.of(model, start, kind == "plateau")

    def one(state: State) -> dict[str, Any]:
        # Two programs, so that the long one is compiled once for values and for all derivatives.
        anchored = with_anchor(model, state)
        fixed, origin = anchored, start.with_state(state)
        if is_traced(fixed, origin):
            fixed, origin = jax.lax.stop_gradient((fixed, origin))
        last, past = anchored.at(jnp.inf), _past(anchored, state)

        def arguments(located: Located) -> tuple[object, ...]:
            return last, chart, located, past, kind == "asymptote"

        def meanwhile(shapes: Located) -> None:
            _describe.prepare(*arguments(shapes))

        if kind == "fixed_point":
            located = find_nearest_point(
                chart, fixed.at(jnp.inf), origin.state, meanwhile=meanwhile
            )
        elif only_polishes:
            located = polish_stable_point(chart, fixed, origin.state, meanwhile=meanwhile)
        else:
            located = locate_asymptote(chart, fixed, origin, meanwhile)
        return _describe(*arguments(located))

    found = (one if start.R.ndim == 2 else jax.vmap(one))(start.state)
    return FixedPoint(model=model, start=start, verb=kind, **found)


def _past(model: AbstractModel, start: State) -> Past:
    return Past(start, model if model.timeline else None)


@HostProgram
def _describe(
    model: AbstractModel, chart: Chart, located: Located, past: Past, attracts: bool
) -> dict[str, Any]:
    def measured(model: AbstractModel, x: Array) -> tuple[dict[str, Any], Tracked]:
        return measure(model, chart.state(x)), chart.state(x)

    values, state = measure_at(measured, model, chart, located, past)
    full = chart.full
    x, rests = full.point(state), jnp.array(True)
    if chart == full:
        J = known_jacobian(full, model, x, located.jacobian)
    else:
        J, slope = jax.jacfwd(lambda x: (full.flow(model, x),) * 2, has_aux=True)(x)
        rests = _rests(model, full, x, slope)
    values["eigenvalues"], values["eigenvectors"], values["escape_rate"] = modes(
        model, full, state, J
    )
    code = first_of(
        (located.code != Status.ok, located.code),
        (~jnp.isfinite(values["error"]), Status.not_converged),
        (~rests, Status.invalid_input),
    )
    ok = code == Status.ok
    # An asymptote has passed the stricter test of returning after a perturbation.
    stable = ok & (attracts | (values["eigenvalues"][0].real <= _ZERO_EIGENVALUE * model.eta))
    return nan_unless(ok, values, (model, past)) | {"code": code, "stable": stable}


def describe_point(
    model: AbstractModel, chart: Chart, start: State, x: np.ndarray, J: np.ndarray
) -> dict[str, Any]:
    """The findings of a `FixedPoint` of a constant model, which has been solved with Jacobian J."""
    return _describe(*_to_describe(model, chart, start, x, J))


def prepare_to_describe(model: AbstractModel, chart: Chart, start: State) -> None:
    """Has the program of `describe_point` compiled in the background."""
    n = chart.dimension
    _describe.prepare(*_to_describe(model, chart, start, np.zeros(n), np.eye(n)))


def _to_describe(
    model: AbstractModel, chart: Chart, start: State, x: np.ndarray, J: np.ndarray
) -> tuple[AbstractModel, Chart, Located, Past, bool]:
    point, merge, jacobian = jax.device_put((x, np.eye(chart.layout.K), J))
    return (
        model,
        chart,
        Located(Root(point, merge), jacobian, first_of(xp=np)),
        _past(model, start),
        False,
    )


def asymmetry_of_flow(model: AbstractModel, state: State | Tracked) -> float:
    """The share of its terms by which the computed flow may tell the students apart.

    A quadrature over many fields treats the teachers alike, but the students only nearly so.
    """
    if takes_points(model, state):
        return _ASYMMETRY_BY_POINTS
    return _ASYMMETRY_IF_COSTLY if is_costly(model, state) else 0


def _rests(model: AbstractModel, chart: Chart, x: Array, slope: Array) -> Array:
    """Whether the whole flow rests where the unspecialised one does."""
    state, share = chart.state(x), slope / chart.terms(model, x)
    uneven = jnp.ptp(share[chart.is_R].reshape(-1, chart.layout.M, chart.layout.band_count), axis=1)
    slack = max(_AT_REST, asymmetry_of_flow(model, state))
    return jnp.all(uneven <= _AT_REST) & jnp.all(abs(share) <= slack)
