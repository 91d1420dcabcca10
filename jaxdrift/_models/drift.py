"""How the teachers move. The flow and the engines know the drift through this object alone."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from .._products import gram
from .state import State


class Rotation(NamedTuple):
    """B ← (1 − loss) B + s U, with U a random orthonormal frame perpendicular to B.

    It holds 1 − c and not c, which would round to 1 at large N.
    """

    loss: Float[Array, ""]
    s: Float[Array, ""]


class Diffusion(NamedTuple):
    """Teachers that diffuse and stay orthonormal, forgetting their past in a time 1/δ."""

    delta: Float[Array, ""]

    @property
    def moves(self) -> Bool[Array, ""]:
        return self.delta > 0

    def flow(self, state: State) -> State:
        return State(-self.delta * state.R, jnp.zeros_like(state.Q))

    def covariance(self, state: State) -> Float[Array, "K K"]:
        """N times the rate at which it adds covariance between R_im and R_km."""
        return 2 * self.delta * (state.Q - gram(state.R))

    def rotation(self, N: Any) -> Rotation:
        loss = self.delta * (1 / N)
        return Rotation(loss, jnp.sqrt(loss * (2 - loss)))
