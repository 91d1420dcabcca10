"""The spread between runs at large N, from the flow's linear response to each step's noise.

The order parameters are Gaussian around the flow with the covariance Σ/N, where
dΣ/dα = JΣ + ΣJᵀ + D. J is the flow's Jacobian and D the covariance of N times one step.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import root
from .._checks import check_truth, integer, is_traced, times, warn
from .._core.model import AbstractModel, checked_for_theory
from .._core.moves import Move
from .._core.optimizer import check_spans, spans_valid
from .._core.parts import warn_if_narrow
from .._core.state import StateAt
from .._core.world import has_spectrum, layout_of, missing_derivatives, shares_of
from .._derivatives import without_derivative
from .._host import check_memory
from .._programs.program import HostProgram
from .._results.base import judged
from .._results.fluctuations import Fluctuations
from .._results.starts import single_start
from .._results.status import Status, first_of, nan_unless
from .._user_code.contract import require_method
from .._verbs import Prepared, verb
from . import band_noise
from .chart import Chart, Point
from .curves import ADVICE, at_times, made_safe
from .noise import diffusion, of_fresh_noise
from .path import follow
from .stretch import Rider, Solver

Matrix = Float[Array, "n n"]

_WATCHED = 256  # further times at which the approximation is checked
# Σ is held this many times as large, so that its tolerance stays relative when it is tiny.
_MAGNIFIED = 1e10


@verb
def fluctuations(
    model: AbstractModel, alphas: Any, *, N: int, start: Any = None, throw: bool = True
) -> Prepared[Fluctuations]:
    """The standard deviation between runs at that N, predicted with no simulation.

    It holds to leading order in 1/N for runs that share their start. It fails from when runs begin
    to leave a plateau: then it warns, and `.reliable` is false from there on.

    >>> spread = fluctuations(jd.LVQ(eta=1, delta=1), [5], N=1000)
    >>> round(float(spread.R[0, 0, 0]), 3)
    0.041
    """
    model = checked_for_theory(model)
    model.check_simulable()
    require_method(model, "nodes")
    start = single_start(model, start)
    alphas, N = times(alphas, start.alpha), integer("N", N, 1)
    model.timeline.check(start.alpha, alphas[-1])
    check_spans(model, N, start.alpha, alphas[-1])
    check_truth("throw", throw)
    if has_spectrum(model):
        _check_bands(model, start, N, len(alphas))

    def run() -> Fluctuations:
        def solve(model: AbstractModel) -> Fluctuations:
            found = at_times(_fluctuations, model, start, alphas, np.float64(N))
            return Fluctuations(model=model, start=start, N=N, **found)

        result = judged(solve, model, start)
        if not is_traced(result) and result.ok and not np.all(np.asarray(result.reliable)):
            first = alphas[np.argmin(np.asarray(result.reliable))]
            warn(
                f"the predicted deviations are not reliable from α = {first:g} on: "
                "the spread is no longer small and Gaussian, as when runs leave a plateau at "
                "different times, or the error has all but vanished. Use simulate there",
            )
        return result.raise_if_failed(throw, ADVICE)

    return Prepared(run)


def _check_bands(model: AbstractModel, start: StateAt, N: int, times: int) -> None:
    layout = layout_of(model)
    coordinates = layout.bands * layout.tracked * (layout.tracked + 1) // 2
    needed = 32 * (2 * times + _WATCHED) * coordinates**2
    check_memory(f"the covariances of {coordinates:,} overlaps", needed, "use fewer bands")
    if not is_traced(shares := shares_of(model.at(start.alpha))):
        variances, fractions, _ = map(np.asarray, shares)
        if N * fractions.min() < 0.5:
            raise ValueError(
                f"the fraction {fractions.min():g} leaves its band without a coordinate at "
                f"N = {N}; raise N or use fewer bands"
            )
        warn_if_narrow(f"this model at N = {N}", variances, N * fractions)


@HostProgram
def _fluctuations(model: AbstractModel, start: StateAt, alphas: Array, N: Array) -> dict[str, Any]:
    chart = dataclasses.replace(Chart.of(model, start), frees_frame=has_spectrum(model))
    noise = band_noise.diffusion if has_spectrum(model) else diffusion
    valid, origin, ts = made_safe(model, start, alphas)
    t0 = origin.alpha
    valid &= spans_valid(model, N, t0, ts[-1])
    ts = jnp.append(ts, jax.lax.stop_gradient(jnp.linspace(t0, ts[-1], _WATCHED + 1)[1:-1]))
    order = jnp.argsort(ts)
    ts, asked = ts[order], jnp.argsort(order)[: len(alphas)]

    def rate(now: AbstractModel, x: Point, sigma: Matrix, alpha: Any) -> Matrix:
        response = jax.jacfwd(chart.flow, 1)(now, x, alpha) @ sigma
        return response + response.T + _MAGNIFIED * noise(now, chart, x, alpha)

    def switched(x: Point, sigma: Matrix, move: Move) -> Matrix:
        shrinks = jnp.where(chart.is_R, 1 + move.own, 1)
        shrinks = jnp.where(chart.is_T, (1 + move.own) ** 2, shrinks)
        if has_spectrum(model):
            added = band_noise.of_switch(model.at(t0), chart, chart.state(x), move)
        else:
            added = of_fresh_noise(chart, chart.state(x), move, chart.layout.frame)
        return shrinks[:, None] * sigma * shrinks + _MAGNIFIED * added

    def norm(error: Matrix) -> Array:
        # The variances are held to 10⁻⁶. A covariance may vanish, and has no scale of its own.
        return 1e-4 * jnp.max(abs(jnp.diagonal(error)))

    first = jnp.zeros((len(chart.is_R),) * 2)
    if has_spectrum(model) and start._hidden is None:
        state = chart.state(chart.start(model, origin.state, t0))
        first = _MAGNIFIED * band_noise.of_orientation(model.at(t0), chart, state)
    path = follow(
        model, origin, ts, Solver(), rider=Rider(first, rate, switched, norm), chart=chart
    )
    covariances = path.riders / (_MAGNIFIED * N)

    def measured(x: Point, alpha: Array) -> dict[str, Any]:
        found = model.measure(chart.state(x), alpha)
        return {name: value for name, value in found.items() if name != "hidden_overlaps"}

    def deviations(x: Point, covariance: Matrix, alpha: Array) -> dict[str, Any]:
        slopes = jax.jacfwd(measured)(x, alpha)
        zero = missing_derivatives(model, chart.state(x), alpha)
        return jax.tree.map(lambda g: root(jnp.sum(g @ covariance * g, axis=-1)) + zero, slopes)

    def doubtful(x: Point, covariance: Matrix, alpha: Array) -> Array:
        """Whether the error's variance is not led by its first order, or is lost in Σ's errors."""
        slope = jax.jacfwd(lambda x: measured(x, alpha)["error"])
        H, g = jax.jacfwd(lambda x: (slope(x),) * 2, has_aux=True)(x)
        first, curved = g @ covariance @ g, H @ covariance
        unresolved = 1e-7 * (abs(g) @ root(jnp.diagonal(covariance))) ** 2
        return ~((jnp.sum(curved * curved.T) / 2 <= 0.1 * first + 1e-40) & (first >= unresolved))

    along = path.points, covariances, ts
    values = jax.vmap(deviations)(*(x[asked] for x in along))
    # A deviation rises from the start like the root of the time.
    steep = without_derivative(alphas == t0, alphas)
    values = jax.tree.map(lambda x: x + steep.reshape(-1, *[1] * (x.ndim - 1)), values)
    doubts = jax.lax.map(lambda one: doubtful(*one), jax.lax.stop_gradient(along))
    code = first_of((~valid, Status.invalid_input), otherwise=path.code)
    reliable = (jnp.cumsum(doubts) == 0)[asked] & (code == Status.ok)
    return nan_unless(code == Status.ok, values, (model, start.state, alphas)) | {
        "code": code,
        "reliable": reliable,
    }
