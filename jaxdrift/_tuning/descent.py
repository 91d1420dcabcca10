"""One descent within a box, along Optax's L-BFGS directions.

Optax's line searches know nothing of bounds, so the backtracking is here. A trial whose value or
gradient is NaN, as where the flow diverges, counts as a step too long.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from .._trees import select
from .box import Box, Vector

_LONGEST = 2.0  # step, in coordinates


class Effort(NamedTuple):
    steps: int = 100
    memory: int = 6
    # It stops after a few steps in a row that promise less than this share of the value.
    tolerance: float = 0.0


class Descent(NamedTuple):
    u: Vector
    value: Float[Array, ""]
    gradient: Vector  # in the fields themselves
    # The coordinates and then the value after each step; NaN after the last.
    path: Float[Array, "steps n+1"]


class _Loop(NamedTuple):
    at: Descent
    gradient: Vector
    free: Bool[Array, " n"]
    memory: Any
    step: Vector
    steps: Int[Array, ""]
    idle: Int[Array, ""]


def nowhere(u: Vector, steps: int = Effort().steps) -> Descent:
    return Descent(u, jnp.full((), jnp.inf), u * jnp.nan, jnp.full((steps, len(u) + 1), jnp.nan))


def rounding(value: Array) -> Array:
    """Changes of an objective below this are not to be trusted."""
    return 1e-14 * abs(value) + 1e-16


def descend(
    objective: Callable[[Vector], Array],
    box: Box,
    u0: Vector,
    stay: Array,
    effort: Effort = Effort(),  # noqa: B008
    allowed: Callable[[Vector], Vector] = lambda gradient: gradient,
) -> Descent:
    """Its value is `inf` if the objective is NaN at u0. With `stay` it only evaluates there.

    `allowed` projects a gradient on the directions in which it may move.
    """
    lbfgs = optax.scale_by_lbfgs(memory_size=effort.memory)
    forgotten = lbfgs.init(u0)

    def trial(carry: tuple[_Loop, Array, Array]) -> tuple[_Loop, Array, Array]:
        old, trials, _ = carry
        u = jnp.clip(old.at.u + old.step, *box.ends)
        moved, values = u - old.at.u, box.values(u)
        value, slope = jax.value_and_grad(objective)(values)
        slope = allowed(slope)
        free, gradient = ~box.pressed(values, slope), slope * box.stretch(values)
        expected = jnp.minimum(old.gradient @ moved, 0)
        accepted = value <= old.at.value + 1e-4 * expected + rounding(value)
        accepted &= jnp.isfinite(value + jnp.sum(gradient))

        # The memory holds only while the objective curves upwards and the same bounds press.
        curved = ((gradient - old.gradient) * free @ moved > 0) & jnp.all(free == old.free)
        downhill, memory = lbfgs.update(gradient * free, select(curved, old.memory, forgotten), u)
        step = -jnp.asarray(downhill) * free
        wanted = jnp.where(old.steps == 0, 0.5, 2 * jnp.linalg.norm(moved))
        length = jnp.linalg.norm(step) + 1e-300
        step *= jnp.minimum(jnp.where(curved, length, wanted), _LONGEST) / length

        at = Descent(u, value, slope, old.at.path.at[old.steps].set(jnp.append(u, value)))
        idle = jnp.where(-gradient @ step < effort.tolerance * abs(value), old.idle + 1, 0)
        ahead = _Loop(at, gradient, free, memory, step, old.steps + 1, idle)
        new = select(accepted, ahead, old._replace(step=old.step / 3))
        promising = ~stay & (new.idle < 5) & (-new.gradient @ new.step > rounding(new.at.value))
        return new, trials + 1, promising & (new.steps < effort.steps) & (trials < 3 * effort.steps)

    zero, count = jnp.zeros_like(u0), jnp.zeros((), int)
    first = _Loop(
        nowhere(jnp.clip(u0, *box.ends), effort.steps),
        zero,
        zero == 0,
        forgotten,
        zero,
        count,
        count,
    )
    return jax.lax.while_loop(lambda carry: carry[2], trial, (first, count, jnp.array(True)))[0].at
