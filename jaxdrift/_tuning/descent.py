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

from .._base.host import check_memory
from .._jax.trees import select
from .box import TINY, Box, Vector

_LONGEST = 2.0  # the longest step, in the box's coordinates
_IDLE = 5  # steps in a row without progress that end a descent
_NOTHING = 1e-5  # a gain below this share of the value is negligible
_STEEP = 0.03  # the largest slope at a minimum, as a share of the objective per unit of u
_FIRST = 0.5  # the length of the first step, for which no curvature is known
_SUFFICIENT = 1e-4  # Armijo's share of the promised gain, which a step must achieve
_BACKTRACK = 3  # the factor by which a rejected step shrinks
TRIALS_PER_STEP = 3  # a descent may evaluate its objective this often for each of its steps
_HISTORIES = 8  # copies of the steps taken that a search holds at once
_ROUNDING = 1e-14  # the relative rounding error of an objective


class Effort(NamedTuple):
    steps: int = 100
    memory: int = 6
    # A descent stops after `_IDLE` steps in a row that promise less than this share of the value,
    tolerance: float = 0.0
    # or once this many steps together have gained less than the share `_NOTHING`.
    window: int | None = None
    # Changes of the value below this are rounding errors.
    floor: float = 1e-16


class Descent(NamedTuple):
    u: Vector
    value: Float[Array, ""]
    gradient: Vector  # in the fields, not in the coordinates u
    # The coordinates and then the value after each step; NaN after the last.
    path: Any

    def history(self, box: Box) -> Float[Array, "steps n+1"]:
        """The path, with the fields in place of their coordinates."""
        return self.path.at[:, :-1].set(jax.vmap(box.values)(self.path[:, :-1]))

    def moved_to(self, u: Vector, value: Array) -> "Descent":
        """The descent after a step that was found without a gradient. If the path is full, this
        step takes the place of its last.
        """
        row = jnp.minimum(jnp.sum(jnp.isfinite(self.path[:, -1])), len(self.path) - 1)
        return Descent(u, value, u * jnp.nan, self.path.at[row].set(jnp.append(u, value)))


class Progress(NamedTuple):
    """A descent under way."""

    at: Descent
    gradient: Vector
    free: Bool[Array, " n"]
    memory: Any
    step: Vector
    steps: Int[Array, ""]
    idle: Int[Array, ""]
    trials: Int[Array, ""]
    # The number of steps that had been taken when a trial was last NaN.
    failed_after: Int[Array, ""]
    tried: Float[Array, ""]  # the value at the last trial, even if its gradient was NaN
    goes_on: Bool[Array, ""]

    @property
    def slopes(self) -> Vector:
        """The size of the gradient in each coordinate that no bound holds."""
        return abs(self.gradient * self.free)

    @property
    def is_at_an_edge(self) -> Bool[Array, ""]:
        """Whether the last steps were cut short by a NaN objective."""
        return self.steps - self.failed_after < _IDLE


def check_history_fits(max_steps: int, numbers: int) -> None:
    needed = _HISTORIES * 8 * max_steps * numbers
    check_memory(f"the history of max_steps = {max_steps:,}", needed, "lower max_steps")


def empty_descent(u: Vector, steps: int = Effort().steps) -> Descent:
    return Descent(u, jnp.full((), jnp.inf), u * jnp.nan, jnp.full((steps, len(u) + 1), jnp.nan))


def rounding_error(value: Array, floor: float = Effort().floor) -> Array:
    """Changes of an objective below this are not to be trusted."""
    return _ROUNDING * abs(value) + floor


def is_falling(descent: Descent, share: float) -> Bool[Array, ""]:
    """Whether the descent ran out of steps, and its last tenth still gained that share."""
    values = descent.path[:, -1]
    if len(values) < 10:
        return jnp.isfinite(values[-1])
    return values[-1 - len(values) // 10] - values[-1] > share * abs(descent.value)


def is_steep(descent: Descent, slope: Array) -> Bool[Array, ""]:
    """Whether that slope at a descent's end shows that it has stalled, as it does before a jump."""
    size = jnp.maximum(abs(descent.value), descent.path[0, -1] - descent.value)
    return slope > _STEEP * size


def descend(
    objective: Callable[[Vector], Array], box: Box, u0: Vector, stay: Array, effort: Effort
) -> Progress:
    """Descends from u0, or with `stay` only evaluates there. A NaN at u0 gives the value `inf`."""
    trials = jnp.where(stay, 1, TRIALS_PER_STEP * effort.steps)
    return continue_descent(objective, box, begin_descent(box, u0, effort), effort, trials)


def begin_descent(box: Box, u0: Vector, effort: Effort) -> Progress:
    zero, count, at = jnp.zeros_like(u0), jnp.zeros((), int), jnp.clip(u0, *box.ends)
    memory = optax.scale_by_lbfgs(memory_size=effort.memory).init(u0)
    return Progress(
        at=empty_descent(at, effort.steps),
        gradient=zero,
        free=zero == 0,
        memory=memory,
        step=zero,
        steps=count,
        idle=count,
        trials=count,
        failed_after=count - _IDLE,
        tried=jnp.full((), jnp.nan),
        goes_on=jnp.array(True),
    )


def continue_descent(
    objective: Callable[[Vector], Array],
    box: Box,
    progress: Progress,
    effort: Effort,
    trials: Array,
    allowed: Callable[[Vector], Vector] = lambda gradient: gradient,
) -> Progress:
    """Continues a descent for at most `trials` more evaluations of the objective.

    `allowed` projects a gradient on the directions in which the descent may move.
    """
    lbfgs = optax.scale_by_lbfgs(memory_size=effort.memory)
    forgotten, last = lbfgs.init(progress.step), progress.trials + trials

    def trial(old: Progress) -> Progress:
        # The path stays out of `select`, which would copy it.
        path, old = old.at.path, old._replace(at=old.at._replace(path=None))
        u = jnp.clip(old.at.u + old.step, *box.ends)
        moved, values = u - old.at.u, box.values(u)
        value, slope = jax.value_and_grad(objective)(values)
        slope = allowed(slope)
        free, gradient = ~box.active_bounds(values, slope), slope * box.stretch(values)
        expected = jnp.minimum(old.gradient @ moved, 0)
        finite = jnp.isfinite(value + jnp.sum(gradient))
        accepted = finite & (
            value <= old.at.value + _SUFFICIENT * expected + rounding_error(value, effort.floor)
        )

        # L-BFGS keeps its memory only while the curvature is positive and the active bounds stay.
        curved = ((gradient - old.gradient) * free @ moved > 0) & jnp.all(free == old.free)
        downhill, memory = lbfgs.update(gradient * free, select(curved, old.memory, forgotten), u)
        step = -jnp.asarray(downhill) * free
        wanted = jnp.where(old.steps == 0, _FIRST, 2 * jnp.linalg.norm(moved))
        length = jnp.linalg.norm(step) + TINY
        step *= jnp.minimum(jnp.where(curved, length, wanted), _LONGEST) / length

        idle = jnp.where(-gradient @ step < effort.tolerance * abs(value), old.idle + 1, 0)
        at = Descent(u, value, slope, None)
        ahead = old._replace(
            at=at,
            gradient=gradient,
            free=free,
            memory=memory,
            step=step,
            steps=old.steps + 1,
            idle=idle,
        )
        new = select(accepted, ahead, old._replace(step=old.step / _BACKTRACK))
        path = path.at[old.steps].set(jnp.where(accepted, jnp.append(u, value), jnp.nan))
        goes_on = -new.gradient @ new.step > rounding_error(new.at.value, effort.floor)
        goes_on &= new.idle < _IDLE
        if effort.window:
            gained = path[jnp.maximum(new.steps - 1 - effort.window, 0), -1] - new.at.value
            goes_on &= (new.steps <= effort.window) | (gained > _NOTHING * abs(new.at.value))
        return new._replace(
            at=new.at._replace(path=path),
            trials=old.trials + 1,
            failed_after=jnp.where(finite, old.failed_after, old.steps),
            tried=value,
            goes_on=goes_on
            & (new.steps < effort.steps)
            & (old.trials + 1 < TRIALS_PER_STEP * effort.steps),
        )

    return jax.lax.while_loop(lambda x: x.goes_on & (x.trials < last), trial, progress)
