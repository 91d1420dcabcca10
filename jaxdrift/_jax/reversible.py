"""A loop of unknown length that has a reverse mode, in memory that does not grow with the length.

The way forward keeps nothing. The way back recomputes the steps from a stack of checkpoints, which
are placed by Griewank's binomial rule.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.core import eval_jaxpr
from jax.custom_derivatives import SymbolicZero
from jax.interpreters.ad import zeros_like_aval
from jaxtyping import Array

Body = Callable[[Array, Any], Any]
Loop = Callable[[Array, Array, Body, Any], Any]

# With 128 checkpoints, 8,000 steps are recomputed at most twice, and 10⁷ at most four times.
_MOST, _FEWEST = 128, 16
_ROOM = 2**27  # bytes for the checkpoints


def reversible(
    loop: Loop, first: Array, last: Array, body: Body, carry: Any, longest: int = _MOST
) -> Any:
    """loop(first, last, body, carry), for a loop like `fori_loop` whose carry is all floats.

    A loop that is known to take at most `longest` steps needs no more checkpoints than that.
    """
    first, last = jnp.asarray(first, int), jnp.asarray(last, int)
    trace, structure = jax.make_jaxpr(body)(first, carry), jax.tree.structure(carry)
    size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(carry))
    slots = min(longest, _MOST, max(_ROOM // size, _FEWEST))

    def step(numbers: Any, at: Array, carry: Any) -> Any:
        return structure.unflatten(eval_jaxpr(trace.jaxpr, numbers, at, *jax.tree.leaves(carry)))

    def advance(numbers: Any, first: Array, last: Array, carry: Any) -> Any:
        return loop(first, last, lambda at, carry: step(numbers, at, carry), carry)

    def forward(*arguments: Any) -> tuple[Any, Any]:
        moving = [x.perturbed for x in arguments[0]]
        numbers, *rest = jax.tree.map(lambda x: x.value, arguments)
        return whole(numbers, *rest), (*eqx.partition(numbers, moving), *rest)

    def backward(kept: Any, weights: Any) -> Any:
        moving, fixed, first, last, carry = kept

        def undo(at: Array, carry: Any, weights: Any) -> Any:
            pullback = jax.vjp(lambda x, c: step(eqx.combine(x, fixed), at, c), moving, carry)[1]
            slopes, earlier = pullback(weights[1])
            return jax.tree.map(jnp.add, weights[0], slopes), earlier

        def redo(first: Array, last: Array, carry: Any) -> Any:
            return advance(eqx.combine(moving, fixed), first, last, carry)

        weights = jax.tree.map(jnp.zeros_like, moving), jax.tree.map(_as_array, weights)
        slopes, earlier = _unwound(redo, undo, first, last, carry, weights, slots)
        return slopes, None, None, earlier

    whole = jax.custom_vjp(advance)
    whole.defvjp(forward, backward, symbolic_zeros=True)
    return whole(list(trace.consts), first, last, carry)


def _as_array(x: Any) -> Array:
    return zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x


def _unwound(
    redo: Any, undo: Any, first: Array, last: Array, carry: Any, weights: Any, slots: int
) -> Any:
    """Calls `undo` for the steps last − 1, …, first, with the carry before each."""

    def read(stack: Any, top: Array) -> Any:
        return jax.tree.map(lambda x: _index(x, top, 0, False), stack)

    def back(done: Array, loop: Any) -> Any:
        (stack, top, weights), end = loop, last - done

        def push(loop: Any) -> Any:
            stack, top, (at, carry) = loop
            stop = at + _hop(end - at, slots - top)
            new = stop, redo(at, stop, carry)
            return jax.tree.map(lambda x, y: _update(x, y, top + 1, 0), stack, new), top + 1, new

        begun = stack, top, read(stack, top)
        stack, top, before = jax.lax.while_loop(lambda x: x[2][0] < end - 1, push, begun)
        return stack, top - 1, undo(*before, weights)

    stack = jax.tree.map(lambda x: jnp.broadcast_to(x, (slots + 1, *x.shape)), (first, carry))
    return jax.lax.fori_loop(0, last - first, back, (stack, jnp.zeros_like(first), weights))[2]


def _index(x: Array, at: Array, axis: int, keep: bool) -> Array:
    return jax.lax.dynamic_index_in_dim(x, at, axis, keep, allow_negative_indices=False)


def _update(x: Array, row: Array, at: Array, axis: int) -> Array:
    return jax.lax.dynamic_update_index_in_dim(x, row, at, axis, allow_negative_indices=False)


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
