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
from .curvature import Shape, Stencil, classify
from .descent import Descent, Effort, descend, empty_descent, rounding_error
from .polling import Poll

Objective = Callable[[AbstractModel], Array]

# The specialised and the unspecialised minimum can be too close for a coarse scan to tell apart,
# so the search also starts this far to each side of the best point.
_HOP = 0.9
# A minimum below `_TINY` times the objective's unit is searched again; below `_LEAST` it is 0.
_TINY, _LEAST = 1e-7, 1e-200
_CLEARLY_LOWER = 1e3  # rounding errors, by which a later descent must beat an earlier one
MOST_SCANNED = 10  # numbers. The scan takes 2ⁿ combinations, and polling is too slow for more.
_POLLS = 10  # neighbours that may be polled, for each field and each step that a descent may take


class Found(NamedTuple):
    at: Vector
    value: Float[Array, ""]
    # The Hessian and the `Shape`, or None for many numbers. A rough minimum has a NaN Hessian.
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
    def search_in_units(unit: Array, may_poll: Array) -> Found:
        found = _search(lambda model: objective(model) / unit, model, box, scan, steps, may_poll)
        path = found.path.at[:, -1].multiply(unit)
        return found._replace(value=found.value * unit, hessian=found.hessian * unit, path=path)

    def again(loop: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        best, unit, _ = loop
        # In its own units, a smooth minimum may drown in rounding errors and look rough.
        new = search_in_units(unit, (unit == 1) | jnp.isnan(best.hessian).all())
        size = abs(new.value)
        better = (unit == 1) | (new.code == Status.ok)
        return select(better, new, best), size, (size < _TINY * unit) & (size > _LEAST)

    one = jnp.ones(())
    blank = jax.tree.map(jnp.zeros_like, search_in_units.eval_shape(one, one > 0))
    return jax.lax.while_loop(lambda loop: loop[2], again, (blank, one, jnp.array(True)))[0]


class _Verdict(NamedTuple):
    """What the test points say of the descents' best point."""

    hessian: Float[Array, "n n"]
    shape: Shape
    code: Int[Array, ""]


class _Jobs(NamedTuple):
    """The state of a search between two of its jobs."""

    done: Int[Array, ""]  # the number of jobs so far
    lowest: Descent  # of the scan
    best: Descent
    # The value and the gradient at which each of the planned jobs has ended.
    values: Float[Array, " jobs"]
    gradients: Float[Array, "jobs n"]
    verdict: _Verdict
    poll: Poll


def _search(
    objective: Objective, model: AbstractModel, box: Box, scan: bool, steps: int, may_poll: Array
) -> Found:
    """Scans, descends and tests the result. If that is no smooth minimum, it goes on by polling.

    One loop does all these kinds of job, so that the objective is compiled once.
    """
    n, guess = len(box.low), jnp.clip(box.read(model), box.low, box.high)
    grid = box.grid() if scan else jnp.zeros((0, n))
    hops = _HOP * jnp.vstack([jnp.eye(n), -jnp.eye(n)])

    def starts(lowest: Descent, best: Descent) -> list[Array]:
        """The starts of the planned jobs: points to scan, descents, and test points."""
        descents = [box.coordinates(guess), *([lowest.u, best.u + hops] if scan else [])]
        return [grid, jnp.vstack(descents), box.coordinates(_test_points(box, guess, best))]

    none = empty_descent(box.coordinates(guess), steps)
    scanned, descended, tested = map(len, starts(none, none))
    planned = scanned + descended + tested
    most_polls = _POLLS * n * steps if n <= MOST_SCANNED else 0

    def job(jobs: _Jobs) -> _Jobs:
        index, is_polling = jobs.done, jobs.done >= planned
        descends = (index >= scanned) & (index < scanned + descended)
        start = jnp.vstack(starts(jobs.lowest, jobs.best))[index]
        start = jnp.where(is_polling, jobs.poll.neighbour(box, jobs.best), start)
        progress = descend(
            lambda values: objective(box.write(model, values)), box, start, ~descends, Effort(steps)
        )
        new, lowest, best = progress.at, jobs.lowest, jobs.best
        lowest = select((index < scanned) & (new.value < lowest.value), new, lowest)
        # Among equals the first stays, which is the one nearest the guess.
        best = select(
            descends & (new.value + _CLEARLY_LOWER * rounding_error(new.value) < best.value),
            new,
            best,
        )
        values = jobs.values.at[index].set(new.value, mode="drop")
        gradients = jobs.gradients.at[index].set(new.gradient, mode="drop")
        verdict = jax.lax.cond(
            index == planned - 1,
            lambda: _judge(model, box, guess, best, values[-tested:], gradients[-tested:]),
            lambda: jobs.verdict,
        )
        polled = jobs.poll.advance(box, best, progress.tried, new.gradient)
        poll, best = select(is_polling, polled, (jobs.poll, best))
        return _Jobs(index + 1, lowest, best, values, gradients, verdict, poll)

    def goes_on(jobs: _Jobs) -> Array:
        is_stalled = may_poll & (jobs.verdict.code == Status.not_converged) & ~jobs.poll.is_done
        return jobs.done < planned + jnp.where(is_stalled, most_polls, 0)

    square = jnp.zeros((n, n))
    unjudged = _Verdict(square, Shape(jnp.array(False), jnp.ones(n, bool), square), first_of())
    first = _Jobs(
        done=jnp.zeros((), int),
        lowest=none,
        best=none,
        values=jnp.zeros(planned),
        gradients=jnp.zeros((planned, n)),
        verdict=unjudged,
        poll=Poll.begin(n),
    )
    last = jax.lax.while_loop(goes_on, job, first)

    best, (hessian, form, code), has_polled = last.best, last.verdict, last.done > planned
    at = box.values(best.u)
    code = first_of(
        (has_polled & jnp.any(jnp.isinf(box.high) & (at >= LARGEST)), Status.diverged),
        (last.poll.found_minimum, Status.ok),
        otherwise=code,
    )
    form = form._replace(flat=jnp.where(has_polled, 0, form.flat))
    hessian = jnp.where(has_polled, jnp.nan, hessian)
    return Found(at, best.value, hessian, form, best.history(box), code)


def _test_points(box: Box, guess: Vector, best: Descent) -> Float[Array, "1+4n n"]:
    """Points around the best one: each field ten times as large, each back at its guess, and the
    stencil for the Hessian.
    """
    at, alone = box.values(best.u), jnp.eye(len(guess), dtype=bool)
    further = jnp.where(alone, jnp.minimum(10 * box.stretch(at), box.high), at)
    return jnp.vstack([further, jnp.where(alone, guess, at), Stencil.around(box, at).points])


def _judge(
    model: AbstractModel, box: Box, guess: Vector, best: Descent, values: Array, gradients: Array
) -> _Verdict:
    """Whether the best point is a smooth minimum, from the objective at the `_test_points`."""
    n, at = len(guess), box.values(best.u)
    hessian = Stencil.around(box, at).slopes(gradients[2 * n :])
    hessian = (hessian + hessian.T) / 2
    form = classify(box, at, best.value, gradients[2 * n], hessian)

    level = best.value + 10 * rounding_error(best.value)
    falls_on = (at > guess) & (values[:n] <= level) & ~(values[n : 2 * n] <= level)
    code = first_of(
        (~is_valid(model) | ~box.is_valid(model), Status.invalid_input),
        (~jnp.isfinite(best.value), Status.diverged),
        (jnp.any(jnp.isinf(box.high) & (falls_on | (at >= LARGEST))), Status.diverged),
        (~form.minimum, Status.not_converged),
    )
    return _Verdict(hessian, form, code)
