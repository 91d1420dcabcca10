"""Keeps a little asymmetry in a curve, so that it leaves a plateau as simulated runs do.

Two students, or two teachers, that are exactly alike stay so in the flow, while noise separates
them in a run. The default start for K = M therefore has an asymmetry of 10⁻⁵. A switch, a long
pause of a task or a spell of strong drift can erase that again. Pairs that differed at the start
are then pushed apart in the same direction. So a symmetric start stays symmetric.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import inverse_root, ratio
from .._core.bands import Bands, Tracked, combined
from .._core.flow import fastest_rate
from .._core.model import AbstractModel
from .._core.world import World, shares_of
from .._jax.products import transposed
from .chart import Chart, Point

# The R of a user's `State`: the overlaps of the students with the teachers of all tasks.
Overlaps = Float[Array, "K teachers"]

# The next three are differences between overlaps, for students of an ordinary length.
_RESTORED = 1e-5
# Below this, a solver's errors and rounding would decide when the curve leaves.
_LOST = 1e-8
# A gradual change has no moment at which to restore the asymmetry, so it is held up to about this.
_FLOOR = 1e-7
# A start's own asymmetry may be smaller still. It is lost once it has fallen to this share.
_FALLEN = 1e-2


def restoring_push(
    now: AbstractModel, chart: Chart, x: Point, slope: Point, first: Overlaps
) -> Point:
    """The change of x that separates pairs that differed in the start's R, `first`, but now agree.

    A pair that the flow, with its `slope` at x, is about to separate is left alone.
    """
    world, length = World.of(now), _length(chart, x)
    rates = chart.state(slope).R.reshape(-1, chart.layout.K, chart.layout.frame) / fastest_rate(now)
    values = jnp.concatenate([chart.state(x).R[None, chart.layout.learning], rates])
    each = _apart(world, jax.lax.stop_gradient(values / length), first, _LOST, lambda s: s < 1)
    # A task is left alone until it is learnt again.
    each *= ((world.chances > 0) & (now.eta > 0))[:, None, None]
    width = jnp.maximum(jnp.max(each), 0) - jnp.minimum(jnp.min(each), 0)
    return pushed(now, chart, x, _RESTORED * length * _on_frame(world, ratio(each, width)))


def floor_force(now: AbstractModel, chart: Chart, x: Point, first: Overlaps) -> Point:
    """A term of the flow that keeps the asymmetry from falling further, and is else exactly 0."""
    push = _on_frame(World.of(now), below_floor(now, chart, x, first))
    return fastest_rate(now) * pushed(now, chart, x, _FLOOR * _length(chart, x) * push)


def below_floor(
    now: AbstractModel, chart: Chart, x: Point, first: Overlaps
) -> Float[Array, "tasks K M"]:
    """The direction of `floor_force` for each task. It is zero above the floor."""
    world, values = World.of(now), chart.state(x).R[None, chart.layout.learning] / _length(chart, x)
    each = _apart(world, values, first, _FLOOR, lambda s: jnp.maximum(1 - s, 0) ** 4)
    return world.chances[:, None, None] * each


def pushed(now: AbstractModel, chart: Chart, x: Point, push: Any, across: Any = None) -> Point:
    """The change of x if the students gain `push` times the frame, and their squared lengths gain
    `across` in new directions. Real vectors can have the resulting state.
    """
    state, layout = chart.state(x), chart.layout
    across = np.zeros((layout.K, layout.K)) if across is None else jnp.diag(across)
    if layout.rows > layout.K:  # an optimiser's own rows are not pushed
        place = np.eye(layout.rows)[:, layout.learning]
        push, across = place @ push, place @ across @ place.T
    none = jax.tree.map(jnp.zeros_like, state.extras)
    (R, _, T), shares = state.bands, shares_of(now)
    dR = combined(jnp.asarray(push), state.bands.frame(shares))
    half = combined(jnp.asarray(push), transposed(R + dR / 2))
    dQ = half + transposed(half) + across[..., None] * shares.fractions
    return chart.point(Tracked(Bands(dR, dQ, None if T is None else jnp.zeros_like(T)), none))


def _length(chart: Chart, x: Point) -> Float[Array, ""]:
    """The unit of a push: the longest student's length relative to the SCM's start, at most 1."""
    return jnp.sqrt(jnp.minimum(2 * chart.size(x), 1))


def _apart(
    world: World,
    values: Float[Array, "kinds K frame"],
    first: Overlaps,
    distance: float,
    weight: Callable[[Array], Any],
) -> Float[Array, "tasks K M"]:
    """For each task, a weighted sum of the directions in which pairs differed at the start.

    The pairs are of students and of teachers. Each counts with weight(s), where s is the square of
    its present difference in units of `distance`.
    """
    K, M = world.layout.K, world.layout.M
    now = jnp.sum(values[:, None, :, None] * world.A[:, None], axis=-1)
    first = jnp.swapaxes(first.reshape(K, -1, M), 0, 1)

    def among_rows(now: Array, first: Array) -> Array:
        earlier = first[:, :, None] - first[:, None]
        squared = jnp.sum(earlier**2, axis=-1)
        # The default start's overlaps are worked out for its world, and so are rounded.
        differed = squared > 1e-28
        squared = jnp.where(differed, squared, 1)
        present = jnp.sum((now[..., None, :] - now[:, :, None]) ** 2, axis=(0, -1))
        s = present * jnp.maximum(distance**-2, _FALLEN**-2 / squared)
        return jnp.sum((differed * weight(s) * inverse_root(squared))[..., None] * earlier, axis=2)

    # A last teacher without any overlap stands for the symmetry between a teacher and its opposite.
    columns = (jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, 1)]).mT for x in (now, first))
    return among_rows(now, first) + among_rows(*columns).mT[..., :M]


def _on_frame(world: World, each: Float[Array, "tasks K M"]) -> Float[Array, "K frame"]:
    return jnp.sum(each[..., None] * world.A[:, None], axis=(0, 2))
