"""Locates the jumps of a function along a line, for every check that needs them.

`find_jumps` bisects for the places at which the function's branch changes (see `branches`), and
compares the values on the two sides. It finds a pulse however narrow that is. But a branch does not
cover the inside of a callback or of a `while` loop, so `zoom_in` searches by the values alone.

How high a jump must be to matter depends on what the function stands for, so the callers decide it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .branches import Branch

Scalar = Float[Array, ""]

_HALVINGS = 60  # more than a float64 has bits, so they leave no number between the two ends


class Jumps(NamedTuple):
    """One entry for each change of branch, in order. Entries beyond the `total` are zero."""

    total: Array
    places: Float[Array, " most"]
    heights: Array


def find_jumps(
    function: Callable[[Scalar], Any],
    branch: Branch,
    interval: tuple[Any, Any],
    *,
    most: int,
    margin: Callable[[Scalar], Any],
    height: Callable[[Any], Array],
) -> Jumps:
    """The first `most` places in the interval at which the branch changes, and the jumps there.

    The function is evaluated margin(place) before and after each place, so that rounding cannot put
    either point on the wrong side. `height` gets these values, with the two sides along the first
    axis. If `margin` gives several distances, those run along the second axis.
    """
    low, high = jnp.asarray(interval[0], float), interval[1]

    def height_between(before: Scalar, after: Scalar) -> Array:
        sides, batched = jnp.stack([before - margin(before), after + margin(after)]), function
        for _ in range(sides.ndim):
            batched = jax.vmap(batched)
        return height(batched(sides))

    def find_next(loop: tuple[Any, Scalar, Jumps]) -> tuple[Any, Scalar, Jumps]:
        _, start, found = loop
        changes, before, after = first_change(branch, start, high)

        def extended() -> Jumps:
            i, places, heights = found
            return Jumps(
                i + 1, places.at[i].set(after), heights.at[i].set(height_between(before, after))
            )

        found = jax.lax.cond(changes, extended, lambda: found)
        return changes & (found.total < most), after, found

    like = jax.eval_shape(height_between, low, low)
    empty = Jumps(jnp.array(0), jnp.zeros(most), jnp.zeros((most, *like.shape), like.dtype))
    return jax.lax.while_loop(lambda loop: loop[0], find_next, (jnp.array(True), low, empty))[2]


def first_change(
    branch: Branch, low: Scalar, high: Scalar
) -> tuple[Bool[Array, ""], Scalar, Scalar]:
    """Whether the branch differs between `low` and `high`; and if so, two neighbouring numbers
    between which it first changes.
    """
    first = branch(low)
    changes = jnp.any(branch(high) != first)

    def halve(_: object, ends: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        middle = (ends[0] + ends[1]) / 2
        same = jnp.all(branch(middle) == first)
        return jnp.where(same, middle, ends[0]), jnp.where(same, ends[1], middle)

    ends = jnp.asarray(low, float), jnp.asarray(high, float)
    return changes, *jax.lax.fori_loop(0, changes * _HALVINGS, halve, ends)


def zoom_in(
    measure: Callable[[Any], tuple[Any, Any]], interval: tuple[Any, Any], cells: int
) -> tuple[tuple[Any, Any], Any]:
    """Divides an interval into equal cells, and returns the one most likely to hold a jump.

    measure(edges) gives a score for each cell, and any details, which are returned too. Repeat this
    to tell a jump from a steep slope: as the interval shrinks, the change across a jump stays, and
    that across a slope falls. With NumPy's arrays it compiles nothing.
    """
    shares = np.arange(cells + 1) / cells
    edges = (1 - shares) * interval[0] + shares * interval[1]
    scores, details = measure(edges)
    best = scores.argmax()
    return (edges[best], edges[best + 1]), details
