"""One leap of many examples: the flow, driven by the noise of a few exact steps.

A leap of the length Δ solves dx/dα = F(x) + (ξ₀ + √3 (2u − 1) ξ₁)/Δ by one Runge–Kutta step, where
u runs from 0 to 1. These are the first two terms of white noise in Legendre's polynomials: ξ₀ and
ξ₁ are uncorrelated, and each has the covariance of the sum of ΔN steps at the leap's middle. A mode
that relaxes at the rate λ then lacks the share (λΔ)⁴/720 of its variance.

All arrays here have a last axis of runs.
"""

from collections.abc import Callable
from typing import NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .random import Store
from .tails import Residuals

Points = Float[Array, "n runs"]
Each = Float[Array, " runs"]

# A leap's estimated miss may be a share of a quantity's size, plus a share of its noise. The
# quantities are the whole state, and the model's error, which may be a tiny difference of its
# entries. Their shares are divided by √N, as the runs' spread is.
_OF_STATE, _OF_ERROR, _OF_NOISE = 2e-3, 2e-2, 2e-2
_ROUNDING = 1e-13  # of the state's size
# The noise is held fixed within a leap, so what it scales with may change by only this logarithm.
_SCALE_CHANGE = 0.25
# The term of the order 1/N acts for at most this time in a leap. Its sample would add noise to a
# longer one, which only a slow model takes, and there the term is negligible.
_MOST_CORRECTED = 2.0
# The variance that this sample adds to the error grows with a leap's length. This is the share of
# the error's own variance that a typical sample may have; their mean is a few times as large.
_SAMPLING = 0.012
# The least and the largest factor between the lengths of two leaps in a row.
SHRINKAGE, _GROWTH = 0.5, 1.5
# The usual rule for a method of the fifth order: aim for this share of the length that would just
# be accurate. A ratio of single samples gets a lower power, which steadies it.
_SAFETY, _POWER, _POWER_FOR_SAMPLES = 0.8, 0.2, 0.15
_SCALE_FLOOR = 10  # rounding errors, below which the size of a noise's scale means nothing
_PROBE_NOISE = 0.05  # the share of noise in a probe, too small to spoil the rate that it finds
_NUDGE = 1e-7  # the share of the state by which a difference quotient moves it
_TINY = 1e-300  # keeps a divisor above zero


class Noises(NamedTuple):
    """What a few sampled steps give. Each step is taken N times."""

    # Two uncorrelated random vectors with the mean 0 and a step's covariance.
    first: Points
    second: Points
    beyond: Points  # a sample of what the mean step has beyond the flow, of the order 1/N
    scatter: Points  # a vector with the mean 0 and the scatter of that sample
    residuals: Residuals


class Dynamics(NamedTuple):
    flow: Callable[[Points, Each], Points]  # at those times
    noises: Callable[[Points, Each, Points], Noises]  # at those times, given the flow there
    # The model's error, and its slope along each of some changes.
    error: Callable[[Points, Each, list[Points]], tuple[Each, Float[Array, "changes runs"]]]
    # The squared length of the rows outside the frame. A step's covariance may vanish with this, or
    # with the error.
    outside: Callable[[Points], Each]
    # Lengthens the rows until vectors can have their overlaps, and says by how much.
    mend: Callable[[Points], tuple[Points, Each]]
    # Takes exact steps, from each run's first example up to its last.
    take_steps: Callable[[Points, Array, Array], Points]
    store: Store
    N: Array
    overlaps: int  # the entries of a point that are overlaps; the extras follow them
    samples: int  # the exact steps that give the noise of one leap
    fewest: int  # the examples whose exact steps cost about as much as one leap


class Leap(NamedTuple):
    x: Points
    is_accurate: Array
    growth: Each  # the factor on its length that suits the next leap
    noises: Noises


def fastest_time(
    dynamics: Dynamics, x: Points, probe: Points, alpha: Each
) -> tuple[Each, Points, Points]:
    """The inverse of the flow's fastest rate, the flow, and the next probe.

    The rate comes from the power method, with one iteration in each leap.
    """
    step = _NUDGE * (_norm(x) + _NUDGE)
    slope, moved = jax.lax.map(lambda y: dynamics.flow(y, alpha), jnp.stack([x, x + step * probe]))
    turned = (moved - slope) / step
    return 1 / _norm(turned), slope, _unit(turned)


def leap(
    dynamics: Dynamics, x: Points, slope: Points, span: Each, alpha_at: Callable[[Array], Each]
) -> Leap:
    """alpha_at(u) is the time after the share u of the leap."""
    middle, halfway = x + span / 2 * slope, alpha_at(jnp.asarray(0.5))
    slope_at_middle = dynamics.flow(middle, halfway)
    noises = dynamics.noises(middle, halfway, slope_at_middle)
    # ξ₀ and ξ₁, and then the term of the order 1/N with its sampling error.
    size = dynamics.store(jnp.sqrt(span / dynamics.N))
    push, tilt = size * noises.first, size * noises.second
    shift, stray = (jnp.minimum(span, _MOST_CORRECTED) * y for y in (noises.beyond, noises.scatter))

    def driven_rate(u: Array, flow: Points) -> Points:
        # Real steps are those of Euler's method, and so lag behind the flow by half an example.
        lag = (flow - slope) / dynamics.N
        return span * flow - lag + shift + push + 3**0.5 * (2 * u - 1) * tilt

    new, miss = _runge_kutta(
        lambda u, y: driven_rate(u, dynamics.flow(y, alpha_at(u))),
        x,
        driven_rate(jnp.zeros(()), slope),
    )
    new, miss = dynamics.store((new, miss))

    rounding = _ROUNDING * _norm(new) + _TINY
    # The noise may reach the error only by way of the flow, as it does through a momentum.
    nudged = middle + _NUDGE * _norm(middle) * _unit(push)
    passed_on = _norm(push) * _unit(dynamics.flow(nudged, halfway) - slope_at_middle)
    changes = [span * slope_at_middle, miss, push, tilt, passed_on, stray]
    error, slopes = dynamics.error(new, alpha_at(jnp.asarray(1.0)), dynamics.store(changes))
    moved, missed, pushed, tilted, passed, strayed = abs(slopes)

    def excess_of(miss: Each, share: Each, noise: Each) -> Each:
        return miss / (share / jnp.sqrt(dynamics.N) + _OF_NOISE * noise + rounding)

    # The error may have no derivative at a singular state. `fmax` and `nanmin` skip that NaN.
    excess = jnp.fmax(
        excess_of(_norm(miss), _OF_STATE * _norm(new), _norm(push) + _norm(tilt)),
        excess_of(missed, _OF_ERROR * abs(error), pushed + tilted),
    )
    variance = (pushed**2 + tilted**2) / 2 + passed**2
    before, after = (abs(dynamics.outside(y)) + _SCALE_FLOOR * rounding for y in (x, new))
    growths = (
        _SAFETY * excess**-_POWER,
        _SCALE_CHANGE / abs(jnp.log(after / before)),
        _SCALE_CHANGE * (abs(error) + _SCALE_FLOOR * rounding) / moved,
        (_SAMPLING * (variance + rounding**2) / strayed**2) ** _POWER_FOR_SAMPLES,
    )
    growth = jnp.nanmin(jnp.stack(growths), axis=0)
    # Beside a singular state a leap may pass the edge of what vectors can have, by the square of
    # its noise. If a rare large sample carries it further, it is tried again.
    new, lift = dynamics.mend(new)
    is_accurate = (excess <= 1) & (lift * _norm(new) <= _norm(push) ** 2)
    return Leap(new, is_accurate, jnp.clip(growth, SHRINKAGE, _GROWTH), noises)


def _runge_kutta(
    rate: Callable[[Array, Points], Points], x: Points, first_rate: Points
) -> tuple[Points, Points]:
    """One step of Tsitouras's method from u = 0 to 1, and its estimated error.

    Diffrax's own step has no public way to take the known first rate. Evaluating that again makes a
    leap about an eighth slower where the flow takes a quadrature.
    """
    tableau = diffrax.Tsit5.tableau
    stages = len(tableau.b_sol)
    # Row i weighs the earlier rates for the stage i + 1. The last of those is the result.
    weights = np.array([np.pad(row, (0, stages - len(row))) for row in tableau.a_lower])

    def combine(row: Array | np.ndarray, rates: Array) -> Points:
        return sum((row[i] * rates[i] for i in range(1, stages)), row[0] * rates[0])

    def stage(i: Array, rates: Array) -> Array:
        y = x + combine(jnp.asarray(weights)[i], rates)
        return rates.at[i + 1].set(rate(jnp.asarray(tableau.c)[i], y))

    rates = jnp.zeros((stages, *x.shape)).at[0].set(first_rate)
    rates = jax.lax.fori_loop(0, stages - 1, stage, rates)
    return x + combine(tableau.b_sol, rates), combine(tableau.b_error, rates)


def perturb_probe(probe: Points, noise: Points) -> Points:
    """The probe with a little of the noise, so that it finds a mode that has just turned fast."""
    return _unit(probe + _PROBE_NOISE * _unit(noise))


def _norm(x: Points) -> Each:
    return jnp.sqrt(jnp.sum(x**2, axis=0))


def _unit(x: Points) -> Points:
    return x * (1 / (_norm(x) + _TINY))
