"""Descent on spheres."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.optimizer import AbstractOptimizer


class Spherical(AbstractOptimizer):
    """After the plain step each student gets its former length back, so the start's lengths last.

    >>> curve = jd.integrate(jd.SCM(eta=0.8, optimizer=Spherical()), [50])
    >>> round(float(curve.Q[0, 0, 0]), 10)
    0.5
    """

    keeps_lengths: ClassVar = True

    def stretch(self, squared: Array, gained: Array, duration: Any) -> Float[Array, " K"]:
        # 1/factor − 1, in a form that keeps its digits when little is gained.
        factor = jnp.sqrt(1 + gained / squared)
        return -gained / (squared * factor * (1 + factor))

    def anchored(self, squared: Float[Array, " K"], rate: Array) -> AbstractOptimizer:
        return _Returning(squared, rate)


class _Returning(Spherical):
    """Any lengths are at rest under `Spherical`, so its Jacobian is singular. This one's is not."""

    squared: Float[Array, " K"]
    speed: Float[Array, ""]

    def stretch(self, squared: Array, gained: Array, duration: Any) -> Float[Array, " K"]:
        excess = duration * self.speed * (squared - self.squared)
        return super().stretch(squared, gained + excess, duration)
