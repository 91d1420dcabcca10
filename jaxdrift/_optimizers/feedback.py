"""A learning rate that follows the loss."""

from typing import Any, ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._base.checks import NONNEGATIVE, POSITIVE
from .._core.authorship import trusted
from .._core.fields import real
from .._core.optimizer import AbstractOptimizer, Numbers

_ROUNDING = 1e-6  # a solver's trial step, or float32, may take a vanishing loss this far below zero


@trusted
class Feedback(AbstractOptimizer):
    """The plain step at the rate η ℓ^power, where ℓ is the running mean of the learner's `loss`.

    After each step ℓ ← ℓ + (loss − ℓ)/mN, with the `memory` m. It starts from the expected loss,
    or in a replay as the mean so far. Results have it as `.running_loss`. With `power=0` it
    records ℓ and leaves the rate alone.

    >>> watched = jd.SCM(eta=0.5, delta=0.015, noise_std=0.2, optimizer=Feedback(2, power=0))
    >>> end = jd.asymptote(watched)
    >>> round(float(end.running_loss - end.error), 8)
    0.02
    """

    memory: Any = real(POSITIVE)
    power: Any = real(NONNEGATIVE)

    numbers: ClassVar = ("running_loss",)
    spans: ClassVar = ("memory",)

    def pace(self, numbers: Numbers) -> Array:
        loss = numbers["running_loss"]
        # The power's derivatives are not finite at 0, and a negative loss has no power.
        at_zero = jnp.where(loss >= -_ROUNDING, 0, jnp.nan)
        at_zero = jnp.where(self.power == 0, 1, at_zero).astype(loss.dtype)
        positive = jnp.exp(self.power * jnp.log(jnp.where(loss > 0, loss, 1)))
        return jnp.where(loss > 0, positive, at_zero)

    def first_numbers(self, signal: Array) -> Numbers:
        return {"running_loss": signal}

    def gains(self, numbers: Numbers, signal: Array) -> Numbers:
        return {"running_loss": (signal - numbers["running_loss"]) / self.memory}
