"""Descent whose steps are divided by their own running size."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._averages.guards import root
from .._base.checks import NONNEGATIVE, POSITIVE
from .._core.authorship import trusted
from .._core.fields import real
from .._core.optimizer import AbstractOptimizer, Numbers

_ROUNDING = 1e-12  # a vanishing moment may come out this far below zero


@trusted
class RMSprop(AbstractOptimizer):
    """Each student learns in each band of the inputs at the rate η/(√ν + epsilon).

    ν is the mean square of aξ − cW over that band's coordinates, averaged over a `memory` of m·N
    examples, this one included. It starts from its expected value, or in a replay as the mean so
    far. Results have it as `.second_moment`, of shape (K, bands). For N → ∞ the flow is also that
    of RMSprop and Adam with a moment for each coordinate, β₂ = 1 − 1/mN and any fixed β₁.

    >>> model = jd.LVQ(eta=0.5, delta=0.1, gamma=0.02, optimizer=RMSprop(2))
    >>> round(float(jd.asymptote(model).error), 4)
    0.2143
    """

    memory: Any = real(POSITIVE)
    epsilon: Any = real(NONNEGATIVE, default=1e-8)

    numbers: ClassVar = ("second_moment",)
    follows: ClassVar = "squares"
    spans: ClassVar = ("memory",)

    def pace(self, numbers: Numbers) -> Array:
        moment = numbers["second_moment"]
        return jnp.where(moment < -_ROUNDING, jnp.nan, 1 / (root(moment) + self.epsilon))

    def first_numbers(self, signal: Array) -> Numbers:
        return {"second_moment": signal}

    def gains(self, numbers: Numbers, signal: Array) -> Numbers:
        return {"second_moment": (signal - numbers["second_moment"]) / self.memory}
