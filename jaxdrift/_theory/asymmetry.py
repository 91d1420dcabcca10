"""Keeps a little asymmetry in a curve, so that it leaves a plateau as simulated runs do.

Two students, or two teachers, that are exactly alike stay so in the flow, while noise separates
them in a run. The default start for K = M therefore has an asymmetry of 10⁻⁵. A switch, a long
pause of a task or a spell of strong drift can erase that again. Twins that differed at the start
are then pushed apart in the same direction. So a symmetric start stays symmetric.

There are two ways to do so. `restoring_push` moves the state once, where the model changes at a
stroke. `floor_force` is a term of the flow, for a model that changes gradually.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._averages.guards import inverse_root, ratio
from .._core.bands import Bands, Tracked, combine_rows
from .._core.flow import fastest_rate
from .._core.model import AbstractModel
from .._core.world import World, shares_of
from .._jax.products import transpose
from .chart import Chart, Point

# The R of a user's `State`: the overlaps of the students with the teachers of all tasks.
Overlaps = Float[Array, "K teachers"]
# For each task, a direction in which to change the students' overlaps with its teachers.
Directions = Float[Array, "tasks K M"]

# The next three are differences between overlaps, for students of an ordinary length.
# A lost asymmetry is restored to that of the SCM's default start.
_RESTORED = 1e-5
# Below this it is lost: a solver's errors and rounding would decide when the curve leaves.
_LOST = 1e-8
# A gradual change has no moment at which to restore the asymmetry, so it is held up to about this.
_FLOOR = 1e-7
# A start's own asymmetry may be smaller still. It is lost once it has fallen to this share.
_FALLEN = 1e-2
# A smaller squared difference in the start is rounding, since the default start's overlaps are
# worked out for its world.
_EQUAL_SQUARED = 1e-28
_ORDINARY_Q = 0.5  # the squared length of the students in the SCM's default start


def restoring_push(
    now: AbstractModel, chart: Chart, x: Point, slope: Point, first_R: Overlaps
) -> Point:
    """The change of x that separates the pairs that differed in the start's R, but now agree.

    A pair that the flow, with its `slope` at x, is about to separate is left alone.
    """
    world, unit = World.of(now), _unit_of_pushes(chart, x)
    rates = chart.state(slope).R.reshape(-1, chart.layout.K, chart.layout.frame) / fastest_rate(now)
    overlaps_and_rates = jnp.concatenate([chart.state(x).R[None, chart.layout.learning], rates])
    compared = jax.lax.stop_gradient(overlaps_and_rates / unit)
    directions = _separate_close_pairs(world, compared, first_R, _LOST, _is_within)
    # A task is left alone until it is learnt again.
    directions *= ((world.chances > 0) & (now.eta > 0))[:, None, None]
    width = jnp.maximum(jnp.max(directions), 0) - jnp.minimum(jnp.min(directions), 0)
    push = _RESTORED * unit * _to_frame(world, ratio(directions, width))
    return push_students(now, chart, x, push)


def floor_force(now: AbstractModel, chart: Chart, x: Point, first_R: Overlaps) -> Point:
    """A term of the flow that keeps the asymmetry from falling further, and is else exactly 0."""
    push = _to_frame(World.of(now), floor_directions(now, chart, x, first_R))
    rate = fastest_rate(now)
    return rate * push_students(now, chart, x, _FLOOR * _unit_of_pushes(chart, x) * push)


def floor_directions(now: AbstractModel, chart: Chart, x: Point, first_R: Overlaps) -> Directions:
    """The directions of `floor_force`. They are zero above the floor."""
    world = World.of(now)
    overlaps = chart.state(x).R[None, chart.layout.learning] / _unit_of_pushes(chart, x)
    directions = _separate_close_pairs(world, overlaps, first_R, _FLOOR, _fade_out)
    return world.chances[:, None, None] * directions


def push_students(
    now: AbstractModel,
    chart: Chart,
    x: Point,
    push: Float[Array, "K frame"],
    new_lengths: Float[Array, " K"] | None = None,
) -> Point:
    """The change of x if the students gain `push` times the frame, and orthogonal new parts whose
    squared lengths are `new_lengths`. Real vectors can have the resulting state.
    """
    state, layout = chart.state(x), chart.layout
    new_Q = np.zeros((layout.K, layout.K)) if new_lengths is None else jnp.diag(new_lengths)
    moves = push
    if layout.rows > layout.K:  # an optimiser's own rows are not pushed
        place = np.eye(layout.rows)[:, layout.learning]
        moves, new_Q = place @ push, place @ new_Q @ place.T
    unchanged_extras = jax.tree.map(jnp.zeros_like, state.extras)
    (R, _, T), shares = state.bands, shares_of(now)
    dR = combine_rows(jnp.asarray(moves), state.bands.frame(shares))
    half = combine_rows(jnp.asarray(moves), transpose(R + dR / 2))
    dQ = half + transpose(half) + new_Q[..., None] * shares.fractions
    dT = None if T is None else jnp.zeros_like(T)
    return chart.point(Tracked(Bands(dR, dQ, dT), unchanged_extras))


def _unit_of_pushes(chart: Chart, x: Point) -> Float[Array, ""]:
    """The longest student's length relative to an ordinary one, but at most 1."""
    return jnp.sqrt(jnp.minimum(1 / _ORDINARY_Q * chart.size(x), 1))


def _is_within(s: Array) -> Array:
    return s < 1


def _fade_out(s: Array) -> Array:
    """Falls from 1 at s = 0 to 0 at s = 1, so smoothly that the solver needs no shorter steps."""
    return jnp.maximum(1 - s, 0) ** 4


def _separate_close_pairs(
    world: World,
    compared: Float[Array, "kinds K frame"],
    first_R: Overlaps,
    distance: float,
    weight: Callable[[Array], Array],
) -> Directions:
    """For each task, a weighted sum of the directions in which pairs differed at the start.

    Two students differ in their rows of R, and two teachers in their columns. A pair counts with
    weight(s), where s is the square of its present difference in units of `distance`. That is
    summed over `compared`, which holds the overlaps with the frame, and perhaps their rates.
    """
    K, M = world.layout.K, world.layout.M
    present = jnp.sum(compared[:, None, :, None] * world.A[:, None], axis=-1)
    first = jnp.swapaxes(first_R.reshape(K, -1, M), 0, 1)

    def separate_rows(
        present: Float[Array, "kinds tasks rows columns"], first: Float[Array, "tasks rows columns"]
    ) -> Float[Array, "tasks rows columns"]:
        first_gaps = first[:, :, None] - first[:, None]
        first_squares = jnp.sum(first_gaps**2, axis=-1)
        differed = first_squares > _EQUAL_SQUARED
        first_squares = jnp.where(differed, first_squares, 1)
        squares = jnp.sum((present[..., None, :] - present[:, :, None]) ** 2, axis=(0, -1))
        s = squares * jnp.maximum(distance**-2, _FALLEN**-2 / first_squares)
        weights = differed * weight(s) * inverse_root(first_squares)
        return jnp.sum(weights[..., None] * first_gaps, axis=2)

    def teachers_as_rows(R: Array) -> Array:
        # A last teacher without any overlap stands for the symmetry between a teacher and its
        # opposite.
        return jnp.pad(R, [(0, 0)] * (R.ndim - 1) + [(0, 1)]).mT

    of_students = separate_rows(present, first)
    of_teachers = separate_rows(teachers_as_rows(present), teachers_as_rows(first))
    return of_students + of_teachers.mT[..., :M]


def _to_frame(world: World, directions: Directions) -> Float[Array, "K frame"]:
    """The sum of the tasks' directions, as combinations of the frame."""
    return jnp.sum(directions[..., None] * world.A[:, None], axis=(0, 2))
