"""The verbs that return a fixed point."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._checks import require_float64
from .._models.base import AbstractModel, check_model
from .._models.state import State
from .._results.fixed_point import FixedPoint
from .._results.starts import resolve_start
from .._results.status import Status, first_of, nan_unless
from .chart import Chart, Point
from .implicit import known_jacobian, measure_at
from .locate import Located, attractor, nearest
from .spectrum import spectrum

ADVICE = {
    Status.diverged: "the students grow without bound; lower eta or add weight decay (gamma)",
    Status.oscillates: "the flow ends on a cycle, not at a point; follow it with integrate",
    Status.not_converged: "the flow has not come to rest; look at it with integrate",
}


def asymptote(model: AbstractModel, *, start: Any = None, throw: bool = True) -> FixedPoint:
    """The stable fixed point that the flow reaches from `start`.

    A saddle is never the answer: where a symmetry leads to one, it is broken, as any finite N
    would break it. Derivatives in the model's fields are implicit, in both modes and to any order.

    >>> round(float(asymptote(jd.SCM(eta=0.5, delta=0.015)).error), 8)
    0.02705488
    """
    return _solve(attractor, model, start, "start").raise_if_failed(throw, ADVICE)


def plateau(model: AbstractModel, *, start: Any = None, throw: bool = True) -> FixedPoint:
    """Where the flow ends if it is held unspecialised: all R_im, all Q_ii and all Q_ik equal.

    The network leaves it if `.escape_rate` is positive.

    >>> round(float(plateau(jd.SCM(eta=0.5)).escape_rate), 6)
    0.031618
    """
    check_has_plateau(model)
    result = _solve(attractor, model, start, "start", unspecialised=True)
    return result.raise_if_failed(throw, ADVICE)


def check_has_plateau(model: AbstractModel) -> None:
    check_model(model)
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
    return _solve(nearest, model, guess, "guess").raise_if_failed(throw, advice)


def at_asymptote(
    measure: Callable[[AbstractModel, State], Array], model: AbstractModel, start: State
) -> tuple[Array, Located]:
    """One number of the asymptote, unchecked. It compiles faster than a whole result."""
    chart = Chart(*model.shape)
    located = attractor(chart, *jax.lax.stop_gradient((model, start)))
    value = measure_at(lambda model, x: measure(model, chart.state(x)), model, chart, located)
    return nan_unless(located.code == Status.ok, value, (model, start)), located


def _solve(
    find: Callable[[Chart, AbstractModel, State], Located],
    model: AbstractModel,
    start: Any,
    name: str,
    unspecialised: bool = False,
) -> FixedPoint:
    require_float64("The theory")
    check_model(model)
    state, _ = resolve_start(model, start, name)
    chart = Chart(*model.shape, unspecialised)

    def one(state: State) -> FixedPoint:
        # Two programs, so that the long one is compiled once for values and for all derivatives.
        located = find(chart, *jax.lax.stop_gradient((model, state)))
        return _describe(model, chart, located, state, find is attractor and not unspecialised)

    if state.R.ndim == 2:
        return one(state)
    return jax.vmap(one, out_axes=_BATCH)(state)


_BATCH = FixedPoint(None, 0, 0, 0, 0, 0, 0, 0, 0)  # pyright: ignore[reportArgumentType]


@functools.partial(jax.jit, static_argnums=(1, 4))
def _describe(
    model: AbstractModel, chart: Chart, located: Located, start: State, attracts: bool
) -> FixedPoint:
    def measure(model: AbstractModel, x: Point) -> dict[str, Any]:
        state = chart.state(x)
        return {
            "error": model.error(state),
            "R": state.R,
            "Q": state.Q,
            "observables": model.observables(state),
        }

    values = measure_at(measure, model, chart, located)
    state, full = State(values["R"], values["Q"]), Chart(*model.shape)
    if chart == full:
        J = known_jacobian(full, model, full.point(state), located.jacobian)
    else:
        J = jax.jacfwd(full.flow, 1)(model, full.point(state))
    values["eigenvalues"], values["escape_rate"] = spectrum(state, J)
    code = first_of(
        (located.code != Status.ok, located.code),
        (~jnp.isfinite(values["error"]), Status.not_converged),
    )
    ok = code == Status.ok
    # An asymptote has passed the stricter test of coming back after a kick.
    stable = ok & (attracts | (values["eigenvalues"][0].real <= 1e-10 * model.eta))
    return FixedPoint(
        model=model, code=code, stable=stable, **nan_unless(ok, values, (model, start))
    )
