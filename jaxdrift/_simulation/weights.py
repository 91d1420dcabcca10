"""Exact finite-N steps on real N-dimensional vectors."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from .._base.checks import array_module
from .._core.bands import Bands, Tracked
from .._core.model import AbstractModel
from .._core.moves import Move, apply_coefficients
from .._core.transformation import check_same_state, first_optax_state
from .._core.world import diffusing_rows, has_spectrum, layout_of, shares_of
from .._jax.derivatives import without_derivative
from .._jax.products import inner, overlaps
from .._jax.runs_last import map_over_runs
from .._results.carries import Weights
from . import random, vectors
from .coordinates import Division, Placement, grams
from .engine import BEGIN_ANEW, FILLS_REGISTERS, AbstractEngine, Constants
from .random import Store
from .small_matrices import square_root, whiten
from .vectors import Banding, Rows, Space, Stimulus, Vectors

# The rows of an example's table of normals: the input, the noise, and from 2 on the drift.
_INPUT, _EXTRAS, _DRIFT = 0, 1, 2
_SHORT, _LONG = 32, 128  # vectors count as short up to the first N, and as long from the second
_LANES = 32  # partial sums of an inner product, which a CPU keeps in its vector registers
# The coordinates of one sum. XLA hands a longer one to a library, which takes five times as long.
_BLOCK = 31 * _LANES
# Random vectors with this many dimensions each are so nearly orthogonal that their Gram matrix
# loses no digits. With fewer than the second number, one pass of Gram–Schmidt may lose some.
_NEARLY_ORTHOGONAL, _FEW_TO_SPARE = 32, 4
_COPIES = 4  # of a run's vectors that a step works with


type _Factors = tuple[Placement, dict[str, Array]]  # with the extras


class WeightsEngine(AbstractEngine[Weights, _Factors]):
    name = "weights"
    holds_vectors = True

    band: Any = None  # with a spectrum, the band of each coordinate

    @classmethod
    def least_N(cls, model: AbstractModel) -> int:
        return layout_of(model).tracked

    def resume(
        self, model: AbstractModel, carry: Weights, is_same_call: Callable[[], ArrayLike]
    ) -> Weights:
        check_same_state(model, carry.W, carry.optax_state, BEGIN_ANEW)
        return carry

    def for_any_N(self, model: AbstractModel) -> Self:
        if not has_spectrum(model):
            return self
        division = Division.of(model, self.N)
        xp = array_module(division)
        band = xp.searchsorted(division.sizes.cumsum(), np.arange(self.N), side="right")
        return dataclasses.replace(self, division=division, band=band.astype(np.int32))

    def factor(self, model: AbstractModel, start: Tracked) -> _Factors:
        def one(state: Tracked) -> Placement:
            if self.division:
                return Placement.of(state, shares_of(model.at(0.0)), self.division.sizes)
            return Placement(
                jnp.hstack([state.R, square_root(state.Q - overlaps(state.R, state.R))])
            )

        return jax.vmap(one)(start), start.extras

    def realise(self, model: AbstractModel, keys: random.Words, factors: _Factors) -> Weights:
        W, B, extras = self.to_dtype((*jax.vmap(self.first_vectors)(keys, factors[0]), factors[1]))
        return Weights(W, B, extras, jax.vmap(partial(first_optax_state, model))(W, keys[0]))

    def first_vectors(self, key: random.Words, start: Placement) -> tuple[Rows, Rows]:
        """One run's first rows and frame. The frame does not depend on the learner's rows."""
        (rows, count), key = start.coordinates.shape, random.subkey(key, random.ORIENTATION)
        normals = random.table(key, 0, count, self.N, np.dtype(float))
        if self.division:
            return start.vectors(normals, self.band, self.division)
        basis = _orthonormal(normals, normals[:0])
        return apply_coefficients(start.coordinates, basis), basis[: count - rows]

    def state(self, carry: Weights) -> Tracked:
        W, B, extras = jax.tree.map(lambda x: x.astype(float), carry[:3])
        if self.division:
            V, count = jnp.concatenate([W, B], axis=1), len(self.division.sizes)
            bands = jax.vmap(lambda V: Bands.of(grams(V, self.band, count), W.shape[1]))(V)
            return Tracked(bands, extras)
        return Tracked.of(jax.vmap(overlaps)(W, B), jax.vmap(overlaps)(W, W), extras)

    def turn(self, keys: random.Words, carry: Weights, move: Move) -> Weights:
        return carry._replace(B=jax.vmap(partial(self.turn_frame, move))(keys, carry.B))

    def narrowest(self, model: AbstractModel) -> int:
        return 1 if self._one_by_one else FILLS_REGISTERS

    def cost(self, model: AbstractModel) -> int:
        return self.N * (10 + layout_of(model).tracked ** 2)

    def footprint(self, model: AbstractModel) -> int:
        return _COPIES * np.float64().itemsize * self.N * layout_of(model).tracked

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Weights, first: Array, last: Array
    ) -> Weights:
        constants_at = self.constants_from(model, first)

        def step(drifts: bool, example: Array, key: random.Words, weights: Weights) -> Weights:
            constants = constants_at(example)
            return self.learn(constants, *self.present(constants, key, weights, example, drifts))

        def loop(drifts: bool, carry: Weights, last: Array) -> Weights:
            return self._loop_over_runs(partial(step, drifts), keys, carry, first, last)

        if callable(model.delta):
            return loop(True, carry, last)
        # Without drift a step needs a third of the random numbers. One of the two loops is empty:
        # within a `cond`, XLA would copy the vectors in each step.
        moved = loop(True, carry, jnp.where(model.delta > 0, last, first))
        moved = loop(False, moved, jnp.where(model.delta > 0, first, last))
        unmoved = (model.delta == 0) & (last > first)
        return moved._replace(B=moved.B + self.to_dtype(without_derivative(unmoved, model.delta)))

    def _loop_over_runs(
        self,
        step: Callable[[Array, random.Words, Weights], Weights],
        keys: random.Words,
        carry: Weights,
        first: Array,
        last: Array,
    ) -> Weights:
        """Takes step(example, key, weights) for all runs and examples, in an order that suits N."""

        def loop(step: Callable[..., Weights], keys: random.Words, carry: Weights) -> Weights:
            return self.loop(first, last, lambda example, x: step(example, keys, x), carry)

        if self._one_by_one:
            return jax.lax.map(lambda run: loop(step, *run), (keys, carry))
        if not self._has_runs_last:
            return loop(jax.vmap(step, (None, 0, 0)), keys, carry)
        carry = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), carry)
        carry = loop(map_over_runs(step, shared=1), keys, carry)
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), carry)

    @property
    def _has_runs_last(self) -> bool:
        """Whether the vectors are so short that only their runs can fill a core's registers."""
        return self.N <= _SHORT and not self.accelerator

    @property
    def _one_by_one(self) -> bool:
        """Whether runs go one at a time: long vectors fill a core's registers and stay in cache."""
        return self.N >= _LONG and not self.accelerator

    def overlaps(self, X: Rows, Y: Rows) -> Array:
        """X Yᵀ, in the form that is fastest here. A GPU would call a library for `@`."""
        if not self._one_by_one:
            return overlaps(X, Y)
        if len(X) > 2:
            return jnp.stack([jnp.matmul(X, y, precision="default") for y in Y], axis=1)
        # For `@` XLA loads y one number at a time, which only many rows of X make up for.
        whole = self.N - self.N % _LANES
        lanes = self._lanes(X[:, :whole], Y[:, :whole])
        # With the result stored, nothing reads the old vectors later, and they change in place.
        return self.store(jnp.sum(lanes, -1) + overlaps(X[:, whole:], Y[:, whole:]))

    def _lanes(self, X: Rows, Y: Rows) -> Float[Array, "n m lanes"]:
        """The partial sums of X Yᵀ over every `_LANES`-th coordinate."""

        def of_block(X: Rows, Y: Rows) -> Array:
            terms = (X[:, None] * Y).reshape(len(X), len(Y), -1, _LANES)
            return self.store(jnp.sum(terms, axis=2))

        def add_block(index: Array, total: Array) -> Array:
            def block(V: Rows) -> Rows:
                return jax.lax.dynamic_slice_in_dim(
                    V, index * _BLOCK, _BLOCK, axis=1, allow_negative_indices=False
                )

            return total + of_block(block(X), block(Y))

        blocks = (X.shape[1] - 1) // _BLOCK
        last = of_block(X[:, blocks * _BLOCK :], Y[:, blocks * _BLOCK :])
        return jax.lax.fori_loop(0, blocks, add_block, last) if blocks else last

    def present(
        self,
        constants: Constants,
        key: random.Words,
        weights: Weights,
        example: Array,
        drifts: bool,
    ) -> tuple[Weights, Stimulus]:
        """Moves the frame and draws an input."""
        model, space = constants.model, self.space(constants)
        key = space.store(self.example_key(key, example))
        if drifts:
            U = self._fresh_directions(key, diffusing_rows(model), weights.B, space.store)
            change = vectors.drift(space, constants, Vectors(*weights), U)
            weights = weights._replace(B=space.store(weights.B + change))
        u = random.uniform(random.subkey(key, random.LABEL)[0], self.dtype)
        z = self.input(constants, key, space.store)
        return weights, vectors.present(space, constants, weights.B, z, u, self.noise(model, key))

    def example_key(self, key: random.Words, example: Array) -> random.Words:
        return random.threefry(key, random.counter(example, np.uint32(0)))

    def noise(self, model: AbstractModel, key: random.Words) -> Float[Array, " noises"]:
        """The standard normals that the example with this key carries."""
        return random.table(key, _EXTRAS, 1, model.noises, self.dtype, self.store)[0]

    def input(self, constants: Constants, key: random.Words, store: Store) -> Float[Array, " N"]:
        """One example's input, before its cluster scales and shifts it."""
        z = random.table(key, _INPUT, 1, self.N, self.dtype, store)[0]
        shares = constants.world.shares
        return z * store(jnp.sqrt(shares.variances))[self.band] if self.division else z

    def learn(self, constants: Constants, weights: Weights, stimulus: Stimulus) -> Weights:
        space = self.space(constants)
        change, extras, optax_state = vectors.learn(space, constants, Vectors(*weights), stimulus)
        return Weights(weights.W + change, weights.B, extras, optax_state)

    def turn_frame(self, move: Move, key: random.Words, E: Rows) -> Rows:
        U = self._fresh_directions(key, len(E), E, lambda arrays: arrays)
        return E + vectors.frame_change(self.to_dtype(move), None, E, U)

    def space(self, constants: Constants) -> Space:
        space, shares = Space(self.overlaps, self.store), constants.world.shares
        if not self.division:
            return space
        band, sizes = self.band, self.to_dtype(self.division.sizes)

        def means(X: Rows) -> Array:
            return jax.ops.segment_sum(X.T, band, len(sizes), indices_are_sorted=True).T / sizes

        return space._replace(
            covariance=lambda V: overlaps(V * shares.variances[band], V),
            banding=Banding(means, band),
        )

    def _fresh_directions(
        self, key: random.Words, count: int, E: Rows, store: Store
    ) -> Rows | None:
        """Random orthonormal vectors perpendicular to E."""
        if not count:
            return None
        Z = random.table(key, _DRIFT, count, self.N, self.dtype, store)
        if self.division:  # the teachers' bands may have few coordinates to spare
            Z *= self.to_dtype(self.division.frame_scales)[self.band]
            return vectors.orthonormal(Z, E, 2, store)
        if max(_LONG, _NEARLY_ORTHOGONAL * len(E)) > self.N:
            return _orthonormal(Z, E)
        # Long random vectors are nearly orthogonal, and their Gram matrix gives the same frame.
        along, eye = self.overlaps(Z, E), jnp.eye(count, dtype=self.dtype)
        gram = self.overlaps(Z, Z) - inner(along, along)
        both = store(whiten(jnp.hstack([eye, along]), gram))
        return apply_coefficients(both[:, :count], Z) - apply_coefficients(both[:, count:], E)


def _orthonormal(X: Rows, basis: Rows) -> Rows:
    """Gram–Schmidt for white vectors. Only with few dimensions to spare can they be nearly
    dependent, and need a second pass.
    """
    return vectors.orthonormal(
        X, basis, 2 if X.shape[1] < _FEW_TO_SPARE * (len(basis) + len(X)) else 1
    )
