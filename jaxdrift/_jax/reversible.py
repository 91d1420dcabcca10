"""A loop of unknown length that has a reverse mode, in memory that does not grow with the length.

The way forward keeps nothing. The way back recomputes the steps from a stack of checkpoints, which
are placed by Griewank's binomial rule.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval
from jaxtyping import Array

type Body[Carry] = Callable[[Array, Carry], Carry]
type Loop[Carry] = Callable[[Array, Array, Body[Carry], Carry], Carry]
# The numbers that a loop's body closes over. None stands for one that is in another such list.
type Constants = list[Array | None]

# With 128 checkpoints, 8,000 steps are recomputed at most twice, and 10⁷ at most four times.
_MOST, _FEWEST = 128, 16
_ROOM = 2**27  # bytes for the checkpoints


def reversible[Carry](
    loop: Loop[Carry],
    first: Array,
    last: Array,
    body: Body[Carry],
    carry: Carry,
    longest: int = _MOST,
) -> Carry:
    """loop(first, last, body, carry), for a loop like `fori_loop` whose carry is all floats.

    A loop that is known to take at most `longest` steps needs no more checkpoints than that.
    """
    first, last = jnp.asarray(first, int), jnp.asarray(last, int)
    trace, structure = jax.make_jaxpr(body)(first, carry), jax.tree.structure(carry)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(carry))
    slots = min(longest, _MOST, max(_ROOM // size, _FEWEST))

    def step(numbers: Constants, at: Array, carry: Carry) -> Carry:
        return structure.unflatten(eval_jaxpr(trace.jaxpr, numbers, at, *jax.tree.leaves(carry)))

    def advance(numbers: Constants, first: Array, last: Array, carry: Carry) -> Carry:
        return loop(first, last, lambda at, carry: step(numbers, at, carry), carry)

    def forward(*arguments: Any) -> tuple[Any, Any]:
        moving = [x.perturbed for x in arguments[0]]
        numbers, *rest = jax.tree.map(lambda x: x.value, arguments)
        return whole(numbers, *rest), (*eqx.partition(numbers, moving), *rest)

    def backward(
        kept: tuple[Constants, Constants, Array, Array, Carry], last_weights: Carry
    ) -> tuple[Constants, None, None, Carry]:
        moving, fixed, first, last, carry = kept

        def undo(
            at: Array, carry: Carry, weights: tuple[Constants, Carry]
        ) -> tuple[Constants, Carry]:
            pullback = jax.vjp(lambda x, c: step(eqx.combine(x, fixed), at, c), moving, carry)[1]
            slopes, earlier = pullback(weights[1])
            return jax.tree.map(jnp.add, weights[0], slopes), earlier

        def redo(first: Array, last: Array, carry: Carry) -> Carry:
            return advance(eqx.combine(moving, fixed), first, last, carry)

        weights = jax.tree.map(jnp.zeros_like, moving), jax.tree.map(_as_array, last_weights)
        slopes, earlier = _unwind(redo, undo, first, last, carry, weights, slots)
        return slopes, None, None, earlier

    whole = jax.custom_vjp(advance)
    whole.defvjp(forward, backward, symbolic_zeros=True)
    return whole(list(trace.consts), first, last, carry)


def _as_array(x: Array | SymbolicZero) -> Array:
    return zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x


class _Checkpoint[Carry](NamedTuple):
    """The carry before a step. In a stack of checkpoints each array has a further, first axis."""

    step: Array
    carry: Carry


# What the loops of `_unwind` carry: the stack, the index of its top, and their own value.
type _Stacked[Carry, T] = tuple[_Checkpoint[Carry], Array, T]


def _unwind[Carry, Weights](
    redo: Callable[[Array, Array, Carry], Carry],
    undo: Callable[[Array, Carry, Weights], Weights],
    first: Array,
    last: Array,
    carry: Carry,
    weights: Weights,
    slots: int,
) -> Weights:
    """Calls `undo` for the steps last − 1, …, first, with the carry before each."""

    def back(done: Array, loop: _Stacked[Carry, Weights]) -> _Stacked[Carry, Weights]:
        (stack, top, weights), end = loop, last - done

        def is_far(loop: _Stacked[Carry, _Checkpoint[Carry]]) -> Array:
            _, _, latest = loop
            return latest.step < end - 1

        def push(loop: _Stacked[Carry, _Checkpoint[Carry]]) -> _Stacked[Carry, _Checkpoint[Carry]]:
            stack, top, latest = loop
            stop = latest.step + _hop(end - latest.step, slots - top)
            new = _Checkpoint(stop, redo(latest.step, stop, latest.carry))
            return jax.tree.map(lambda x, y: _write_row(x, y, top + 1), stack, new), top + 1, new

        latest = jax.tree.map(lambda x: _read_row(x, top), stack)
        stack, top, latest = jax.lax.while_loop(is_far, push, (stack, top, latest))
        return stack, top - 1, undo(latest.step, latest.carry, weights)

    start = _Checkpoint(first, carry)
    stack = jax.tree.map(lambda x: jnp.broadcast_to(x, (slots + 1, *x.shape)), start)
    return jax.lax.fori_loop(0, last - first, back, (stack, jnp.zeros_like(first), weights))[2]


def _read_row(x: Array, at: Array) -> Array:
    return jax.lax.dynamic_index_in_dim(x, at, 0, keepdims=False, allow_negative_indices=False)


def _write_row(x: Array, row: Array, at: Array) -> Array:
    return jax.lax.dynamic_update_index_in_dim(x, row, at, 0, allow_negative_indices=False)


def _hop(steps: Array, free: Array) -> Array:
    """How far ahead to put the next checkpoint.

    With s free slots, (s + t choose t) steps can be undone by recomputing each at most t times.
    """

    def more(loop: tuple[Array, Array]) -> tuple[Array, Array]:
        t, reach = loop
        return t + 1, reach * (free + t + 1) // (t + 1)

    none = jnp.zeros_like(steps), jnp.ones_like(steps)
    t, reach = jax.lax.while_loop(lambda x: more(x)[1] < steps, more, none)
    return jnp.minimum(reach, steps - reach * free // (free + t))
