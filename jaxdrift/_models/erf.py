"""g(x) = erf(x/√2), whose averages are those of Saad and Solla, Phys. Rev. E 52, 4225 (1995)."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from .._polynomial import fit, horner
from .._products import product
from .closed_form import AbstractClosedForm
from .guards import arcsin

# erfc(x/√2) exp(x²/2) in t = (x − 4)/(x + 4), up to x = 9. Beyond that erf is 1.
_TAIL = fit(lambda t: scipy.special.erfcx(4 * (1 + t) / (1 - t) / math.sqrt(2)), -1, 5 / 13, 0)


class Erf(AbstractClosedForm):
    def g(self, x: Array) -> Array:
        if x.dtype != np.float64:
            return jax.lax.erf(x / math.sqrt(2))
        # XLA's float64 erf is not vectorised. This shares its exponential with the slope.
        tail = jnp.exp(-(x**2) / 2) * horner(_TAIL, (abs(x) - 4) / (abs(x) + 4))
        return jnp.where(x < 0, tail - 1, 1 - tail)

    def slope(self, x: Array) -> Array:
        return math.sqrt(2 / math.pi) * jnp.exp(-(x**2) / 2)

    def I2(self, C: Float[Array, "n n"]) -> Float[Array, "n n"]:
        d = 1 + jnp.diagonal(C)
        return _I2(C, d[:, None], d)

    def pull(self, C: Float[Array, "n n"], s: Float[Array, " n"], K: int) -> Float[Array, "K n"]:
        d = 1 + jnp.diagonal(C)
        J2 = s * (2 / math.pi) * jax.lax.rsqrt(d[:K, None] * d - C[:K] ** 2)
        return product(J2, C) - (jnp.sum(J2 * C[:K], axis=1) / d[:K])[:, None] * C[:K]

    def jitter(
        self, C: Float[Array, "n n"], s: Float[Array, " n"], K: int, noise: Float[Array, ""]
    ) -> Float[Array, "K K"]:
        # Rows are the pairs i ≤ k of students, and columns the pairs a ≤ b of all units.
        i, k = np.triu_indices(K)
        a, b = np.triu_indices(len(C))
        # The weight g′_i g′_k turns C into C − u uᵀ/d_u − v vᵀ/d_v. Taking one factor at a time
        # loses fewer digits at large Q than inverting for both at once.
        u = C[i]
        du, uk = 1 + C[i, i][:, None], C[i, k][:, None]
        v = C[k] - uk / du * u
        dv = 1 + C[k, k][:, None] - uk**2 / du
        u, v = u * jax.lax.rsqrt(du), v * jax.lax.rsqrt(dv)
        d = 1 + jnp.diagonal(C) - u**2 - v**2
        I2 = _I2(C[a, b] - u[:, a] * u[:, b] - v[:, a] * v[:, b], d[:, a], d[:, b])
        squared = jnp.sum(np.where(a == b, 1, 2) * s[a] * s[b] * I2, axis=1)
        pairs = (2 / math.pi) * jax.lax.rsqrt(du * dv)[:, 0] * (squared + noise)
        row = np.zeros((K, K), int)
        row[i, k] = row[k, i] = np.arange(len(i))
        return pairs[row]


def _I2(Cab: Array, da: Array, db: Array) -> Array:
    return (2 / math.pi) * arcsin(Cab * jax.lax.rsqrt(da * db))
