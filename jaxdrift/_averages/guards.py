"""Functions that stay finite, with finite derivatives, at the edge of their domain."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from .._jax.polynomial import fit, horner

# Up to this size the arcsine is a polynomial. A larger argument is reduced to one below it.
_SMALL = 0.55
# asin s = s + s t P(t) with t = s², from its Taylor series.
_TAYLOR = [math.comb(2 * n, n) / (4**n * (2 * n + 1)) for n in range(1, 40)]
_ARCSIN = fit(np.polynomial.Polynomial(_TAYLOR), 0, _SMALL**2, 0)
# The same for the arctangent: atan s = s + s t P(t), up to s = tan(π/8).
_SMALL_TANGENT = math.tan(math.pi / 8)
_ARCTAN_TAYLOR = [(-1) ** n / (2 * n + 1) for n in range(1, 40)]
_ARCTAN = fit(np.polynomial.Polynomial(_ARCTAN_TAYLOR), 0, _SMALL_TANGENT**2, 0)


def root(x: Array) -> Array:
    """√x. Where x ≤ 0 the value and the derivative are zero; NaN stays NaN."""
    edge = x <= 0
    return jnp.where(edge, 0, jnp.sqrt(jnp.where(edge, 1, x)))


def ratio(x: Array, y: Array) -> Array:
    """x / y, and zero where y is."""
    return jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y))


@jax.custom_jvp
def inverse_root(x: Array) -> Array:
    """1/√x. JAX's own derivative divides, and XLA compiles a kernel for each division."""
    return jax.lax.rsqrt(x)


@inverse_root.defjvp
def _inverse_root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    y = inverse_root(*primals)
    return y, -0.5 * y * y * y * tangents[0]


@jax.custom_jvp
def arcsin(x: Array) -> Array:
    """asin x by a polynomial, several times faster than XLA's. Constant from |x| = 1 on."""
    size = jnp.minimum(abs(x), 1)
    small = size < _SMALL
    t = jnp.where(small, size**2, (1 - size) / 2)
    s = jnp.where(small, size, jnp.sqrt(t))
    angle = s + s * t * horner(_ARCSIN, t)
    return jnp.sign(x) * jnp.where(small, angle, math.pi / 2 - 2 * angle)


@arcsin.defjvp
def _arcsin_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    return arcsin(x), arcsin_slope(x) * dx


def arcsin_slope(x: Array) -> Array:
    room = (1 - x) * (1 + x)
    return jnp.where(room <= 0, 0, inverse_root(jnp.where(room <= 0, 1, room)))


@jax.custom_jvp
def arctan2(y: Array, x: Array) -> Array:
    """The angle of the point (x, y) for y > 0, by a polynomial. XLA's is not vectorised."""
    low, high = jnp.minimum(abs(x), y), jnp.maximum(abs(x), y)
    # The angle to the nearer axis. A large one is measured from the diagonal.
    small = low < _SMALL_TANGENT * high
    s = jnp.where(small, low, low - high) / jnp.where(small, high, low + high)
    angle = s + s * s**2 * horner(_ARCTAN, s**2) + jnp.where(small, 0, math.pi / 4)
    angle = jnp.where(y > abs(x), math.pi / 2 - angle, angle)
    return jnp.where(x < 0, math.pi - angle, angle)


@arctan2.defjvp
def _arctan2_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (y, x), (dy, dx) = primals, tangents
    return arctan2(y, x), (x * dy - y * dx) / (x**2 + y**2)


@jax.custom_jvp
def at_least(x: Array, low: ArrayLike) -> Array:
    """max(x, low) with the derivative of x, for an x that only rounding puts below `low`."""
    return jnp.maximum(x, low)


at_least.defjvp(lambda primals, tangents: (at_least(*primals), tangents[0]))
