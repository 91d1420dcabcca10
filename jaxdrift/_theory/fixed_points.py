"""The verbs that return a fixed point."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._checks import check_truth, checks_passed, is_traced
from .._models.base import AbstractModel, checked_for_theory
from .._models.state import State, StateAt, realisable
from .._programs.program import HostProgram
from .._results.base import judged
from .._results.fixed_point import FixedPoint
from .._results.starts import resolve_start
from .._results.status import Status, first_of, nan_unless
from . import curves
from .chart import Chart
from .implicit import known_jacobian, measure_at
from .locate import Located, attractor, nearest
from .path import follow
from .spectrum import spectrum
from .stretch import Solver

ADVICE = curves.ADVICE | {
    Status.oscillates: "the flow ends on a cycle, not at a point; follow it with integrate",
    Status.not_converged: "the flow has not come to rest; look at it with integrate",
}


def asymptote(model: AbstractModel, *, start: Any = None, throw: bool = True) -> FixedPoint:
    """The stable fixed point that the flow reaches from `start`.

    A saddle is never the answer: where a symmetry leads to one, it is broken, as any finite N
    would break it. Derivatives in the model's fields are implicit, in both modes and to any order.
    Schedules and switches are followed to their end first.

    >>> round(float(asymptote(jd.SCM(eta=0.5, delta=0.015)).error), 8)
    0.02705488
    """
    return _verb("asymptote", model, start, throw, ADVICE)


def plateau(model: AbstractModel, *, start: Any = None, throw: bool = True) -> FixedPoint:
    """Where the flow ends if it is held unspecialised: all R_im, all Q_ii and all Q_ik equal.

    The network leaves it if `.escape_rate` is positive.

    >>> round(float(plateau(jd.SCM(eta=0.5)).escape_rate), 6)
    0.031618
    """
    advice = {Status.invalid_input: "its teachers differ, so no unspecialised state is at rest"}
    return _verb("plateau", model, start, throw, ADVICE | advice)


def check_has_plateau(model: AbstractModel) -> None:
    if not model.exchangeable:
        raise TypeError(
            f"model must have exchangeable students, as SCM does: {type(model).__name__} has "
            "no unspecialised state. Use asymptote or fixed_point"
        )


def fixed_point(model: AbstractModel, guess: Any, *, throw: bool = True) -> FixedPoint:
    """The fixed point near the `State` guess, stable or not."""
    if guess is None:
        raise TypeError("guess must be a State, got None")
    advice = {Status.not_converged: "no fixed point was found near the guess; try asymptote"}
    return _verb("fixed_point", model, guess, throw, advice)


def at_asymptote(
    measure: Callable[[AbstractModel, State], Array], model: AbstractModel, start: StateAt
) -> tuple[Array, Located]:
    """One number of the asymptote, unchecked. It compiles faster than a whole result."""
    chart = Chart.of(start)
    located = _locate(chart, *jax.lax.stop_gradient((model, start)))
    value = measure_at(
        lambda now, x: measure(now, chart.state(x)),
        model.at(jnp.inf),
        chart,
        located,
        _past(model, start.state),
    )
    return nan_unless(located.code == Status.ok, value, (model, start.R, start.Q)), located


def _locate(chart: Chart, model: AbstractModel, start: StateAt) -> Located:
    if not model.timeline:
        return attractor(chart, model, start.state)
    state, settled, code = _settled(chart, model, start)
    located = attractor(chart, model.at(jnp.inf), state)
    return located._replace(
        code=first_of((code != Status.ok, code), otherwise=located.code),
        horizon=located.horizon + settled - start.alpha,
    )


@HostProgram
def _settled(chart: Chart, model: AbstractModel, start: StateAt) -> Any:
    """The state after the model's last change, the time of that, and the status."""
    valid, begin = model.valid() & realisable(start), start.alpha
    end = jnp.where(valid, jnp.max(jnp.append(model.timeline.breaks()[0], begin)), begin)
    path = follow(model, start, end[None], Solver(), chart=chart)
    code = first_of((~valid, Status.invalid_input), otherwise=path.code)
    return chart.state(path.points[0]), end, code


def _verb(verb: str, model: AbstractModel, start: Any, throw: bool, advice: Any) -> FixedPoint:
    model = checked_for_theory(model)
    if verb == "plateau":
        check_has_plateau(model)
    model.timeline.check_settles()
    start = resolve_start(model, start, "guess" if verb == "fixed_point" else "start")
    check_truth("throw", throw)
    checks_passed()
    result = judged(functools.partial(solve, verb, start=start), model, start)
    return result.raise_if_failed(throw, advice)


def solve(verb: str, model: AbstractModel, start: StateAt) -> FixedPoint:
    """One of the three verbs, without its checks."""
    chart = Chart.of(start, verb == "plateau")

    def one(state: State) -> dict[str, Any]:
        # Two programs, so that the long one is compiled once for values and for all derivatives.
        fixed, origin = model, start.with_state(state)
        if is_traced(fixed, origin):
            fixed, origin = jax.lax.stop_gradient((fixed, origin))
        if verb == "fixed_point":
            located = nearest(chart, fixed.at(jnp.inf), origin.state)
        else:
            located = _locate(chart, fixed, origin)
        return _describe(
            model.at(jnp.inf), chart, located, _past(model, state), verb == "asymptote"
        )

    found = (one if start.R.ndim == 2 else jax.vmap(one))(start.state)
    return FixedPoint(model=model, start=start, verb=verb, **found)


def _past(model: AbstractModel, start: State) -> tuple[State, Any]:
    """What leads to a fixed point: the start, and a model's schedules and switches."""
    return start, model if model.timeline else None


@HostProgram
def _describe(
    model: AbstractModel, chart: Chart, located: Located, past: Any, attracts: bool
) -> dict[str, Any]:
    values = measure_at(lambda model, x: model.measure(chart.state(x)), model, chart, located, past)
    state, full = State(values["R"], values["Q"], **values["extras"]), Chart.of(past[0])
    x, rests = full.point(state), jnp.array(True)
    if chart == full:
        J = known_jacobian(full, model, x, located.jacobian)
    else:
        J, slope = jax.jacfwd(lambda x: (full.flow(model, x),) * 2, has_aux=True)(x)
        rests = jnp.all(abs(slope) <= 1e-6 * full.terms(model, x))
    values["eigenvalues"], values["escape_rate"] = spectrum(state, J)
    code = first_of(
        (located.code != Status.ok, located.code),
        (~jnp.isfinite(values["error"]), Status.not_converged),
        (~rests, Status.invalid_input),
    )
    ok = code == Status.ok
    # An asymptote has passed the stricter test of coming back after a kick.
    stable = ok & (attracts | (values["eigenvalues"][0].real <= 1e-10 * model.eta))
    return nan_unless(ok, values, (model, past)) | {"code": code, "stable": stable}
