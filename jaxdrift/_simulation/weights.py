"""Exact finite-N steps on real N-dimensional vectors."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.base import AbstractModel, Example
from .._models.state import State
from . import random
from .engine import AbstractEngine, cluster

Vectors = Float[Array, "n N"]

# Rows of the table of normals that each example's key opens; the teachers' follow these.
_INPUT, _EXTRAS, _DRIFT = 0, 1, 2


class Weights(NamedTuple):
    W: Float[Array, "runs K N"]
    B: Float[Array, "runs M N"]

    def renumber(self, order: Array) -> "Weights":
        return Weights(jnp.take_along_axis(self.W, order[..., None], axis=-2), self.B)


@dataclass(frozen=True)
class WeightsEngine(AbstractEngine):
    def realise(self, keys: random.Words, start: State) -> Weights:
        K, M = start.R.shape[1:]

        def one(key: random.Words, R: Array, Q: Array) -> Weights:
            basis = self.basis(key, M + K)
            return Weights(
                _combine(jnp.hstack([R, square_root(Q - _overlaps(R, R))]), basis), basis[:M]
            )

        return self.rounded(jax.vmap(one)(keys, start.R, start.Q))

    def state(self, carry: Weights) -> State:
        W, B = (x.astype(float) for x in carry)
        return State(jax.vmap(_overlaps)(W, B), jax.vmap(_overlaps)(W, W))

    def cost(self, model: AbstractModel) -> int:
        return self.N * (10 + sum(model.shape) ** 2)

    def footprint(self, model: AbstractModel) -> int:
        return 4 * 8 * self.N * sum(model.shape)

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Weights, first: Array, last: Array
    ) -> Weights:
        def step(example: Array, key: random.Words, weights: Weights) -> Weights:
            W = weights.W
            B, xi, seen = self.present(model, key, weights.B, example)
            rounded, alpha = self.rounded((model, self.alpha(example)))
            state = State(_overlaps(W, B), _overlaps(W, W))
            a, c = rounded.step(seen._replace(h=_overlaps(W, xi[None])[:, 0]), state, alpha)
            gain = rounded.eta / float(self.N) * a
            decay = (rounded.gamma + rounded.eta * c) / float(self.N)
            return Weights(W + (gain[:, None] * xi - decay[:, None] * W), B)

        step_all = jax.vmap(step, (None, 0, 0))
        return jax.lax.fori_loop(first, last, lambda t, carry: step_all(t, keys, carry), carry)

    def basis(self, key: random.Words, count: int) -> Vectors:
        """A run's random orthonormal vectors, of which the first are its teachers."""
        table = random.table(
            random.subkey(key, random.ORIENTATION), 0, count, self.N, np.dtype(float)
        )
        return _orthonormal(table, table[:0])

    def present(
        self, model: AbstractModel, key: random.Words, B: Vectors, example: Array
    ) -> tuple[Vectors, Float[Array, " N"], Example]:
        """Moves the teachers and draws an input. The example has no students' fields yet."""
        key = random.threefry(key, random.counter(example, np.uint32(0)))
        loss, s = self.rounded(model.drift.rotation(self.N))

        def drift(B: Vectors) -> Vectors:
            U = _orthonormal(random.table(key, _DRIFT, len(B), self.N, self.dtype), B)
            return B + (s * U - loss * B)

        B = jax.lax.cond(loss > 0, drift, lambda B: B, B)
        u = random.uniform(random.subkey(key, random.LABEL)[0], self.dtype)
        label, mean, deviation = cluster(self.rounded(model.inputs(self.alpha(example))), u)
        z = random.table(key, _INPUT, 1, self.N, self.dtype)[0]
        xi = _combine(mean[None], B)[0] + deviation * z
        b = _overlaps(B, xi[None])[:, 0]
        noise = random.table(key, _EXTRAS, 1, model.noises, self.dtype)[0]
        return B, xi, Example(b[:0], b, label, noise)


def square_root(S: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """A factor F with F Fᵀ = S, for a matrix that may be singular."""
    values, vectors = jnp.linalg.eigh(S)
    return vectors * jnp.sqrt(jnp.where(values > 1e-15 * values[-1], jnp.maximum(values, 0), 0))


def _overlaps(X: Vectors, Y: Vectors) -> Array:
    return jnp.matmul(X, Y.T, precision=jax.lax.Precision.HIGHEST)


def _combine(weights: Array, X: Vectors) -> Any:
    return sum(weights[:, j, None] * X[j] for j in range(len(X)))


def _orthonormal(X: Vectors, basis: Vectors) -> Vectors:
    """Gram–Schmidt on the rows of X, perpendicular to `basis`."""
    known = len(basis)
    # With few dimensions to spare a row can be nearly dependent, and one pass leaves errors.
    passes = 2 if X.shape[1] < 4 * (known + len(X)) else 1
    for row in X[:, None]:
        for _ in range(passes):
            row -= _combine(_overlaps(row, basis), basis)
        basis = jnp.concatenate([basis, row * jax.lax.rsqrt(jnp.sum(row**2))])
    return basis[known:]
