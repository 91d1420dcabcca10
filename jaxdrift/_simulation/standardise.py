"""Standardises each column of a stream by the rows up to the current one (Welford, 1962)."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._jax.program import HostProgram
from .._results.replayed import Scaling


@HostProgram
def standardised(
    scaling: Scaling | None, X: Float[Array, "rows N"]
) -> tuple[Scaling, Float[Array, "rows N"]]:
    """The statistics after these rows, and each row as scaled when it came. None begins anew."""

    def update(old: Scaling, x: Array) -> tuple[Scaling, Array]:
        deviation = x - old.first - old.mean
        mean = old.mean + deviation / (old.count + 1)
        squares = old.squares + deviation * (x - old.first - mean)
        new = Scaling(old.count + 1, old.first, mean, squares)
        return new, scaled(new, x)

    none = jnp.zeros(X.shape[1])
    return jax.lax.scan(update, scaling or Scaling(jnp.zeros(()), X[0], none, none), X)


def scaled(scaling: Scaling, X: Float[Array, "*rows N"]) -> Float[Array, "*rows N"]:
    """A column that has not yet varied is 0, and one whose squares overflow is NaN."""
    count, first, mean, squares = scaling
    deviation = jnp.sqrt(jnp.where(squares > 0, squares / count, 1))
    return jnp.where(squares > 0, (X - first - mean) / deviation, 0) + 0 * squares
