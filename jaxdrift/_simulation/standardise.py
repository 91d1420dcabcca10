"""Standardises each column of a stream by the rows up to the current one (Welford, 1962)."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._jax.program import HostProgram
from .._results.replayed import Scaling

_CACHED = 2**12  # numbers in a block of rows, whose sums stay in a core's cache
# For each column, the standard deviation that rounding alone may give it, as a share of its mean.
Rounding = Float[ArrayLike, " N"]


@HostProgram
def standardise(
    scaling: Scaling | None, X: Float[Array, "rows N"], rounding: Rounding
) -> tuple[Scaling, Float[Array, "rows N"]]:
    """The statistics after these rows, and each row as scaled when it came. None begins anew."""

    def block(size: int, index: Array, carry: tuple[Scaling, Array]) -> tuple[Scaling, Array]:
        new, rows = _block(carry[0], jax.lax.dynamic_slice_in_dim(X, index * most, size), rounding)
        return new, jax.lax.dynamic_update_slice_in_dim(carry[1], rows, index * most, 0)

    none, most = jnp.zeros(X.shape[1]), min(-(-_CACHED // X.shape[1]), len(X))
    whole, rest = divmod(len(X), most)
    carry = scaling or Scaling(jnp.zeros(()), X[0], none, none), jnp.zeros_like(X)
    carry = jax.lax.fori_loop(0, whole, functools.partial(block, most), carry)
    return block(rest, jnp.asarray(whole), carry) if rest else carry


def _block(
    old: Scaling, X: Float[Array, "rows N"], rounding: Rounding
) -> tuple[Scaling, Float[Array, "rows N"]]:
    count, first, total, squares = old
    counts, shifted = count + jnp.arange(1, len(X) + 1)[:, None], X - first
    totals = _running_sums(total, shifted)
    # Welford's term (x − old mean)(x − new mean), written with the new mean alone.
    gains = (shifted - totals / counts) ** 2 * (counts / jnp.maximum(counts - 1, 1))
    squares = _running_sums(squares, gains)
    last = old._replace(rows=count + len(X), total=totals[-1], squares=squares[-1])
    return last, scale_rows(Scaling(counts, first, totals, squares), X, rounding)


def _running_sums(start: Float[Array, " N"], terms: Float[Array, "rows N"]) -> Array:
    """Adds in order, unlike `cumsum`, so that a stream in pieces gets the very same digits."""
    return jax.lax.scan(lambda total, term: (total + term, total + term), start, terms)[1]


def scale_rows(
    scaling: Scaling, X: Float[Array, "*rows N"], rounding: Rounding
) -> Float[Array, "*rows N"]:
    """A column that has not varied beyond rounding is 0, and one whose squares overflow is NaN."""
    count, first, total, squares = scaling
    variance, shift = squares / count, total / count
    varies = variance > (rounding * (first + shift)) ** 2
    deviation = jnp.sqrt(jnp.where(varies, variance, 1))
    return jnp.where(varies, (X - first - shift) / deviation, 0) + 0 * squares
