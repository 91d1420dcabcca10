"""Independent coordinates for a state, and the natural sizes of those and of their rates."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .._models.state import State

Point = Float[Array, " n"]


@dataclasses.dataclass(frozen=True)
class Chart:
    """R, one triangle of Q and the extras as a vector; or, held unspecialised, one of each kind."""

    K: int
    M: int
    extras: tuple[str, ...] = ()
    unspecialised: bool = False

    @classmethod
    def of(cls, state: State, unspecialised: bool = False) -> "Chart":
        K, M = state.R.shape[-2:]
        return cls(K, M, tuple(state.extras), unspecialised)

    def __reduce__(self) -> Any:
        """Without what it has cached, since a stored program is named by this."""
        return Chart, dataclasses.astuple(self)

    @functools.cached_property
    def _index(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Which coordinate each entry of R, of Q and of the extras is."""
        K, M, n = self.K, self.M, len(self.extras)
        if self.unspecialised:
            Q = np.where(np.eye(K), 1, 2)
            return np.zeros((K, M), int), Q, Q.max() + 1 + np.indices((n, K))[0]
        i, k = np.triu_indices(K)
        Q = np.zeros((K, K), int)
        Q[i, k] = Q[k, i] = K * M + np.arange(len(i))
        return np.arange(K * M).reshape(K, M), Q, Q.max() + 1 + np.arange(n * K).reshape(n, K)

    @functools.cached_property
    def _entries(self) -> np.ndarray:
        return np.concatenate([index.ravel() for index in self._index])

    @functools.cached_property
    def is_R(self) -> np.ndarray:
        return np.arange(self._entries.max() + 1) <= self._index[0].max()

    @functools.cached_property
    def _is_extra(self) -> np.ndarray:
        return np.arange(len(self.is_R)) > self._index[1].max()

    def state(self, x: Point) -> State:
        R, Q, extras = self._index
        return State(
            x[R], x[Q], **{name: x[i] for name, i in zip(self.extras, extras, strict=True)}
        )

    def point(self, state: State) -> Point:
        """The nearest point of the chart."""
        extras = (state.extras[name] for name in self.extras)
        entries = jnp.concatenate([state.R.ravel(), state.Q.ravel(), *extras])
        if not self.unspecialised:
            return entries[np.unique(self._entries, return_index=True)[1]]
        return jnp.stack([jnp.mean(entries[self._entries == j]) for j in range(len(self.is_R))])

    @functools.partial(jax.jit, static_argnums=0)  # so that it is traced once
    def flow(self, model: AbstractModel, x: Point, alpha: Any = 0) -> Point:
        return self.point(model.flow(self.state(x), alpha))

    def size(self, x: Point) -> Float[Array, ""]:
        """The largest Q_ii."""
        return jnp.maximum(jnp.max(x[np.diag(self._index[1])]), 1e-60)

    def extent(self, x: Point) -> Float[Array, ""]:
        """The largest Q_ii or square of an extra, which shows whether the state runs away."""
        return (
            jnp.maximum(self.size(x), self._largest_extra(x) ** 2) if self.extras else self.size(x)
        )

    def _largest_extra(self, x: Point) -> Float[Array, ""]:
        return jnp.max(abs(x[self._is_extra]))

    def scale(self, x: Point) -> Point:
        """The natural unit of each coordinate. Strong decay makes all of them tiny."""
        size = self.size(x)
        scale = jnp.where(self.is_R, jnp.sqrt(size), size)
        return (
            jnp.where(self._is_extra, 1 + self._largest_extra(x), scale) if self.extras else scale
        )

    def terms(self, model: AbstractModel, x: Point) -> Point:
        """How large the terms are whose sum is the flow. Its rounding errors go with this."""
        eta, size = model.eta, self.size(x)
        length = jnp.sqrt(size)
        R = eta * (1 + length) + (model.delta + model.gamma) * abs(x)
        Q = eta * length * (1 + length) + eta**2 * (1 + size) + 2 * model.gamma * size
        terms = jnp.where(self.is_R, R, Q) + 1e-100
        if not self.extras:
            return terms
        terms = jnp.where(self._is_extra, model.rate() * (1 + size), terms)
        return terms * jnp.maximum(1, self._largest_extra(x)) ** 2

    def noise(self, model: AbstractModel, x: Point) -> Point:
        """A bound on the flow's rounding errors."""
        return 5e-16 * (self.K + self.M) * self.terms(model, x)
