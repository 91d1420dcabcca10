"""Exact finite-N steps on the order parameters alone, at a cost that does not depend on N.

Inputs and drift look the same in every orientation, so (R, Q) is a Markov chain. It is held as R
and S = Q − RRᵀ, the Gram matrix of the students' parts outside the teachers' span. Every update
adds an increment, so that small rates survive rounding. docs/simulation.md has the derivation.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.base import AbstractModel
from .._models.drift import Rotation
from .._models.state import State
from .._models.step import Example
from .._products import Matrix, gram, inner, outer, times, transposed
from .._results.axes import renumbered
from . import random
from .engine import AbstractEngine, cluster, gained
from .forms import MatrixForm, ScalarForm
from .small_matrices import cholesky, symmetric, whiten

# Up to this K (K + M) the step is unrolled into scalars. Beyond it that compiles too slowly.
_UNROLL = 18
_STORE = 16  # runs from which a step keeps its intermediate results
_DRAW = 128  # the least number of runs times examples for which numbers are drawn at once


class Overlaps(NamedTuple):
    R: Float[Array, "runs K M"]
    S: Float[Array, "runs K K"]
    extras: dict[str, Float[Array, "runs K"]]

    def renumber(self, order: Array) -> "Overlaps":
        # S goes with the students as Q does.
        new = renumbered(State(self.R, self.S, **self.extras), order)
        return Overlaps(new.R, new.Q, new.extras)


@dataclass(frozen=True)
class OverlapsEngine(AbstractEngine):
    name = "overlaps"

    def realise(self, keys: random.Words, start: State) -> Overlaps:
        S = start.Q - gram(start.R)
        # A start may be indefinite by a rounding error, which would upset a Cholesky factor.
        lowest = jnp.linalg.eigvalsh(S)[:, :1, None]
        lift = jnp.where(lowest < -1e-15 * jnp.max(S, (1, 2), keepdims=True), -lowest, 0)
        return self.rounded(Overlaps(start.R, S + lift * jnp.eye(S.shape[1]), start.extras))

    def state(self, carry: Overlaps) -> State:
        R, S, extras = jax.tree.map(lambda x: x.astype(float), carry)
        return State(R, S + gram(R), **extras)

    def turn(self, keys: random.Words, carry: Overlaps, rotation: Rotation) -> Overlaps:
        K, M = carry.R.shape[1:]

        def one(key: random.Words, R: Matrix, S: Matrix) -> tuple[Matrix, Matrix]:
            z = random.table(key, 0, 1, frame_normals(K, M), self.dtype)[0]
            return _turned(R, S, frame(z, K, M, self.N - M), self.rounded(rotation))

        return Overlaps(*jax.vmap(one)(keys, carry.R, carry.S), carry.extras)

    @property
    def narrowest(self) -> int:
        return 64

    def cost(self, model: AbstractModel) -> int:
        return 50 + sum(model.shape) ** 3

    def footprint(self, model: AbstractModel) -> int:
        return 8 * self.dtype.itemsize * sum(model.shape) ** 2

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Overlaps, first: Array, last: Array
    ) -> Overlaps:
        K, M = model.shape
        normals = frame_normals(K, M) + K + M + 1 + model.noises
        labelled = len(model.mixture().priors) > 1
        pairs, runs = (normals + 1) // 2, len(keys[0])
        form = (ScalarForm if K * (K + M) <= _UNROLL else MatrixForm)()

        # The numbers are drawn as one flat array, for several examples at once if runs are few.
        # Short rows would not be vectorised.
        block = 1 if self.accelerator else max(1, _DRAW >> (runs - 1).bit_length())
        shape, size = (pairs + labelled, block, runs), block * runs
        slot, offset, _ = (jax.lax.broadcasted_iota(np.uint32, shape, i).ravel() for i in range(3))
        flat_keys = jax.tree.map(lambda key: jnp.broadcast_to(key, shape).ravel(), keys)
        slot, offset, flat_keys = self.store(first)((slot, offset, flat_keys))

        def draw(_: None, numbers: Any) -> Any:
            x, y, u = numbers
            return form.split(_draw(self.N, K, M, jnp.concatenate([x, y])[:normals], u))

        def step(constants: Any, both: Any) -> Any:
            return form.split(_step(self.N, *constants, *form.join(both)))

        def learn_block(index: Array, state: Any) -> Any:
            store = self.store(index)
            counters = random.counter(index * block, slot, offset)
            words = random.stored(random.threefry(flat_keys, counters), store)
            x, y = random.normals((words[0][: pairs * size], words[1][: pairs * size]), self.dtype)
            x, y = (z.reshape(pairs, size) for z in store((x, y)))
            u = random.uniform(words[0][-size:], self.dtype)
            numbers = store(form.over_runs(draw, store)(None, (x, y, u)))
            # With few runs a kernel's call costs more than its arithmetic.
            advance = form.over_runs(step, store if runs >= _STORE else lambda arrays: arrays)

            def learn(example: Array, state: Any) -> Any:
                def row(x: Array) -> Array:
                    at = (example - index * block) * runs
                    return x if block == 1 else jax.lax.dynamic_slice_in_dim(x, at, runs, -1)

                constants = self.present_model(model, example)
                return advance(constants, (state, jax.tree.map(row, numbers)))

            if block == 1:
                return learn(index, state)
            span = jnp.maximum(index * block, first), jnp.minimum((index + 1) * block, last)
            return jax.lax.fori_loop(*span, learn, state)

        state = jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), carry)
        state = self.loop(
            first // block, -(-last // block), learn_block, form.split(state, runs=True)
        )
        return jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), form.join(state))


def frame_normals(K: int, M: int) -> int:
    return K * M + M * (M + 1) // 2


def frame(z: Array, K: int, M: int, dimensions: int) -> Matrix:
    """The first K coordinates of M random orthonormal vectors, as an (M, K) matrix.

    The other coordinates enter only by their Gram matrix, which Bartlett's factor A samples.
    """
    Z, rest = z[: K * M].reshape(M, K, *z.shape[1:]), z[K * M :]
    rows = []
    for j in range(M):
        row = rest[j * (j + 1) // 2 :]
        diagonal = random.chi(row[j], dimensions - K - j)
        rows.append(jnp.concatenate([row[:j], diagonal[None], jnp.zeros_like(z[: M - j - 1])]))
    A = jnp.stack(rows)
    return whiten(Z, inner(Z, Z) + inner(A, A))


class _Draw(NamedTuple):
    """What one example needs that does not depend on the state. Any last axis is the runs."""

    H: Matrix  # the directions in which the teachers move, along the students' own
    z_b: Array  # the input along the teachers,
    z_e: Array  # along the students' own directions,
    outside: Array  # and its squared length outside the teachers' span
    noise: Array
    u: Array  # picks the label


def _draw(N: int, K: int, M: int, z: Array, u: Array) -> _Draw:
    used = frame_normals(K, M)
    z_b, z_e, rest = z[used : used + M], z[used + M : used + M + K], z[used + M + K :]
    outside = jnp.sum(z_e**2, axis=0) + random.chi(rest[0], N - K - M) ** 2
    return _Draw(frame(z[:used], K, M, N - M), z_b, z_e, outside, rest[1:], u)


def _turned(R: Matrix, S: Matrix, H: Matrix, rotation: Rotation) -> tuple[Matrix, Matrix]:
    loss, s = rotation
    # The students' overlaps with the directions in which the teachers move.
    P = jax.lax.optimization_barrier(inner(cholesky(S)[0], H))
    cross = inner(P, R)
    S += s**2 * (inner(R, R) - inner(P, P)) - s * (1 - loss) * (cross + transposed(cross))
    return R + (s * P - loss * R), S


def _step(
    N: int, model: AbstractModel, rotation: Rotation, alpha: Array, state: Overlaps, draw: _Draw
) -> Overlaps:
    """One example. Any last axis is the runs."""
    H, z_b, z_e, outside, noise, u = draw
    R, S = _turned(state.R, state.S, H, rotation)

    def learn(R: Array, Q: Array, extras: Any, z_b: Array, p: Array, noise: Array, u: Array) -> Any:
        label, mean, deviation = cluster(model.mixture(alpha), u)
        b, p = mean + deviation * z_b, deviation * p
        example = Example(times(R, b) + p, b, label, noise)
        a, c, changes = model.learn(example, State(R, Q, **extras), alpha)
        gain, decay = model.eta / float(N) * a, (model.gamma + model.eta * c) / float(N)
        return b, p, deviation**2, gain, decay, gained(extras, changes, N)

    learn_all = learn if u.ndim == 0 else jax.vmap(learn, -1, -1)
    field = times(cholesky(S)[0], z_e)
    b, p, variance, gain, decay, extras = jax.lax.optimization_barrier(
        learn_all(R, S + inner(R, R), state.extras, z_b, field, noise, u)
    )
    cross = outer((1 - decay) * p, gain)
    shrink = outer(decay, decay) - (decay[:, None] + decay[None])
    S += shrink * S + (cross + transposed(cross)) + variance * outside * outer(gain, gain)
    R += outer(gain, b) - decay[:, None] * R
    return Overlaps(R, symmetric(S), extras)
