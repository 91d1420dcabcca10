"""The compiled pieces of a simulation: its start, and a stretch of steps with records."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._checks import numbers
from .._models.base import AbstractModel
from .._models.drift import Rotation
from .._models.state import RUNAWAY, RandomStart, State
from .._models.timeline import Switch
from .._programs.program import Program
from .._results.runs import Paused
from . import random
from .chi import Chi
from .engine import AbstractEngine
from .overlap_step import frame_dofs, frame_normals, random_frame
from .weights import square_root


class Records(NamedTuple):
    """The axes are (times, runs, …) within a segment, and (runs, times, …) in a result."""

    error: Any
    R: Any
    Q: Any
    observables: dict[str, Any]
    extras: dict[str, Any]


def start_lengths(model: AbstractModel, N: int) -> Chi:
    """What a `RandomStart` needs to know of N."""
    return Chi.of(frame_dofs(*model.shape, N), float, fixed_length=False)


def factored(
    engine: AbstractEngine, model: AbstractModel, keys: random.Words, start: Any, chi: Chi
) -> Any:
    """The engine's factors of a batch of states, or of a `RandomStart` for each of the keys."""
    if isinstance(start, RandomStart):
        K, M = model.shape

        def overlaps(key: random.Words, root: Array) -> Array:
            key = random.subkey(key, random.DIRECTIONS)
            z = random.table(key, 0, 1, frame_normals(K, M), np.dtype(float))[0]
            return jnp.sum(root[:, None] * random_frame(z, K, M, chi), axis=-1)

        R = jax.vmap(overlaps, (0, None))(keys, square_root(start.Q[0]))
        start = model.complete(State(R, jnp.broadcast_to(start.Q, (len(R), K, K))))
    return engine.factor(start)


class Switches(NamedTuple):
    """A model's switches in order, and the number of examples that comes before each."""

    each: Switch
    examples: Int[Array, " n"]

    @classmethod
    def of(cls, model: AbstractModel, N: Any) -> "Switches":
        each = model.timeline.switches
        return cls(each, jnp.round(jnp.minimum(each.alpha * N, random.most_examples())).astype(int))

    def rank(self, index: Array) -> Array:
        """Its place among those that come after the same number of examples."""
        return index - jnp.sum(self.examples < self.examples[index])

    def made(self, index: Array, rank: Array, keys: random.Words) -> tuple[random.Words, Rotation]:
        """The keys and the rotation of one of them."""
        keys = random.switch_key(keys, self.examples[index], rank)
        return keys, jax.tree.map(lambda x: x[index], self.each).rotation


def opening_ranks(model: AbstractModel, N: int, start: Any) -> Any:
    """The rank of each switch that is to be made before the first example, and −1 for any other."""
    if not model.switches:
        return np.zeros(0, int)
    clock, made = getattr(start, "alpha", 0.0), getattr(start, "made", None)
    return _opening_ranks(
        model, np.float64(N), numbers("clock", clock), made, isinstance(start, Paused)
    )


@Program
def _opening_ranks(model: AbstractModel, N: Any, clock: Any, made: Any, unbroken: bool) -> Array:
    switches, first = Switches.of(model, N), jnp.round(clock * N)
    due = (switches.examples <= first) & switches.each.ahead(clock, made)
    if not unbroken:
        return jnp.where(due, jax.vmap(switches.rank)(jnp.arange(len(due))), -1)
    if made is None:  # from a file of release 0.1.0, whose runs count as having made them all
        return jnp.full(len(due), -1)
    # A new switch must not reuse the random numbers of one that these runs have made.
    return jnp.where(due, jnp.sum(jnp.round(made[:, 0] * N) == first) + jnp.cumsum(due) - 1, -1)


def _advance(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    carry: Any,
    first: Array,
    last: Array,
    opening: Array,
) -> Any:
    if not model.switches:
        return engine.advance(model, keys, carry, first, last)
    switches = Switches.of(model, engine.N)
    behind = switches.examples <= first
    low = jnp.sum(behind & (jnp.cumsum(opening >= 0) == 0))
    high = jnp.sum(switches.examples <= last)

    def stretch(index: Array, loop: tuple[Array, Any]) -> tuple[Array, Any]:
        stop = jnp.where(index < high, jnp.maximum(switches.examples[index], first), last)
        carry = engine.advance(model, keys, loop[1], loop[0], stop)
        rank = jnp.where(behind[index], opening[index], switches.rank(index))
        own, rotation = switches.made(index, rank, keys)
        return stop, jax.lax.cond(
            (index < high) & (rank >= 0), lambda: engine.turn(own, carry, rotation), lambda: carry
        )

    return jax.lax.fori_loop(low, high + 1, stretch, (first, carry))[1]


def segment(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    carry: Any,
    marks: Int[Array, " slots+1"],
    count: Any,
    opening: Any,
) -> tuple[Any, Records]:
    """From marks[0] examples on, records at each of the next `count` marks.

    Of the switches that are due at marks[0] already, it makes those with a rank in `opening`.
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
        span = marks[i], marks[i + 1], jnp.where(i == 0, opening, -1)
        carry, record = measure(_advance(engine, model, keys, loop[0], *span), marks[i + 1])
        return carry, jax.tree.map(lambda whole, one: whole.at[i].set(one), loop[1], record)

    shapes = jax.eval_shape(measure, carry, marks[0])[1]
    empty = jax.tree.map(lambda one: jnp.zeros((len(marks) - 1, *one.shape), one.dtype), shapes)
    return jax.lax.fori_loop(0, count, body, (carry, empty))
