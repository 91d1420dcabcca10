"""χ variates from standard normals of the same quantile.

The map is smooth, so a polynomial gives it to 10⁻¹² for any degrees of freedom, with no rejection
loop. Its coefficients are a program's arguments, so that one program serves every N.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Float

from .._jax.polynomial import chebyshev
from .random import LARGEST_NORMAL

# Possible lengths of the series. One degree of freedom takes 74 terms, and a thousand take 8.
_TERMS = 9, 16, 32, 80


class Chi(NamedTuple):
    """Chebyshev series that map standard normals to χ variates."""

    series: Float[np.ndarray, "terms variates"]
    # The index of the shortest of `_TERMS` that suffices.
    length: Any

    @classmethod
    def of(cls, dofs: Sequence[int], dtype: Any, fixed_length: bool = True) -> "Chi":
        """With `fixed_length` the program needs no branch, but serves only similar `dofs`."""
        each = [_chi_series(dof, max(1e-12, float(np.finfo(dtype).eps))) for dof in dofs]
        series = np.array([[*x, *[0] * (_TERMS[-1] - len(x))] for x in each], dtype).T
        length = np.searchsorted(_TERMS, max(map(len, each))).astype(np.int32)
        return cls(series[: _TERMS[length]], int(length)) if fixed_length else cls(series, length)

    @classmethod
    def of_traced(cls, dofs: Array) -> "Chi":
        """For traced `dofs`: the host computes the series, in float64, when the program runs."""

        def on_host(dofs: np.ndarray) -> "Chi":
            return cls.of(np.asarray(dofs).tolist(), float, fixed_length=False)

        shapes = (
            jax.ShapeDtypeStruct((_TERMS[-1], len(dofs)), float),
            jax.ShapeDtypeStruct((), np.int32),
        )
        return jax.pure_callback(on_host, cls(*shapes), dofs, vmap_method="sequential")  # pyright: ignore[reportArgumentType]

    def without_scatter(self) -> "Chi":
        """Constants with the same mean squares, by Gauss's rule with three nodes."""
        nodes = np.tile([0, 3**0.5, -(3**0.5)], (self.series.shape[1], 1))
        roots = jnp.sqrt(jnp.sum(self(jnp.asarray(nodes)) ** 2 * np.array([4, 1, 1]) / 6, axis=1))
        series: Any = jnp.zeros_like(self.series).at[0].set(roots)
        return self._replace(series=series)

    def __call__(self, z: Float[Array, "variates *runs"]) -> Array:
        """The χ variates for the normals z. Row i has the i-th of the degrees of freedom."""

        def summed(terms: int) -> Array:
            series = self.series[:terms, : len(z)].reshape(terms, len(z), *(1,) * (z.ndim - 1))
            return chebyshev(list(series), z / LARGEST_NORMAL)

        if isinstance(self.length, int):
            return summed(_TERMS[self.length])
        return jax.lax.switch(self.length, [functools.partial(summed, n) for n in _TERMS])


@functools.cache
def _chi_series(dof: int, tolerance: float) -> tuple[float, ...]:
    if not dof:
        return (0.0,)

    def quantile(x: np.ndarray) -> np.ndarray:
        z = x * LARGEST_NORMAL
        if dof >= 10**5:
            # SciPy's tails are inaccurate here, while the Cornish–Fisher expansion suffices.
            r = math.sqrt(2 * dof)
            terms = [r * z, 2 * (z**2 - 1) / 3, (z**3 - 7 * z) / (9 * r)]
            terms += [(32 - 14 * z**2 - 6 * z**4) / (405 * dof)]
            return np.sqrt(dof + sum(terms) + (9 * z**5 + 256 * z**3 - 433 * z) / (4860 * r * dof))
        tail = scipy.special.ndtr(-abs(z))
        inverses = (
            scipy.special.gammaincinv(dof / 2, tail),
            scipy.special.gammainccinv(dof / 2, tail),
        )
        return np.sqrt(2 * np.where(z < 0, *inverses))

    series = np.polynomial.Chebyshev.interpolate(quantile, 160).coef.astype(float)
    return tuple(np.polynomial.chebyshev.chebtrim(series, tolerance * series[0]).tolist())
