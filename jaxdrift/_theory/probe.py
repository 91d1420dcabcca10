"""The equation of the probe: the tangent that sizes the steps of a differentiated solve.

If the numbers p change in some direction, the solution's tangent v follows dv/du = J v + ∂f/∂p. The
direction is a generic one among all the numbers that vary, so v shows every mode and every force
that any of their derivatives has. The probe only sizes steps, and is no part of any result.
"""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from .._jax.derivatives import generic_direction
from .chart import Chart, Point
from .step_control import Control, RiderValue, Unknowns
from .twins import Twins, share_rates, still_equal, still_twins

Scalar = Float[Array, ""]
# From u, the point and the rider's value: the rates of both, and the rounding errors of the first.
Rates = Callable[[Scalar, Point, RiderValue], tuple[Point, RiderValue, Point]]

# The rounding errors of the flow's derivative may be this many times those of the flow.
_NOISIER = 1e4
# The probe is driven by this share of the flow's second derivative too. So it also moves with a
# number that enters as a square and is zero, as the noise's deviation may be.
_CURVATURE = 1e-3
# A probe at rest would hide too long a step just as the state does. So it is shaken by this share
# of its tolerance in each unit of time, which shows as soon as the steps amplify any mode.
_SHAKE = 1e-3
_SHAKE_FREQUENCY = 1e3  # waves in each unit of time, so that every step holds many


class Probed(eqx.Module):
    """The rates of the state and of its probe."""

    rates: Rates
    direction: PyTree  # the tangent of `rates`, with None for the numbers that do not vary
    chart: Chart
    twins: Twins
    control: Control
    is_implicit: bool

    def __call__(self, u: Scalar, y: Unknowns) -> Unknowns:
        chart, probe = self.chart, y.probe[0]
        slope, of_rider, noise = self.rates(u, y.point, y.rider)
        twins = still_twins(chart, self.twins, slope, noise)
        probe_rates = self._tangent_rates(u, y)
        probe_noise = _NOISIER * (1 + jnp.max(abs(probe))) * noise
        lasting = still_twins(chart, still_equal(chart, twins, probe), probe_rates[0], probe_noise)

        if not self.is_implicit:  # an implicit step amplifies no decaying mode
            tolerance = self.control.probe_tolerance(y)
            shakes = jax.tree.map(lambda size: _SHAKE * size * _fast_wave(u, size), tolerance)
            probe_rates = jax.tree.map(jnp.add, probe_rates, shakes)
        probe_rates = share_rates(chart, lasting, probe_rates[0]), probe_rates[1]
        is_held = self.control.probe_share(y) > 1
        probe_rates = jax.tree.map(lambda rate: jnp.where(is_held, 0, rate), probe_rates)
        return Unknowns(share_rates(chart, twins, slope), of_rider, probe_rates)

    def _tangent_rates(self, u: Scalar, y: Unknowns) -> tuple[Point, RiderValue]:
        # An implicit solver differentiates this. Its iteration needs no second derivative of the
        # flow, since the probe does not act on the state.
        state = jax.lax.stop_gradient((y.point, y.rider))
        varies = jax.tree.map(lambda _, change: change is not None, self.rates, self.direction)
        varied, fixed = eqx.partition(self.rates, varies)

        def rates(varied: Rates, state: tuple[Point, RiderValue]) -> tuple[Point, RiderValue]:
            return eqx.combine(varied, fixed)(u, *state)[:2]

        def force(varied: Rates) -> tuple[Point, RiderValue]:
            return jax.jvp(lambda varied: rates(varied, state), (varied,), (self.direction,))[1]

        def total(response: Array, first: Array, second: Array) -> Array:
            force = finite_or_generic(first, first + _CURVATURE * second)
            return jnp.where(jnp.isfinite(response), response, 0) + force

        response = jax.jvp(lambda state: rates(varied, state), (state,), (y.probe,))[1]
        return jax.tree.map(total, response, *jax.jvp(force, (varied,), (self.direction,)))


def finite_or_generic(value: Array, tangent: Array | None) -> Array:
    """The value's tangent, with generic numbers where it is NaN.

    One number that has no derivative must not cost the others their probe.
    """
    if tangent is None:
        return jnp.zeros_like(value)
    return jnp.where(jnp.isfinite(tangent), tangent, generic_direction(value))


def _fast_wave(u: Scalar, like: Array) -> Array:
    """A triangular wave for each entry, so fast that the stages of a step see no pattern in it."""
    phase = u * (_SHAKE_FREQUENCY * generic_direction(like))
    return 4 * abs(phase - jnp.round(phase)) - 1
