"""Exact finite-N steps on real N-dimensional vectors."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .._models.drift import Rotation
from .._models.state import State
from .._models.step import Example
from .._products import inner
from .._results.axes import in_order
from . import random
from .engine import AbstractEngine, Clusters, gained
from .small_matrices import whiten

Vectors = Float[Array, "n N"]

# Rows of the table of normals that each example's key opens; the teachers' follow these.
_INPUT, _EXTRAS, _DRIFT = 0, 1, 2
_LONG = 128  # dimensions


class Weights(NamedTuple):
    W: Float[Array, "runs K N"]
    B: Float[Array, "runs M N"]
    extras: dict[str, Float[Array, "runs K"]]

    def renumber(self, order: Array) -> "Weights":
        extras = {name: in_order(x, ("student",), order) for name, x in self.extras.items()}
        return Weights(in_order(self.W, ("student", "component"), order), self.B, extras)


class WeightsEngine(AbstractEngine):
    name = "weights"

    def factor(self, start: State) -> tuple[Float[Array, "runs K M+K"], dict[str, Array]]:
        """The students' coordinates along the teachers and K further directions, and the extras."""

        def one(R: Array, Q: Array) -> Array:
            return jnp.hstack([R, square_root(Q - _overlaps(R, R))])

        return jax.vmap(one)(start.R, start.Q), start.extras

    def realise(self, keys: random.Words, factors: tuple[Array, dict[str, Array]]) -> Weights:
        def one(key: random.Words, coordinates: Array) -> tuple[Vectors, Vectors]:
            basis = self.basis(key, coordinates.shape[1])
            return _combine(coordinates, basis), basis[: -len(coordinates)]

        return self.rounded(Weights(*jax.vmap(one)(keys, factors[0]), factors[1]))

    def state(self, carry: Weights) -> State:
        W, B, extras = jax.tree.map(lambda x: x.astype(float), carry)
        return State(jax.vmap(_overlaps)(W, B), jax.vmap(_overlaps)(W, W), **extras)

    def turn(self, keys: random.Words, carry: Weights, rotation: Rotation) -> Weights:
        return carry._replace(B=jax.vmap(partial(self.turned, rotation))(keys, carry.B))

    @property
    def narrowest(self) -> int:
        return 1 if self._one_by_one else 64

    def cost(self, model: AbstractModel) -> int:
        return self.N * (10 + sum(model.shape) ** 2)

    def footprint(self, model: AbstractModel) -> int:
        return 4 * 8 * self.N * sum(model.shape)

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Weights, first: Array, last: Array
    ) -> Weights:
        def step(drifts: Any, key: random.Words, example: Array, weights: Weights) -> Weights:
            W, store = weights.W, self.store(example)
            B, xi, seen = self.present(model, key, weights.B, example, drifts)
            now, _, alpha = self.present_model(model, example)
            state = State(self.overlaps(W, B), self.overlaps(W, W), **weights.extras)
            seen = seen._replace(h=self.overlaps(W, xi[None])[:, 0])
            a, c, changes = now.learn(seen, state, alpha)
            unit = self.per_example
            gain, decay = now.eta * unit * a, (now.gamma + now.eta * c) * unit
            gain, decay = store((gain, decay))
            W += gain[:, None] * xi - decay[:, None] * W
            return Weights(W, B, gained(weights.extras, changes, unit))

        def learn(drifts: bool) -> Weights:
            if self._one_by_one:
                return jax.lax.map(
                    lambda run: self.loop(first, last, partial(step, drifts, run[0]), run[1]),
                    (keys, carry),
                )
            every = jax.vmap(partial(step, drifts), (0, None, 0))
            return self.loop(first, last, partial(every, keys), carry)

        if callable(model.delta):
            return learn(True)
        # Without drift a step needs a third of the random numbers.
        return jax.lax.cond(model.drift.moves, partial(learn, True), partial(learn, False))

    @property
    def _one_by_one(self) -> bool:
        """A long run's vectors fill a core's registers and stay in its cache."""
        return self.N >= _LONG and not self.accelerator

    def overlaps(self, X: Vectors, Y: Vectors) -> Array:
        """X Yᵀ. A CPU's fastest form is matrix times vector; a GPU would call a library for it."""
        if self._one_by_one:
            return jnp.stack([X @ y for y in Y], axis=1)
        return _overlaps(X, Y)

    def basis(self, key: random.Words, count: int) -> Vectors:
        """A run's random orthonormal vectors, of which the first are its teachers."""
        table = random.table(
            random.subkey(key, random.ORIENTATION), 0, count, self.N, np.dtype(float)
        )
        return _orthonormal(table, table[:0])

    def present(
        self, model: AbstractModel, key: random.Words, B: Vectors, example: Array, drifts: bool
    ) -> tuple[Vectors, Float[Array, " N"], Example]:
        """Moves the teachers and draws an input. The example has no students' fields yet."""
        store = self.store(example)
        key = store(random.threefry(key, random.counter(example, np.uint32(0))))
        now, rotation, alpha = self.present_model(model, example)
        if drifts:
            B = store(self.turned(rotation, key, B, store))
        u = random.uniform(random.subkey(key, random.LABEL)[0], self.dtype)
        label, mean, deviation = Clusters.of(now.mixture(alpha)).pick(u)
        xi = deviation * random.table(key, _INPUT, 1, self.N, self.dtype, store)[0]
        xi = store(xi + _combine(store(mean[None]), B)[0])
        b = self.overlaps(B, xi[None])[:, 0]
        noise = random.table(key, _EXTRAS, 1, model.noises, self.dtype)[0]
        return B, xi, Example(b[:0], b, label, noise)

    def turned(
        self, rotation: Rotation, key: random.Words, B: Vectors, store: Any = lambda x: x
    ) -> Vectors:
        loss, s = self.rounded(rotation)
        Z = random.table(key, _DRIFT, len(B), self.N, self.dtype, store)
        if max(_LONG, 32 * len(B)) > self.N:
            # Teachers that have no room to move are allowed as long as they rest.
            return B + (jnp.where(s > 0, s * _orthonormal(Z, B), 0) - loss * B)
        # Long random vectors are nearly orthogonal, and their Gram matrix gives the same frame.
        along, eye = self.overlaps(Z, B), jnp.eye(len(B), dtype=self.dtype)
        gram = self.overlaps(Z, Z) - inner(along, along)
        new, old = jnp.split(store(s * whiten(jnp.hstack([eye, along]), gram)), 2, axis=1)
        return B + (_combine(new, Z) - _combine(old + loss * eye, B))


def square_root(S: Float[Array, "K K"]) -> Float[Array, "K K"]:
    """A factor F with F Fᵀ = S, for a matrix that may be singular."""
    values, vectors = jnp.linalg.eigh(S)
    return vectors * jnp.sqrt(jnp.where(values > 1e-15 * values[-1], jnp.maximum(values, 0), 0))


def _overlaps(X: Vectors, Y: Vectors) -> Array:
    return jnp.sum(X[:, None] * Y, axis=-1)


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
