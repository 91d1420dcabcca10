"""The compiled pieces of a simulation: its start, and a stretch of steps with records."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._models.base import AbstractModel
from .._models.state import RUNAWAY, RandomStart, State
from . import random
from .engine import AbstractEngine
from .overlaps import frame, frame_normals
from .weights import square_root


class Records(NamedTuple):
    """The axes are (times, runs, …) within a segment, and (runs, times, …) in a result."""

    error: Any
    R: Any
    Q: Any
    observables: dict[str, Any]


def begin(engine: AbstractEngine, model: AbstractModel, keys: random.Words, start: Any) -> Any:
    """The carry for a batch of states, a `RandomStart`, or an earlier carry."""
    if isinstance(start, RandomStart):
        K, M = model.shape

        def overlaps(key: random.Words, Q: Array) -> Array:
            key = random.subkey(key, random.DIRECTIONS)
            z = random.table(key, 0, 1, frame_normals(K, M), np.dtype(float))[0]
            return jnp.sum(square_root(Q)[:, None] * frame(z, K, M, engine.N), axis=-1)

        start = State(jax.vmap(overlaps)(keys, start.Q), start.Q)
    return engine.realise(keys, start) if isinstance(start, State) else start


def segment(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    carry: Any,
    marks: Int[Array, " slots+1"],
    count: Any,
) -> tuple[Any, Records]:
    """From marks[0] examples on, records at each of the next `count` marks."""

    def measure(carry: Any, example: Array) -> tuple[Any, Records]:
        state, alpha = engine.state(carry), engine.alpha(example)
        error = jax.vmap(model.error, (0, None))(state, alpha)
        observables = jax.vmap(model.observables, (0, None))(state, alpha)
        alive = (jnp.max(abs(state.Q), axis=(1, 2)) <= RUNAWAY) & jnp.isfinite(error)

        def mark_dead(x: Array) -> Array:
            return jnp.where(alive.reshape(-1, *(1,) * (x.ndim - 1)), x, jnp.nan)

        record = engine.rounded(Records(error, state.R, state.Q, observables))
        return jax.tree.map(mark_dead, (carry, record))

    def body(i: Array, loop: tuple[Any, Records]) -> tuple[Any, Records]:
        carry, record = measure(
            engine.advance(model, keys, loop[0], marks[i], marks[i + 1]), marks[i + 1]
        )
        return carry, jax.tree.map(lambda whole, one: whole.at[i].set(one), loop[1], record)

    shapes = jax.eval_shape(measure, carry, marks[0])[1]
    empty = jax.tree.map(lambda one: jnp.zeros((len(marks) - 1, *one.shape), one.dtype), shapes)
    return jax.lax.fori_loop(0, count, body, (carry, empty))
