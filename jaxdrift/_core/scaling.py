"""Standardises each column of a stream by the rows up to the current one (Welford, 1962).

The sums go row by row, so a stream gets the same digits wherever it is cut into pieces. A gap,
which is NaN, enters no sum and takes its column's mean.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._base.checks import array_module
from .._base.encoding import Encoding

type Columns = Float[Array | np.ndarray, " width"]


class Scaling(NamedTuple):
    """The columns' running statistics. Counting from the first value keeps an offset's digits."""

    rows: Float[Array | np.ndarray, ""]
    first: Columns
    total: Columns  # the sum of the differences from the first value
    squares: Columns  # the sum of the squared deviations
    gaps: Columns | None = None  # None spares a table without gaps the work on them

    @property
    def counts(self) -> Float[Array | np.ndarray, "*width"]:
        """Each column's number of values, but at least 1."""
        if self.gaps is None:
            return self.rows
        return array_module(self).maximum(self.rows - self.gaps, 1)

    def widen(self, width: int) -> Self:
        """Adds columns that have been zero in all rows so far."""
        xp = array_module(self)
        return jax.tree.map(lambda x: xp.pad(x, (0, width - len(x))) if x.ndim else x, self)


class Centred(NamedTuple):
    deviations: Float[Array, "..."]
    variances: Float[Array, "..."]

    def scale(self) -> Float[Array, "..."]:
        return self.deviations * jax.lax.rsqrt(self.variances)


class Scaler(NamedTuple):
    statistics: Scaling
    # For each column, the standard deviation that rounding alone may give it, as a share of its
    # mean.
    rounding: Columns
    is_scaled: Bool[Array | np.ndarray, " width"] | None = None  # None if all columns are

    @classmethod
    def of(cls, statistics: Scaling, encoding: Encoding, has_gaps: bool) -> Self:
        """The scaler that goes on from these statistics, for tables with that encoding."""
        width, is_scaled = encoding.width, encoding.is_scaled()
        if len(statistics.first) < width:
            statistics = statistics.widen(width)
        if has_gaps and statistics.gaps is None:
            statistics = statistics._replace(gaps=np.zeros(width))
        rounding = np.pad(encoding.rounding, (0, width - encoding.N))
        return cls(statistics, rounding, None if is_scaled.all() else is_scaled)

    def including(self, row: Float[Array, " width"]) -> Self:
        """The scaler whose statistics also have this row."""
        rows, first, total, squares, gaps = self.statistics
        count, has_value = rows + 1, 1
        if gaps is not None:
            has_value = ~jnp.isnan(row)
            first = jnp.where(has_value & (gaps == rows), row, first)
            row, gaps = jnp.where(has_value, row, first), gaps + ~has_value
            count = jnp.maximum(count - gaps, 1)
        shifted = row - first
        share, weight = 1 / count, has_value * count / jnp.maximum(count - 1, 1)
        total += shifted
        # Welford's term (x − old mean)(x − new mean), written with the new mean alone.
        squares += (shifted - total * share) ** 2 * weight
        return self._replace(statistics=Scaling(rows + 1, first, total, squares, gaps))

    def centre(self, X: Float[Array, "*rows width"]) -> Centred:
        """A column that has not varied beyond rounding gets an infinite variance, and so is scaled
        to 0. One whose squares overflow gets NaN.
        """
        _, first, total, squares, gaps = self.statistics
        share = 1 / self.statistics.counts
        variance, shift = squares * share, total * share
        varies = variance > (self.rounding * (first + shift)) ** 2
        deviations, variances = X - first - shift, jnp.where(varies, variance, jnp.inf)
        if gaps is not None:
            is_gap = jnp.isnan(X)
            deviations, X = jnp.where(is_gap, 0, deviations), jnp.where(is_gap, first + shift, X)
        deviations += 0 * squares
        if self.is_scaled is None:
            return Centred(deviations, variances)
        return Centred(
            jnp.where(self.is_scaled, deviations, X), jnp.where(self.is_scaled, variances, 1)
        )

    def scale(self, X: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        return self.centre(X).scale()
