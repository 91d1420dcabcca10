"""g(x) = erf(x/√2), whose averages are those of Saad and Solla, Phys. Rev. E 52, 4225 (1995)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .._jax.products import diagonal
from .closed_form import AbstractClosedForm, weight_moments
from .guards import arcsin, arcsin_slope, inverse_root
from .normal import both_tails
from .pairs import FEW, Pairs


class Erf(AbstractClosedForm):
    def g(self, x: Array) -> Array:
        if x.dtype != np.float64:
            return jax.lax.erf(x / math.sqrt(2))
        # XLA's float64 erf is not vectorised. This shares its exponential with the slope.
        tail = both_tails(x)
        return jnp.where(x < 0, tail - 1, 1 - tail)

    def slope(self, x: Array) -> Array:
        return math.sqrt(2 / math.pi) * jnp.exp(-(x**2) / 2)

    def I2(self, C: Float[Array, "n n"]) -> Float[Array, "n n"]:
        d = 1 + diagonal(C)
        return _I2(C, d[:, None], d)

    def response(
        self, C: Float[Array, "n n"], s: Float[Array, " n"], K: int
    ) -> Float[Array, "K n"]:
        d = 1 + diagonal(C)
        J2 = s * (2 / math.pi) * inverse_root(d[:K, None] * d - C[:K] ** 2)
        return J2 - (jnp.sum(J2 * C[:K], axis=1) / d[:K])[:, None] * np.eye(K, len(C))

    def second_moment(
        self, C: Array, s: Array, K: int, noise: Array, orthogonal: bool, kept: Array | None = None
    ) -> Float[Array, "K K"]:
        # The first two axes are the pairs (i, k) of students.
        students, d = Pairs(K), 1 + diagonal(C)
        (Ci, Ck), (di, dk) = students.ends(C[:K], 0), students.ends(d[:K, None], 0)
        # The weight g′_i g′_k turns C into C − u uᵀ − v vᵀ. Taking one factor at a time loses
        # fewer digits at large Q than inverting for both at once.
        first = inverse_root(di)
        u, uk = first * Ci, first * students.entries(C[:K, :K])[..., None]
        second = inverse_root(dk - uk**2)
        v = second * (Ck - uk * u)
        if kept is not None:
            is_in = sum(students.ends(jnp.eye(K, len(C)), 0)) > 0
            s, variances = weight_moments(s, jnp.where(is_in, 1, kept))
            left = d - u**2 - v**2
            noise += jnp.sum(variances * _I2(left - 1, left, left), axis=-1)
        squared = (_squared_residual if len(C) <= FEW else _with_cheap_jacobian)(C, u, v, s)
        return students.matrix((2 / math.pi) * (first * second)[..., 0] * (squared + noise))


def _squared_residual(C: Float[Array, "n n"], u: Array, v: Array, s: Array) -> Array:
    """⟨e²⟩ under the covariance C − u uᵀ − v vᵀ, for each u and v along their first two axes. The
    weights s may have those axes too.
    """
    units = Pairs(len(C))
    (ua, ub), (va, vb), (sa, sb) = units.ends(u, 2), units.ends(v, 2), units.ends(s, s.ndim - 1)
    d = 1 + diagonal(C) - u**2 - v**2
    I2 = _I2(units.entries(C) - ua * ub - va * vb, *units.ends(d, 2))
    return jnp.sum(units.counts * sa * sb * I2, axis=(2, 3))


def _squared_residual_jvp(
    primals: tuple[Array, ...], tangents: tuple[Array | SymbolicZero, ...]
) -> tuple[Array, Array]:
    """The derivative from the gradient H in the covariance, so a Jacobian is a matrix product.

    Forward mode would carry each of its columns through all pairs of students and of units,
    which is faster only if those are few.
    """
    C, u, v, s = primals
    a, b = np.s_[..., :, None], np.s_[..., None, :]
    left, scale = C - u[a] * u[b] - v[a] * v[b], inverse_root(1 + diagonal(C) - u**2 - v**2)
    r = left * scale[a] * scale[b]
    slopes = (2 / math.pi) * s[a] * s[b] * arcsin_slope(r)
    H = slopes * scale[a] * scale[b] - (jnp.sum(slopes * r, -1) * scale**2)[a] * np.eye(len(C))
    gradients = H, -2 * jnp.sum(H * u[b], -1), -2 * jnp.sum(H * v[b], -1)
    gradients += ((4 / math.pi) * jnp.sum(arcsin(r) * s[b], -1),)
    terms = [
        jnp.tensordot(gradient, change) if gradient is H else jnp.sum(gradient * change, -1)
        for gradient, change in zip(gradients, tangents, strict=True)
        if not isinstance(change, SymbolicZero)
    ]
    value = _with_cheap_jacobian(*primals)
    return value, sum(terms, jnp.zeros_like(value))


_with_cheap_jacobian = jax.custom_jvp(_squared_residual)
_with_cheap_jacobian.defjvp(_squared_residual_jvp, symbolic_zeros=True)


def _I2(Cab: Array, da: Array, db: Array) -> Array:
    return (2 / math.pi) * arcsin(Cab * inverse_root(da * db))
