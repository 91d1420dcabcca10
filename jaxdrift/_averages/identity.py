"""g(x) = x, the linear unit, whose averages are entries of the covariance."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._jax.products import diagonal
from .closed_form import AbstractClosedForm, weight_moments


class Identity(AbstractClosedForm):
    def g(self, x: Array) -> Array:
        return x

    def slope(self, x: Array) -> Array:
        return jnp.ones_like(x)

    def I2(self, C: Float[Array, "n n"]) -> Float[Array, "n n"]:
        return C

    def response(
        self, C: Float[Array, "n n"], s: Float[Array, " n"], K: int
    ) -> Float[Array, "K n"]:
        return jnp.broadcast_to(s, (K, len(s)))

    def second_moment(
        self, C: Array, s: Array, K: int, noise: Array, orthogonal: bool, kept: Array | None = None
    ) -> Float[Array, "K K"]:
        if kept is None:
            return jnp.full((K, K), jnp.sum(s[:, None] * s * C) + noise)
        mean, variances = weight_moments(s, kept)
        along, own, rest = jnp.sum(C * mean, axis=1), diagonal(C), (s - mean)[:K]
        # What each student adds by being kept for certain.
        added = 2 * rest * along[:K] + (rest**2 - variances[:K]) * own[:K]
        pairs = jnp.where(np.eye(K), 0, added + 2 * rest[:, None] * rest * C[:K, :K])
        return jnp.sum(mean * along + variances * own) + noise + added[:, None] + pairs
