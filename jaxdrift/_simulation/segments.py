"""The compiled pieces of a simulation: its start, and a stretch of steps with records."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._models.base import AbstractModel
from .._models.drift import Rotation
from .._models.state import RUNAWAY, RandomStart, State
from .._models.timeline import Switch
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
    extras: dict[str, Any]


def begin(engine: AbstractEngine, model: AbstractModel, keys: random.Words, start: Any) -> Any:
    """The carry for a batch of states, a `RandomStart`, or an earlier carry."""
    if isinstance(start, RandomStart):
        K, M = model.shape

        def overlaps(key: random.Words, Q: Array) -> Array:
            key = random.subkey(key, random.DIRECTIONS)
            z = random.table(key, 0, 1, frame_normals(K, M), np.dtype(float))[0]
            return jnp.sum(square_root(Q)[:, None] * frame(z, K, M, engine.N), axis=-1)

        start = State(jax.vmap(overlaps)(keys, start.Q), start.Q)
        start = model.complete(start)
    return engine.realise(keys, start) if isinstance(start, State) else start


class Switches(NamedTuple):
    """A model's switches in order, and the number of examples that comes before each."""

    each: Switch
    examples: Int[Array, " n"]

    @classmethod
    def of(cls, model: AbstractModel, N: int) -> "Switches":
        each = model.timeline.switches
        return cls(each, jnp.round(jnp.minimum(each.alpha * N, random.most_examples())).astype(int))

    def made(self, index: Array, keys: random.Words) -> tuple[random.Words, Rotation]:
        """The keys and the rotation of one of them."""
        example = self.examples[index]
        keys = random.switch_key(keys, example, index - jnp.sum(self.examples < example))
        return keys, jax.tree.map(lambda x: x[index], self.each).rotation


def _advance(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    carry: Any,
    first: Array,
    last: Array,
    since: Array,
) -> Any:
    if not model.switches:
        return engine.advance(model, keys, carry, first, last)
    switches = Switches.of(model, engine.N)
    low = jnp.sum((switches.examples <= first) & (switches.each.alpha <= since))
    high = jnp.sum(switches.examples <= last)

    def stretch(index: Array, loop: tuple[Array, Any]) -> tuple[Array, Any]:
        stop = jnp.where(index < high, jnp.maximum(switches.examples[index], first), last)
        carry = engine.advance(model, keys, loop[1], loop[0], stop)
        own, rotation = switches.made(index, keys)
        return stop, jax.lax.cond(
            index < high, lambda: engine.turn(own, carry, rotation), lambda: carry
        )

    return jax.lax.fori_loop(low, high + 1, stretch, (first, carry))[1]


def segment(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    carry: Any,
    marks: Int[Array, " slots+1"],
    count: Any,
    since: Any,
) -> tuple[Any, Records]:
    """From marks[0] examples on, records at each of the next `count` marks.

    A switch that is due at marks[0] already is made only if its α lies after `since`.
    """

    def measure(carry: Any, example: Array) -> tuple[Any, Records]:
        state, alpha = engine.state(carry), engine.alpha(example)
        record = Records(**jax.vmap(model.measure, (0, None))(state, alpha))
        sizes = [abs(state.Q).max(axis=2), *(x**2 for x in state.extras.values())]
        alive = jnp.all(jnp.hstack(sizes) <= RUNAWAY, axis=1) & jnp.isfinite(record.error)

        def mark_dead(x: Array) -> Array:
            return jnp.where(alive.reshape(-1, *(1,) * (x.ndim - 1)), x, jnp.nan)

        return jax.tree.map(mark_dead, (carry, engine.rounded(record)))

    def body(i: Array, loop: tuple[Any, Records]) -> tuple[Any, Records]:
        span = marks[i], marks[i + 1], jnp.where(i == 0, since, jnp.inf)
        carry, record = measure(_advance(engine, model, keys, loop[0], *span), marks[i + 1])
        return carry, jax.tree.map(lambda whole, one: whole.at[i].set(one), loop[1], record)

    shapes = jax.eval_shape(measure, carry, marks[0])[1]
    empty = jax.tree.map(lambda one: jnp.zeros((len(marks) - 1, *one.shape), one.dtype), shapes)
    return jax.lax.fori_loop(0, count, body, (carry, empty))
