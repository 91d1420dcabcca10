"""The spread between runs at large N, from the flow's linear response to each step's noise.

The order parameters are Gaussian around the flow with the covariance Σ/N, where
dΣ/dα = JΣ + ΣJᵀ + D. J is the flow's Jacobian and D the covariance of N times one step.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._checks import check_truth, checks_passed, integer, is_traced, times, warn
from .._models.base import AbstractModel, checked_for_theory
from .._models.contract import require_method
from .._models.guards import root
from .._models.state import State, StateAt
from .._models.step import Example
from .._products import gram
from .._programs.program import HostProgram
from .._results.base import judged
from .._results.fluctuations import Fluctuations
from .._results.starts import single_start
from .._results.status import Status, first_of, nan_unless, without_derivative
from .chart import Chart, Point
from .curves import ADVICE, at_times, made_safe
from .path import follow
from .stretch import Rider, Solver

Matrix = Float[Array, "n n"]

_WATCHED = 256  # further times at which the approximation is checked
# Σ is held this many times as large, so that its tolerance stays relative when it is tiny.
_MAGNIFIED = 1e10


def fluctuations(
    model: AbstractModel, alphas: Any, *, N: int, start: Any = None, throw: bool = True
) -> Fluctuations:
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
    check_truth("throw", throw)
    checks_passed()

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


@HostProgram
def _fluctuations(model: AbstractModel, start: StateAt, alphas: Array, N: Array) -> dict[str, Any]:
    chart = Chart.of(start)
    valid, origin, ts = made_safe(model, start, alphas)
    t0 = origin.alpha
    ts = jnp.append(ts, jax.lax.stop_gradient(jnp.linspace(t0, ts[-1], _WATCHED + 1)[1:-1]))
    order = jnp.argsort(ts)
    ts, asked = ts[order], jnp.argsort(order)[: len(alphas)]

    def rate(now: AbstractModel, x: Point, sigma: Matrix, alpha: Any) -> Matrix:
        response = jax.jacfwd(chart.flow, 1)(now, x, alpha) @ sigma
        return response + response.T + _MAGNIFIED * _diffusion(now, chart, x, alpha)

    def switched(x: Point, sigma: Matrix, overlap: Array) -> Matrix:
        state, shrinks = chart.state(x), jnp.where(chart.is_R, overlap, 1)
        outside = (1 - overlap**2) * (state.Q - gram(state.R))
        return shrinks[:, None] * sigma * shrinks + _MAGNIFIED * _between_Rs(chart, outside)

    def norm(error: Matrix) -> Array:
        # The variances are held to 10⁻⁶. A covariance may vanish, and has no scale of its own.
        return 1e-4 * jnp.max(abs(jnp.diagonal(error)))

    x0 = chart.point(start)
    rider = Rider(jnp.zeros((len(x0), len(x0))), rate, switched, norm)
    path = follow(model, origin, ts, Solver(), rider=rider)
    covariances = path.riders / (_MAGNIFIED * N)

    def measured(x: Point, alpha: Array) -> dict[str, Any]:
        return model.measure(chart.state(x), alpha)

    def deviations(x: Point, covariance: Matrix, alpha: Array) -> dict[str, Any]:
        slopes = jax.jacfwd(measured)(x, alpha)
        return jax.tree.map(lambda g: root(jnp.sum(g @ covariance * g, axis=-1)), slopes)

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


def _diffusion(now: AbstractModel, chart: Chart, x: Point, alpha: Any) -> Matrix:
    state = chart.state(x)
    weights, examples, variances = now.nodes(state, alpha)

    def change(example: Example, variance: Array) -> Point:
        """N times one step, less the decay, which is not random."""
        a, c, extras = now.learn(example, state, alpha)
        dR = a[:, None] * example.b - c[:, None] * state.R
        half = a[:, None] * example.h - c[:, None] * state.Q
        dQ = half + half.T + now.eta * variance * a[:, None] * a
        return chart.point(State(now.eta * dR, now.eta * dQ, **extras))

    changes = jax.vmap(change, out_axes=1)(examples, variances)
    centred = changes - (changes @ weights)[:, None]
    return (centred * weights) @ centred.T + _between_Rs(chart, now.drift.covariance(state))


def _between_Rs(chart: Chart, covariance: Float[Array, "K K"]) -> Matrix:
    """That covariance between R_im and R_km, for each teacher apart."""
    return jnp.pad(jnp.kron(covariance, jnp.eye(chart.M)), (0, int(np.sum(~chart.is_R))))
