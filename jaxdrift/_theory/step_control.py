"""Chooses the solver's steps where Diffrax's control of the error is not enough.

That control can step over a jump or a pulse in a user's code, and can let the small difference
between two overlaps decay. `Control` ends a step at each change of the code's branch, notes whether
the flow has jumped, and counts the errors of differences and of the probe of `probe.py` too.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffrax
import jax
import jax.numpy as jnp
import optimistix
from jaxtyping import Array, Bool, Float, PyTree

from .._user_code.scanner import find_jumps, first_change
from .chart import Point

Scalar = Float[Array, ""]
# The value of a `Rider` (see `stretch.py`), or None if there is none.
type RiderValue = Array | None

# A step ends this share of α before a change of branch, and the next begins as far after it. So
# neither end lies on the wrong side, however α is rounded.
_GAP = 1e-14
# The error of a difference between two overlaps may be this many times rtol of that difference.
_DIFFERENCE_TOLERANCE = 1e3
# The error is not asked to be below rounding: that of the overlaps, and that of the flow, which
# adds up in proportion to the step.
_ROUNDING, _FLOW_ROUNDING = 1e-14, 1e-17
_MOST_CHANGES = 32  # branch changes in the state that are examined in one step, to limit the work
# The flow is compared this share of a step before and after a change of the state's branch: a
# little further than rounding could put either point on the other side.
_MARGIN = 1e-9
_MIN_HEIGHT = 1e-7  # share of the flow's terms, up to which a change of the flow is no jump
# The probe's tolerance is this many times the state's. A derivative is promised fewer digits.
_PROBE_TOLERANCE = 10
# A probe is held still at this size, before it can overflow. One that passes a saddle, from an
# asymmetry as small as a rounding error, stays far below it and then shrinks again.
_LARGEST_PROBE = 1e25
_NEAR_LIMIT = 0.5  # share of that size, from which one accurate step can reach it


class Unknowns(NamedTuple):
    """What the solver integrates."""

    point: Point
    rider: RiderValue = None
    # A tangent of the point and of the rider, if the solve is being differentiated.
    probe: PyTree = None


class Watch(NamedTuple):
    """What the control needs to find jumps, in the solver's time u and without derivatives."""

    flow: Callable[[Scalar, Point], Point]  # divided by the size of the terms that it sums
    # The branch of the user's code at u and a point: for the operations that could jump as α
    # changes, and for those that could as the state does. None if there are no such operations.
    in_time: Callable[[Scalar, Point], Array] | None
    in_state: Callable[[Scalar, Point], Array] | None
    clock: Scalar  # α at u = 0, in units of u
    end: Scalar


class Memory(NamedTuple):
    """What the control carries from one step to the next."""

    inner: Any  # the state of Diffrax's controller
    # If the next step ends before a change of branch: where, and where the one after it begins.
    stop: Scalar
    resume: Scalar
    # Whether the flow has jumped so far, in α and in the state.
    jumped: Bool[Array, "2"]


class Control(diffrax.PIDController):
    """Diffrax's controller, which also lands on changes of branch and resolves differences."""

    # The first step. Diffrax would check it in a callback to Python, and a program that has one
    # cannot be stored. This one is right by construction, so it goes straight to the solver's loop.
    first: Any = None
    rider_norm: Callable[[Array], Scalar] = optimistix.rms_norm
    # Gives a point's overlaps, if small differences such as a growing asymmetry must be resolved.
    overlaps: Callable[[Point], Array] | None = None
    watch: Watch | None = None

    def init(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        terms: diffrax.AbstractTerm,
        t0: Scalar,
        t1: Scalar,
        y0: Unknowns,
        dt0: None,
        *rest: PyTree,
    ) -> PyTree:
        end, inner = super().init(terms, t0, t1, y0, self.first, *rest)
        if self.watch is None:
            return end, inner
        end, stop, resume = self.landing(t0, jnp.asarray(end), y0.point)
        return end, Memory(inner, stop, resume, jnp.zeros(2, bool))

    def adapt_step_size(  # pyright: ignore[reportIncompatibleMethodOverride]
        self,
        t0: Scalar,
        t1: Scalar,
        y0: Unknowns,
        y1: Unknowns,
        args: object,
        error: Unknowns,
        error_order: float,
        memory: PyTree,
    ) -> PyTree:
        x0, x1 = y0.point, y1.point
        # Diffrax gets one number, which it divides by atol, as the error of a state that is zero.
        excess, zero = self.atol * self._excess(t1 - t0, y0, y1, error), jnp.zeros(())
        inner = memory if self.watch is None else memory.inner
        found = super().adapt_step_size(t0, t1, zero, zero, args, excess, error_order, inner)
        if self.watch is None:
            return found
        kept, begin, end, _, inner, result = found
        landed = kept & (t1 == memory.stop)
        # The step to a change may have been very short, which says nothing of the next.
        length = jnp.where(landed, jnp.maximum(end - begin, self.first), end - begin)
        begin = jnp.where(landed, memory.resume, begin)
        end, stop, resume = self.landing(begin, begin + length, x1)
        jumped = jnp.stack(
            [self._jumps_in_time(landed, memory, x1), kept & self._jumps_in_state(t1, x0, x1)]
        )
        return kept, begin, end, landed, Memory(inner, stop, resume, memory.jumped | jumped), result

    def probe_tolerance(self, y: Unknowns) -> tuple[Point, RiderValue]:
        """The error that a step may make in each entry of the probe.

        A tangent has no natural unit, so the absolute part grows with its largest entry.
        """

        def tolerance(value: Array, tangent: Array) -> Array:
            size = 1 + jnp.max(abs(value)) + jnp.max(abs(tangent))
            return _PROBE_TOLERANCE * (size * self.atol + abs(tangent) * self.rtol)

        return jax.tree.map(tolerance, (y.point, y.rider), y.probe)

    def probe_share(self, y: Unknowns) -> Scalar:
        """The probe's size as a share of that at which it is held still."""
        return jnp.max(abs(y.probe[0])) / _LARGEST_PROBE

    def _excess(self, step: Scalar, y0: Unknowns, y1: Unknowns, error: Unknowns) -> Scalar:
        """A step's error in units of its tolerance. A step that has failed has an infinite one."""

        def tolerance(before: Array, after: Array) -> Array:
            return jnp.fmax(abs(before), abs(after)) * self.rtol + self.atol

        def norm(errors: tuple[Point, RiderValue], tolerances: tuple[Point, RiderValue]) -> Scalar:
            of_point, of_rider = jax.tree.map(jnp.divide, errors, tolerances)
            excess = optimistix.rms_norm(of_point)
            return excess if of_rider is None else jnp.maximum(excess, self.rider_norm(of_rider))

        of_point = error.point
        if self.overlaps:
            of_point = self._with_differences(step, y1.point, of_point)
        excess = norm((of_point, error.rider), jax.tree.map(tolerance, y0[:2], y1[:2]))
        if y0.probe is None:
            return excess
        # The probe's rate jumps to zero at its limit, which no step need resolve.
        reaches_limit = (self.probe_share(y0) > _NEAR_LIMIT) & (self.probe_share(y1) > 1)
        of_probe = norm(error.probe, self.probe_tolerance(y0))
        return jnp.where(reaches_limit, excess, jnp.maximum(excess, of_probe))

    def _with_differences(self, step: Scalar, x: Point, error: Point) -> Point:
        """The error estimate, raised if that of any difference between overlaps is too large.

        An implicit solver would otherwise damp an asymmetry that lies below its tolerance.
        """
        assert self.overlaps
        R, dR = self.overlaps(x), self.overlaps(error)
        relative = _DIFFERENCE_TOLERANCE * self.rtol * abs(R[:, None] - R)
        allowed = relative + _ROUNDING + _FLOW_ROUNDING * step
        excess = jnp.max(abs(dR[:, None] - dR) / allowed)
        # A step that has failed has an infinite error, whose differences are NaN.
        return jnp.fmax(abs(error), excess * (self.atol + self.rtol * abs(x)))

    def landing(self, begin: Scalar, end: Scalar, x: Point) -> tuple[Scalar, Scalar, Scalar]:
        """A step's end, and `Memory`'s stop and resume, which are NaN if it meets no change."""
        watch, never = self.watch, jnp.full((), jnp.nan)
        if watch is None or (branch := watch.in_time) is None:
            return end, never, never
        low, high, x = jax.lax.stop_gradient((begin, jnp.minimum(end, watch.end), x))
        changes, before, after = first_change(lambda u: branch(u, x), low, high)
        gap = _GAP * (watch.clock + high)
        # At the very end there is no room for a gap, and a record there must still be made.
        changes &= after + 2 * gap < watch.end
        # However near the change is, the step keeps a sliver of length.
        stop = jnp.where(changes, jnp.maximum(before - gap, low + gap / 8), never)
        return jnp.where(changes, stop, end), stop, jnp.maximum(after, stop) + gap

    def _jumps_in_time(self, landed: Array, memory: Memory, x: Point) -> Array:
        """Whether the step has landed on a change of branch across which the flow jumps."""
        watch = self.watch
        assert watch
        if watch.in_time is None:
            return jnp.array(False)
        times = jnp.stack([memory.stop, memory.resume])
        return jax.lax.cond(
            landed, lambda: _is_jump(jax.vmap(watch.flow, (0, None))(times, x)), lambda: landed
        )

    def _jumps_in_state(self, u: Scalar, x0: Point, x1: Point) -> Array:
        """Whether the flow jumps on the straight line from x0 to x1."""
        watch = self.watch
        assert watch
        if (branch := watch.in_state) is None:
            return jnp.array(False)
        u = jax.lax.stop_gradient(u)
        found = find_jumps(
            lambda share: watch.flow(u, x0 + share * (x1 - x0)),
            lambda share: branch(u, x0 + share * (x1 - x0)),
            (0, 1),
            most=_MOST_CHANGES,
            margin=lambda _: _MARGIN,
            height=_is_jump,
        )
        return jnp.any(found.heights)


def _is_jump(flows: Float[Array, "2 n"]) -> Array:
    return jnp.max(abs(flows[1] - flows[0])) > _MIN_HEIGHT
