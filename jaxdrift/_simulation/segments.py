"""The compiled pieces of a simulation: its start, and a stretch of steps with records."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from .._base.checks import numbers
from .._core.extras import completed, of_learner
from .._core.model import AbstractModel
from .._core.moves import Move
from .._core.state import RUNAWAY, RandomStart, State
from .._core.timeline import Switch
from .._core.tracking import from_frame
from .._core.world import layout_of
from .._jax.program import Program
from .._results.runs import Paused
from . import random
from .chi import Chi
from .engine import AbstractEngine
from .overlap_step import frame_dofs, frame_normals, random_frame
from .small_matrices import square_root


class Records(NamedTuple):
    """The axes are (times, runs, …) within a segment, and (runs, times, …) in a result."""

    error: Any
    R: Any
    Q: Any
    observables: dict[str, Any]
    extras: dict[str, Any]
    hidden_overlaps: Any = None


def start_lengths(model: AbstractModel, N: int) -> Chi:
    """The χ variates that a `RandomStart` needs, which are its only dependence on N."""
    return Chi.of(frame_dofs(model.shape[0], layout_of(model).frame, N), float, fixed_length=False)


def factored(
    engine: AbstractEngine, model: AbstractModel, keys: random.Words, start: Any, chi: Chi
) -> Any:
    """The engine's factors of a batch of tracked states, or of a `RandomStart` for each key."""
    if isinstance(start, RandomStart):
        K, M = model.shape[0], layout_of(model).frame

        def overlaps(key: random.Words, root: Array) -> Array:
            key = random.subkey(key, random.DIRECTIONS)
            z = random.table(key, 0, 1, frame_normals(K, M), np.dtype(float))[0]
            return jnp.sum(root[:, None] * random_frame(z, K, M, chi), axis=-1)

        R = jax.vmap(overlaps, (0, None))(keys, square_root(start.Q[0]))
        states = completed(model, State(R, jnp.broadcast_to(start.Q, (len(R), K, K))))
        start = jax.vmap(lambda state: from_frame(model.at(0.0), state, 0.0).merged())(states)
    return engine.factor(model, start)


class Switches(NamedTuple):
    """A model's switches in order, and the number of examples that comes before each."""

    each: Switch
    examples: Int[Array, " n"]

    @classmethod
    def of(cls, model: AbstractModel, N: Any) -> "Switches":
        each, never = model.timeline.switches, 0.999 * jnp.iinfo(jnp.result_type(int)).max
        return cls(each, jnp.round(jnp.minimum(each.alpha * N, never)).astype(int))

    def rank(self, index: Array) -> Array:
        """The place of a switch among all that come after the same number of examples."""
        return index - jnp.sum(self.examples < self.examples[index])

    def made(self, index: Array, rank: Array, keys: random.Words) -> tuple[random.Words, Move]:
        """The random keys and the frame's move for the switch at `index`."""
        keys = random.switch_key(keys, self.examples[index], rank)
        return keys, jax.tree.map(lambda x: x[index], self.each).move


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
    """`engine.advance`, interrupted to make each switch that is due."""
    if not model.switches:
        return engine.advance(model, keys, carry, first, last)
    switches = Switches.of(model, engine.N)
    behind = switches.examples <= first
    low = jnp.sum(behind & (jnp.cumsum(opening >= 0) == 0))
    high = jnp.sum(switches.examples <= last)

    def end(index: Array) -> Array:
        return jnp.where(index < high, jnp.maximum(switches.examples[index], first), last)

    def stretch(index: Array, carry: Any) -> Any:
        begin = jnp.where(index > low, end(index - 1), first)
        carry = engine.advance(model, keys, carry, begin, end(index))
        rank = jnp.where(behind[index], opening[index], switches.rank(index))
        switch_keys, move = switches.made(index, rank, keys)
        return jax.lax.cond(
            (index < high) & (rank >= 0),
            lambda: engine.turn(switch_keys, carry, move),
            lambda: carry,
        )

    return engine.short_loop(low, high + 1, stretch, carry, len(model.switches) + 1)


def segment(
    engine: AbstractEngine,
    model: AbstractModel,
    keys: random.Words,
    carry: Any,
    marks: Int[Array, " slots+1"],
    count: Any,
    opening: Any,
) -> tuple[Any, Records]:
    """Advances from marks[0] examples, and records at each of the next `count` marks.

    With a count of 0 it only pauses at marks[1], and the record there means nothing.
    `opening` says which switches it must make before its first example: see `opening_ranks`.
    """

    def measure(carry: Any, example: Array) -> tuple[Any, Records]:
        state, alpha = engine.state(carry), engine.alpha(example)
        record = Records(**engine.measure(model, carry, state, alpha, count > 0))
        sizes = [
            abs(state.Q).max(axis=2),
            *(x.reshape(len(x), -1) ** 2 for x in of_learner(model, state.extras).values()),
        ]
        alive = jnp.all(jnp.hstack(sizes) <= RUNAWAY, axis=1) & jnp.isfinite(record.error)
        return nan_for_runs(alive, (carry, engine.rounded(record)))

    if engine.is_reversible:  # with data=, reverse mode would keep the fields of all rows
        measure = jax.checkpoint(measure, prevent_cse=False)

    def body(i: Array, loop: tuple[Any, Records]) -> tuple[Any, Records]:
        span = marks[i], marks[i + 1], jnp.where(i == 0, opening, -1)
        carry, record = measure(_advance(engine, model, keys, loop[0], *span), marks[i + 1])
        return carry, jax.tree.map(lambda whole, one: whole.at[i].set(one), loop[1], record)

    shapes = jax.eval_shape(measure, carry, marks[0])[1]
    empty = jax.tree.map(lambda one: jnp.zeros((len(marks) - 1, *one.shape), one.dtype), shapes)
    turns = count if engine.is_reversible else jnp.maximum(count, 1)
    # On a GPU a user's own products of float32 matrices would keep only ten bits by default. On a
    # CPU the highest precision is slower, and in float64 no different.
    may_lose_bits = engine.accelerator or engine.dtype == np.float32
    with jax.default_matmul_precision("highest" if may_lose_bits else None):
        return jax.lax.fori_loop(0, turns, body, (carry, empty))


def nan_for_runs(ok: Array, tree: Any) -> Any:
    """NaN for the real numbers of each run that is not ok, in their derivatives too."""
    factor = jnp.where(ok, 1, jnp.nan)

    def marked(x: Array) -> Array:
        return x * factor.astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1))

    return jax.tree.map(lambda x: marked(x) if x.dtype.kind == "f" else x, tree)
