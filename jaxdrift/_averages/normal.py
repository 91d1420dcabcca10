"""The standard normal distribution, with polynomial forms for the innermost loops.

XLA's own functions work out several branches for each number, and take up to three times as long.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array

from .._jax.polynomial import fit, horner
from .guards import inverse_root

# erfc(x/√2) exp(x²/2) in t = (x − 4)/(x + 4). It is exact to rounding up to x = 9, where erf is 1,
# and keeps six digits for as long as the exponential is no zero.
_TAIL = fit(lambda t: scipy.special.erfcx(4 * (1 + t) / (1 - t) / math.sqrt(2)), -1, 5 / 13, 0)
_NO_TAIL = 40  # standard deviations, beyond which the exponential is zero in float64

_LEAST_CHANCE = 1e-100  # a smaller one has the same quantile
# The quantile is (2p − 1) P(v) / v, with v = 1/√(5 − log 4p(1 − p)). Of the offsets that were
# tried, 5 needs the lowest degree. P takes v less the middle of its range, which keeps its digits.
_OFFSET, _QUANTILE_TOLERANCE = 5, 1e-8
_LOW, _HIGH = (_OFFSET - math.log(4 * _LEAST_CHANCE)) ** -0.5, _OFFSET**-0.5
_MIDDLE = (_LOW + _HIGH) / 2


def _scaled_quantile(from_middle: np.ndarray) -> np.ndarray:
    v = _MIDDLE + from_middle
    logarithm = _OFFSET - 1 / v**2
    apart = np.sqrt(-np.expm1(logarithm))  # |2p − 1|
    return -scipy.special.ndtri(np.exp(logarithm) / (2 + 2 * apart)) * v / apart


_QUANTILE = fit(_scaled_quantile, _LOW - _MIDDLE, _HIGH - _MIDDLE, _QUANTILE_TOLERANCE)


def density(z: Array) -> Array:
    return jnp.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)


def cumulative(z: Array) -> Array:
    return jax.lax.erfc(-z / math.sqrt(2)) / 2


def both_tails(x: Array) -> Array:
    """The chance that a standard normal is larger in size than x."""
    return jnp.exp(-(x**2) / 2) * horner(_TAIL, (abs(x) - 4) / (abs(x) + 4))


@jax.custom_jvp
@jax.jit
def fast_cumulative(z: Array) -> Array:
    """`cumulative`, but with only six digits of a chance below 10⁻¹⁹."""
    tail = both_tails(jnp.minimum(abs(z), _NO_TAIL)) / 2
    return jnp.where(z < 0, tail, 1 - tail)


@fast_cumulative.defjvp
def _fast_cumulative_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    return fast_cumulative(*primals), density(*primals) * tangents[0]


@jax.custom_jvp
@jax.jit
def fast_quantile(p: Array) -> Array:
    """The inverse of `cumulative` for p < 1, to seven digits."""
    p = jnp.maximum(p, _LEAST_CHANCE)
    v = inverse_root(_OFFSET - jnp.log(4 * p * (1 - p)))
    x = v - _MIDDLE
    # The even and the odd powers make two short chains, which a processor works on side by side.
    polynomial = horner(_QUANTILE[::2], x * x) + x * horner(_QUANTILE[1::2], x * x)
    # XLA stores the result of a division, and would repeat cheaper operations for each reader.
    return (2 * p - 1) * polynomial / v


@fast_quantile.defjvp
def _fast_quantile_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    z = fast_quantile(*primals)
    return z, jnp.where(primals[0] < _LEAST_CHANCE, 0, 1 / density(z)) * tangents[0]
