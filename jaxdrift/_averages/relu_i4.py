"""ReLU's I4 = ⟨Θ_0 Θ_1 g_2 g_3⟩ for four distinct unit vectors with correlations r.

Stein's lemma gives it as r_23 P + Σ_{j<l} G_jl P_jl / 2π. P is the probability that all four fields
are positive, and P_jl that the other two are, given x_j = x_l = 0. Where r is nearly singular the
P_jl are ill-conditioned and only their sum is not. So all of them come from one set of explicit
vectors, which makes the result exact for a matrix within rounding of r, and the derivatives come
from Price's theorem, in which nothing cancels.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._jax.runs_last import map_over_runs
from .guards import arctan2

# A vector's squared distance from the span of those before it is set to _TINY if below _ROUNDING.
_ROUNDING, _TINY = 1e-12, 1e-20
PARALLEL = 1 - 1e-15  # a larger correlation is 1, but for rounding
_COINCIDENT = 1e-8  # an angle whose square is lost in rounding
_LEAST_SQUARE = 1e-100  # so that a length is no zero, and can be divided by

# The pairs (j, l), and the two indices (m, n) that each leaves.
_J, _L = np.triu_indices(4, 1)
_M, _N = _J[::-1], _L[::-1]

# Nodes for Plackett's integral over t, as 1 − t = u¹⁶. They crowd towards t = 1, near which the
# integrand varies on the scale of the smallest squared angle. Good to 10⁻¹³ at every angle.
_u, _weights = np.polynomial.legendre.leggauss(96)
_GAP = ((1 + _u) / 2) ** 16
_WEIGHTS = 8 * _weights * ((1 + _u) / 2) ** 15


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def distinct_I4(r: Float[Array, "4 4 count"], orthogonal: bool) -> Float[Array, " count"]:
    """I4 for each of `count` matrices.

    `orthogonal` promises that r_23 is always zero, which spares the integral for P.
    """
    return _values_and_gradients(r, orthogonal)[0]


@distinct_I4.defjvp
def _distinct_I4_jvp(
    orthogonal: bool, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    gradient = _values_and_gradients(primals[0], orthogonal)[1]
    return distinct_I4(primals[0], orthogonal), jnp.sum(gradient * tangents[0][_J, _L], axis=0)


def _values_and_gradients(r: Array, orthogonal: bool) -> tuple[Array, Float[Array, "6 count"]]:
    """The matrices stay on the last axis, since XLA does not vectorise along four entries."""
    return map_over_runs(functools.partial(_value_and_gradient, orthogonal=orthogonal))(r)


def _value_and_gradient(r: Array, orthogonal: bool) -> tuple[Array, Float[Array, "6"]]:
    x, dual = _vectors(r)
    cos = x @ x.T
    sin = _length(x[:, None] - x) * _length(x[:, None] + x) / 2
    dual /= _length(dual)[:, None]
    P2 = arctan2(_length(dual[_M] - dual[_N]), _length(dual[_M] + dual[_N])) / math.pi
    P = jnp.zeros(()) if orthogonal else _orthant(x, cos, sin)

    G01 = cos[2, 0] * x[3, 1] + cos[2, 1] * (x[1, 1] * x[3, 0] - x[1, 0] * x[3, 1])
    # For the other pairs (j, l), l is 2 or 3, and 5 − l is the other rectified field.
    G = jnp.concatenate([G01[None], cos[5 - _L[1:], _J[1:]] * sin[_J[1:], _L[1:]]])
    G = G.at[5].set(sin[2, 3])
    value = cos[2, 3] * P + jnp.sum(G * P2) / (2 * math.pi)

    # ∂/∂r_ja = ⟨δ(x_j) Θ Θ_a g_b⟩ for j = 0, 1, where b = 5 − a.
    normal = x - cos[:2, :, None] * x[:2, None]  # of x_l on x_j, on the axes (j, l)
    normal /= _length(normal)[..., None]
    conditional = P2[np.array([[0, 0, 1, 2], [0, 0, 3, 4]])] * (1 - np.eye(2, 4))
    moments = jnp.sum(normal * conditional[..., None], axis=1) @ x[np.array([3, 2])].T
    # ∂/∂r_01 = ⟨δ(x_0) δ(x_1) g_2 g_3⟩, which is left out where those two coincide.
    I2 = x[2, 2] * (x[3, 3] / (2 * math.pi) + x[3, 2] * P2[0])
    first = jnp.where(x[1, 1] > _COINCIDENT, I2 / x[1, 1], 0)
    gradient = jnp.concatenate([first[None], moments.ravel(), 2 * math.pi * P[None]])
    gradient /= 2 * math.pi
    # Extrapolate from the vectors' correlations to r. They differ if no vectors can have r.
    return value + jnp.sum(gradient * (r - cos)[_J, _L]), gradient


def _vectors(r: Array) -> tuple[Float[Array, "4 4"], Float[Array, "4 4"]]:
    """The rows of a Cholesky factor of r, and vectors each normal to all rows but one."""

    def within(part: Array, left: Array) -> tuple[Array, Array]:
        """Limits a coordinate to the squared length that its vector has left."""
        part = jnp.clip(part, -jnp.sqrt(left), jnp.sqrt(left))
        left -= part**2
        return part, jnp.where(left > _ROUNDING, left, _TINY)

    first = jnp.where(abs(r[0, 1:]) > PARALLEL, jnp.sign(r[0, 1:]), r[0, 1:])
    left = jnp.maximum((1 - first) * (1 + first), np.array([_TINY**2, _TINY, _TINY]))
    (b0, c0, d0), b1 = first, jnp.sqrt(left[0])
    (c1, d1), left = within((r[1, 2:] - b0 * first[1:]) / jnp.maximum(b1, _COINCIDENT), left[1:])
    c2 = jnp.sqrt(left[0])
    d2, left = within(jnp.where(left[0] > _TINY, r[2, 3] - c0 * d0 - c1 * d1, 0) / c2, left[1])
    d3 = jnp.sqrt(left)
    x = jnp.array([[1, 0, 0, 0], [b0, b1, 0, 0], [c0, c1, c2, 0], [d0, d1, d2, d3]])

    def normal(e0: Array | int, e1: Array | int) -> list[Array | int]:
        e2 = -(c0 * e0 + c1 * e1) / c2
        return [e0, e1, e2, -(d0 * e0 + d1 * e1 + d2 * e2) / d3]

    return x, jnp.array([normal(b1, -b0), normal(0, 1), [0, 0, d3, -d2], [0, 0, 0, 1]])


def _orthant(x: Array, cos: Array, sin: Array) -> Float[Array, ""]:
    """P, by Plackett's identity as the last vector's correlations grow from 0 by a factor t."""
    j, m, n = np.array([0, 1, 2]), np.array([1, 2, 0]), np.array([2, 0, 1])
    y, p = x[:3, :3], x[3, :3]
    P3 = 1 / 8 + jnp.sum(jnp.arctan2(cos[j, m], sin[j, m])) / (4 * math.pi)
    jm = jnp.cross(y[j], y[m])
    jn = -jm[n]  # the same numbers, so that their rounding errors cancel between the terms

    def dot(u: Array, v: Array) -> Float[Array, "3 1"]:
        return jnp.sum(u * v, axis=1, keepdims=True)

    # The axes are the three terms of the identity, and the nodes.
    t2, across = (1 - _GAP) ** 2, jnp.cross(y, p)
    height2 = x[3, 3] ** 2 + _GAP * (2 - _GAP) * jnp.sum(p**2)
    deviation = jnp.sqrt(height2 + t2 * dot(across, across))
    partial_cos = dot(jm, jn) * height2 + t2 * dot(jm, p) * dot(jn, p)
    partial_sin = x[1, 1] * x[2, 2] * jnp.sqrt(height2) * deviation
    integrand = arctan2(partial_sin, -partial_cos) / deviation
    return P3 / 2 + jnp.sum(cos[3, :3] * (integrand @ _WEIGHTS)) / (2 * math.pi) ** 2


def _length(x: Array) -> Array:
    return jnp.sqrt(jnp.sum(x**2, axis=-1) + _LEAST_SQUARE)
