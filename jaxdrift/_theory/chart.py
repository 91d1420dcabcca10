"""Independent coordinates for a state, and the natural sizes of those and of their rates."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .._models.state import State

Point = Float[Array, " n"]


@dataclass(frozen=True)
class Chart:
    """R and one triangle of Q as a vector; or, held unspecialised, just (R_im, Q_ii, Q_ik)."""

    K: int
    M: int
    unspecialised: bool = False

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray]:
        """Which coordinate each entry of R and of Q is."""
        K, M = self.K, self.M
        if self.unspecialised:
            return np.zeros((K, M), int), np.where(np.eye(K), 1, 2)
        i, k = np.triu_indices(K)
        Q = np.zeros((K, K), int)
        Q[i, k] = Q[k, i] = K * M + np.arange(len(i))
        return np.arange(K * M).reshape(K, M), Q

    @functools.cached_property
    def _entries(self) -> np.ndarray:
        return np.concatenate([index.ravel() for index in self._index])

    @functools.cached_property
    def is_R(self) -> np.ndarray:
        return np.arange(self._entries.max() + 1) <= self._index[0].max()

    def state(self, x: Point) -> State:
        R, Q = self._index
        return State(x[R], x[Q])

    def point(self, state: State) -> Point:
        """The nearest point of the chart."""
        entries = jnp.concatenate([state.R.ravel(), state.Q.ravel()])
        if not self.unspecialised:
            return entries[np.unique(self._entries, return_index=True)[1]]
        return jnp.stack([jnp.mean(entries[self._entries == j]) for j in range(len(self.is_R))])

    @functools.partial(jax.jit, static_argnums=0)  # so that it is traced once
    def flow(self, model: AbstractModel, x: Point, alpha: Any = 0) -> Point:
        return self.point(model.flow(self.state(x), alpha))

    def size(self, x: Point) -> Float[Array, ""]:
        """The largest Q_ii."""
        return jnp.maximum(jnp.max(x[np.diag(self._index[1])]), 1e-60)

    def scale(self, x: Point) -> Point:
        """The natural unit of each coordinate. Strong decay makes all of them tiny."""
        size = self.size(x)
        return jnp.where(self.is_R, jnp.sqrt(size), size)

    def terms(self, model: AbstractModel, x: Point) -> Point:
        """How large the terms are whose sum is the flow. Its rounding errors go with this."""
        eta, size = model.eta, self.size(x)
        length = jnp.sqrt(size)
        R = eta * (1 + length) + (model.delta + model.gamma) * abs(x)
        Q = eta * length * (1 + length) + eta**2 * (1 + size) + 2 * model.gamma * size
        return jnp.where(self.is_R, R, Q) + 1e-100

    def noise(self, model: AbstractModel, x: Point) -> Point:
        """A bound on the flow's rounding errors."""
        return 5e-16 * (self.K + self.M) * self.terms(model, x)


def rate(model: AbstractModel) -> Float[Array, ""]:
    """The order of magnitude of the flow's fastest rates."""
    return model.eta * (1 + model.eta) + model.delta + 2 * model.gamma + 1e-100
