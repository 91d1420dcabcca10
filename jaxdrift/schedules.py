"""Values that change with α, for any rate, drift, noise, prior, offset or variance of a model.

Any JAX function of α serves too. The schedules here are pytrees that declare their jumps, so the
solver lands on each jump, and results have derivatives in their values and times.
"""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from ._base.checks import (
    FINITE,
    POSITIVE,
    Condition,
    NumbersLike,
    array_module,
    first_failure,
    numbers,
    require,
)
from ._core.authorship import trusted
from ._core.fields import INHERITED, real
from ._core.state import show
from ._core.timeline import AbstractSchedule

__all__ = ["linear", "periodic", "steps"]


class _AbstractKnots(AbstractSchedule):
    times: Float[Array, " n"]
    values: Float[Array, " m"] = real(INHERITED)

    def extremes(self) -> Array:
        return self.values

    def ordered(self) -> Any:
        return (array_module(self.times).diff(self.times) > 0).all()

    def _passed(self, alpha: ArrayLike) -> Array:
        """How many of the times are not after alpha."""
        method = "compare_all" if len(self.times) < 200 else "scan_unrolled"
        return jnp.searchsorted(self.times, jnp.asarray(alpha, float), "right", method=method)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__.lower()}(times={show(self.times)}, values={show(self.values)})"
        )


@trusted
class Linear(_AbstractKnots):
    def __call__(self, alpha: ArrayLike) -> Array:
        passed = self._passed(alpha)
        i, k = jnp.maximum(passed - 1, 0), jnp.minimum(passed, len(self.times) - 1)
        span = jnp.where(i < k, self.times[k] - self.times[i], 1)
        share = jnp.where(i < k, jnp.asarray(alpha) - self.times[i], 0) / span
        return (1 - share) * self.values[i] + share * self.values[k]

    @property
    def jumps(self) -> Array:
        # The flow is continuous at a knot, so a result does not depend on where the solver lands.
        return jax.lax.stop_gradient(self.times)


@trusted
class Steps(_AbstractKnots):
    is_stepwise: ClassVar = True

    def __call__(self, alpha: ArrayLike) -> Array:
        return jnp.asarray(self.values)[self._passed(alpha)]

    @property
    def jumps(self) -> Array:
        return self.times


@trusted
class Periodic(AbstractSchedule):
    mean: Float[Array, ""] = real(INHERITED)
    amplitude: Float[Array, ""] = real(FINITE)
    period: Float[Array, ""] = real(POSITIVE)

    def __call__(self, alpha: ArrayLike) -> Array:
        return self.mean + self.amplitude * jnp.cos(2 * math.pi * jnp.asarray(alpha) / self.period)

    def extremes(self) -> Array:
        return self.mean + self.amplitude * np.array([-1.0, 1.0])

    def ordered(self) -> Any:
        return True

    @property
    def longest_step(self) -> Any:
        return self.period / 8

    @property
    def settles(self) -> bool:
        return False

    def __repr__(self) -> str:
        mean, amplitude, period = map(show, (self.mean, self.amplitude, self.period))
        return f"periodic(mean={mean}, amplitude={amplitude}, period={period})"


def linear(times: NumbersLike, values: NumbersLike) -> Linear:
    """Straight lines through the knots, and constant beyond the first and the last.

    >>> float(linear([20, 200], [0.5, 0.8])(110))
    0.65
    """
    return Linear(*_knots(times, values, 0))


def steps(times: NumbersLike, values: NumbersLike) -> Steps:
    """values[0] before times[0], and values[i + 1] from times[i] on.

    >>> float(steps([400], [1.0, 0.5])(400))
    0.5
    """
    return Steps(*_knots(times, values, 1))


def periodic(mean: ArrayLike, amplitude: ArrayLike, period: ArrayLike) -> Periodic:
    """mean + amplitude · cos(2πα / period).

    >>> float(periodic(0.5, 0.25, 50)(25))
    0.25
    """
    mean, amplitude = FINITE.scalar("mean", mean), FINITE.scalar("amplitude", amplitude)
    return Periodic(*map(jnp.asarray, (mean, amplitude, POSITIVE.scalar("period", period))))


def _knots(given_times: NumbersLike, given_values: NumbersLike, more: int) -> tuple[Array, Array]:
    times, values = numbers("times", given_times), numbers("values", given_values)
    if times.ndim != 1 or values.shape != (times.size + more,) or not values.size:
        wanted = "one more value than times" if more else "a value for each of one or more times"
        raise ValueError(
            f"times and values must be lists with {wanted}, got shapes {times.shape} and "
            f"{values.shape}"
        )
    rising = times[1:] > times[:-1]

    def out_of_order() -> str:
        i = first_failure(rising)
        return (
            f"times must be sorted in strictly rising order, got times[{i}] = {times[i]:g} "
            f"before {times[i + 1]:g}"
        )

    finite = FINITE.condition("times", times), FINITE.condition("values", values)
    require([*finite, Condition(rising, out_of_order)])
    return jnp.asarray(times), jnp.asarray(values)
