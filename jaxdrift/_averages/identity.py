"""g(x) = x, the linear unit, whose averages are entries of the covariance."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .closed_form import AbstractClosedForm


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
        self, C: Float[Array, "n n"], s: Float[Array, " n"], K: int, noise: Array, orthogonal: bool
    ) -> Float[Array, "K K"]:
        return jnp.full((K, K), jnp.sum(s[:, None] * s * C) + noise)
