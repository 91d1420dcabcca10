"""Keeps the exact symmetries of a start, which rounding would break.

Coordinates that begin equal are twins. A symmetry keeps them equal for ever, even on a saddle. But
their rates are rounded differently, and that would end a plateau at an arbitrary time. So twins
whose rates agree to within rounding all take the rate of the first of them.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from .chart import Chart, Point

# For each of a chart's blocks, which pairs of its coordinates are alike.
Twins = list[Bool[Array, "kinds kinds bands"]]

# Overlaps with a frame are worked out from those with the teachers, and so begin equal only up to
# this relative difference.
_ROUNDED = 1e-14
# The rates of twins may differ by this many times the estimate of their rounding errors.
_RATE_SLACK = 10
# Later values count as equal up to this difference, which lies far below a derivative's accuracy.
_EQUAL = 1e-10


def find_twins(chart: Chart, start: Point) -> Twins:
    """The pairs of coordinates that are equal at the start."""
    rounding = _ROUNDED if chart.has_hidden else 0
    return [abs(x[:, None] - x) <= rounding * abs(x) for x in chart.blocks(start)]


def still_twins(chart: Chart, twins: Twins, rates: Point, noise: Point) -> Twins:
    """The twins whose rates agree to within their rounding errors, which are about `noise`."""
    return _keep_agreeing(chart, twins, rates, _RATE_SLACK * noise)


def still_equal(chart: Chart, twins: Twins, values: Point) -> Twins:
    """The twins that are equal in a later point, or in a tangent."""
    tolerance = _EQUAL * (1 + jnp.max(abs(values)))
    return _keep_agreeing(chart, twins, values, jnp.full_like(values, tolerance))


def _keep_agreeing(chart: Chart, pairs: Twins, values: Point, tolerance: Point) -> Twins:
    """The pairs among `pairs` whose values differ by no more than the tolerance."""
    blocks = zip(pairs, chart.blocks(values), chart.blocks(tolerance), strict=True)
    return [alike & (abs(x[:, None] - x) <= allowed) for alike, x, allowed in blocks]


def share_rates(chart: Chart, pairs: Twins, rates: Point) -> Point:
    """Each coordinate's rate, copied from the first coordinate with which it is paired."""
    shared = map(_copy_from_first, pairs, chart.blocks(rates))
    return jnp.concatenate([block.ravel() for block in shared])


def _copy_from_first(alike: Bool[Array, "kinds kinds bands"], rates: Array) -> Array:
    if rates.shape[1] == 1:
        return rates[jnp.argmax(alike[..., 0], axis=1)]
    # A gather would not vectorise along the bands.
    places = np.arange(len(rates))[:, None]
    first = jnp.min(jnp.where(alike, places, len(rates)), axis=1, keepdims=True)
    return jnp.sum(jnp.where(places == first, rates, 0), axis=1)
