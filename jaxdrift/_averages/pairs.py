"""The pairs of n things, for quantities that are the same for (a, b) as for (b, a)."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

# Up to this n it is faster to work out both orders, in vector code, than to pick out one.
FEW = 4


class Pairs:
    """An index of pairs on two axes: (n, n) if n is small, else (1, n (n + 1) / 2) with a ≤ b."""

    def __init__(self, n: int) -> None:
        self._n, self._all = n, n <= FEW
        self._a, self._b = (index[None] for index in np.triu_indices(n))

    def ends(self, x: Array, axis: int) -> tuple[Array, Array]:
        """x_a and x_b for each pair. The pairs' axes take the place of `axis`."""
        if self._all:
            return jnp.expand_dims(x, axis + 1), jnp.expand_dims(x, axis)
        before = (slice(None),) * axis
        return x[*before, self._a], x[*before, self._b]

    def entries(self, A: Float[Array, "n n"]) -> Array:
        """A_ab for each pair."""
        return A if self._all else A[self._a, self._b]

    @property
    def counts(self) -> Any:
        """For how many ordered pairs each one stands."""
        return 1 if self._all else np.where(self._a == self._b, 1, 2)

    def matrix(self, values: Array) -> Float[Array, "n n"]:
        """The symmetric matrix with these `entries`."""
        if self._all:
            return jnp.where(np.tri(self._n, dtype=bool), values.T, values)
        place = np.zeros((self._n, self._n), int)
        place[self._a, self._b] = place[self._b, self._a] = np.arange(self._a.size)
        return values[0, place]
