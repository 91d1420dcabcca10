"""Finds the minimum in a box. Nothing here is differentiated: see `sensitivity`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from .._base.checks import on_host
from .._core.configured import is_valid
from .._core.model import AbstractModel
from .._jax.program import HostProgram, runs_on_its_own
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


def search(
    objective: Objective,
    model: AbstractModel,
    box: Box,
    scan: bool,
    steps: int,
    is_smooth: bool,
    meanwhile: Callable[[Found], object],
) -> Found:
    """Finds the minimum, however small its value. `meanwhile` is as in a call of any `Program`.

    One search takes changes below 10⁻¹³ for rounding errors. So a tiny minimum is searched for
    again in units of its size, and the last search that converges counts.

    If the objective `is_smooth` as a rule, a plain call first tries a shorter program, which cannot
    poll and leaves that repetition to Python.
    """
    arguments = objective, model, box, scan, steps
    if not (is_smooth and runs_on_its_own(arguments)):
        return _search_with_polls(*arguments, meanwhile=meanwhile)
    unit = np.float64(1)
    best = new = _search_without_polls(*arguments, unit, meanwhile=meanwhile)
    if on_host(best.code) == Status.not_converged:
        return _search_with_polls(*arguments)
    while _is_tiny(size := abs(np.float64(new.value)), unit):
        unit, new = size, _search_without_polls(*arguments, size)
        if on_host(new.code) == Status.ok:
            best = new
    return best


@HostProgram
def _search_without_polls(
    objective: Objective, model: AbstractModel, box: Box, scan: bool, steps: int, unit: Array
) -> Found:
    return _search_in_units(objective, model, _Plan.of(model, box, scan, steps), unit, None)


@HostProgram
def _search_with_polls(
    objective: Objective, model: AbstractModel, box: Box, scan: bool, steps: int
) -> Found:
    plan = _Plan.of(model, box, scan, steps)

    @jax.jit  # so that it is traced once
    def search_in_units(unit: Array, may_poll: Array) -> Found:
        return _search_in_units(objective, model, plan, unit, may_poll)

    def again(loop: tuple[Found, Array, Array]) -> tuple[Found, Array, Array]:
        best, unit, _ = loop
        # In its own units, a smooth minimum may drown in rounding errors and look rough.
        new = search_in_units(unit, (unit == 1) | jnp.isnan(best.hessian).all())
        better = (unit == 1) | (new.code == Status.ok)
        size = abs(new.value)
        return select(better, new, best), size, jnp.asarray(_is_tiny(size, unit))

    one = jnp.ones(())
    blank = jax.tree.map(jnp.zeros_like, search_in_units.eval_shape(one, one > 0))
    return jax.lax.while_loop(lambda loop: loop[2], again, (blank, one, jnp.array(True)))[0]


def _is_tiny[Number: (Array, np.float64)](size: Number, unit: Number) -> Array | np.bool_:
    """Whether a minimum of that size, found in these units, must be searched for again."""
    return (size < _TINY * unit) & (size > _LEAST)


def _search_in_units(
    objective: Objective, model: AbstractModel, plan: "_Plan", unit: Array, may_poll: Array | None
) -> Found:
    """Does the plan's jobs for objective / unit. If `may_poll` is None, no poll is compiled."""

    def scaled(values: Vector) -> Array:
        return objective(plan.box.write(model, values)) / unit

    def do_job(jobs: _Jobs) -> _Jobs:
        start = plan.start(jobs)
        if may_poll is not None:
            neighbour = jobs.poll.neighbour(plan.box, jobs.best)
            start = jnp.where(plan.has_job(jobs), start, neighbour)
        progress = descend(scaled, plan.box, start, ~plan.descends(jobs), Effort(plan.steps))
        new = plan.end_job(jobs, progress.at)
        if may_poll is None:
            return new
        poll, best = jobs.poll.advance(plan.box, jobs.best, progress.tried, progress.at.gradient)
        return select(plan.has_job(jobs), new, new._replace(poll=poll, best=best))

    def goes_on(jobs: _Jobs) -> Array:
        if may_poll is None:
            return plan.has_job(jobs)
        return plan.has_job(jobs) | (may_poll & plan.has_poll(jobs))

    return plan.found(jax.lax.while_loop(goes_on, do_job, plan.first_jobs()), unit)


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


class _Plan(NamedTuple):
    """The jobs of one search: it scans, descends and tests the result. If that is no smooth
    minimum, it goes on by polling.

    Every job is a descent, though most end with their first trial. So one loop does them all, and
    the objective is compiled once.
    """

    box: Box
    guess: Vector
    grid: Float[Array, "points n"]  # the coordinates to scan, if any
    is_valid: Bool[Array, ""]  # whether the model and the box are
    steps: int

    @classmethod
    def of(cls, model: AbstractModel, box: Box, scan: bool, steps: int) -> "_Plan":
        return cls(
            box=box,
            guess=jnp.clip(box.read(model), box.low, box.high),
            grid=box.grid() if scan else jnp.zeros((0, len(box.low))),
            is_valid=is_valid(model) & box.is_valid(model),
            steps=steps,
        )

    @property
    def _descents(self) -> int:
        """One from the guess. A scan adds one from its lowest point, and the hops."""
        return 2 + 2 * len(self.guess) if len(self.grid) else 1

    @property
    def _tests(self) -> int:
        return 1 + 4 * len(self.guess)

    @property
    def _planned(self) -> int:
        return len(self.grid) + self._descents + self._tests

    def first_jobs(self) -> _Jobs:
        n = len(self.guess)
        none = empty_descent(self.box.coordinates(self.guess), self.steps)
        square = jnp.zeros((n, n))
        return _Jobs(
            done=jnp.zeros((), int),
            lowest=none,
            best=none,
            values=jnp.zeros(self._planned),
            gradients=jnp.zeros((self._planned, n)),
            verdict=_Verdict(
                square, Shape(jnp.array(False), jnp.ones(n, bool), square), first_of()
            ),
            poll=Poll.begin(n),
        )

    def has_job(self, jobs: _Jobs) -> Bool[Array, ""]:
        """Whether a planned job remains. Polls come after those."""
        return jobs.done < self._planned

    def has_poll(self, jobs: _Jobs) -> Bool[Array, ""]:
        """Whether the descents have stalled, and a neighbour remains to be polled."""
        n = len(self.guess)
        most_polls = _POLLS * n * self.steps if n <= MOST_SCANNED else 0
        is_stalled = (jobs.verdict.code == Status.not_converged) & ~jobs.poll.is_done
        return is_stalled & (jobs.done < self._planned + most_polls)

    def descends(self, jobs: _Jobs) -> Bool[Array, ""]:
        """Whether the present job is a whole descent. Any other only evaluates its start."""
        return (jobs.done >= len(self.grid)) & (jobs.done < len(self.grid) + self._descents)

    def start(self, jobs: _Jobs) -> Vector:
        """The coordinates at which the present job begins."""
        box, n = self.box, len(self.guess)
        starts = [self.grid, box.coordinates(self.guess)]
        if len(self.grid):
            starts += [jobs.lowest.u, jobs.best.u + _HOP * np.vstack([np.eye(n), -np.eye(n)])]
        starts.append(box.coordinates(_test_points(box, self.guess, jobs.best)))
        return jnp.vstack(starts)[jobs.done]

    def end_job(self, jobs: _Jobs, new: Descent) -> _Jobs:
        index, lowest, best = jobs.done, jobs.lowest, jobs.best
        lowest = select((index < len(self.grid)) & (new.value < lowest.value), new, lowest)
        # Among equals the first stays, which is the one nearest the guess.
        is_better = new.value + _CLEARLY_LOWER * rounding_error(new.value) < best.value
        best = select(self.descends(jobs) & is_better, new, best)
        values = jobs.values.at[index].set(new.value, mode="drop")
        gradients = jobs.gradients.at[index].set(new.gradient, mode="drop")
        verdict = jax.lax.cond(
            index == self._planned - 1,
            lambda: self._judge(best, values[-self._tests :], gradients[-self._tests :]),
            lambda: jobs.verdict,
        )
        return _Jobs(index + 1, lowest, best, values, gradients, verdict, jobs.poll)

    def _judge(self, best: Descent, values: Array, gradients: Array) -> _Verdict:
        """Whether the best point is a smooth minimum, from the objective at the `_test_points`."""
        box, n, at = self.box, len(self.guess), self.box.values(best.u)
        hessian = Stencil.around(box, at).slopes(gradients[2 * n :])
        hessian = (hessian + hessian.T) / 2
        form = classify(box, at, best.value, gradients[2 * n], hessian)

        level = best.value + 10 * rounding_error(best.value)
        falls_on = (at > self.guess) & (values[:n] <= level) & ~(values[n : 2 * n] <= level)
        code = first_of(
            (~self.is_valid, Status.invalid_input),
            (~jnp.isfinite(best.value), Status.diverged),
            (jnp.any(jnp.isinf(box.high) & (falls_on | (at >= LARGEST))), Status.diverged),
            (~form.minimum, Status.not_converged),
        )
        return _Verdict(hessian, form, code)

    def found(self, last: _Jobs, unit: Array) -> Found:
        """The result of the jobs, if they saw the objective divided by `unit`."""
        box, best, (hessian, form, code) = self.box, last.best, last.verdict
        at, has_polled = box.values(best.u), last.done > self._planned
        code = first_of(
            (has_polled & jnp.any(jnp.isinf(box.high) & (at >= LARGEST)), Status.diverged),
            (last.poll.found_minimum, Status.ok),
            otherwise=code,
        )
        form = form._replace(flat=jnp.where(has_polled, 0, form.flat))
        hessian = jnp.where(has_polled, jnp.nan, hessian)
        path = best.history(box).at[:, -1].multiply(unit)
        return Found(at, best.value * unit, hessian * unit, form, path, code)


def _test_points(box: Box, guess: Vector, best: Descent) -> Float[Array, "1+4n n"]:
    """Points around the best one: each field ten times as large, each back at its guess, and the
    stencil for the Hessian.
    """
    at, alone = box.values(best.u), jnp.eye(len(guess), dtype=bool)
    further = jnp.where(alone, jnp.minimum(10 * box.stretch(at), box.high), at)
    return jnp.vstack([further, jnp.where(alone, guess, at), Stencil.around(box, at).points])
