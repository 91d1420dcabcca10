"""The spread between runs at large N, from the flow's linear response to each step's noise.

The order parameters are Gaussian around the flow with the covariance Σ/N, where
dΣ/dα = JΣ + ΣJᵀ + D. J is the flow's Jacobian and D the covariance of N times one step.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._averages.guards import root
from .._base.checks import (
    Condition,
    NumbersLike,
    all_hold,
    integer,
    is_known_true,
    is_traced,
    require,
    times,
    warn,
)
from .._base.host import compiler_options
from .._core.fields import with_fields
from .._core.measure import measure
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.optimizer import span_conditions
from .._core.parts import warn_if_narrow
from .._core.state import Numbers, Start
from .._core.step import check_has_runs
from .._core.tracking import missing_derivatives
from .._core.verbs import Prepared, verb
from .._core.world import has_spectrum, layout_of, shares_of
from .._jax.derivatives import without_derivative
from .._jax.program import HostProgram
from .._results.resolution import solve_at_confirmed_order
from .._results.spread import Fluctuations
from .._results.starts import StartLike, single_start
from .._results.status import Status, first_of, nan_unless
from .._user_code.admission import admit_for_theory
from . import noise
from .chart import Chart, Point
from .curves import ADVICE, make_safe, solve_at_times
from .path import follow
from .size import check_size, count_times
from .solvers import Solver
from .stretch import Rider

Matrix = Float[Array, "n n"]

# Σ is integrated times this factor, so that its tolerance stays relative when it is tiny.
_MAGNIFIED = 1e10
_WATCHED = 256  # further times, evenly spaced, at which the approximation is checked
_LOOSER = 1e-4  # factor on the errors of Σ, which so is held to 10⁻⁶ where the state is to 10⁻¹⁰
# The error's variance is a sum of terms of both signs, and needs this share of them to have digits.
_RESOLVED = 1e-7
_SECOND_ORDER = 0.1  # share of that variance, which changes the deviation by 5%
_NO_VARIANCE = 1e-40  # lets the start pass, where both orders vanish


@verb
def fluctuations(
    model: AbstractModel,
    alphas: NumbersLike,
    *,
    N: int,
    start: StartLike = None,
    throw: bool = True,
) -> Prepared[Fluctuations]:
    """The standard deviation between runs at that N, predicted with no simulation.

    It holds to leading order in 1/N for runs that share their start. It fails from when runs begin
    to leave a plateau: from there on it is NaN, `.reliable` is false and the status `inaccurate`.

    >>> spread = fluctuations(jd.LVQ(eta=1, delta=1), [5], N=1000)
    >>> round(float(spread.R[0, 0, 0]), 3)
    0.041
    """
    check_size("fluctuations", model, alphas, matrices=_WATCHED + count_times(alphas))
    model = admit_for_theory(model)
    check_has_runs(model)
    start = single_start(model, start)
    ts: Numbers = times(alphas, start.alpha)
    N = integer("N", N, 1)
    model.timeline.check(start.alpha, ts[-1])
    require(_size_conditions(model, N, start.alpha, ts[-1]))
    if has_spectrum(model) and not is_traced(shares := shares_of(model.at(start.alpha))):
        variances, fractions, _ = map(np.asarray, shares)
        warn_if_narrow(f"this model at N = {N}", variances, N * fractions)

    def run() -> Fluctuations:
        def solve(model: AbstractModel) -> Fluctuations:
            found = solve_at_times(_fluctuations, model, start, ts, np.float64(N))
            return Fluctuations(model=model, start=start, N=N, **found)

        result = solve_at_confirmed_order(solve, model, start).raise_if_failed(throw, ADVICE)
        # As for runs that diverge, the earlier times are still of use, so this does not raise.
        ends = result.ok & ~result.reliable[-1]
        if is_known_true(ends):
            warn(
                "the predicted deviations are NaN, as they are not reliable from α = "
                f"{ts[np.argmin(np.asarray(result.reliable))]:g} on: the spread is no longer "
                "small and Gaussian, as when runs leave a plateau at different times, or the error "
                "has all but vanished. Use simulate there",
            )
        return with_fields(result, code=first_of((ends, Status.inaccurate), otherwise=result.code))

    return Prepared(run)


def _size_conditions(
    model: AbstractModel, N: Array | int, t0: ArrayLike, t1: ArrayLike
) -> Iterator[Condition]:
    """From t0 to t1, the model has runs at that N."""
    yield from span_conditions(model, N, t0, t1)
    if has_spectrum(model):
        least = jnp.min(shares_of(model.at(t0)).fractions)
        yield Condition(
            N * least >= 1 / 2,  # a band's share of N is rounded to a whole number
            lambda: (
                f"the fraction {least:g} leaves its band without a coordinate at N = {N}; raise N "
                "or use fewer bands"
            ),
        )


@functools.partial(HostProgram, options=functools.partial(compiler_options, short_sums=True))
def _fluctuations(model: AbstractModel, start: Start, alphas: Array, N: Array) -> dict[str, Any]:
    chart = dataclasses.replace(Chart.of(model, start), frees_frame=layout_of(model).band_count > 1)
    valid, origin, ts = make_safe(model, start, alphas)
    t0 = origin.alpha
    valid &= all_hold(_size_conditions(model, N, t0, ts[-1]))
    ts = jnp.append(ts, jax.lax.stop_gradient(jnp.linspace(t0, ts[-1], _WATCHED + 1)[1:-1]))
    ranking = jnp.argsort(ts)
    ts, asked = ts[ranking], jnp.argsort(ranking)[: len(alphas)]

    def rate(now: AbstractModel, x: Point, sigma: Matrix, alpha: Array) -> Matrix:
        response = jax.jacfwd(chart.flow, 1)(now, x, alpha) @ sigma
        return response + response.T + _MAGNIFIED * noise.of_step(now, chart, x, alpha)

    def after_switch(x: Point, sigma: Matrix, move: Move) -> Matrix:
        shrinks = jnp.where(chart.is_R, 1 + move.own, 1)
        shrinks = jnp.where(chart.is_T, (1 + move.own) ** 2, shrinks)
        added = noise.of_switch(model.at(t0), chart, chart.state(x), move)
        return shrinks[:, None] * sigma * shrinks + _MAGNIFIED * added

    def norm(error: Matrix) -> Array:
        # Only the variances count. A covariance may vanish, and has no scale of its own.
        return _LOOSER * jnp.max(abs(jnp.diagonal(error)))

    first = jnp.zeros((chart.dimension,) * 2)
    if chart.frees_frame and start._hidden is None:
        state = chart.state(chart.start(model, origin.state, t0))
        first = _MAGNIFIED * noise.of_orientation(model.at(t0), chart, state)
    path = follow(
        model, origin, ts, Solver(), rider=Rider(first, rate, after_switch, norm), chart=chart
    )
    covariances = path.riders / (_MAGNIFIED * N)

    def quantities(x: Point, alpha: Array) -> dict[str, Any]:
        found = measure(model, chart.state(x), alpha)
        return {name: value for name, value in found.items() if name != "hidden_overlaps"}

    def deviations(x: Point, covariance: Matrix, alpha: Array) -> dict[str, Any]:
        slopes = jax.jacfwd(quantities)(x, alpha)
        zero = missing_derivatives(model, chart.state(x), alpha)
        return jax.tree.map(lambda g: root(jnp.sum(g @ covariance * g, axis=-1)) + zero, slopes)

    def is_doubtful(x: Point, covariance: Matrix, alpha: Array) -> Array:
        """Whether second order matters to the error's variance, or Σ's errors swamp it."""
        slope = jax.jacfwd(lambda x: quantities(x, alpha)["error"])
        H, g = jax.jacfwd(lambda x: (slope(x),) * 2, has_aux=True)(x)
        first, curved = g @ covariance @ g, H @ covariance
        unresolved = _RESOLVED * (abs(g) @ root(jnp.diagonal(covariance))) ** 2
        return ~(
            (jnp.sum(curved * curved.T) / 2 <= _SECOND_ORDER * first + _NO_VARIANCE)
            & (first >= unresolved)
        )

    along = path.points, covariances, ts
    values = jax.vmap(deviations)(*(x[asked] for x in along))
    # A deviation rises from the start like the root of the time.
    steep = without_derivative(alphas == t0, alphas)
    values = jax.tree.map(lambda x: x + steep.reshape(-1, *[1] * (x.ndim - 1)), values)
    doubts = jax.lax.map(lambda one: is_doubtful(*one), jax.lax.stop_gradient(along))
    code = first_of((~valid, Status.invalid_input), otherwise=path.code)
    reliable = (jnp.cumsum(doubts) == 0)[asked] & (code == Status.ok)
    return nan_unless(reliable, values, (model, start.state, alphas)) | {
        "code": code,
        "reliable": reliable,
    }
