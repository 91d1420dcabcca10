"""The Kalman filter's error for N → ∞, which is the yardstick for every optimiser.

For N → ∞ the posterior of each coordinate of the teacher is that of a scalar Kalman smoother. It
observes the coordinate at each past time with the precision λ/V, where λ is the input's variance
and V is the variance of what all data leave unexplained of a label of that time: the noise, plus
the smoother's own error. This is the cavity method, as for Bayesian linear regression.

Time is measured in units of 1/δ, and a coordinate's variance in units of its prior's. With the
signal-to-noise ratio ρ of each time, the filter's variance P and the precision M that later data
add obey

    dP/dt = 2 (1 − P) − ρ P²   forwards,      −dM/dt = ρ − 2 M (1 + M)   backwards from M = 0,

and the smoother's variance is 1/(1/P + M).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.authorship import is_trusted
from .._core.configured import is_valid
from .._core.model import AbstractModel
from .._core.verbs import Prepared, verb
from .._core.world import shares_of
from .._jax.derivatives import without_derivative
from .._jax.program import HostProgram
from .._learners.scm import SCM
from .._results.number import Number, value_only
from .._results.status import Status, first_of, nan_unless
from .._user_code.admission import admit_for_theory

type Bands = Float[Array, " bands"]

_PAST = 30  # times 1/δ, beyond which the data have been forgotten
_CELLS = 256  # of that past, in the coarser of two grids
_ROUNDS = 50  # each about halves the error of log V


@value_only
@verb
def kalman_bound(model: AbstractModel, *, throw: bool = True) -> Prepared[Number]:
    """The least asymptotic error that any learner can reach in this model's world, for N → ∞.

    It is the error of the Kalman filter, which knows the drift and remembers all examples. The
    model is an `SCM` with one linear teacher that drifts at random, with any noise and spectrum.
    Its rates and its optimiser do not matter. It returns a bare number.

    >>> model = jd.SCM(eta=0.3, K=1, M=1, activation="linear", delta=0.01, noise_std=0.3)
    >>> round(float(kalman_bound(model)), 4), round(float(jd.asymptote(model).error), 4)
    (0.0245, 0.0269)
    """
    model = admit_for_theory(model)
    if cause := _why_no_bound(model):
        raise ValueError(
            f"kalman_bound does not apply, since {cause}. It takes a model like "
            'SCM(eta, K=1, M=1, activation="linear", delta=0.01, noise_std=0.3), with any spectrum'
        )
    return Prepared(lambda: _solve(model).raise_if_failed(throw, advice={}))


def _why_no_bound(model: AbstractModel) -> str | None:
    if not isinstance(model, SCM) or not is_trusted(model):
        return f"the teacher of a {type(model).__name__} is not known to be a linear unit"
    if model.M != 1 or (model.teacher_activation or model.activation) != "linear":
        return "the teacher is not one linear unit"
    if model.drift != "random" or model.tasks is not None:
        return "the filter is that of one task with the random drift"
    if not model.timeline.settles:
        return "a schedule is periodic or a function, and the bound is that of a steady world"
    if model.small_eta:
        return "small_eta drops the noise of the examples, from which the bound comes"
    return None


@HostProgram
def _solve(model: SCM) -> Number:
    now = model.at(jnp.inf)
    variances, fractions, shares = shares_of(now)
    T = now.teacher_overlaps
    squared_length = 1 if T is None or T.ndim == 0 else T[0, 0]
    readout = now.teacher_readout[0] if now.teacher_readout else 1
    signals = variances * shares * squared_length * readout**2
    # Without drift the teacher is learnt in the end. The bound leaves 0 like √δ, with no slope.
    is_zero = (now.delta == 0) | (jnp.sum(signals) == 0)
    delta, signals = jnp.where(is_zero, 1, now.delta), jnp.where(is_zero, 1, signals)
    strengths = signals / (fractions * delta)
    coarse, fine = (
        _filter_error(signals, strengths, now.noise_std**2, n) for n in (_CELLS, 2 * _CELLS)
    )
    value = jnp.where(is_zero, 0, (4 * fine - coarse) / 3)  # Richardson's extrapolation
    code = first_of(
        (~is_valid(model), Status.invalid_input), (jnp.isnan(value), Status.not_converged)
    )
    value = nan_unless(code == Status.ok, value + without_derivative(is_zero, now.delta), model)
    return Number(model, code, value, "kalman_bound", {})


def _filter_error(signals: Bands, strengths: Bands, noise: Array, cells: int) -> Array:
    """`signals` are the bands' parts of the label's variance, and ρ is `strengths` / V."""
    # Towards the present the cells shrink below any band's memory. V is at least the noise, and
    # without noise about signal / strength.
    least_V = jnp.maximum(noise, jnp.max(signals / (1 + 2 * strengths / jnp.max(signals))))
    shortest = jax.lax.stop_gradient(0.1 / jnp.sqrt(1 + 2 * jnp.max(strengths) / least_V))
    ages = shortest * jnp.expm1(np.linspace(0, 1, cells + 1) * jnp.log1p(_PAST / shortest))
    halves = jnp.diff(ages)[:, None] / 2

    def improve(V: Float[Array, " cells"], _: None) -> tuple[Array, Array]:
        # With ρ constant in each cell, both Riccati equations have a closed solution.
        rho = strengths / V[:, None]
        rate = jnp.sqrt(1 + 2 * rho)
        steps = rho, jnp.tanh(rate * halves) / rate
        present, P = jax.lax.scan(_forwards, 2 / (1 + rate[-1]), steps, reverse=True)
        M = jax.lax.scan(_backwards, jnp.zeros_like(present), steps)[1]
        return noise + P / (1 + P * M) @ signals, present @ signals / 2

    first = jnp.full(cells, noise + jnp.sum(signals))
    return jax.lax.scan(jax.checkpoint(improve), first, length=_ROUNDS)[1][-1]


def _forwards(P: Bands, step: tuple[Bands, Bands]) -> tuple[Bands, Bands]:
    """The filter's variance at the cell's end and in its middle."""
    rho, T = step
    middle = (P + T * (2 - P)) / (1 + T * (1 + rho * P))
    return (middle + T * (2 - middle)) / (1 + T * (1 + rho * middle)), middle


def _backwards(M: Bands, step: tuple[Bands, Bands]) -> tuple[Bands, Bands]:
    """The later data's precision at the cell's beginning and in its middle."""
    rho, T = step
    middle = (M + T * (rho - M)) / (1 + T * (1 + 2 * M))
    return (middle + T * (rho - middle)) / (1 + T * (1 + 2 * middle)), middle
