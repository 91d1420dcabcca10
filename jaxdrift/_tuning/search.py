"""Finds the minimum in a box. Nothing here is differentiated: see `sensitivity`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core.configured import is_valid
from .._core.model import AbstractModel
from .._jax.program import HostProgram
from .._jax.trees import select
from .._results.status import Status, first_of
from .box import LARGEST, Box, Vector
from .curvature import Stencil, shape
from .descent import Descent, Effort, descend, nowhere, rounding

Objective = Callable[[AbstractModel], Array]

# The specialised and the unspecialised minimum can be too close for a coarse scan to tell apart,
# so the search also starts this far to each side of the best point.
_HOP = 0.9
# A minimum below `_TINY` times the objective's unit is searched again; below `_LEAST` it is 0.
_TINY, _LEAST = 1e-7, 1e-200


class Found(NamedTuple):
    at: Vector
    value: Float[Array, ""]
    # The Hessian and the `Shape`, or None for many numbers.
    hessian: Any
    shape: Any
    # The fields and then the value after each step.
    path: Float[Array, "steps n+1"]
    code: Int[Array, ""]


@HostProgram
def search(objective: Objective, model: AbstractModel, box: Box, scan: bool, steps: int) -> Found:
    """Finds the minimum, however small its value.

    One search takes changes below 10⁻¹³ for rounding errors. So a tiny minimum is searched for
    again in units of its size, and the last search that converges counts.
    """

    @jax.jit  # so that it is traced once
    def once(unit: Array) -> Found:
        found = _search(lambda model: objective(model) / unit, model, box, scan, steps)
        path = found.path.at[:, -1].multiply(unit)
        return found._replace(value=found.value * unit, hessian=found.hessian * unit, path=path)

    def again(loop: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        best, unit, _ = loop
        new = once(unit)
        size = abs(new.value)
        better = (unit == 1) | (new.code == Status.ok)
        return select(better, new, best), size, (size < _TINY * unit) & (size > _LEAST)

    one = jnp.ones(())
    blank = jax.tree.map(jnp.zeros_like, once.eval_shape(one))
    return jax.lax.while_loop(lambda loop: loop[2], again, (blank, one, jnp.array(True)))[0]


def _search(objective: Objective, model: AbstractModel, box: Box, scan: bool, steps: int) -> Found:
    n, guess = len(box.low), jnp.clip(box.read(model), box.low, box.high)
    grid = box.grid() if scan else jnp.zeros((0, n))
    hops = _HOP * jnp.vstack([jnp.eye(n), -jnp.eye(n)])

    def plan(lowest: Descent, best: Descent) -> list[Array]:
        """The starts of all jobs: points to scan, descents, and points that judge the result."""
        descents = [box.coordinates(guess), *([lowest.u, best.u + hops] if scan else [])]
        at, alone = box.values(best.u), jnp.eye(n, dtype=bool)
        # Each field ten times as large, each back at its guess, and the stencil.
        further = jnp.where(alone, jnp.minimum(10 * box.stretch(at), box.high), at)
        probes = [further, jnp.where(alone, guess, at), Stencil.around(box, at).points]
        return [grid, jnp.vstack(descents), box.coordinates(jnp.vstack(probes))]

    # One loop does all three kinds of job, so that the objective is compiled once.
    def job(carry: tuple[Descent, Descent], index: Array) -> tuple[Any, Any]:
        lowest, best = carry
        descends = (index >= scanned) & (index < scanned + descended)
        start = jnp.vstack(plan(lowest, best))[index]
        new = descend(
            lambda values: objective(box.write(model, values)), box, start, ~descends, Effort(steps)
        )
        lowest = select((index < scanned) & (new.value < lowest.value), new, lowest)
        # Among equals the first stays, which is the one nearest the guess.
        best = select(descends & (new.value + 1e3 * rounding(new.value) < best.value), new, best)
        return (lowest, best), (new.value, new.gradient)

    first = (nowhere(box.coordinates(guess), steps),) * 2
    scanned, descended, probed = map(len, plan(*first))
    (_, best), results = jax.lax.scan(job, first, jnp.arange(scanned + descended + probed))
    values, gradients = (result[-probed:] for result in results)
    at = box.values(best.u)
    hessian = Stencil.around(box, at).slopes(gradients[2 * n :])
    hessian = (hessian + hessian.T) / 2
    form = shape(box, at, best.value, gradients[2 * n], hessian)

    level = best.value + 10 * rounding(best.value)
    falls_on = (at > guess) & (values[:n] <= level) & ~(values[n : 2 * n] <= level)
    code = first_of(
        (~is_valid(model) | ~box.valid(model), Status.invalid_input),
        (~jnp.isfinite(best.value), Status.diverged),
        (jnp.any(jnp.isinf(box.high) & (falls_on | (at >= LARGEST))), Status.diverged),
        (~form.minimum, Status.not_converged),
    )
    return Found(at, best.value, hessian, form, best.history(box), code)
