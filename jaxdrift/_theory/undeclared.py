"""Finds jumps of the flow that the model does not declare.

The solver steps over such a jump by trial and error, and gets the curve right. But its derivative
leaves out that the jump moves, so the derivative in whatever moves it must be NaN.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from .._core.model import AbstractModel
from .._user_code.dependence import Suspects, with_declared_at
from .chart import Chart, Point

# The shares of a curve's time at which it is watched. Early transients get more of them.
WATCHED = np.union1d(np.linspace(0, 1, 257), np.geomspace(1e-5, 0.1, 48))

_PARTS = 64  # of the time between two of those
_HALVINGS = 30
# A second difference that has shrunk to this share is that of a bend, not of a jump.
_SHRUNK = 1e-3
# A jump below this share of the flow's terms does not matter.
_SLIGHT = 1e-9


def meets_a_jump(
    model: AbstractModel,
    chart: Chart,
    suspects: Suspects,
    times: Float[Array, " n"],
    points: Float[Array, "n coordinates"],
) -> Bool[Array, ""]:
    """Whether the flow jumps between any two neighbours among these points of a curve."""

    def between(stretch: tuple[Array, Array, Point, Point, Array]) -> Array:
        t0, t1, x0, x1, in_time = stretch
        held = with_declared_at(model, t0)

        def place(share: Array) -> tuple[Point, Array]:
            # Only one of the two moves, so that a bend in the other cannot hide a jump.
            x = x1 + jnp.where(in_time, 0, 1 - share) * (x0 - x1)
            return x, t0 + jnp.where(in_time, share, 0) * (t1 - t0)

        def outcomes(share: Array) -> Array:
            x, alpha = place(share)
            return suspects.outcomes(chart.state(x), alpha)

        def flow(share: Array) -> Point:
            x, alpha = place(share)
            return chart.flow(held.at(alpha), x, alpha) / chart.terms(held.at(t0), x1)

        # A curved schedule would hide a small jump, so look closely where an operation steps.
        seen = jax.vmap(outcomes)(jnp.linspace(0, 1, _PARTS + 1))
        steps = jnp.any(seen[1:] != seen[:-1], axis=1)

        def look(loop: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            left, whole, _ = loop
            part = jnp.argmax(left)
            low, width = jnp.where(whole, 0, part / _PARTS), jnp.where(whole, 1, 1 / _PARTS)
            found = _jumps(lambda share: flow(low + width * share))
            return left & (whole | (np.arange(_PARTS) != part)), jnp.array(False), found

        def goes_on(loop: tuple[Array, Array, Array]) -> Array:
            left, whole, found = loop
            return (whole | left.any()) & ~found

        return jax.lax.while_loop(goes_on, look, (steps, jnp.array(True), jnp.array(False)))[2]

    kinds = [True] * suspects.in_time + [False] * suspects.in_state
    ends = [jnp.concatenate([x] * len(kinds)) for x in (times[:-1], times[1:])]
    ends += [jnp.concatenate([x] * len(kinds)) for x in (points[:-1], points[1:])]
    return jnp.any(jax.lax.map(between, (*ends, jnp.repeat(np.array(kinds), len(times) - 1))))


def _jumps(function: Callable[[Array], Array]) -> Bool[Array, ""]:
    """Halves [0, 1] again and again, towards the larger second difference, which a jump keeps."""

    def halve(loop: tuple[Any, ...]) -> tuple[Any, ...]:
        low, _, first, count = loop
        width = 0.5**count
        values = jax.vmap(function)(low + width * np.linspace(0, 1, 5))
        left, right = jnp.max(abs(jnp.diff(values, 2, axis=0)[::2]), axis=1)
        size = jnp.maximum(left, right)
        low += jnp.where(right > left, width / 2, 0)
        return low, size, jnp.where(count == 0, size, first), count + 1

    def persists(loop: tuple[Any, ...]) -> Array:
        _, size, first, _ = loop
        return size > jnp.maximum(_SHRUNK * first, _SLIGHT)

    start = jnp.zeros(()), jnp.ones(()), jnp.zeros(()), jnp.zeros((), int)
    return persists(
        jax.lax.while_loop(lambda loop: persists(loop) & (loop[3] < _HALVINGS), halve, start)
    )
