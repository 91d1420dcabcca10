"""A segment of a simulation: a stretch of examples with its switches and its records."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Int

from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.optimizer import of_learner
from .._core.state import RUNAWAY, Hidden, State, with_hidden
from .._core.timeline import Switch
from . import random
from .engine import AbstractEngine

_NEVER = 0.999  # of the largest integer: a count of examples that survives rounding to a float


class Records(NamedTuple):
    """The axes are (times, runs, …) within a segment, and (runs, times, …) in a result."""

    error: Array
    R: Array
    Q: Array
    observables: dict[str, Array]
    extras: dict[str, Array]
    hidden_overlaps: Hidden | None = None

    def states(self) -> State:
        return with_hidden(State(self.R, self.Q, **self.extras), self.hidden_overlaps)


class Switches(NamedTuple):
    """A model's switches in order, and the number of examples that comes before each."""

    each: Switch
    examples: Int[Array, " n"]

    @classmethod
    def of(cls, model: AbstractModel, N: ArrayLike) -> "Switches":
        each, never = model.timeline.switches, _NEVER * jnp.iinfo(jnp.result_type(int)).max
        return cls(each, jnp.round(jnp.minimum(each.alpha * N, never)).astype(int))

    def rank(self, index: Array) -> Array:
        """The place of a switch among all that come after the same number of examples."""
        return index - jnp.sum(self.examples < self.examples[index])

    def keys_and_move(
        self, index: Array, rank: Array, keys: random.Words
    ) -> tuple[random.Words, Move]:
        """The random keys and the frame's move for the switch at `index`."""
        keys = random.switch_key(keys, self.examples[index], rank)
        return keys, jax.tree.map(lambda x: x[index], self.each).move


def _advance[Carry, Factors](
    engine: AbstractEngine[Carry, Factors],
    model: AbstractModel,
    keys: random.Words,
    carry: Carry,
    first: Array,
    last: Array,
    opening: Array,
) -> Carry:
    """`engine.advance`, interrupted to make each switch that is due."""
    if not model.switches:
        return engine.advance(model, keys, carry, first, last)
    switches = Switches.of(model, engine.N)
    behind = switches.examples <= first
    low = jnp.sum(behind & (jnp.cumsum(opening >= 0) == 0))
    high = jnp.sum(switches.examples <= last)

    def end(index: Array) -> Array:
        return jnp.where(index < high, jnp.maximum(switches.examples[index], first), last)

    def stretch(index: Array, carry: Carry) -> Carry:
        begin = jnp.where(index > low, end(index - 1), first)
        carry = engine.advance(model, keys, carry, begin, end(index))
        rank = jnp.where(behind[index], opening[index], switches.rank(index))
        switch_keys, move = switches.keys_and_move(index, rank, keys)
        return jax.lax.cond(
            (index < high) & (rank >= 0),
            lambda: engine.turn(switch_keys, carry, move),
            lambda: carry,
        )

    return engine.short_loop(low, high + 1, stretch, carry, len(model.switches) + 1)


def segment[Carry, Factors](
    engine: AbstractEngine[Carry, Factors],
    model: AbstractModel,
    keys: random.Words,
    carry: Carry,
    marks: Int[Array, " slots+1"],
    count: Array | int,
    opening: Array,
) -> tuple[Carry, Records]:
    """Advances from marks[0] examples, and records at each of the next `count` marks.

    With a count of 0 it only pauses at marks[1], and records nothing.
    `opening` says which switches it must make before its first example: see `Origin.opening_ranks`.
    """

    def measure(carry: Carry, example: Array) -> tuple[Carry, Records]:
        state, alpha = engine.state(carry), engine.alpha(example)
        record = Records(**engine.measure(model, carry, state, alpha))
        sizes = [
            abs(state.Q).max(axis=2),
            *(x.reshape(len(x), -1) ** 2 for x in of_learner(model, state.extras).values()),
        ]
        alive = jnp.all(jnp.hstack(sizes) <= RUNAWAY, axis=1) & jnp.isfinite(record.error)
        return nan_for_runs(alive, (carry, engine.to_dtype(record)))

    if engine.is_reversible:  # with data=, reverse mode would keep the fields of all rows
        measure = jax.checkpoint(measure, prevent_cse=False)

    shapes = jax.eval_shape(measure, carry, marks[0])[1]

    def pause(carry: Carry, example: Array) -> tuple[Carry, Records]:
        """A record may cost as much as thousands of examples, so a pause makes none."""
        return carry, jax.tree.map(jnp.zeros_like, shapes)

    def body(i: Array, loop: tuple[Carry, Records]) -> tuple[Carry, Records]:
        span = marks[i], marks[i + 1], jnp.where(i == 0, opening, -1)
        carry = _advance(engine, model, keys, loop[0], *span)
        if engine.is_reversible:
            carry, record = measure(carry, marks[i + 1])
        else:
            carry, record = jax.lax.cond(count > 0, measure, pause, carry, marks[i + 1])
        return carry, jax.tree.map(lambda whole, one: whole.at[i].set(one), loop[1], record)

    empty = jax.tree.map(lambda one: jnp.zeros((len(marks) - 1, *one.shape), one.dtype), shapes)
    turns = count if engine.is_reversible else jnp.maximum(count, 1)
    # On a GPU a user's own products of float32 matrices would keep only ten bits by default. On a
    # CPU the highest precision is slower, and in float64 no different.
    may_lose_bits = engine.accelerator or engine.dtype == np.float32
    with jax.default_matmul_precision("highest" if may_lose_bits else None):
        return jax.lax.fori_loop(0, turns, body, (carry, empty))


def nan_for_runs[Tree](ok: Array, tree: Tree) -> Tree:
    """NaN for the real numbers of each run that is not ok, in their derivatives too."""
    factor = jnp.where(ok, 1, jnp.nan)

    def mark(x: Array) -> Array:
        return x * factor.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))

    return jax.tree.map(lambda x: mark(x) if x.dtype.kind == "f" else x, tree)
