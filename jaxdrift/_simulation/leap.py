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
from jaxtyping import Array, Float

Points = Float[Array, "n runs"]
Each = Float[Array, " runs"]

_LONGEST = 1.5  # the longest leap, in units of the flow's fastest time
# A leap's estimated deviation from the flow may be the first share of a size over √N, plus the
# second share of that size, plus the third share of its noise. That holds for the whole state, and
# for the model's error, which may be a tiny difference of its entries.
_OF_SPREAD, _OF_SIZE, _OF_NOISE = 1e-3, 1e-9, 2e-2
_ROUNDING = 1e-13  # of the state's size
# The noise is held fixed within a leap, so what it scales with may change by only this logarithm.
_SCALE_CHANGE = 0.25
# The term of the order 1/N acts for at most this time in a leap. Its sample would add noise to a
# longer one, which only a slow model takes, and there the term is negligible.
_MOST_CORRECTED = 2.0
_GROWTH = 1.5  # from one leap to the next, at most
_NUDGE = 1e-7  # the share of the state by which a difference quotient moves it
_TINY = 1e-300


class Dynamics(NamedTuple):
    flow: Callable[[Points, Each], Points]  # at those times
    # Two uncorrelated random vectors with the mean 0, and the covariance of N times one step. And a
    # sample of what N times one step has beyond the flow, which is of the order 1/N.
    noises: Callable[[Points, Each], tuple[Points, Points, Points]]
    # The model's error, and the squared length of the rows outside the frame. That covariance may
    # vanish with either.
    error: Callable[[Points, Each], Each]
    outside: Callable[[Points], Each]
    # Lengthens the rows until vectors can have their overlaps, and says by how much.
    mended: Callable[[Points], tuple[Points, Each]]
    N: Array


class Leap(NamedTuple):
    x: Points
    is_accurate: Array
    growth: Each  # the factor on its length that suits the next leap
    noise: Points


def longest(
    dynamics: Dynamics, x: Points, probe: Points, alpha: Each
) -> tuple[Each, Points, Points]:
    """The longest leap that the flow's fastest rate allows, the flow, and the next probe.

    The rate comes from the power method, with one iteration in each leap.
    """
    step = _NUDGE * (_norm(x) + _NUDGE)
    slope, moved = jax.lax.map(lambda y: dynamics.flow(y, alpha), jnp.stack([x, x + step * probe]))
    turned = (moved - slope) / step
    return _LONGEST / _norm(turned), slope, _unit(turned)


def leap(
    dynamics: Dynamics, x: Points, slope: Points, span: Each, alpha_at: Callable[[Array], Each]
) -> Leap:
    """alpha_at(u) is the time after the share u of the leap."""
    *noises, beyond = dynamics.noises(x + span / 2 * slope, alpha_at(jnp.asarray(0.5)))
    push, tilt = (jnp.sqrt(span / dynamics.N) * noise for noise in noises)
    shift = jnp.minimum(span, _MOST_CORRECTED) * beyond

    def rate(u: Array, x: Points, _: None) -> Points:
        now = dynamics.flow(x, alpha_at(u))
        # Real steps are those of Euler's method, and so lag behind the flow by half an example.
        lag = (now - slope) / dynamics.N
        return span * now - lag + shift + push + 3**0.5 * (2 * u - 1) * tilt

    term, solver = diffrax.ODETerm(rate), diffrax.Tsit5()  # pyright: ignore[reportArgumentType]
    state = solver.init(term, 0.0, 1.0, x, None)
    new, miss, *_ = solver.step(term, 0.0, 1.0, x, None, state, False)

    end, rounding = alpha_at(jnp.asarray(1.0)), _ROUNDING * _norm(new) + _TINY
    points = jnp.stack([x, new, new + miss, new + push, new + tilt])
    errors = jax.lax.map(lambda y: dynamics.error(y, end), points)
    missed, pushed, tilted = abs(errors[2:] - errors[1])

    def excess_of(miss: Each, size: Each, noise: Each) -> Each:
        share = _OF_SPREAD / jnp.sqrt(dynamics.N) + _OF_SIZE
        return miss / (share * size + _OF_NOISE * noise + rounding)

    def allowed_growth(before: Each, after: Each) -> Each:
        before, after = (abs(y) + 10 * rounding for y in (before, after))
        return _SCALE_CHANGE / abs(jnp.log(after / before))

    # The error is NaN at points whose overlaps no vectors can have, which `fmax` and `fmin` skip.
    excess = jnp.fmax(
        excess_of(_norm(miss), _norm(new), _norm(push) + _norm(tilt)),
        excess_of(missed, abs(errors[1]), pushed + tilted),
    )
    growth = jnp.minimum(0.8 * excess**-0.2, allowed_growth(*map(dynamics.outside, (x, new))))
    growth = jnp.fmin(growth, allowed_growth(*errors[:2]))
    # Beside a singular state a leap may pass the edge of what vectors can have, by the square of
    # its noise. If a rare large sample carries it further, it is tried again.
    new, lift = dynamics.mended(new)
    is_accurate = (excess <= 1) & (lift * _norm(new) <= _norm(push) ** 2)
    return Leap(new, is_accurate, jnp.clip(growth, 0.5, _GROWTH), push)


def mixed(probe: Points, noise: Points) -> Points:
    """The probe with a little of the noise, so that it finds a mode that has just turned fast."""
    return _unit(probe + 0.05 * _unit(noise))


def _norm(x: Points) -> Each:
    return jnp.sqrt(jnp.sum(x**2, axis=0))


def _unit(x: Points) -> Points:
    return x / (_norm(x) + _TINY)
