"""Exact finite-N steps on the order parameters alone, at a cost that does not depend on N.

Inputs and drift look the same in every orientation, so (R, Q) is a Markov chain. It is held as R
and S = Q − RRᵀ, the Gram matrix of the students' parts outside the teachers' span. Every update
adds an increment, so that small rates survive rounding. docs/simulation.md has the derivation.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._models.base import AbstractModel, Example
from .._models.drift import Rotation
from .._models.state import State
from . import random
from .engine import AbstractEngine, cluster
from .small_matrices import Matrix, cholesky, inner, outer, times, transposed, whiten
from .unroll import unrolled

# Up to this K (K + M) the step is unrolled into scalars. Beyond it that compiles too slowly.
_UNROLL = 18
_DRAW = 128  # the least number of runs times examples for which numbers are drawn at once


class Overlaps(NamedTuple):
    R: Float[Array, "runs K M"]
    S: Float[Array, "runs K K"]

    def renumber(self, order: Array) -> "Overlaps":
        R, S = (jnp.take_along_axis(x, order[..., None], axis=-2) for x in self)
        return Overlaps(R, jnp.take_along_axis(S, order[..., None, :], axis=-1))


@dataclass(frozen=True)
class OverlapsEngine(AbstractEngine):
    def realise(self, keys: random.Words, start: State) -> Overlaps:
        S = start.Q - jnp.sum(start.R[:, :, None] * start.R[:, None], axis=-1)
        # A start may be indefinite by a rounding error, which would upset a Cholesky factor.
        lowest = jnp.linalg.eigvalsh(S)[:, :1, None]
        lift = jnp.where(lowest < -1e-15 * jnp.max(S, (1, 2), keepdims=True), -lowest, 0)
        return self.rounded(Overlaps(start.R, S + lift * jnp.eye(S.shape[1])))

    def state(self, carry: Overlaps) -> State:
        R, S = (x.astype(float) for x in carry)
        return State(R, S + jnp.sum(R[:, :, None] * R[:, None], axis=-1))

    def cost(self, model: AbstractModel) -> int:
        return 50 + sum(model.shape) ** 3

    def footprint(self, model: AbstractModel) -> int:
        return 8 * self.dtype.itemsize * sum(model.shape) ** 2

    def advance(
        self, model: AbstractModel, keys: random.Words, carry: Overlaps, first: Array, last: Array
    ) -> Overlaps:
        K, M = model.shape
        normals = frame_normals(K, M) + K + M + 1 + model.noises
        labelled = len(model.inputs().priors) > 1
        pairs, runs = (normals + 1) // 2, len(keys[0])
        constants = self.rounded((model, model.drift.rotation(self.N)))

        # The numbers are drawn as one flat array, for several examples at once if runs are few.
        # Short rows would not be vectorised.
        block = max(1, _DRAW >> (runs - 1).bit_length())
        shape = pairs + labelled, block, runs
        slot, offset, _ = np.indices(shape, np.uint32).reshape(3, -1)
        flat_keys = jax.tree.map(lambda key: jnp.broadcast_to(key, shape).ravel(), keys)

        def hashed(index: Array) -> random.Words:
            return random.threefry(flat_keys, random.counter(index * block, slot, offset))

        def drawn(words: random.Words) -> list[Array]:
            size = block * runs
            x, y = random.normals((words[0][: pairs * size], words[1][: pairs * size]), self.dtype)
            return [x, y, random.uniform(words[0][-size:], self.dtype)]

        form = self._scalar_form if K * (K + M) <= _UNROLL else self._matrix_form
        pack, step, unpack = form(K, M)

        def learn_block(index: Array, loop: Any) -> Any:
            # The next blocks' numbers are carried round the loop. That makes XLA store them;
            # otherwise it repeats the hash in every kernel that needs one.
            state, numbers, words = loop

            def learn(example: Array, state: Any) -> Any:
                row = example - index * block
                x, y, u = (z.reshape(-1, block, runs)[:, row if block > 1 else 0] for z in numbers)
                return step(constants, self.alpha(example).astype(self.dtype), state, x, y, u[0])

            if block == 1:
                state = learn(index, state)
            else:
                span = jnp.maximum(index * block, first), jnp.minimum((index + 1) * block, last)
                state = jax.lax.fori_loop(*span, learn, state)
            return state, drawn(words), hashed(index + 2)

        state, begin = pack(Overlaps(*(jnp.moveaxis(x, 0, -1) for x in carry))), first // block
        loop = state, drawn(hashed(begin)), hashed(begin + 1)
        state = jax.lax.fori_loop(begin, -(-last // block), learn_block, loop)[0]
        return Overlaps(*(jnp.moveaxis(x, -1, 0) for x in unpack(state)))

    def _matrix_form(self, K: int, M: int) -> tuple[Callable[..., Any], ...]:
        def step(
            constants: Any, alpha: Array, state: Overlaps, x: Array, y: Array, u: Array
        ) -> Any:
            model, rotation = constants
            return _step(self.N, model, rotation, alpha, state, jnp.concatenate([x, y]), u)

        return lambda state: state, step, lambda state: state

    def _scalar_form(self, K: int, M: int) -> tuple[Callable[..., Any], ...]:
        """The loop holds one row of runs for each entry of R and of S's lower triangle."""
        matrix_step = self._matrix_form(K, M)[1]

        def pack(state: Overlaps) -> Any:
            R = [[state.R[i, m] for m in range(M)] for i in range(K)]
            return R, [[state.S[i, k] for k in range(i + 1)] for i in range(K)]

        def unpack(rows: Any) -> Overlaps:
            R, lower = rows
            S = [[lower[max(i, k)][min(i, k)] for k in range(K)] for i in range(K)]
            return Overlaps(*(jnp.stack([jnp.stack(row) for row in A]) for A in (R, S)))

        def step(constants: Any, alpha: Array, rows: Any, x: Array, y: Array, u: Array) -> Any:
            return pack(matrix_step(constants, alpha, unpack(rows), x, y, u))

        return pack, jax.vmap(unrolled(step), (None, None, 0, 1, 1, 0)), unpack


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


def _step(
    N: int,
    model: AbstractModel,
    rotation: Rotation,
    alpha: Array,
    state: Overlaps,
    z: Array,
    u: Array,
) -> Overlaps:
    """One example, from standard normals z and a uniform u. Any last axis is the runs."""
    K, M = model.shape
    (R, S), (loss, s) = state, rotation
    used = frame_normals(K, M)

    # Drift. P holds the students' overlaps with the directions in which the teachers move.
    P = inner(cholesky(S)[0], frame(z[:used], K, M, N - M))
    cross = inner(P, R)
    S += s**2 * (inner(R, R) - inner(P, P)) - s * (1 - loss) * (cross + transposed(cross))
    R += s * P - loss * R

    # The input has the parts z_b along the teachers, z_e along the students' own directions, and
    # a length χ in all the others.
    z_b, z_e, z = z[used : used + M], z[used + M : used + M + K], z[used + M + K :]
    outside = jnp.sum(z_e**2, axis=0) + random.chi(z[0], N - K - M) ** 2

    def learn(R: Array, Q: Array, z_b: Array, field: Array, noise: Array, u: Array) -> Any:
        label, mean, deviation = cluster(model.inputs(alpha), u)
        b, p = mean + deviation * z_b, deviation * field
        a, c = model.step(Example(times(R, b) + p, b, label, noise), State(R, Q), alpha)
        return (
            b,
            p,
            deviation**2,
            model.eta / float(N) * a,
            (model.gamma + model.eta * c) / float(N),
        )

    learn_all = learn if u.ndim == 0 else jax.vmap(learn, -1, -1)
    field = times(cholesky(S)[0], z_e)
    b, p, variance, gain, decay = learn_all(
        R, S + inner(R, R), z_b, field, z[1 : 1 + model.noises], u
    )
    cross = outer((1 - decay) * p, gain)
    shrink = outer(decay, decay) - (decay[:, None] + decay[None])
    S += shrink * S + (cross + transposed(cross)) + variance * outside * outer(gain, gain)
    R += outer(gain, b) - decay[:, None] * R
    return Overlaps(R, S)
