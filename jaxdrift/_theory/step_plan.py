"""Notes the steps of one solve, so that a second can follow them with no control of its own.

Reverse mode recomputes steps from checkpoints, in code that rounds differently. Where stability
limits an adaptive solver, its steps depend chaotically on rounding. The recomputed ones would then
not end at the next checkpoint, and the derivative would miss some time or count it twice. Steps
that follow a plan depend on the time alone.

A solve may take 10⁶ steps, so the plan holds segments of time, each with the shortest of its steps.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import diffrax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from .._jax.trees import select
from .chart import Chart
from .step_control import Control, Unknowns
from .twins import Twins, still_equal

Scalar = Float[Array, ""]

# The steps within the first segment may differ by the share `_SPREAD`. That doubles with every
# `_DOUBLING` segments, so that a long solve seldom needs the last, which takes all that is left.
_SEGMENTS, _SPREAD, _DOUBLING = 512, 0.2, 48


class Plan(NamedTuple):
    begins: Float[Array, " segments"]  # infinite for those that are not in use
    steps: Float[Array, " segments"]
    # The last segment in use, and the longest step in it.
    segment: Int[Array, ""]
    longest: Scalar

    def with_step(self, begin: Scalar, step: Scalar, is_kept: Bool[Array, ""]) -> "Plan":
        """The plan after a further step, which may open a new segment."""
        shortest, longest = (
            jnp.minimum(self.steps[self.segment], step),
            jnp.maximum(self.longest, step),
        )
        spread = _SPREAD * 2 ** (self.segment / _DOUBLING)
        opens = is_kept & (longest > (1 + spread) * shortest) & (self.segment < _SEGMENTS - 1)
        index = self.segment + opens
        shortest = jnp.where(is_kept, shortest, self.steps[index])
        return Plan(
            begins=self.begins.at[index].set(jnp.where(opens, begin, self.begins[index])),
            steps=self.steps.at[index].set(jnp.where(opens, step, shortest)),
            segment=index,
            longest=jnp.where(opens, step, jnp.where(is_kept, longest, self.longest)),
        )

    def end_of_step(self, begin: Scalar) -> Scalar:
        """Where the step from `begin` ends. None crosses into the next segment."""
        index = jnp.sum(self.begins <= begin) - 1
        return jnp.minimum(begin + self.steps[index], self.begins[index + 1])


class _AbstractWrapper(diffrax.AbstractAdaptiveStepSizeController):
    """A controller with the tolerances of a `Control`, which an implicit solver may ask for."""

    rtol: Scalar | float  # pyright: ignore[reportIncompatibleVariableOverride]
    atol: Scalar | float  # pyright: ignore[reportIncompatibleVariableOverride]
    norm: Callable[[PyTree], Scalar]
    control: Control

    @classmethod
    def around(cls, control: Control, *more: PyTree) -> Self:
        return cls(control.rtol, control.atol, control.norm, control, *more)  # pyright: ignore[reportArgumentType]

    def wrap(self, direction: object) -> Self:
        return self


class Planner(_AbstractWrapper):
    """Takes the steps of its `control` for a state with a probe.

    Its state is that of `control`, the `Plan`, and the twins that have stayed equal, in the
    point and in the probe.
    """

    chart: Chart
    twins: Twins
    end: Scalar

    def init(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, terms: diffrax.AbstractTerm, t0: Scalar, t1: Scalar, y0: Unknowns, *rest: PyTree
    ) -> PyTree:
        end, memory = self.control.init(terms, t0, t1, y0, *rest)
        unused = jnp.full(_SEGMENTS + 1, jnp.inf)
        plan = Plan(unused.at[0].set(t0), unused, jnp.zeros((), int), jnp.zeros(()))
        return end, (memory, plan, still_equal(self.chart, self.twins, y0.probe[0]))

    def adapt_step_size(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, t0: Scalar, t1: Scalar, y0: Unknowns, y1: Unknowns, *rest: PyTree
    ) -> PyTree:
        args, error, error_order, (memory, plan, twins) = rest
        found = self.control.adapt_step_size(t0, t1, y0, y1, args, error, error_order, memory)
        is_kept, begin, end, landed, memory, result = found
        # A step that was cut short to land somewhere says nothing of the others.
        is_cut = landed | (t1 >= self.end)
        step = jnp.where(is_cut, jnp.maximum(t1 - t0, self.control.first), t1 - t0)
        y = select(is_kept, y1, y0)
        twins = still_equal(self.chart, still_equal(self.chart, twins, y.point), y.probe[0])
        state = memory, plan.with_step(t0, step, is_kept), twins
        return is_kept, begin, end, landed, state, result


class PlannedSteps(_AbstractWrapper):
    """Takes the steps of a `Plan`. As its `control` does, it lands on changes of branch.

    Its state is where the next step stops before such a change, and where the solve then resumes.
    """

    plan: Plan

    def init(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, terms: diffrax.AbstractTerm, t0: Scalar, t1: Scalar, y0: Unknowns, *rest: PyTree
    ) -> PyTree:
        end, stop, resume = self.control.landing(t0, self.plan.end_of_step(t0), y0.point)
        return end, (stop, resume)

    def adapt_step_size(  # pyright: ignore[reportIncompatibleMethodOverride]
        self, t0: Scalar, t1: Scalar, y0: Unknowns, y1: Unknowns, *rest: PyTree
    ) -> PyTree:
        _, error, _, (stop, resume) = rest
        landed = t1 == stop
        begin = jnp.where(landed, resume, t1)
        end, stop, resume = self.control.landing(begin, self.plan.end_of_step(begin), y1.point)
        # An implicit solver reports a failed step by an infinite error.
        outcomes: PyTree = diffrax.RESULTS.successful, diffrax.RESULTS.nonfinite
        result = diffrax.RESULTS.where(jnp.isfinite(error.point).all(), *outcomes)
        return jnp.array(True), begin, end, landed, (stop, resume), result
